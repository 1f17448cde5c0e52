"""COCO annotations with their images."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from modeltool.core.errors import InputError, brief, some
from modeltool.core.files import read_text
from modeltool.load.data.source import ReadRequest, Source, listed_file, sample_files

_FARTHEST = 2**20


def read_coco(path: Path, request: ReadRequest, images: Path | None = None) -> Source:
    try:
        document = json.loads(read_text(path, encoding=request.encoding))
        names = [str(image["file_name"]) for image in document["images"]]
        document = _checked(document, path) if request.role == "data" else None
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise InputError(
            f"'{path}' is not COCO JSON with images, annotations and categories ({brief(error, 80)})."
        ) from error
    split = path.stem.rpartition("_")[2]  # instances_val2017.json describes ../val2017
    near = [path.parent, path.parent / "images", path.parent.parent / split, path.parent.parent / "images"]
    base = images or next((folder for folder in near if names and listed_file(folder, names[0])), path.parent)
    files = [listed_file(base, name) for name in names]
    if missing := [name for name, file in zip(names, files, strict=True) if file is None]:
        raise InputError(
            f"'{path}' names images that are not in '{base}': {some(missing, 3)}. "
            f"Pass --data IMAGE_FOLDER --labels {path}"
        )
    ids = document and np.array([image["id"] for image in document["images"]], np.int64)
    return sample_files(files, labels=ids, coco=document)


def _checked(document: dict[str, Any], path: Path) -> dict[str, Any]:
    """The document as pycocotools needs it: integer ids, and annotations whose image and category exist."""
    images, categories = (_integer_ids(document[key], key, path) for key in ("images", "categories"))
    if not document["annotations"]:
        raise InputError(f"'{path}' has no annotations, so there is nothing to score. It can serve as --calib.")
    annotations = []
    for position, note in enumerate(document["annotations"], 1):
        ids = {}
        for key, known in (("image_id", images), ("category_id", categories)):
            if (found := known.get(_spelling(note[key]))) is None:
                raise InputError(f"Annotation {position} of '{path}' has the {key} {note[key]!r}, which is not listed.")
            ids[key] = found
        box = np.array(note["bbox"], np.float64)
        if box.shape != (4,) or not np.isfinite(box).all() or box[2:].min() < 0:
            raise InputError(f"Annotation {position} of '{path}' needs a bbox of left, top, width and height.")
        area, crowd = float(note.get("area") or box[2] * box[3]), int(note.get("iscrowd") or 0)
        annotations.append({"id": position, **ids, "bbox": box.tolist(), "area": area, "iscrowd": crowd})
        annotations[-1] |= shapes_of(note.get("segmentation"), note.get("keypoints"))
    # Roboflow lists the project itself as a category, the parent of the real ones. A model has no class for it.
    used = {note["category_id"] for note in annotations}
    parents = [entry.get("supercategory") for entry in document["categories"]]
    return {
        "info": {},
        "images": [entry | {"id": images[_spelling(entry["id"])]} for entry in document["images"]],
        "annotations": annotations,
        "categories": [
            {"id": categories[_spelling(entry["id"])], "name": str(entry.get("name") or entry["id"]).strip()}
            for entry in document["categories"]
            if categories[_spelling(entry["id"])] in used
            or entry.get("supercategory") != "none"
            or entry.get("name") not in parents
        ],
    }


def shapes_of(mask: Any, keypoints: Any) -> dict[str, Any]:
    """The entries of an annotation for its polygons or run-length mask, and for its x, y and visibility triples."""
    entries: dict[str, Any] = {}
    if isinstance(mask, dict):
        height, width = map(int, mask["size"])
        counts = mask["counts"] if isinstance(mask["counts"], str) else list(map(int, mask["counts"]))
        if isinstance(counts, list) and (sum(counts) != height * width or min(counts) < 0):
            raise ValueError("the runs of a mask do not add up to its size")
        entries["segmentation"] = {"size": [height, width], "counts": counts}
    elif polygons := [_finite(polygon, 2).ravel().tolist() for polygon in mask or () if len(polygon)]:
        # pycocotools would take two points for a box.
        entries["segmentation"] = [polygon if len(polygon) > 4 else polygon * 3 for polygon in polygons]
    if keypoints:
        points = _finite(keypoints, 3)
        entries |= {"keypoints": points.ravel().tolist(), "num_keypoints": int((points[:, 2] > 0).sum())}
    return entries


def _finite(numbers: Any, width: int) -> np.ndarray:
    points = np.array(numbers, np.float64).reshape(-1, width)
    if not (np.abs(points) < _FARTHEST).all():
        raise ValueError("a point of a mask or pose is no place in an image")
    return points


def _integer_ids(entries: list[dict[str, Any]], what: str, path: Path) -> dict[str, int]:
    """Map each id to its own number, or to its position where any id is no number."""
    ids = [_spelling(entry["id"]) for entry in entries]
    if len(set(ids)) < len(ids):
        raise InputError(f"Two {what} of '{path}' share an id. Give each its own.")
    are_numbers = all(re.fullmatch(r"-?(0|[1-9][0-9]{0,17})", text) for text in ids)
    return {text: int(text) if are_numbers else at for at, text in enumerate(ids)}


def _spelling(given: Any) -> str:
    """One text for 7, 7.0 and "007"."""
    return re.sub(r"^0*([0-9]+)(\.0)?$", r"\1", str(given).strip())
