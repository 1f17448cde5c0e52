"""The default as a budget: tables, few bits, models on which integers do not pay, and plans that replay."""

import itertools
import json
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from graphs import conv, kernels
from support import Wired, decibels, plain_export, run_onnx
from torch import nn

import modeltool


def replays(source, calib, report):
    again = modeltool.quantize(source, calib, plan=report.plan, output="again.onnx", floors=False)
    return again.output.read_bytes() == report.output.read_bytes()


def table(seed, layers=2):
    """A classifier of features in wildly different units, some far from 0. Gives its file and 1,300 rows."""
    torch.manual_seed(seed)
    units, centres = 10 ** torch.linspace(-3, 3, 12), 8 * torch.randn(12)
    model = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 3))[: 2 * layers - 1]
    model[0].bias.data -= model[0].weight.data @ centres
    model[0].weight.data /= units
    x = (torch.randn(1300, 12) + centres) * units
    return plain_export(model, x[:2]), x


@pytest.mark.parametrize(("seed", "layers"), [(0, 1), (1, 2), (2, 2)])
def test_a_table_in_any_units_keeps_its_outputs_on_integers(seed, layers):
    source, x = table(seed, layers)
    report = modeltool.quantize(source, x[:300])
    wanted, found = (run_onnx(file, x[300:])[0] for file in (source, report.output))
    assert report.passed and len(report.integer_layers) == layers
    assert decibels(wanted - wanted.mean(0), found - wanted.mean(0)) > 28


def test_features_that_hardly_vary_and_hardly_matter_are_not_magnified():
    x = torch.randn(100, 12)
    x[:, :4] *= 1e-3
    report = modeltool.quantize(plain_export(nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 3)), x[:2]), x)
    assert "units of a table" not in [rewrite.name for rewrite in report.rewrites]


def test_a_plan_from_before_a_rewrite_replays_without_it():
    source, x = table(0)
    first = modeltool.quantize(source, x[:100], save_plan="plan.json")
    older = json.loads(first.plan.read_text())
    del older["asked"]
    first.plan.write_text(json.dumps(older))
    again = modeltool.quantize(source, x[:100], plan="plan.json", output="again.onnx", floors=False)
    assert ["units of a table" in [one.name for one in report.rewrites] for report in (first, again)] == [True, False]


def mlp(*widths):
    layers = [part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    for layer in layers[::2]:
        nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(*layers[:-1])


def test_few_bits_stay_where_they_do_no_harm():
    """Of two branches at 4 bits, only the smaller one matters to the output."""
    ends = {"first": nn.Linear(16, 64), "last": nn.Linear(64, 40)}
    branches = {"large": mlp(64, 256, 64), "small": mlp(64, 48, 64)}
    model = Wired(lambda m, x: m.last(0.02 * m.large(h := m.first(x)) + m.small(h)), **ends, **branches)
    source, x = plain_export(model, torch.randn(2, 16)), torch.randn(200, 16)
    report = modeltool.quantize(source, x, bits=4, effort="fast")
    layers = json.loads(report.plan.read_text())["layers"]
    assert report.passed and "became int8" in report.repairs[0].action and replays(source, x, report)
    assert all(precision.startswith("int4") == ("large" in name) for name, precision in layers.items())


def test_a_model_that_few_bits_do_not_suit_is_rejected_as_it_was_asked_for():
    source, x = plain_export(mlp(16, 64, 64, 64, 64, 40), torch.randn(2, 16)), torch.randn(200, 16)
    report = modeltool.quantize(source, x, bits=3, effort="fast")
    plain = modeltool.quantize(source, x, bits=3, effort="fast", floors=False, output="asked.onnx")
    assert not report.passed and not report.repairs and report.output.read_bytes() == plain.output.read_bytes()
    assert any("--max-drop" in (verdict.advice or "") for verdict in report.budgets)


@pytest.mark.parametrize("asked", [{"dynamic": True}, {"weights_only": True}, {"override": ["*2*=float"]}, {}])
def test_a_search_replays_whatever_shaped_its_first_plan(asked):
    source, x = plain_export(mlp(16, 64, 64, 64, 40), torch.randn(2, 16)), torch.randn(100, 16)
    report = modeltool.quantize(source, x, min_fidelity=33, **asked)
    assert report.passed and replays(source, x, report)


def test_a_plan_may_be_edited_to_need_what_its_search_did_not():
    source, x = plain_export(mlp(16, 64, 64, 40), torch.randn(2, 16)), torch.randn(100, 16)
    report = modeltool.quantize(source, x, weights_only=True, min_fidelity=20)
    plan = json.loads(report.plan.read_text())
    report.plan.write_text(json.dumps(plan | {"layers": dict.fromkeys(plan["layers"], "int8")}))
    again = modeltool.quantize(source, x, plan=report.plan, output="again.onnx")
    assert len(again.integer_layers) == 3 and again.fidelity_db > 25


def gated(width):
    """Gates between 1×1 convolutions. In a narrow model, they take longer on integers than the products save."""
    layers = [part for _ in range(3) for part in (nn.Conv2d(width, width, 1, bias=False), nn.SiLU())]
    side = 96 if width < 64 else 12
    x = torch.randn(12, width, side, side)
    return plain_export(nn.Sequential(*layers, nn.Conv2d(width, 4, 1, bias=False)), x[:2]), x


@pytest.mark.parametrize(
    ("width", "options", "pays"),
    [(256, {}, True), (32, {}, False), (32, {"target": "arm"}, True), (32, {"floors": False}, True)],
)
def test_the_cost_model_leaves_integers_where_they_do_not_pay(width, options, pays):
    source, x = gated(width)
    report = modeltool.quantize(source, x, effort="fast", **options)
    assert report.passed and bool(report.integer_layers) == pays
    assert pays or ("an estimated 0." in report.repairs[0].action and replays(source, x, report))


@pytest.mark.parametrize(("depth", "pays"), [(4, True), (40, False)])
def test_a_deep_and_narrow_model_computes_in_float_with_a_fast_softmax(depth, pays):
    blocks = (Wired(lambda m, x: x + m.a(x), a=nn.Sequential(conv(size=1), nn.SiLU())) for _ in range(depth))
    model, x = nn.Sequential(*blocks, conv(), nn.ReLU(), conv(), nn.Softmax(1)), torch.randn(24, 8, 8, 8)
    for block in model[:depth]:
        block.a[0].weight.data /= depth
    report = modeltool.quantize(plain_export(model, x[:2]), x, effort="fast")
    assert bool(report.integer_layers) == pays and "Softmax" not in kernels(report.output)
    assert pays or "the first plan would run at" in report.repairs[0].action
    assert decibels(model(x).detach(), run_onnx(report.output, x)[0]) > 25


def test_no_clock_steers_the_default(monkeypatch):
    source, x = gated(256)
    usual = modeltool.quantize(source, x, effort="fast").output.read_bytes()
    random, now = np.random.default_rng(0), [0.0]

    def erratic():
        now[0] += random.lognormal(-4, 2)
        return now[0]

    monkeypatch.setattr(time, "perf_counter", erratic)
    assert Path(modeltool.quantize(source, x, effort="fast", output="busy.onnx").output).read_bytes() == usual
