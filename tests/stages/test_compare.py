"""compare must see every planted fault, and no other."""

import copy
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from support import NARROW, NET, Wired, cli, cli_json, plain_export, refused
from torch import nn

import modeltool
from modeltool.backends import table as backends
from modeltool.backends.onnxruntime import runtime as ort_runtime
from modeltool.backends.onnxruntime import session as ort_session
from modeltool.options.settings import Settings
from modeltool.stages.source.opening import open_model
from modeltool.verify.difference import differences, worst_error

MODEL = ("--arch", NET, "--input-shape", "1x3x8x8")


def scale_one_kernel(model):
    model.attn_module[0].weight.data[2] *= 1.02


def swap_input_channels(model):
    model.stem[0].weight.data = model.stem[0].weight.data[:, [2, 1, 0]]


def change_eps(model):
    model.attn_module[1].eps = 1e-2


FAULTS = {scale_one_kernel: "attn_module.0", swap_input_channels: "stem.0", change_eps: "attn_module"}


@pytest.mark.parametrize("plant", FAULTS)
def test_a_planted_fault_fails_and_its_layer_is_named(net, plant):
    faulty = copy.deepcopy(net)
    plant(faulty)
    modeltool.export(faulty, output="faulty.onnx", input_shape="1x3x8x8")
    (found,) = cli_json("compare", "net.pth", "faulty.onnx", *MODEL, "--layers", "--device", "cpu", status=1)[
        "comparisons"
    ]
    assert found["first_divergence"].startswith(FAULTS[plant])
    cli("compare", "net.pth", "faulty.onnx", *MODEL, *found["would_pass_with"].split())
    (found,) = modeltool.compare(net, faulty, input_shape="1x3x8x8", layers=True, device="cpu").comparisons
    assert not found.passed and found.first_divergence == {change_eps: "attn_module.1"}.get(plant, FAULTS[plant])


def test_true_copies_pass_in_every_layer(net):
    cli("absorb-bn", "net.pth", *MODEL)
    cli("export", "net.absorbed.pth", *MODEL)
    for other in ([], ["net.absorbed.pth"], ["net.absorbed.onnx"]):
        for found in cli_json("compare", "net.pth", *other, *MODEL, "--layers")["comparisons"]:
            assert found["first_divergence"] is None and len(found["layers"]) >= 3


def test_nan_and_a_missing_output_fail(net):
    cli("export", "net.pth", *MODEL)
    model = onnx.load("net.onnx")
    bias = next(one for one in model.graph.initializer if one.name == "head.bias")
    bias.CopyFrom(onnx.numpy_helper.from_array(np.full(4, np.nan, np.float32), bias.name))
    onnx.save(model, "nan.onnx")
    for first in ("net.onnx", "nan.onnx"):
        assert "NaN" in cli("compare", first, "nan.onnx", status=1).stdout
    assert (
        cli_json("compare", "net.pth", "nan.onnx", *MODEL, "--layers", status=1)["comparisons"][0]["first_divergence"]
        == "head"
    )
    plain_export(Wired(lambda m, x: (m.net(x), x.sum(1)), net=net), torch.randn(2, 3, 8, 8), "two.onnx")
    assert "only one of the two" in cli("compare", "two.onnx", "net.onnx", status=1).stdout


@pytest.mark.parametrize("pair", [({"a": np.ones((2, 1))}, {"a": np.ones((2, 3))}), ({}, {})])
def test_shapes_that_merely_broadcast_and_no_outputs_are_faults(pair):
    assert worst_error(differences([pair])) == np.inf


def test_the_figures_are_their_closed_forms():
    (found,) = differences([({"y": np.array([[3.0, 4.0]])}, {"y": np.array([[4.0, 3.0]])})])
    assert (found.max_absolute_error, found.max_relative_error, found.top1_agreement) == (1, 0.25, 0)
    assert (found.cosine, found.fidelity_db) == pytest.approx((24 / 25, 10 * np.log10(25 / 2)))


@pytest.mark.parametrize("seed", range(10))
def test_detections_are_matched_by_overlap(seed):
    random = np.random.default_rng(seed)
    corners = random.uniform(0, 500, (12, 2))
    found = {
        "boxes": np.hstack([corners, corners + 40]),
        "scores": np.linspace(0.9, 0.3, 12),
        "labels": random.integers(0, 3, 12),
    }

    def error(rows, **changes):
        return worst_error(differences([(found, {name: array[rows] for name, array in (found | changes).items()})]))

    order = random.permutation(12)
    assert error(order) == 0 == error(order[order != 11])  # the last one may fall below a threshold
    assert error(order[order != 0]) > 0.5 and error(order[:0]) == 1
    assert error(order, boxes=found["boxes"] + 3) > 1e-3 and error(order, labels=found["labels"] + 1) > 0.5


