"""Ultralytics' tasks, and how it prepares a picture for each."""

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


def yolo_preprocess(task: str, size: tuple[int, int], origin: str, assumed: bool = False) -> Preprocess:
    """Ultralytics resizes with torchvision for a classifier, and otherwise with OpenCV."""
    if task == "classify":
        return Preprocess(size[:1] if size[0] == size[1] else size, size, origin=origin, assumed=assumed)
    return Preprocess(size, letterbox=task != "rtdetr", interpolation="linear", origin=origin, assumed=assumed)
