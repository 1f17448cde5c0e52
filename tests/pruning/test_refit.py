"""The refit against least squares, and against only cutting."""

from pathlib import Path

import numpy as np
import pytest
import torch
from couplings import graph_of, opened
from support import decibels, plain_export, run_onnx
from torch import nn

from modeltool.pruning.refit import refitted


def alike(outputs):
    return [torch.ones_like(output) for output in outputs]


def cut_and_refitted(graph, gone, x):
    cut, batches = graph.changed({}, gone), [{"in0": part.numpy()} for part in x.split(64)]
    for name, side in (("cut", cut), ("refitted", refitted(cut, graph, batches, alike, torch.Generator()))):
        side.model.save(Path(f"{name}.onnx"))


def test_a_dense_layer_gets_the_least_squares_solution():
    model, x = nn.Sequential(nn.Linear(6, 24), nn.ReLU(), nn.Linear(24, 3)), torch.randn(4096, 6)
    graph = opened(plain_export(model, x[:2]), (6,))
    cut_and_refitted(graph, graph.coupling.groups[0].units[10:], x)
    kept, wanted = np.c_[model[:2](x).detach()[:, :10], np.ones(len(x))], model(x).detach().numpy()
    assert decibels(kept @ np.linalg.lstsq(kept, wanted)[0], run_onnx("refitted.onnx", x)[0]) > 40


@pytest.mark.parametrize("name", ["residual", "split", "depthwise", "grouped", "fused heads", "torch's encoder"])
def test_the_refit_beats_only_cutting_on_new_samples(name):
    graph, model, shape = graph_of(name)
    gone = np.concatenate([group.units[::4] for group in graph.coupling.groups])
    cut_and_refitted(graph, gone, torch.randn(1024, *shape))
    x = torch.randn(64, *shape)
    cut, better = (decibels(model(x).detach(), run_onnx(f"{side}.onnx", x)[0]) for side in ("cut", "refitted"))
    assert better > cut + 1


def test_a_layer_that_no_output_depends_on_keeps_its_weights():
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 3), nn.Hardsigmoid(), nn.Conv2d(8, 2, 1))
    nn.init.constant_(model[2].bias, 50)
    x = torch.randn(64, 3, 8, 8)
    graph = opened(plain_export(model, x[:2]), (3, 8, 8))
    cut_and_refitted(graph, graph.coupling.groups[0].units[8:], x)
    assert decibels(model(x).detach(), run_onnx("refitted.onnx", x)[0]) > 60