def test_a_recording_is_checked_later_and_without_torch(net):
    cli("compare", "net.pth", *MODEL, "--save", "ref.npz")
    cli("export", "net.pth", *MODEL)
    cli("compare", "net.pth", *MODEL, "--against", "ref.npz")
    scale_one_kernel(net)
    modeltool.export(net, output="faulty.onnx", input_shape="1x3x8x8")
    without_torch = "import sys; sys.modules['torch'] = None; from modeltool.cli.main import main; main()"
    for arguments, status in (
        ("compare net.onnx --against ref.npz", 0),
        ("compare faulty.onnx --against ref.npz", 1),
        ("bench net.onnx --seconds 0.01", 0),
    ):
        done = subprocess.run([sys.executable, "-c", without_torch, *arguments.split()], capture_output=True, text=True)
        assert done.returncode == status, done.stderr
    assert "not a recording" in refused("compare", "net.onnx", "--against", "net.pth")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize(
    "command",
    [
        "compare --backends torch:cuda",
        "compare --backends onnxruntime:cuda",
        "compare --backends onnxruntime:tensorrt",
        "compare --device cuda",
        "bench --device cuda",
        "eval --data data.npz --device cuda",
        "recalibrate-bn --calib calib.npy --device cuda",
        "quantize --calib calib.npy --device cuda",
        "analyze --calib calib.npy --device cuda",
    ],
)
def test_cuda_without_a_gpu_exits_3_with_the_remedy(arrays, command):
    message = refused(*command.split(), "net.pth", *MODEL, status=3)
    assert "CUDA" in message and any(word in message for word in ("install", "nvidia-smi"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_absent_devices_are_listed(net):
    report = cli_json("compare", "net.pth", *MODEL)
    assert [one["backend"] for one in report["absent"]] == ["torch:cuda", "onnxruntime:cuda"] and not report["tf32"]
    assert cli_json("doctor")["passed"] and not cli_json("doctor", "--device", "cuda", status=3)["passed"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_silent_fall_back_to_the_cpu_is_no_pass(net, monkeypatch):
    plain_export(net, torch.randn(2, 3, 8, 8))
    monkeypatch.setattr(
        ort_session,
        "_providers",
        lambda _source, device, _tf32: [("CUDAExecutionProvider", {})] * (device != "cpu") + ["CPUExecutionProvider"],
    )
    assert "fell back" in refused("compare", "plain.onnx", "--backends", "onnxruntime:cuda", status=3)


def test_both_builds_of_the_runtime_are_a_fault(net, monkeypatch):
    plain_export(net, torch.randn(2, 3, 8, 8))
    monkeypatch.setattr(ort_session, "installed_builds", lambda: ["onnxruntime", "onnxruntime-gpu"])
    assert "pip uninstall" in refused("compare", "plain.onnx", "--backends", "onnxruntime:cuda", status=3)
    assert "pip uninstall" in cli("doctor", status=3).stdout


def test_a_provider_that_got_no_node_is_refused():
    probe, settings = ir.from_onnx_text(ort_runtime._PROBE), {"session.record_ep_graph_assignment_info": "1"}
    session = ort_session.open_session(probe, "", settings=settings)
    session.get_providers = lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
    with pytest.raises(modeltool.DeviceError):
        ort_session._require_provider(session, "CUDAExecutionProvider", "", "")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--backends", "onnx:cpu"], "Unknown backend"),
        (["--backends", "torch:cpu"], "nothing to compare"),
        (["--tolerance", "-1"], "tolerance"),
    ],
)
def test_refusals(net, flags, message):
    assert message in refused("compare", "net.pth", *MODEL, *flags)


@pytest.mark.parametrize(
    "backend",
    [
        "torch:cpu",
        "onnxruntime:cpu",
        "openvino:cpu",
        *(pytest.param(f"{one}:cuda", marks=pytest.mark.cuda) for one in ("torch", "onnxruntime")),
    ],
)
def test_every_runner_keeps_the_contract(backend):
    if backend == "openvino:cpu" and (reason := backends.why_absent(backend)):
        pytest.skip(reason)
    module = Wired(lambda m, x, y: {"total": m.fc(x) + y, "twice": 2 * y}, fc=nn.Linear(4, 2))
    modeltool.export(module, output="m.onnx", input_shape=["x=1x4", "y=1x2"])
    runner = backends.open_runner(open_model(module if "torch" in backend else "m.onnx", Settings()), backend)
    x, y = torch.randn(3, 4), torch.randn(3, 2)
    first = runner({"x": x.numpy(), "y": y.numpy()})
    runner({"x": 0 * x.numpy(), "y": 0 * y.numpy()})  # must not overwrite the first result
    assert (runner.backend, runner.precision, list(first)) == (backend, "float32", ["total", "twice"])
    np.testing.assert_allclose(first["total"], module(x, y)["total"].detach(), atol=1e-5)
    with pytest.raises(modeltool.InputError):
        runner({"x": np.zeros((3, 5), np.float32), "y": y.numpy()})


def test_bench_reports_each_case():
    cli("export", NARROW, "-o", "f.onnx", "--exporter", "torchscript")
    rows = cli_json("bench", NARROW, "f.onnx", "--batch-size", "1,3", "--threads", 1, "--seconds", 0.01)["results"]
    assert [(one["backend"], one["batch_size"]) for one in rows] == [
        (f"{b}:cpu", n) for n in (1, 3) for b in ("torch", "onnxruntime")
    ]
    assert all(0 < one["p50_ms"] <= one["p90_ms"] <= one["p99_ms"] for one in rows)
    low, high = rows[1]["speedup_spread"]
    assert rows[0]["speedup"] is None and low <= rows[1]["speedup"] <= high
    assert "p99" in cli("bench", "f.onnx", "--seconds", 0.01).stdout
