"""--tune, with timings that the tests decide, and time by operator."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from graphs import kernels
from support import cli_json, decibels, plain_export, refused, run_onnx
from test_rewrites import ghost

from modeltool.quantization.search import tuning


@pytest.fixture
def source():
    model, x = ghost()
    np.save("x.npy", x)
    return plain_export(model, x[:2])


def tuned(source, monkeypatch, speeds):
    """Tune as if the forms had these speeds over float, in the order in which they are timed. The last one repeats."""
    speeds = list(speeds)

    def interleaved(calls, *_):
        assert all(call() for call in calls)
        return np.tile([speeds.pop(0) if len(speeds) > 1 else speeds[0], 1], (9, 1))

    monkeypatch.setattr(tuning, "interleaved", interleaved)
    monkeypatch.setattr(tuning, "_ends", lambda layers: [tuple(layers[:1])])
    report = cli_json("quantize", source, "--calib", "x.npy", "--tune", "-o", "q.onnx")
    again = cli_json("quantize", source, "--calib", "x.npy", "--plan", report["plan"], "-o", "again.onnx")
    assert Path(again["output"]).read_bytes() == Path("q.onnx").read_bytes()
    x = torch.randn(4, 8, 12, 12)
    assert decibels(run_onnx(source, x)[0], run_onnx("q.onnx", x)[0]) > 25
    return report, json.loads(Path(report["plan"]).read_text())["tuning"]


def test_a_gain_within_the_noise_leaves_the_default(source, monkeypatch):
    tuned(source, monkeypatch, [1.5, 1.52])
    cli_json("quantize", source, "--calib", "x.npy", "-o", "default.onnx")
    assert Path("default.onnx").read_bytes() == Path("q.onnx").read_bytes()


def test_faster_forms_are_kept_recorded_and_replayed(source, monkeypatch):
    report, choice = tuned(source, monkeypatch, [1.5, 1.7, 1.6, 1.9])
    assert choice["without"] == ["padded channels"] and choice["in_float"] == ["/first/Conv"]
    assert "padded channels" not in [one["name"] for one in report["rewrites"]]
    assert "timed" in next(one["reason"] for one in report["float_layers"] if one["name"] == "/first/Conv")


def test_a_gain_that_another_has_made_already_is_not_counted_twice(source, monkeypatch):
    _, choice = tuned(source, monkeypatch, [1.5, 1.7, 1.6, 1.7])
    assert not choice["without"] and choice["in_float"] == ["/first/Conv"]


def test_a_model_that_integers_slow_down_computes_in_float(source, monkeypatch):
    report, _ = tuned(source, monkeypatch, [0.9])
    assert not report["integer_layers"] and not {"QuantizeLinear", "DequantizeLinear", "Cast"} & set(kernels("q.onnx"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--calib", "x.npy", "--target", "tensorrt"], "this machine"),
        (["--calib", "x.npy", "--weights-only"], "does not go with"),
        (["--dynamic"], "--calib"),
    ],
)
def test_refusals(source, flags, message):
    assert message in refused("quantize", source, "--tune", *flags)


def test_bench_gives_the_time_of_the_operators_that_run(source):
    (row,) = cli_json("bench", source, "--operators", "--seconds", 0.01)["results"]
    assert {one["operator"]: one["calls"] for one in row["operators"]} == kernels(source)
    assert sum(one["share"] for one in row["operators"]) == pytest.approx(100)
