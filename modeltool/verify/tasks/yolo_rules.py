"""Where Ultralytics' validator departs from COCO's rules. pycocotools still matches and ranks the objects."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from modeltool.load.data.image_steps import Resize
from modeltool.load.data.images import Framing
from modeltool.verify.objects import Objects, within

LEAST_ORIENTED_SCORE = 0.01
# Precision is read just past each level of recall and integrated by trapezoids, so a perfect model scores 99.5.
RECALLS = np.linspace(0, 1, 101) + 1e-12
RECALL_WEIGHTS = np.r_[0.5, np.ones(99), 0.5]
_FILLED_SHARE = 0.53  # of its box, which stands for an object's area in the tolerance of its key points
_OUTLINE_POINTS = 1000


def predicted_masks(objects: Objects) -> Iterator[np.ndarray]:
    """Masks are compared on the coarse grid on which the model computes them."""
    assert objects.mask_logits is not None
    shrink = np.divide(objects.mask_logits.shape[1:], objects.framing.size)[::-1]
    boxes = objects.framing.to_input(objects.boxes.reshape(-1, 2, 2)) * shrink
    return (within(logits > 0, box.ravel()) for logits, box in zip(objects.mask_logits, boxes, strict=True))


def labelled_masks(outlines: Sequence[np.ndarray], framing: Framing, grid: tuple[int, ...]) -> list[np.ndarray]:
    """Each outline covers the input's pixels that it touches. Where two overlap, the smaller has the pixel."""
    masks = []
    for outline in outlines:
        closed = framing.to_input(np.vstack([outline, outline[:1]]))
        steps = np.union1d(np.linspace(0, len(outline), _OUTLINE_POINTS), np.arange(len(closed)))
        points = np.column_stack([np.interp(steps, np.arange(len(closed)), axis) for axis in closed.T])
        image = Image.new("L", framing.size[::-1])
        ImageDraw.Draw(image).polygon(points.astype(np.float32).astype(int).ravel().tolist(), 1)
        masks.append(np.asarray(Resize("stretch", tuple(grid), "bilinear", antialias=False).run(image)) > 0)
    owners = np.full(grid, -1)
    for at in np.argsort([-mask.sum() for mask in masks], kind="stable"):
        owners[masks[at]] = at
    return [owners == at for at in range(len(masks))]


def labelled_pose(annotation: dict[str, Any], stretch: np.ndarray) -> dict[str, Any]:
    """Key points are compared at the input's scale: `stretch` multiplies their x, y and visibility.

    COCO passes over an object with no visible point. Here it counts as missed, so it gets points out of reach.
    """
    points = (np.reshape(annotation["keypoints"], (-1, 3)) * stretch).ravel()
    points = points if annotation["num_keypoints"] else np.full_like(points, 1e9)
    return {"area": _FILLED_SHARE * annotation["area"] * stretch.prod(), "keypoints": points, "num_keypoints": 1}
