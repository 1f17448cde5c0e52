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


def tuned(source, monkeypatch, wins, beats_float=True):
    """Tune as if the trials numbered in `wins` were faster. The last question is always about the float model."""
    asked = []

    def is_faster(call, rival):
        asked.append(call())
        return beats_float if rival.func.precision == "float32" else len(asked) in wins

    monkeypatch.setattr(tuning, "is_faster", is_faster)
    report = cli_json("quantize", source, "--calib", "x.npy", "--tune", "-o", "q.onnx")
    again = cli_json("quantize", source, "--calib", "x.npy", "--plan", report["plan"], "-o", "again.onnx")
    assert Path(again["output"]).read_bytes() == Path("q.onnx").read_bytes()
    x = torch.randn(4, 8, 12, 12)
    assert decibels(run_onnx(source, x)[0], run_onnx("q.onnx", x)[0]) > 25
    return report, json.loads(Path(report["plan"]).read_text())["tuning"]


def test_where_nothing_is_faster_the_default_stays(source, monkeypatch):
    tuned(source, monkeypatch, wins=())
    cli_json("quantize", source, "--calib", "x.npy", "-o", "default.onnx")
    assert Path("default.onnx").read_bytes() == Path("q.onnx").read_bytes()


def test_faster_forms_are_kept_recorded_and_replayed(source, monkeypatch):
    report, choice = tuned(source, monkeypatch, wins=(1, 2))
    assert choice["without"] == ["padded channels"] and choice["in_float"] == ["/first/Conv"]
    assert "padded channels" not in [one["name"] for one in report["rewrites"]]
    assert "timed" in next(one["reason"] for one in report["float_layers"] if one["name"] == "/first/Conv")


def test_a_model_that_integers_slow_down_computes_in_float(source, monkeypatch):
    report, _ = tuned(source, monkeypatch, wins=(), beats_float=False)
    assert not report["integer_layers"] and not {"QuantizeLinear", "DequantizeLinear", "Cast"} & set(kernels("q.onnx"))


@pytest.mark.parametrize("ends_help", [True, False])
def test_a_default_that_is_slower_than_float_falls_back_and_says_so(source, monkeypatch, ends_help):
    monkeypatch.setattr(tuning, "_SHORTEST_TIMED", 0)
    monkeypatch.setattr(tuning, "slowdown", lambda *_: 0.8)
    asked = []

    def is_faster(call, rival, least=1):
        asked.append(call)
        return ends_help and (len(asked) == 1 or rival.func.precision == "float32")

    monkeypatch.setattr(tuning, "is_faster", is_faster)
    report = cli_json("quantize", source, "--calib", "x.npy", "-o", "q.onnx")
    assert "0.80 of the float model's speed" in report["repairs"][0]["action"]
    assert bool(report["integer_layers"]) == ends_help and "/first/Conv" not in report["integer_layers"]
    cli_json("quantize", source, "--calib", "x.npy", "--plan", report["plan"], "-o", "again.onnx")
    assert Path("again.onnx").read_bytes() == Path("q.onnx").read_bytes()
    assert not cli_json("quantize", source, "--calib", "x.npy", "--no-floors", "-o", "first.onnx")["repairs"]


def test_a_model_too_small_to_time_keeps_its_integers(source, monkeypatch):
    monkeypatch.setattr(tuning, "slowdown", lambda *_: 0.5)
    report = cli_json("quantize", source, "--calib", "x.npy", "-o", "q.onnx")
    assert report["integer_layers"] and not report["repairs"]


def test_a_clear_slowdown_counts_and_noise_does_not(monkeypatch):
    for ratios, expected in (([0.9] * 9, 0.9), ([0.995] * 9, None), ([0.5, 0.9, 1.5] * 3, None), ([2] * 9, None)):
        monkeypatch.setattr(tuning, "interleaved", lambda *_, found=ratios: np.c_[found, np.ones(9)])
        assert tuning.slowdown(None, None) == expected
    for ours, expected in ((1.25, 0.8), (0.9, None)):  # on a busy machine, most rounds wait for other work
        waits = np.random.default_rng(0).exponential(4, (40, 2)) * (np.arange(40) % 8 > 0)[:, None]
        times = np.add(waits, [1, ours])
        monkeypatch.setattr(tuning, "interleaved", lambda *_, found=times: found)
        assert tuning.slowdown(None, None) == expected


def test_a_clear_gain_counts_and_noise_does_not(monkeypatch):
    for ratios, expected in (([1.1] * 9, True), ([1.01] * 9, False), ([0.9] * 4 + [1.2] * 5, False)):
        monkeypatch.setattr(tuning, "interleaved", lambda *_, found=ratios: np.c_[found, np.ones(9)])
        assert tuning.is_faster(None, None) is expected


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
