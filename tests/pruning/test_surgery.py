"""Removing channels that are dead leaves the function as it was."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from couplings import BLOCKS, cnn, graph_of, opened
from graphs import conv
from support import Wired, decibels, plain_export, run_onnx

import modeltool
from modeltool.backends.costs import FloatRates
from modeltool.pruning import proof
from modeltool.pruning.prices import Prices

OF_TRANSFORMERS = ("fused heads", "rotary heads", "gated neurons", "torch's encoder")
WITH_A_BRANCH = ("residual", "concat", "split", "slices", "squeeze and excite", *OF_TRANSFORMERS)


def saved(graph, path):
    graph.model.save(Path(path))
    onnx.checker.check_model(path, full_check=True)
    return path


def assert_dead_units_can_go(graph, shape, random):
    """Kill a random share of each group, and cut it out. Twice, so that a graph that was cut is cut again."""
    for _ in range(2):
        groups = graph.coupling.groups
        gone = [random.choice(one.units, random.integers(1, len(one.units) // 2 + 1), False) for one in groups]
        gone = np.concatenate([np.zeros(0, int), *gone])
        dead = proof.silenced(graph, gone)
        graph = dead.changed({}, gone)
        for count in (2,) if graph.fixed_batch else (1, 3):
            x = torch.randn(count, *shape)
            wanted, found = (run_onnx(saved(side, f"{at}.onnx"), x)[0] for at, side in enumerate((dead, graph)))
            with np.errstate(divide="ignore"):
                assert decibels(wanted, found) > 90
        assert not groups or graph.model.weight_bytes < dead.model.weight_bytes


@pytest.mark.parametrize("free_batch", [True, False])
@pytest.mark.parametrize("name", BLOCKS)
def test_removing_dead_units_leaves_the_function(name, free_batch):
    graph, model, shape = graph_of(name, free_batch=free_batch)
    assert len(graph.layers) - len(graph.coupling.reasons) == BLOCKS[name][1], graph.coupling.reasons
    x = torch.randn(2, *shape)
    with np.errstate(divide="ignore"):
        assert decibels(model(x).detach(), run_onnx(saved(graph, "whole.onnx"), x)[0]) > 90
    assert_dead_units_can_go(graph, shape, np.random.default_rng(free_batch))


@pytest.mark.parametrize("name", ["split", "shuffle", "fused heads", "rotary heads", "torch's encoder"])
def test_the_same_holds_for_the_default_exporters_graphs(name):
    model, shape = BLOCKS[name][0]()
    graph = opened(modeltool.export(model, output="m.onnx", input_shape=(1, *shape)).output, shape)
    assert len(graph.layers) - len(graph.coupling.reasons) == BLOCKS[name][1], graph.coupling.reasons
    assert_dead_units_can_go(graph, shape, np.random.default_rng(0))


@pytest.mark.parametrize("free_batch", [True, False])
@pytest.mark.parametrize("name", BLOCKS)
def test_a_dead_branch_goes_with_its_operators(name, free_batch):
    graph, _, shape = graph_of(name, free_batch=free_batch)
    assert bool(graph.branches) == (name in WITH_A_BRANCH)
    for groups in [*([group] for group in graph.branches), list(graph.branches)] if graph.branches else ():
        gone = np.concatenate([group.units for group in groups])
        dead = proof.silenced(graph, gone)
        cut, x = dead.changed({}, gone), torch.randn(2, *shape)
        wanted, found = (run_onnx(saved(side, f"{at}.onnx"), x)[0] for at, side in enumerate((dead, cut)))
        with np.errstate(divide="ignore"):
            assert decibels(wanted, found) > 90 and len(cut.model.graph) < len(graph.model.graph)
        widths = tuple(0 if group in groups else len(group.units) for group in graph.coupling.groups)
        before, after = Prices(graph, FloatRates()), Prices(cut, FloatRates())
        assert 0.6 * after.time() < before.time(widths) < 1.05 * after.time() < 1.05 * before.time()


def test_a_model_that_is_one_branch_keeps_it():
    model = Wired(lambda m, x: x + m.b(m.a(x).relu()), a=conv(3, 16), b=conv(16, 3)).eval()
    graph = opened(plain_export(model, torch.randn(2, 3, 8, 8)), (3, 8, 8))
    assert graph.coupling.groups and not graph.branches


def test_heads_go_whole():
    graph, *_ = graph_of("fused heads")
    (group,) = graph.coupling.groups
    assert (len(group.units), group.unit_width) == (4, 16)


def test_each_layer_that_keeps_its_width_has_a_reason():
    reasons = " ".join(graph_of("softmax over channels")[0].coupling.reasons.values())
    assert "a Softmax needs all of its channels" in reasons and "outputs of the model" in reasons


def test_a_group_whose_sizes_cannot_be_edited_keeps_its_width():
    def scaled_by_its_width(m, x):
        return x * torch._shape_as_tensor(x).prod() / 1000

    model, shape = cnn(scaled_by_its_width)
    graph = opened(plain_export(model, torch.randn(2, *shape)), shape)
    proved = proof.proved(graph)
    assert (len(graph.coupling.groups), len(proved.coupling.groups)) == (2, 1)
    assert any("cannot edit" in reason for reason in proved.coupling.reasons.values())
