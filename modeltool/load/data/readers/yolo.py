"""YOLO data sets: a data.yaml that names the splits and classes, and a text file of boxes for each image."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from modeltool.core.errors import InputError, brief, some
from modeltool.core.files import read_text
from modeltool.load.data.images import upright_size
from modeltool.load.data.readers.coco import shapes_of
from modeltool.load.data.readers.folders import files_below
from modeltool.load.data.source import ReadRequest, Source, is_image_name, listed_file, sample_files
from modeltool.load.data.tables import lines, number

YAML_SUFFIXES = (".yaml", ".yml")
_MARGIN = 0.01  # labelling tools let a box overhang its image by a rounding error


def read_yolo(path: Path, request: ReadRequest) -> Source:
    """Read one split. Its labels become COCO annotations, whose category ids are the class numbers."""
    document = _parse(path, request.encoding)
    splits = {name: entry for name in ("train", "val", "valid", "validation", "test") if (entry := document.get(name))}
    if not splits:
        raise InputError(f"'{path}' names no images. A YOLO data set has train: and val: entries.")
    usual = [name for name in splits if name != "test"] or splits  # Ultralytics scores on val, too
    split = request.choose_split(splits if request.split else usual, path)
    entries = splits[split] if isinstance(splits[split], list) else [splits[split]]
    places = [_locate(str(entry), document, path) for entry in entries]
    images = sorted({image for place in places for image in _images(place, request.encoding)})
    source = sample_files(images)
    if request.role == "calib" or not images:
        return source
    has_training_split = splits.get("train") not in (None, splits[split])
    return replace(
        source,
        labels=np.arange(len(images)),
        coco=_annotations(images, document, path, request),
        calib_split="train" if has_training_split else None,
    )


def _parse(path: Path, encoding: str | None) -> dict[str, Any]:
    import yaml

    try:
        text = read_text(path, 2**22, encoding)
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text)):  # nested, they can fill any memory
            raise InputError(f"'{path}' uses YAML aliases. Write the values out.")
        document = yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        cause = " ".join(str(error).split()) if isinstance(error, yaml.YAMLError) else brief(error)
        raise InputError(f"'{path}' is not valid YAML: {cause}") from error
    return document if isinstance(document, dict) else {}


def _class_names(document: dict[str, Any], path: Path) -> list[str]:
    names, count = document.get("names"), document.get("nc")
    if names is None and isinstance(count, int) and count < 2**20:
        names = list(range(count))
    if isinstance(names, dict):
        by_text = {str(index): name for index, name in names.items()}
        names = [by_text.get(str(index)) for index in range(len(names))]
    if not isinstance(names, list) or None in names or str(count) not in ("None", str(len(names))):
        raise InputError(f"'{path}' needs names: with one name for each class from 0, and as many as any nc: says.")
    return [str(name) for name in names]


def _locate(entry: str, document: dict[str, Any], path: Path) -> Path:
    """Find a split's folder or list: from `path:`, then beside the file, which may have moved with its data."""
    entry, root = (text.replace("\\", "/") for text in (entry, str(document.get("path") or "")))
    beside = path.absolute().parent
    bases = [beside / os.path.expanduser(root), Path(root), beside, Path("datasets", root), Path("../datasets", root)]
    # Roboflow writes ../train/images for a folder that lies beside the file.
    places = [base / name for base in bases[: None if root else 1] for name in (entry, entry.removeprefix("../"))]
    found = next((place for place in places if os.path.exists(place)), None)
    if found is None:
        raise InputError(f"'{path}' names '{places[0]}', which does not exist. Mend its path:. Nothing is downloaded.")
    return found


def _images(place: Path, encoding: str | None) -> list[Path]:
    if place.is_dir():
        return files_below(place, is_image_name)
    found = []
    for line, text in lines(place, encoding):
        image = listed_file(place.parent, name := text.strip()) or listed_file(Path.cwd(), name)
        if image is None:
            raise InputError(f"Line {line} of '{place}' names '{name}', which does not exist.")
        found.append(image)
    return found


def _label_file(image: Path) -> Path:
    """Where an image's boxes are: in the `labels` twin of its last `images` folder, or else beside it."""
    before, found, after = image.absolute().as_posix().rpartition("/images/")
    twin = Path(f"{before}/labels/{after}").with_suffix(".txt")
    return twin if found and twin.is_file() else image.with_suffix(".txt")


