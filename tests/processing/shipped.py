"""Small models of each kind that an application uses, with the flags that tell how they take pictures."""

from pathlib import Path

import numpy as np
import onnxruntime
import torch
from PIL import Image
from support import randomised
from torch import nn
from yolo import lively_yolo, save

NAMES = ["ant", "bee", "cow", "doe"]
NORMALISED = ["--mean", "0.5,0.4,0.3", "--std", "0.2,0.3,0.25"]
PLAIN = ["--mean", 0, "--std", 1]


def _named(*flags, count=4):
    Path("names.txt").write_text("\n".join(NAMES[:count]))
    return [*flags, "--classes", "names.txt"]


def classifying(channels=3, classes=4):
    """Its class depends on where things are in the picture."""
    layers = nn.Conv2d(channels, 8, 4, 4), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(512, classes)
    model = randomised(nn.Sequential(*layers))
    model[-1].weight.data *= 10
    model[-1].bias.data -= model(torch.randn(64, channels, 32, 32) + 0.4).mean(0)  # so that every class occurs
    return model


def segmenting(classes=4):
    layers = nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, classes, 1, bias=False)
    model = randomised(nn.Sequential(*layers))
    model[-1].weight.data = 8 * (model[-1].weight - model[-1].weight.mean(1, keepdim=True))
    return model


def binary():
    return classifying(1, 1)


def _file(build, channels=3):
    torch.manual_seed(0)
    torch.save(build().state_dict(), "m.pth")
    return "m.pth", "--arch", f"{__file__}:{build.__name__}", "--input-shape", f"1x{channels}x32x32"


CROPPED = ["--resize", 37, "--crop", 32, "--interpolation", "bicubic"]
MODELS = {
    "classifier": lambda: _named(*_file(classifying), "--task", "classification", *CROPPED, *NORMALISED),
    "grey binary": lambda: _named(*_file(binary, 1), "--task", "binary", "--resize", "32x32", *PLAIN, count=2),
    "detector": lambda: [save(lively_yolo("Detect"))],
    "segmenter": lambda: _named(*_file(segmenting), "--task", "segmentation", *CROPPED, "--color", "bgr", *NORMALISED),
}


def run_whole(path, picture):
    session = onnxruntime.InferenceSession(path)
    outputs = session.run(None, {"image": np.asarray(Image.open(picture).convert("RGB"))})
    return dict(zip((port.name for port in session.get_outputs()), outputs, strict=True))
