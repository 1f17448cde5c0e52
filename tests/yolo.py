"""Small Ultralytics models, and data sets that they score on."""

import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from support import randomised

_MODELS = {
    "Detect": "Detection",
    "Segment": "Segmentation",
    "Classify": "Classification",
    "RTDETRDecoder": "RTDETRDetection",
}


def ultralytics(module=""):
    """Import Ultralytics, without its downloads and its replacement of Pillow's `open`."""
    with mock.patch.object(Image, "open", Image.open), mock.patch.dict(os.environ, YOLO_OFFLINE="1"):
        pytest.importorskip("ultralytics.data.utils").check_font = lambda *_: None
        return pytest.importorskip(f"ultralytics{module}")


def tiny_yolo(head, *args, **settings):
    """Build an Ultralytics model of three convolutions."""
    config = {
        "nc": 2,
        "kpt_shape": [3, 2],
        "backbone": [[-1, 1, "Conv", [8, 3, 2]]] * 3,
        "head": [[-1 if head == "Classify" else [2], 1, head, ["nc", *args]]],
    }
    build = getattr(ultralytics(".nn.tasks"), f"{_MODELS.get(head, head)}Model")
    model = randomised(build(config | settings, verbose=False).half().float())
    model.names = dict(enumerate(["cat", "dog"][: model.yaml["nc"]]))
    return model.half().float()


def pictures(folder="set/images/val", count=12, sides=2):
    """Blotches, in pictures of several sizes and aspect ratios. With one side they are square."""
    random = np.random.default_rng(count)
    Path(folder).mkdir(parents=True)
    for at in range(count):
        blotches = Image.fromarray(random.integers(0, 256, (7, 7, 3), np.uint8))
        blotches.resize(tuple(np.resize(random.integers(60, 150, sides), 2))).save(f"{folder}/{at}.png")
    return sorted(Path(folder).iterdir())


def lively_yolo(head, *args, **settings):
    """A tiny model whose boxes are small, and whose scores and shapes depend on the picture as a trained one's do."""
    torch.manual_seed(0)
    model = tiny_yolo(head, *args, **settings)
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.bias.data += name.endswith("proto.cv3.bn")  # so that no mask is empty
        elif name.endswith("cv2.0.2"):
            layer.bias.data = -0.6 * torch.arange(16.0).repeat(4)
        elif name.endswith(("cv3.0.2", "score_head.0")):
            layer.weight.data *= 5
            layer.bias.data[:] = -3
        elif name.endswith("cv4.0.2") and head == "Segment":
            layer.bias.data[:] = 0.5
    model.train()(torch.nn.functional.interpolate(torch.rand(8, 3, 7, 7), size=64, mode="bicubic"))
    model.model[-1].shapes = []  # RT-DETR's cached anchors would be saved in half precision
    return model.eval().half().float()


def save(model, path="best.pt", **train_args):
    model.task = ultralytics(".nn.tasks").guess_model_task(model) or "detect"
    torch.save({"model": model, "train_args": {"imgsz": 64, "task": model.task, **train_args}}, path)
    return path


def label_nearly(results, **document):
    """Write Ultralytics' best predictions as labels, each a little off, so that scores lie between 0 and 100."""
    random = np.random.default_rng(0)
    Path("set/labels/val").mkdir(parents=True)
    for result in results:
        lines, found = [], result.obb or result.boxes
        for at in range(min(2 if result.masks else 12, len(found))):
            parts = [found.xyxyxyxyn[at] if result.obb else result.masks.xyn[at] if result.masks else found.xywhn[at]]
            parts += [result.keypoints.xyn[at]] if result.keypoints else []
            numbers = np.concatenate([np.ravel(part) for part in parts])
            numbers += np.resize(random.normal(0, 0.01, 2 if result.obb or result.masks else 10), len(numbers))
            if len(numbers) > 3 + 3 * bool(result.masks) and 0 < numbers.min() < numbers.max() < 1:
                lines.append(" ".join(map(str, [int(found.cls[at]), *numbers.round(5)])))
        Path("set/labels/val", Path(result.path).stem + ".txt").write_text("\n".join(lines))
    document = {"path": str(Path("set").absolute()), "train": "images/val", "val": "images/val", **document}
    Path("set/data.yaml").write_text(yaml.safe_dump({"names": ["cat", "dog"]} | document))
    return "set/data.yaml"