def _annotations(images: list[Path], document: dict[str, Any], path: Path, request: ReadRequest) -> dict:
    names, (pose, sigmas) = _class_names(document, path), _pose(document, path)
    annotations: list[dict[str, Any]] = []
    for image_id, image in enumerate(images):
        file = _label_file(image)
        rows = _rows(file, len(names), pose) if file.is_file() else []  # an image with no file is background
        try:
            height, width = upright_size(image) if rows else (0, 0)
        except (OSError, ValueError, SyntaxError) as error:
            if request.options.skip_unreadable:
                continue
            raise InputError(f"Cannot read '{image}': {brief(error)}. Remove it, or pass --skip-unreadable.") from error
        for row in rows:
            facts = {"id": len(annotations) + 1, "image_id": image_id, "category_id": int(row[0]), "iscrowd": 0}
            annotations.append(facts | _in_pixels(row[1:], pose, (width, height)))
    if not annotations:
        raise InputError(
            f"No image of '{path}' has boxes, such as {some(images, 1)}. Those of images/a.jpg belong in labels/a.txt."
        )
    return {
        "info": {"format": "yolo", "sigmas": sigmas},
        "images": [{"id": at, "file_name": image.name} for at, image in enumerate(images)],
        "annotations": annotations,
        "categories": [{"id": at, "name": name} for at, name in enumerate(names)],
    }


def _pose(document: dict[str, Any], path: Path) -> tuple[tuple[int, int] | None, list[float] | None]:
    """How many key points an object has and how many numbers each, and their tolerances where those are not COCO's."""
    match document.get("kpt_shape"), document.get("kpt_oks_sigmas"):
        case None, _:
            return None, None
        case [int(count), 2 | 3 as size], None if 0 < count < 2**16:
            return (count, size), None if (count, size) == (17, 3) else [1 / count] * count
        case [int(count), 2 | 3 as size], list(given) if len(given) == count:
            if all(0 < (number(str(sigma)) or 0) < np.inf for sigma in given):
                return (count, size), [float(number(str(sigma)) or 0) for sigma in given]
    raise InputError(f"'{path}' needs kpt_shape: [POINTS, 2 or 3], and in any kpt_oks_sigmas a number for each point.")


def _rows(file: Path, classes: int, pose: tuple[int, int] | None) -> list[np.ndarray]:
    """The numbers of each distinct object."""
    rows = {}
    for line, text in lines(file, None):
        values = np.array([number(cell) for cell in text.split()], np.float64)
        if not len(values):
            continue
        fits = len(values) == 5 + pose[0] * pose[1] if pose else len(values) >= 5 and len(values) % 2
        if not np.isfinite(values).all() or not fits:
            rest = f"and {pose[0]} key points of {pose[1]} numbers" if pose else "or pairs of x y"
            raise InputError(f"Line {line} of '{file}' must hold a class, then x y width height {rest}.")
        if values[0] % 1 or not 0 <= values[0] < classes:
            raise InputError(f"Line {line} of '{file}' has the class {values[0]:g}, and there are 0 to {classes - 1}.")
        shares = values[1 : 5 if pose else None]
        keypoints = values[5:].reshape(pose)[:, :2] if pose else shares  # a hidden one may be negative
        if shares.min() < -_MARGIN or max(shares.max(), keypoints.max()) > 1 + _MARGIN:
            raise InputError(f"Line {line} of '{file}' lies outside 0..1. Divide pixels by the image's size.")
        rows[tuple(values)] = values
    return list(rows.values())


def _in_pixels(shares: np.ndarray, pose: tuple[int, int] | None, size: tuple[int, int]) -> dict[str, Any]:
    """An object's box, and its outline or key points."""
    points, outlines, keypoints = shares[: 4 if pose else None].reshape(-1, 2) * size, [], []
    if len(points) > 2:
        corner, extent, outlines = points.min(0), np.ptp(points, 0), [points]
    else:
        corner, extent = points[0] - points[1] / 2, points[1]
    if pose:
        given = shares[4:].reshape(pose)
        is_visible = given[:, 2] if pose[1] == 3 else (given >= 0).all(1)
        keypoints = np.column_stack([given[:, :2].clip(min=-1) * size, is_visible.clip(0, 2)]).tolist()
    return {
        "bbox": [*corner.tolist(), *extent.tolist()],
        "area": float(extent.prod()),
        **shapes_of(outlines, keypoints),
    }
