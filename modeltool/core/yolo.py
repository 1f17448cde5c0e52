"""Ultralytics' tasks, and how it prepares a picture for each."""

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
