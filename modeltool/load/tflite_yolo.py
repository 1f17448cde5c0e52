"""Ultralytics' conventions for LiteRT files: a zip at the end holds its metadata, and boxes are shares of the image."""

import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

BOXED_TASKS = ("detect", "segment", "pose", "obb")
_MEMBER = "metadata.json"
# `YOLO` would scale boxes that are in pixels once more. This metadata stops it with the reason, at int(stride).
STOPS_ULTRALYTICS = {
    "stride": "This file's boxes are in pixels. Run it in LiteRT or with modeltool, or give YOLO the ONNX file or one "
    "of --target litert-int8."
}


def appended_metadata(path: Path) -> dict[str, Any]:
    if not zipfile.is_zipfile(path):
        return {}
    with zipfile.ZipFile(path) as archive:
        return dict(json.loads(archive.read(_MEMBER))) if _MEMBER in archive.namelist() else {}


def to_pixels(metadata: dict[str, Any], shape: tuple[int, ...], is_channels_last: bool) -> np.ndarray | None:
    """The factors that turn an output of this shape into the model's own, if it has boxes and key points as shares."""
    is_list = metadata.get("end2end")  # of rows: box, score, class, key points. Otherwise the columns are candidates
    if len(shape) != 3 or metadata.get("task") not in BOXED_TASKS:
        return None
    if metadata.get("head") == "RTDETRDecoder" or (is_list and not is_channels_last):
        return None
    factors, (height, width) = np.ones(shape[2 if is_list else 1], np.float32), metadata["imgsz"]
    factors[:4] = width, height, width, height
    if metadata["task"] == "pose":
        first, step = 6 if is_list else 4 + len(metadata["names"]), metadata["kpt_shape"][1]
        factors[first::step], factors[first + 1 :: step] = width, height
    return factors if is_list else factors[:, None]


def append_metadata(path: Path, metadata: dict[str, Any]) -> None:
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(zipfile.ZipInfo(_MEMBER), json.dumps(metadata))
