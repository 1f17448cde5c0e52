"""Fewer bits, overrides, budgets, plans and analyze."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from graphs import SHAPE, between, conv, initializers, kernels, quantized
from support import NARROW, NET, SAMPLE, cli, cli_json, decibels, plain_export, refused, run_onnx
from torch import nn

import modeltool
from modeltool.exporter.opsets import loads_int2
from modeltool.options.groups import ExportOptions


def deep():
    layers = (part for _ in range(3) for part in (conv(32, 32), nn.ReLU()))
    return between(lambda m, x: m.body(m.wide(x).relu()), 32, wide=conv(8, 32), body=nn.Sequential(*layers))


@pytest.fixture(scope="module")
def fashion(tmp_path_factory):
    return modeltool.export(NARROW, output=tmp_path_factory.mktemp("sample") / "float.onnx").output


def on_sample(fashion, *flags, status=0):
    return cli_json("quantize", fashion, "--calib", SAMPLE / "calib.npz", "-o", "q.onnx", *flags, status=status)


def unseen_fidelity(fashion, path):
    return modeltool.compare(fashion, path, data=SAMPLE / "test.npz").comparisons[0].outputs[0].fidelity_db


@pytest.mark.parametrize("bits", [2, 3, 4, 6])
def test_few_bits_keep_their_range_and_their_integer_kernels(bits):
    report, fidelity = quantized(deep(), bits=bits, floors=False)
    onnx.checker.check_model(report.output, full_check=True)
    narrow = [one for one in initializers(report.output).values() if one.shape == (32, 32, 3, 3)]
    assert len(narrow) == 3
    for one in narrow:
        assert one.dtype.name == (
            "int2" if bits == 2 and loads_int2(ExportOptions()) else "int4" if bits <= 4 else "int8"
        )
        assert -(2 ** (bits - 1)) <= one.astype(int).min() < one.astype(int).max() == 2 ** (bits - 1) - 1
    assert kernels(report.output)["QLinearConv"] == 6
    assert fidelity > 5 * bits
    floats = modeltool.dequantize(report.output).output
    assert {one.dtype.kind for one in initializers(floats).values() if one.ndim == 4} == {"f"}


def test_error_feedback_pays_at_four_bits(fashion):
    fast, default = (on_sample(fashion, "--bits", 4, "--effort", one)["fidelity_db"] for one in ("fast", "default"))
    assert default > fast + 2


def test_sixteen_bit_activations_are_more_faithful():
    # The output is a feature map, since pooling would average the activations' noise away.
    model = nn.Sequential(conv(8, 32), nn.ReLU(), conv(32, 32), nn.ReLU(), conv(32, 8))
    (_, eight), (report, sixteen) = (quantized(model, activation_bits=bits) for bits in (8, 16))
    assert sixteen > eight + 6
    assert {one.dtype.name for one in initializers(report.output).values() if not one.ndim} >= {"uint16"}
    assert report.integer_share == 0 and any("no integer kernel" in one for one in report.warnings)


def test_weights_only_needs_no_data():
    model, x = deep(), torch.randn(4, *SHAPE)
    source = plain_export(model, x)
    report = modeltool.quantize(source, weights_only=True)
    assert decibels(model(x).detach(), run_onnx(report.output, x)[0]) > 38
    assert report.size_bytes < 0.33 * Path(source).stat().st_size
    assert not {"QuantizeLinear", "DequantizeLinear", "Cast"} & set(kernels(report.output))
    assert "quantized already" in refused("quantize", report.output, "--weights-only")


def test_overrides_use_the_filters(fashion):
    report = on_sample(
        fashion,
        "--override",
        "module-type:Conv2d;min-numel:10000=int4",
        "--override",
        "features.0.0=float",
        "--save-plan",
        "p.json",
    )
    plan = json.loads(Path("p.json").read_text())["layers"]
    sizes = {name[:-7]: one.numel() for name, one in modeltool.load(NARROW).named_parameters() if one.ndim == 4}
    assert {name for name in plan if plan[name] == "int4"} == {name for name in sizes if sizes[name] >= 10000} != set()
    assert {"name": "features.0.0", "reason": "an override"} in report["float_layers"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--override", "nothing=int4"], "matches no layer"),
        (["--override", "head=int9"], "Unknown precision"),
        (["--override", "int4"], "Write it as"),
        (["--override", "modul-type:Linear=int4"], "module_type"),
        (["--override", "stem=int8-dynamic"], "cannot be dynamic"),
        (["--dynamic", "--weights-only"], "does not go with"),
        (["--plan", "calib.npy"], "not a plan"),
        (["--target", "fp16", "--bits", 4], "not for --target fp16"),
        (["--format", "pth", "--min-fidelity", 20], "is for ONNX"),
    ],
)
def test_refusals(arrays, flags, message):
    assert message in refused("quantize", "net.pth", "--arch", NET, "--calib", "calib.npy", *flags)


def test_a_fidelity_budget_holds_on_unseen_data_and_its_plan_replays(fashion):
    sizes = []
    for floor in (24, 39):
        report = on_sample(fashion, "--min-fidelity", floor)
        assert floor - 0.5 < unseen_fidelity(fashion, "q.onnx") < floor + 5
        sizes.append(report["size_bytes"])
        cli("quantize", fashion, "--calib", SAMPLE / "calib.npz", "--plan", report["plan"], "-o", "again.onnx")
        x = np.random.default_rng(0).standard_normal((2, 3, 28, 28), np.float32)
        np.testing.assert_array_equal(run_onnx("q.onnx", x)[0], run_onnx("again.onnx", x)[0])
    assert sizes[0] < 0.9 * sizes[1]


def test_a_size_budget_is_used_and_kept(fashion):
    limit = 0.85 * on_sample(fashion)["size_bytes"] / 1e6
    report = on_sample(fashion, "--max-size", limit)
    assert 0.85 * limit < Path("q.onnx").stat().st_size / 1e6 <= limit
    assert set(report["precisions"]) >= {"int4", "int8"}


def test_a_drop_budget_searches_without_the_scored_data(fashion):
    test = np.load(SAMPLE / "test.npz")
    np.savez("wrong.npz", x=255 - test["x"], y=test["y"][::-1])
    report = on_sample(fashion, "--max-drop", 1.5, "--data", SAMPLE / "test.npz")
    assert -report["evaluation"]["baseline"]["difference"] <= 1.5 and "int4" in report["precisions"]
    other = modeltool.quantize(fashion, SAMPLE / "calib.npz", data="wrong.npz", max_drop=1.5, output="other.onnx")
    assert other.plan.read_text() == Path(report["plan"]).read_text()


def test_an_unreachable_budget_exits_1_with_the_nearest_result(fashion):
    report = on_sample(fashion, "--max-size", 0.01, status=1)
    assert report["output"] == "q.rejected.onnx" and not Path("q.onnx").exists()
    assert report["budgets"][0]["value"] == Path("q.rejected.onnx").stat().st_size / 1e6


def test_a_plan_for_another_model_is_refused(arrays):
    Path("p.json").write_text('{"version": 1, "layers": {"other": "int8"}}')
    assert "another model" in refused("quantize", "net.pth", "--arch", NET, "--calib", "calib.npy", "--plan", "p.json")


@pytest.mark.parametrize("planted", [0, 2])
def test_analyze_ranks_a_planted_outlier_first(planted):
    model = deep()
    layer, after = model.body[planted], model.body[planted + 2]
    layer.bias.data[3] = layer.bias.data[3].abs()
    layer.weight.data[3] *= 2000  # the next layer undoes it, so only the range of the tensor between them grows
    layer.bias.data[3] *= 2000
    after.weight.data[:, 3] /= 2000
    report = modeltool.analyze(model, torch.randn(200, *SHAPE))
    worst = report.layers[0]
    assert worst.name == f"body.{planted}" and worst.activations_db < worst.weights_db
    assert sum(one.share for one in report.layers) == pytest.approx(100)


def test_analyze_predicts_the_measured_noise(fashion):
    report = cli_json("analyze", fashion, "--calib", SAMPLE / "calib.npz")
    assert report["predicted_db"] == pytest.approx(report["fidelity_db"], abs=2)
    assert "noise %" in cli("analyze", fashion, "--calib", SAMPLE / "calib.npz", "--calib-limit", 40, "--top", 2).stdout
