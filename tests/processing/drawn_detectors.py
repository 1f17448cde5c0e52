"""Drawn detectors, as ONNX files from the user's own script. `drawn` has the rules."""

import functools
from dataclasses import dataclass
from pathlib import Path

import application
import numpy as np
import torch
from drawn import COMMANDS, NORMALISATIONS, picture_of, run_command, standardise
from PIL import Image
from support import plain_export
from torch import nn

import modeltool

OUTPUT_NAMES = {
    "yolov5": [("output",)],
    "yolov8": [("output0",)],
    "ssd": [("scores", "boxes"), ("first", "second")],
    "detr": [("logits", "pred_boxes")],
}
_SIDE, _STRIDES, _SAMPLES, _TRIED = 64, (8, 16, 32), 48, 3
_SURELY_FOUND = 0.7


@dataclass(frozen=True)
class Draw:
    seed: int
    layout: str
    names: tuple[str, ...]
    classes: int
    is_in_shares: bool  # of the picture, or else in pixels
    normalisation: tuple[tuple[float, ...], tuple[float, ...]]
    command: str
    flag: str | None
    states_normalisation: bool

    @property
    def is_all_stated(self):
        return self.flag == "decode" and self.states_normalisation


def draw(seed):
    random = np.random.default_rng(seed)

    def one_of(choices):
        return list(choices)[random.integers(len(choices))]

    layout = one_of(OUTPUT_NAMES)
    is_yolo = layout.startswith("yolo")
    # A file with YOLO's grids is assumed to take 0..1, as those libraries do. Only 0..255 shows in its weights.
    usual = (NORMALISATIONS[0], NORMALISATIONS[0], NORMALISATIONS[3]) if is_yolo else NORMALISATIONS
    return Draw(
        seed=seed,
        layout=layout,
        names=one_of(OUTPUT_NAMES[layout]),
        classes=one_of((1, 2, 3, 5, 12)),
        is_in_shares=layout == "detr" or one_of((False, not is_yolo, True)),
        normalisation=one_of(usual),
        command=one_of([command for command in COMMANDS if command != "export"]),
        flag=one_of(("decode", "task", None)),
        states_normalisation=one_of((True, True, False)),
    )


