"""Ultralytics' tasks, and how it prepares a picture for each."""

import math
from dataclasses import replace

from modeltool.core.provenance import Source
from modeltool.core.spec import Preprocess

TASKS = {
    "detect": "DetectionModel",
    "segment": "SegmentationModel",
    "pose": "PoseModel",
    "obb": "OBBModel",
    "classify": "ClassificationModel",
    "rtdetr": "RTDETRDetectionModel",
}


def yolo_task(architecture: str) -> str | None:
    """The task of an architecture such as yolo:pose. None for those of other libraries."""
    return next((task for task in TASKS if architecture.startswith(f"yolo:{task}")), None)


def yolo_preprocess(task: str, size: tuple[int, int], origin: str, source: Source = Source.STATED) -> Preprocess:
    """Ultralytics resizes with torchvision for a classifier, and otherwise with OpenCV."""
    plain = Preprocess(size, origin=origin, source=source, size_source=source)
    if task == "classify":
        return replace(plain, resize=size[:1] if size[0] == size[1] else size, crop=size)
    return replace(plain, letterbox=task != "rtdetr", interpolation="linear")


def grid_cells(size: tuple[int, int], strides: tuple[int, ...] = (8, 16, 32)) -> int:
    """How many cells the grids of a YOLO head have on a picture of this height and width."""
    return sum(math.ceil(size[0] / stride) * math.ceil(size[1] / stride) for stride in strides)


def has_yolo_grid(shape: tuple[int, ...], size: tuple[int, int]) -> bool:
    """Whether an output has YOLOv5's three rows, or YOLOv8's one column, for each cell."""
    if len(shape) != 3:
        return False
    counts = [grid_cells(size), grid_cells(size, (8, 16, 32, 64))]
    return any((shape[1] == 3 * cells and shape[2] >= 6) or (shape[2] == cells and shape[1] >= 5) for cells in counts)
