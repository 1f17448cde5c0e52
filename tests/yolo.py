from unittest import mock

import pytest
from PIL import Image
from support import randomised


def tiny_yolo(head, *args):
    """Build an Ultralytics model of three convolutions."""
    with mock.patch.object(Image, "open", Image.open):  # which Ultralytics replaces for the whole process
        tasks = pytest.importorskip("ultralytics.nn.tasks")
    kind = {"Detect": "Detection", "Segment": "Segmentation", "Pose": "Pose", "Classify": "Classification"}[head]
    config = {
        "nc": 2,
        "kpt_shape": [3, 2],
        "backbone": [[-1, 1, "Conv", [8, 3, 2]]] * 3,
        "head": [[-1 if head == "Classify" else [2], 1, head, ["nc", *args]]],
    }
    model = randomised(getattr(tasks, f"{kind}Model")(config, verbose=False).half().float())
    model.names = {0: "cat", 1: "dog"}
    return model.half().float()
