"""Small models, data and commands drawn from a seed, and whether what is published answers as the original does.

The reference is the torch module itself, behind the preparation that it was built for. Work in an empty folder.
"""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

import application
import numpy as np
import torch
from PIL import Image
from support import plain_export
from torch import nn

import modeltool

NORMALISATIONS = [
    ((0.0,), (1.0,)),
    ((0.5,), (0.5,)),
    ((0.5,), (0.25,)),
    ((0.0,), (1 / 255,)),
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
]
# For each kind of head: its --task, and its possible numbers of columns or maps.
KINDS = {
    "classes": ("classification", (2, 3, 4, 5, 6, 7, 10, 21)),
    "yes or no": ("binary", (1,)),
    "labels": ("multilabel", (2, 3, 5, 6, 7)),
    "numbers": ("regression", (1, 1, 2, 4, 6, 7)),
    "mask": ("segmentation", (1, 2, 3, 8)),
    "depth": ("regression", (1,)),
}
DATA_FORMS = ("none", "pictures", "bytes", "floats")
COMMANDS = {
    "predict": {},
    "export": {"output": "out.onnx"},
    "export, end to end": {"output": "out.onnx", "end_to_end": True},
    "export, LiteRT": {"output": "out.tflite"},
    "quantize": {"output": "out.onnx"},
    "quantize, end to end": {"output": "out.onnx", "end_to_end": True},
    "quantize, uint8 input": {"output": "out.onnx", "uint8_input": True},
    "quantize, LiteRT": {"output": "out.tflite", "target": "litert"},
}
OUTCOMES = ("decoded", "assumed", "raw", "refused", "rejected")
_SAMPLES, _TRIED = 64, 4


@dataclass(frozen=True)
class Head:
    name: str
    kind: str
    width: int
    is_activated: bool  # it ends in its softmax or sigmoid

    @property
    def is_map(self):
        return self.kind in ("mask", "depth")

    def chances(self, values):
        is_softmax = self.kind in ("classes", "mask") and self.width > 1
        return values.softmax(1) if is_softmax else values.sigmoid()


@dataclass(frozen=True)
class Draw:
    seed: int
    heads: tuple[Head, ...]
    channels: int
    size: tuple[int, int]
    is_channels_last: bool
    has_batch_norm: bool
    normalisation: tuple[tuple[float, ...], tuple[float, ...]]
    is_checkpoint: bool  # or else an ONNX file from the user's own script
    command: str
    data_form: str
    has_labels: bool
    states_task: bool
    states_normalisation: bool
    names_classes: bool

    @property
    def is_all_stated(self):
        return self.states_task and self.states_normalisation


def draw(seed):
    random = np.random.default_rng(seed)

    def one_of(choices):
        return list(choices)[random.integers(len(choices))]

    def chance(share):
        return bool(random.random() < share)

    heads = []
    for name in ("first", "second", "third")[: one_of((1, 1, 1, 2, 2, 3))]:
        kind = one_of(KINDS)
        heads.append(Head(name, kind, one_of(KINDS[kind][1]), kind != "numbers" and chance(0.4)))
    command, channels = one_of(COMMANDS), one_of((1, 3, 3))
    forms = DATA_FORMS[1:] if command.startswith("quantize") else DATA_FORMS
    form = one_of(forms[:2] if command == "quantize, uint8 input" else forms)
    has_labels = form in ("bytes", "floats") and command != "predict" and chance(0.6)
    states_task, main = chance(0.45), heads[0]
    has_classes = main.kind in ("classes", "labels")
    if has_classes and not main.is_activated and chance(0.3):
        heads[0] = replace(main, name="logits")
    has_no_twin = all(max(head.width, 2) != main.width for head in heads[1:])
    return Draw(
        seed=seed,
        heads=tuple(heads),
        channels=channels,
        size=one_of(((8, 8), (16, 16), (12, 16), (16, 8))),
        is_channels_last=chance(0.3),
        has_batch_norm=chance(0.5),
        normalisation=one_of(NORMALISATIONS if channels == 3 else NORMALISATIONS[:-1]),
        is_checkpoint=command == "export" or chance(0.5),
        command=command,
        data_form=form,
        has_labels=has_labels,
        states_task=states_task,
        states_normalisation=chance(0.6),
        names_classes=has_classes and has_no_twin and chance(0.4),
    )