class Net(nn.Module):
    """It has a box around each cell of three grids, and few of them score."""

    def __init__(self, case, inputs):
        super().__init__()
        self.case, self.first, self.last = case, nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 5 + case.classes, 1)
        self.requires_grad_(False).eval()
        standardise(self.first, inputs, 1, 0)
        standardise(self.last, self._cells(inputs), 1, 0)
        grids = [(stride, range(stride // 2, _SIDE, stride)) for stride in _STRIDES]
        self.anchors = torch.tensor([(x, y, stride, stride) for stride, line in grids for y in line for x in line])

    def _cells(self, inputs):
        features = self.first(inputs).relu()
        return torch.cat([nn.functional.avg_pool2d(features, stride).flatten(2) for stride in _STRIDES], 2)[..., None]

    def parts(self, inputs):
        """For each cell: its box's centre and size in pixels, and the logits of an object and of each class."""
        rows = self.last(self._cells(inputs))[..., 0].transpose(1, 2)
        return self.anchors + 2 * rows[..., :4].sigmoid() - 1, 3 * rows[..., 4:5] - 4, 3 * rows[..., 5:]

    def chances(self, objectness, classes):
        if self.case.layout == "yolov5":
            return objectness.sigmoid() * (classes + 2).sigmoid()
        if self.case.layout == "yolov8":
            return (classes - 6).sigmoid()
        return torch.cat([classes, 6 + 0 * objectness], 2).softmax(2)[..., :-1]

    def forward(self, inputs):
        boxes, objectness, classes = self.parts(inputs)
        boxes = boxes / _SIDE if self.case.is_in_shares else boxes
        if self.case.layout == "yolov5":
            rows = torch.cat([boxes, objectness.sigmoid(), (classes + 2).sigmoid()], 2)
            return torch.cat([rows] * 3, 1)
        if self.case.layout == "yolov8":
            return torch.cat([boxes, self.chances(objectness, classes)], 2).transpose(1, 2)
        if self.case.layout == "ssd":
            return torch.cat([6 + 0 * objectness, classes], 2).softmax(2), _corners(boxes)
        return torch.cat([classes, 6 + 0 * objectness], 2), boxes


def _corners(boxes):
    return torch.cat([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)


def _prepared(case, pictures):
    mean, std = case.normalisation
    resized = np.stack([picture.resize((_SIDE, _SIDE), Image.BILINEAR) for picture in pictures])
    return torch.tensor((resized / 255 - mean) / std).float().permute(0, 3, 1, 2).contiguous()


def outcome(case):
    torch.manual_seed(case.seed)
    random = np.random.default_rng([case.seed, 1])
    pictures = [picture_of(random, (_SIDE, _SIDE)) for _ in range(_SAMPLES)]
    net = Net(case, inputs := _prepared(case, pictures))
    tried = [Path(f"tried-{at}.png") for at in range(_TRIED)]
    for path in tried:
        picture_of(random, tuple(random.integers(70, 120, 2).tolist())).save(path)
    options = {"decode": {"decode": case.layout}, "task": {"task": "detection"}, None: {}}[case.flag]
    if case.states_normalisation:
        options["mean"], options["std"] = case.normalisation
    source = plain_export(net, inputs[:1], output_names=list(case.names))
    checks = functools.partial(_check_predictions, net), functools.partial(_check_file, net, tried)
    return run_command(case, source, np.stack(pictures), tried, options, *checks)


def _check_file(net, tried, path, tolerance):
    description = application.description_of(path)
    if description["before"] is None:
        inputs = _prepared(net.case, [Image.open(tried[0])])
        is_turned = description["inputs"][0]["layout"] == "NHWC"
        _check_values(
            net, inputs, application.run(path, inputs.permute(0, 2, 3, 1) if is_turned else inputs), tolerance
        )
        return "raw"
    for picture in tried if description["heads"][0]["after"] is not None else ():
        _check_boxes(net, Image.open(picture), application.answer(path, picture), tolerance)
    return _check_predictions(net, modeltool.predict(path, tried), tolerance)


def _check_predictions(net, report, tolerance):
    for found in report.predictions:
        assert found.error is None, found.error
        picture = Image.open(found.input)
        if found.labels is None:
            assert net.case.flag != "decode"
            _check_values(net, _prepared(net.case, [picture]), found.outputs, tolerance)
        else:
            _check_boxes(net, picture, vars(found), tolerance)
    return "raw" if report.predictions[0].labels is None else "decoded"


def _check_values(net, inputs, found, tolerance):
    outputs = net(inputs)
    for name, wanted in zip(net.case.names, outputs if isinstance(outputs, tuple) else [outputs], strict=True):
        if not isinstance(found[name], dict):  # of a large output, predict gives only the shape
            assert np.abs(np.array(found[name]) - wanted.numpy()).mean() < tolerance * wanted.std(), f"{name}: values"


def _check_boxes(net, picture, found, tolerance):
    """Each box that is found is some cell's, with its class and its score, and the best cell is among them."""
    boxes, *logits = net.parts(_prepared(net.case, [picture]))
    chances, size = net.chances(*logits)[0].numpy(), np.tile(picture.size, 2)
    boxes = (_corners(boxes)[0].numpy() * size / _SIDE).clip(0, size)
    assert found["boxes"] is not None, "a detector is taken for something else"
    for box, label, score in zip(found["boxes"], found["labels"], found["scores"], strict=True):
        errors = np.abs(boxes - box).max(1)
        assert errors.min() < 1 + 20 * tolerance, "a box"
        own = label - 1 if net.case.layout == "ssd" else label
        assert own >= 0 and abs(chances[errors.argmin(), own] - score) < 0.02 + 3 * tolerance, "a score"
    assert chances.max() < _SURELY_FOUND or len(found["boxes"]), "the best box is lost"
