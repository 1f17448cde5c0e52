"""Seeded random graphs: folding never changes the function, and never has to be saved by the final check."""

import random

import numpy as np
import onnx
import pytest
import torch
from folding_cases import FOLDED, KEPT
from support import assert_same_outputs, cli_json, plain_export, randomised, run_onnx
from torch import nn

import modeltool

SHAPE = (2, 4, 4, 4)  # equal sizes, so that a fold along the wrong axis would still fit
LAYERS = [
    lambda: nn.Conv2d(4, 4, 1),
    lambda: nn.Conv2d(4, 4, 3, padding=1, groups=2, bias=False),
    lambda: nn.Conv2d(4, 4, 3, padding=1, padding_mode="replicate"),
    lambda: nn.ConvTranspose2d(4, 4, 3, padding=1, groups=2),
    lambda: nn.Linear(4, 4),
    lambda: nn.MaxPool2d(3, 1, 1),
    lambda: nn.AvgPool2d(3, 1, 1),
    lambda: nn.AvgPool2d(3, 1, 1, count_include_pad=False),
    *[lambda: nn.BatchNorm2d(4)] * 5,
    lambda: nn.BatchNorm2d(4, affine=False),
]
PURE = [
    lambda a, b: a + b,
    lambda a, b: a.tanh(),
    lambda a, b: a.transpose(1, 3),
    lambda a, b: a.flip(1),
    lambda a, b: a.reshape(-1, 2, 2, 16).transpose(1, 2).reshape_as(b),
    lambda a, b: torch.cat([a, b], 1)[:, 2:6],
    lambda a, b: torch.cat([a[:, :, :2], b[:, :, 2:]], 2),
]
IN_PLACE = [
    lambda a, b: a.relu_(),
    lambda a, b: a.add_(b.clone()),
    lambda a, b: (a[:, :2].mul_(2), a)[1],
    lambda a, b: a.detach(),
]


class RandomGraph(nn.Module):
    def __init__(self, seed, functions):
        super().__init__()
        dice, self.layers, self.steps = random.Random(seed), nn.ModuleList(), []
        for count in range(1, dice.randint(6, 14)):
            if dice.random() < 0.3:
                step = dice.choice(functions)
            elif self.layers and dice.random() < 0.05:
                step = dice.randrange(len(self.layers))
            else:
                step = len(self.layers)
                self.layers.append(dice.choice(LAYERS)())
            self.steps.append(
                (step, count - 1 if dice.random() < 0.8 else dice.randrange(count), dice.randrange(count))
            )
        self.second_output = dice.choice([-1, dice.randrange(len(self.steps))])
        randomised(self, seed)
        for layer in self.layers:
            if isinstance(layer, nn.BatchNorm2d) and layer.affine and dice.random() < 0.3:
                layer.weight.data[0] *= -1

    def forward(self, x):
        values = [x * 1]
        for step, first, second in self.steps:
            values.append(step(values[first], values[second]) if callable(step) else self.layers[step](values[first]))
        return values[-1], values[self.second_output] * 1


def assert_planned_rightly(report):
    assert not [one for one in report.kept if "check failed" in one.reason]


@pytest.mark.parametrize("first", range(0, 300, 50))
def test_random_modules(first):
    folds = 0
    for seed in range(first, first + 50):
        model = RandomGraph(seed, PURE + IN_PLACE)
        report = modeltool.absorb_bn(model, input_shape=SHAPE, keep_bn=seed % 5 == 0, keep_affine=seed % 7 == 0)
        assert_planned_rightly(report)
        assert_same_outputs(model, report.model, torch.randn(5, *SHAPE[1:]))
        folds += len(report.folded)
    assert folds > 20


def fold_as_onnx(model, shape, **options):
    x = torch.randn(shape)
    report = modeltool.absorb_bn(plain_export(model, x, **options))
    for want, have in zip(*(run_onnx(path, x, optimise=False) for path in ("plain.onnx", report.output)), strict=True):
        np.testing.assert_allclose(have, want, atol=1e-4 * np.abs(want).max())
    assert_planned_rightly(report)
    assert sum(node.op_type == "BatchNormalization" for node in onnx.load(report.output).graph.node) == len(report.kept)
    return report


def test_random_onnx_graphs():
    graphs = [RandomGraph(seed, PURE) for seed in range(80)]
    exportable = [one for one in graphs if all(getattr(layer, "affine", True) for layer in one.layers)]
    assert sum(len(fold_as_onnx(one, SHAPE).folded) for one in exportable) > 15


@pytest.mark.parametrize(
    "case",
    ["conv1d", "conv3d", "grouped", "transposed groups", "linear", "tokens transposed", "pooled", "concat", "sum",
     "forward conv", "forward linear", "two in a row"],
)  # fmt: skip
def test_onnx_folds(case):
    build, shape, count = FOLDED[case]
    assert len(fold_as_onnx(randomised(build()), shape).folded) == count


@pytest.mark.parametrize("case", ["tokens", "branch", "view", "zero padding"])
def test_onnx_keeps(case):
    build, shape, reason = KEPT[case]
    assert reason in fold_as_onnx(randomised(build()), shape).kept[0].reason


def test_onnx_copies_shared_weights_and_has_its_own_name():
    build, shape, _ = KEPT["shared weights"]
    assert len(fold_as_onnx(randomised(build()), shape).folded) == 1
    assert cli_json("absorb-bn", "plain.absorbed.onnx")["folded"] == []