class Net(nn.Module):
    def __init__(self, case, inputs):
        """Scaled on these inputs, so that each layer and each column varies as a trained one would."""
        super().__init__()
        self.case = case
        convolution, norm = nn.Conv2d(case.channels, 8, 3, padding=1), nn.BatchNorm2d(8, momentum=None)
        self.body = nn.Sequential(convolution, norm if case.has_batch_norm else nn.Identity(), nn.ReLU())
        self.heads = nn.ModuleList(
            nn.Conv2d(8, head.width, 1) if head.is_map else nn.Linear(32, head.width) for head in case.heads
        )
        self.requires_grad_(False)
        standardise(convolution, self._planes(inputs), 1, 0)
        features = self.body(self._planes(inputs))
        for head, layer in zip(case.heads, self.heads, strict=True):
            spread, centre = (10, 40) if head.kind in ("numbers", "depth") and not head.is_activated else (1.5, 0)
            standardise(layer, features if head.is_map else _pooled(features), spread, centre)
        self.eval()

    def _planes(self, inputs):
        return inputs.permute(0, 3, 1, 2) if self.case.is_channels_last else inputs

    def raw(self, inputs):
        """Each head's values before any activation, with the channels first."""
        features, heads = self.body(self._planes(inputs)), zip(self.case.heads, self.heads, strict=True)
        return {head: layer(features if head.is_map else _pooled(features)) for head, layer in heads}

    def forward(self, inputs):
        outputs = {}
        for head, values in self.raw(inputs).items():
            values = head.chances(values) if head.is_activated else values
            outputs[head.name] = values.permute(0, 2, 3, 1) if head.is_map and self.case.is_channels_last else values
        return outputs


