"""Drawn shapes in Ultralytics' layout, labelled with boxes, outlines, key points or oriented boxes."""

from pathlib import Path

import numpy as np
import yaml
from PIL import Image, ImageDraw

NAMES = ("ellipse", "rectangle", "triangle")
_TURN = np.linspace(0, 2 * np.pi, 24, endpoint=False)
# Each shape within -1..1, and its key points: the top, the right, the bottom and the left.
_COMPASS = np.array([(0, -1), (1, 0), (0, 1), (-1, 0)])
_SQUARE = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])
_OUTLINES = (np.column_stack([np.cos(_TURN), np.sin(_TURN)]), _SQUARE, np.array([(0, -1), (1, 1), (-1, 1)]))
_KEYPOINTS = (_COMPASS, _SQUARE, np.array([(0, -1), (1, 1), (0, 1), (-1, 1)]))


def draw(task: str, random: np.random.Generator) -> tuple[Image.Image, list[str]]:
    """A picture of some size and aspect ratio, and the lines of its label file."""
    size = random.integers(130, 220, 2)
    ground = random.normal(random.uniform(20, 110, 3), 10, (size[1], size[0], 3))
    image = Image.fromarray(ground.clip(0, 255).astype(np.uint8))
    pen, taken, lines = ImageDraw.Draw(image), [], []
    for kind in random.integers(0, len(NAMES), random.integers(1, 8)):
        radii = random.uniform(0.08, 0.19, 2) * size.max()
        angle = random.uniform(-0.6, 0.6) if task == "obb" else 0
        axes = radii[:, None] * [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]
        reach = np.abs(axes).sum(0)
        centre = random.uniform(reach, size - reach)
        if any((np.abs(centre - other) < 0.85 * (reach + its_reach)).all() for other, its_reach in taken):
            continue
        taken.append((centre, reach))
        outline, keypoints, corners = (centre + unit @ axes for unit in (_OUTLINES[kind], _KEYPOINTS[kind], _SQUARE))
        pen.polygon(outline.ravel().tolist(), tuple(random.integers(110, 256, 3).tolist()))
        box = [*centre / size, *2 * reach / size]
        visible = np.column_stack([keypoints / size, np.full(len(keypoints), 2)])
        numbers = {"detect": box, "segment": outline / size, "pose": [*box, *visible.ravel()], "obb": corners / size}
        lines.append(" ".join([str(kind), *(f"{number:.6g}" for number in np.ravel(numbers[task]))]))
    return image, lines


def write(folder: Path, task: str, train: int = 640, val: int = 300) -> Path:
    """Write both splits, and return the path of their data.yaml."""
    for seed, (split, count) in enumerate((("train", train), ("val", val))):
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            image, lines = draw(task, np.random.default_rng([seed, number]))
            image.save(folder / "images" / split / f"{number}.png", compress_level=1)
            (folder / "labels" / split / f"{number}.txt").write_text("\n".join(lines))
    document = {"path": str(folder.absolute()), "train": "images/train", "val": "images/val", "names": list(NAMES)}
    if task == "pose":  # Ultralytics' default tolerance for four points is so wide that any model meets it
        document |= {"kpt_shape": [4, 3], "kpt_oks_sigmas": [0.08] * 4}
    (folder / "data.yaml").write_text(yaml.safe_dump(document))
    return folder / "data.yaml"