def _pooled(features):
    return nn.functional.avg_pool2d(features, [int(side) // 2 for side in features.shape[2:]]).flatten(1)


def standardise(layer, inputs, spread, centre):
    spreads, means = torch.std_mean(layer(inputs).transpose(0, 1).flatten(1), 1)
    layer.weight *= (spread / spreads).reshape(-1, *[1] * (layer.weight.ndim - 1))
    layer.bias.copy_((layer.bias - means) * spread / spreads + centre)


def picture_of(random, size):
    return Image.fromarray(random.integers(0, 256, (3, 3, 3), np.uint8)).resize(size[::-1])


def _prepared(case, pictures):
    """The model's inputs, as its training would have made them."""
    resized = [
        p.convert("L" if case.channels == 1 else "RGB").resize(case.size[::-1], Image.BILINEAR) for p in pictures
    ]
    mean, std = case.normalisation
    values = torch.tensor((np.reshape(resized, (len(resized), *case.size, -1)) / 255 - mean) / std).float()
    return values if case.is_channels_last else values.permute(0, 3, 1, 2).contiguous()


def _decisions(head, values):
    if head.kind in ("numbers", "depth"):
        return head.chances(values) if head.is_activated else values
    if head.kind in ("classes", "mask") and head.width > 1:
        return values.argmax(1)
    return (values[:, 0] > 0).long() if head.kind == "mask" else (values > 0).float()


def _data(case, net, pictures):
    if case.data_form == "pictures":
        Path("pictures").mkdir()
        for at, picture in enumerate(pictures):
            picture.save(f"pictures/{at}.png")
        return "pictures"
    inputs = _prepared(case, pictures)
    arrays = {"x": inputs.numpy() if case.data_form == "floats" else np.stack(pictures)}
    if case.has_labels:
        main = case.heads[0]
        labels = _decisions(main, net.raw(inputs)[main]).numpy()
        arrays["y"] = labels[:, 0] if main.kind == "depth" else labels
    np.savez("data.npz", **arrays)
    return None if case.data_form == "none" else "data.npz"


def _options(case, inputs):
    options = {"input_shape": "x".join(map(str, (1, *inputs.shape[1:])))} if case.is_checkpoint else {}
    if case.states_task:
        options["task"] = KINDS[case.heads[0].kind][0]
    if case.states_normalisation:
        options["mean"], options["std"] = case.normalisation
    if case.names_classes:
        Path("names.txt").write_text("\n".join(f"kind {at}" for at in range(case.heads[0].width)))
        options["classes"] = "names.txt"
    return options


def outcome(case, **overrides):
    """One of `OUTCOMES`. A wrong answer raises an AssertionError."""
    torch.manual_seed(case.seed)
    random = np.random.default_rng([case.seed, 1])
    pictures = [picture_of(random, case.size) for _ in range(_SAMPLES)]
    net = Net(case, inputs := _prepared(case, pictures))
    tried = [Path(f"tried-{at}.png") for at in range(_TRIED)]
    for path in tried:
        picture_of(random, tuple(random.integers(20, 40, 2).tolist())).save(path)
    names = [head.name for head in case.heads]
    source = net if case.is_checkpoint else plain_export(net, inputs[:1], output_names=names)
    options, data = _options(case, inputs) | overrides, _data(case, net, pictures)
    checks = (
        functools.partial(_check_predictions, case, net),
        functools.partial(_check_file, case, net, tried),
    )
    return run_command(case, source, data, tried, options, *checks)


def run_command(case, source, data, tried, options, check_predictions, check_file):
    """Run the case's command. Each check takes its result and a tolerance, and gives the outcome."""
    options = COMMANDS[case.command] | options
    try:
        if case.command == "predict":
            return check_predictions(modeltool.predict(source, tried, **options), 0.01)
        if case.command.startswith("export"):
            report = modeltool.export(source, data=data, exporter="torchscript", **options)
        else:
            report = modeltool.quantize(source, data, exporter="torchscript", effort="fast", **options)
    except modeltool.InputError as error:
        assert not case.is_all_stated, f"refused with everything stated: {error}"
        assert "--" in str(error), f"the refusal names no flag: {error}"
        return "refused"
    if not report.passed:
        assert case.command.startswith("quantize"), "a float file is rejected"
        return "rejected"
    return check_file(report.output, 0.02 if case.command.startswith("export") else 0.06)


def _check_file(case, net, tried, path, tolerance):
    description = application.description_of(path)
    (given,), layouts = description["inputs"], {port["name"]: port["layout"] for port in description["outputs"]}
    if description["before"] is None:  # the application must know the preparation itself, but not the layout
        assert not case.states_normalisation
        for inputs in _prepared(case, list(map(Image.open, tried))).split(1):
            planes = net._planes(inputs).numpy()
            found = application.run(path, planes.transpose(0, 2, 3, 1) if given["layout"] == "NHWC" else planes)
            for head, values in net.raw(inputs).items():
                _check_values(case, head, values, found[head.name], layouts[head.name], tolerance)
        return "raw"
    is_assumed = description["sources"]["task"] == "assumed"
    for picture in tried:
        found = application.answers(path, picture)
        for head, values in net.raw(_prepared(case, [Image.open(picture)])).items():
            if "values" in found[head.name]:
                _check_values(case, head, values, found[head.name]["values"], layouts[head.name], tolerance)
            else:
                head = _as_assumed(case, head) if is_assumed else head
                _check_answer(case, head, values, found[head.name], Image.open(picture).size[::-1], tolerance)
    _check_predictions(case, net, modeltool.predict(path, tried), tolerance)
    is_decoded = description["heads"][0]["kind"] is not None
    assert is_decoded or not case.states_task
    if not is_decoded:
        return "raw"
    return "assumed" if is_assumed else "decoded"


def _as_assumed(case, head):
    """Where nothing tells several labels from one class, a softmax is assumed. It keeps the labels' order."""
    can_be_told = case.states_task or case.has_labels or head.is_activated
    return head if can_be_told or head is not case.heads[0] or head.kind != "labels" else replace(head, kind="classes")


def _check_predictions(case, net, report, tolerance):
    is_assumed = any(f"'{case.heads[0].name}' is assumed to hold" in text for text in report.warnings)
    for found in report.predictions:
        assert found.error is None, found.error
        picture = Image.open(found.input)
        for head, values in net.raw(_prepared(case, [picture])).items():
            if head.name in (found.outputs or {}):
                layout = "NHWC" if case.is_channels_last else "NCHW"
                _check_values(case, head, values, np.array([found.outputs[head.name]]), layout, tolerance)
            answer = (found.heads or {}).get(head.name) if len(case.heads) > 1 else found
            if answer is not None and answer.labels is not None:
                head = _as_assumed(case, head) if is_assumed else head
                _check_answer(case, head, values, vars(answer), picture.size[::-1], tolerance)
            else:
                assert head.name in found.outputs, f"{head.name} is missing"
    if report.predictions[0].labels is None:
        return "raw"
    return "assumed" if is_assumed else "decoded"


def _check_values(case, head, values, found, layout, tolerance):
    wanted = (head.chances(values) if head.is_activated else values).numpy()
    if head.is_map:
        assert layout is not None, f"{head.name} has no layout"
        found = found.transpose(0, 3, 1, 2) if layout == "NHWC" else found
    span = 1 if head.is_activated else 40 if head.kind in ("numbers", "depth") else 6  # four standard deviations
    assert found.shape == wanted.shape and np.abs(found - wanted).mean() < tolerance * span, f"{head.name}: values"


def _check_answer(case, head, values, found, size, tolerance):
    assert head.kind not in ("numbers", "depth"), f"{head.name}: {head.kind} taken for decisions"
    if head.kind == "mask":
        maps = nn.functional.interpolate(head.chances(values) if head.is_activated else values, size, mode="bilinear")
        wanted = _decisions(head, maps - 0.5 * head.is_activated)[0].numpy()
        if found.get("mask") is not None:
            assert np.mean(found["mask"] != wanted) < 3 * tolerance, f"{head.name}: mask"
        else:
            shares = np.bincount(wanted.ravel(), minlength=max(2, head.width)) / wanted.size
            assert np.abs(shares[found["labels"]] - found["shares"]).max() < 3 * tolerance, f"{head.name}: shares"
        return
    chances = head.chances(values)[0].numpy()
    chances = np.append(1 - chances, chances) if head.width == 1 else chances
    assert len(found["labels"]) == min(5, len(chances)), f"{head.name}: count"
    assert np.abs(chances[found["labels"]] - found["scores"]).max() < 2 * tolerance, f"{head.name}: scores"
    assert np.abs(np.sort(chances)[::-1][:5] - found["scores"]).max() < 2 * tolerance, f"{head.name}: order"
    if case.names_classes and head is case.heads[0]:
        assert list(found["names"]) == [f"kind {label}" for label in found["labels"]], f"{head.name}: names"
