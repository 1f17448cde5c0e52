"""LiteRT files from the commands, held to torch through LiteRT's own interpreter."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from blocks import BLOCKS, block
from graphs import SHAPE, conv, initializers
from support import NET, ROOT, Wired, cli, cli_json, decibels, plain_export, refused
from torch import nn
from yolo import ultralytics

import modeltool
from modeltool.backends.litert.flatbuffer import pack
from modeltool.backends.litert.operators import FLOAT, INT32, Grid, Tensor, constant, emit
from modeltool.backends.litert.runner import LiteRtRunner
from modeltool.formats import litert as litert_format
from modeltool.load.tflite import LiteRtModel, read_tflite
from modeltool.quantization import engine

pytestmark = pytest.mark.usefixtures("shared_exports")
QUICK = ("residual", "hard-swish", "gelu", "sigmoid gate", "norm first", "pyramid", "attention", "maps")


def run_tflite(path, images, **settings):
    """The outputs for NCHW images, as an application would get them."""
    call = Interpreter(model_path=str(path), **settings).get_signature_runner()
    (name,) = call.get_input_details()
    rows = [call(**{name: np.moveaxis(np.asarray(image), 0, -1)[None].copy()}) for image in images]
    return np.concatenate([next(iter(row.values())) for row in rows])


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in BLOCKS]
)
def test_a_block_runs_on_integers_in_one_partition(name):
    model, x = block(name), torch.randn(8, *SHAPE)
    source = plain_export(model, x[:1], do_constant_folding=True)
    report = modeltool.quantize(source, torch.randn(48, *SHAPE), target="litert", floors=False)
    assert report.output.name == "plain.int8.tflite" and report.backend == "litert:cpu"
    assert (report.delegation.partitions, report.delegation.outside) == (1, {})
    assert report.kernels["CONV_2D int8"] and "CONV_2D float32" not in report.kernels
    expected = model(x).detach().numpy()
    expected = np.moveaxis(expected, 1, -1) if expected.ndim == 4 else expected
    for kernels in (OpResolverType.AUTO, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES):
        assert decibels(expected, run_tflite(report.output, x, experimental_op_resolver_type=kernels)) > 30


@pytest.mark.parametrize(("classes", "scales_rows"), [(21, False), (80, True)])
def test_only_a_wide_head_is_worth_scaling_its_rows(classes, scales_rows):
    model, x = nn.Sequential(conv(8, 16), nn.ReLU(), conv(16, classes, 1)), torch.randn(8, *SHAPE)
    report = modeltool.quantize(plain_export(model, x[:1]), torch.randn(48, *SHAPE), target="litert", floors=False)
    assert any(kernel.startswith("FULLY_CONNECTED") for kernel in report.kernels) == scales_rows
    assert (report.delegation.partitions, report.delegation.outside) == (1, {})
    assert decibels(model(x).detach().permute(0, 2, 3, 1).numpy(), run_tflite(report.output, x)) > 30


def test_the_file_holds_the_integers_that_the_quantizer_chose(monkeypatch):
    convert = litert_format.to_litert
    monkeypatch.setattr(
        litert_format, "to_litert", lambda graph, *more: graph.save(Path("q.onnx")) or convert(graph, *more)
    )
    source = plain_export(block("silu"), torch.randn(1, *SHAPE))
    model = read_tflite(modeltool.quantize(source, torch.randn(48, *SHAPE), output="q.tflite").output)
    stored = {buffer.data.tobytes() for buffer in model.root.buffers if buffer.data is not None}
    chosen = [array for array in initializers("q.onnx").values() if array.dtype == np.int8 and array.ndim == 4]
    assert len(chosen) == 5
    for weights in chosen:
        assert weights.transpose((1, 2, 3, 0) if weights.shape[1] == 1 else (0, 2, 3, 1)).tobytes() in stored
    start = np.frombuffer(model.content, np.uint8).ctypes.data
    assert all((buffer.data.ctypes.data - start) % 16 == 0 for buffer in model.root.buffers[1:])


def test_a_feature_map_comes_out_with_its_channels_last():
    model, x = nn.Sequential(conv(3, 8), nn.ReLU(), conv(8, 5, 1)), torch.randn(2, 3, 6, 6)
    report = modeltool.export(plain_export(model, x), target="litert")
    assert (report.output.name, report.outputs[0].shape) == ("plain.tflite", (1, 6, 6, 5))
    np.testing.assert_allclose(run_tflite(report.output, x), model(x).detach().permute(0, 2, 3, 1), atol=1e-5)


@pytest.mark.parametrize("classes", [5, 80])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_the_int8_file_has_the_layout_of_the_float_file(classes, order):
    layers = nn.Sequential(conv(8, 16), nn.ReLU(), conv(16, classes, 1))
    source = plain_export(
        Wired(lambda m, x: m.layers(x).sigmoid().permute(order), layers=layers), torch.randn(1, *SHAPE)
    )
    files = [modeltool.export(source, target="litert").output]
    files.append(modeltool.quantize(source, torch.randn(48, *SHAPE), target="litert", floors=False).output)
    assert [run_tflite(file, torch.randn(1, *SHAPE)).shape for file in files] == [(1, *SHAPE[1:], classes)] * 2


def test_every_command_that_runs_a_model_takes_the_file(arrays):
    (x, y), options = arrays, ("--arch", NET)
    made = cli_json("quantize", "net.pth", *options, "--calib", "calib.npy", "--target", "litert", "--effort", "fast")
    assert (made["format"], made["output"]) == ("tflite", "net.int8.tflite")
    accuracy = 100 * np.mean(run_tflite("net.int8.tflite", x).argmax(1) == y)
    assert cli_json("eval", "net.int8.tflite", "--data", "data.npz")["metrics"]["top1"] == pytest.approx(accuracy)
    (compared,) = cli_json("compare", "net.pth", "net.int8.tflite", *options, "--data", "data.npz")["comparisons"]
    assert compared["passed"] and compared["backend"] == "litert:cpu"
    assert "1x8x8x3:float32" in cli("inspect", "net.int8.tflite").stdout
    assert cli_json("bench", "net.int8.tflite", "--seconds", 0.01)["results"][0]["backend"] == "litert:cpu"
    cli("export", "net.pth", *options, "--data", "data.npz", "-o", "net.tflite")
    cli("compare", "net.tflite", "net.int8.tflite", "--data", "data.npz")
    cli("compare", "net.pth", *options, "--data", "data.npz", "--backends", "litert:cpu")
    cli("compare", "net.tflite")
    assert "can only be run" in refused("quantize", "net.tflite", "--calib", "calib.npy")
    assert "no inner tensors" in refused("compare", "net.tflite", "net.int8.tflite", "--layers")
    Path("cut.tflite").write_bytes(Path("net.tflite").read_bytes()[:600])
    assert "cut off" in refused("inspect", "cut.tflite")


def test_a_run_ends_in_the_file_and_reuses_it(arrays):
    Path("modeltool.toml").write_text(
        f'[model]\npath = "net.pth"\narch = "{NET}"\n[data]\ndata = "data.npz"\ncalib = "calib.npy"\n'
        '[quantize]\ntarget = "litert"\neffort = "fast"\n[gates]\nmax_drop = 20\nbackends = ["litert:cpu"]\n'
    )
    first, second = modeltool.run(), modeltool.run()
    assert first.passed and first.output.name == "net.int8.tflite" and "quantize" in second.reused
    assert "parity litert:cpu" in [gate.name for gate in first.gates]
    assert first.accuracy == pytest.approx(100 * np.mean(run_tflite(first.output, arrays[0]).argmax(1) == arrays[1]))


def test_what_has_no_form_is_refused_before_calibration(monkeypatch):
    monkeypatch.setattr(engine, "calibrate", None)
    plain_export(Wired(lambda m, x: m.first(x).atan(), first=conv()), torch.randn(1, *SHAPE))
    np.save("calib.npy", torch.randn(32, *SHAPE))
    assert "Atan (node '/Atan')" in refused("quantize", "plain.onnx", "--calib", "calib.npy", "--target", "litert")
    assert "--tune" in refused("quantize", "plain.onnx", "--calib", "calib.npy", "--target", "litert", "--tune")
    assert "a LiteRT file" in refused("export", "plain.onnx", "--target", "litert", "-o", "other.onnx")


def test_free_sizes_come_from_the_data_or_are_asked_for():
    free = {"dynamic_axes": {"in0": {0: "batch", 2: "length"}}, "input_names": ["in0"]}
    torch.onnx.export(nn.Conv1d(2, 3, 3), torch.randn(1, 2, 9), "free.onnx", dynamo=False, **free)
    assert "--input-shape" in refused("export", "free.onnx", "--target", "litert")
    assert modeltool.export("free.onnx", target="litert", data=torch.randn(4, 2, 7)).inputs[0].shape == (1, 2, 7)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_another_tools_file_with_integer_ends_takes_real_numbers(layout):
    """Its output is the mean of each colour. It has no manifest, and its input and output are int8."""
    image = Tensor((1, 8, 8, 3), np.dtype("int8"), Grid((0.04,), -7))
    means = emit("MEAN", [image, constant([1, 2], INT32)], (1, 3), Grid((0.02,), 5), keepDims=False)
    Path("other.tflite").write_bytes(pack({"image": image}, {"means": means}))
    x = np.random.default_rng(0).uniform(-1, 1, (64, 3, 8, 8)) + np.random.default_rng(1).uniform(-2, 2, (64, 3, 1, 1))
    x, axes = (x, (2, 3)) if layout == "NCHW" else (x.transpose(0, 2, 3, 1), (1, 2))
    np.savez("data.npz", x=x.astype(FLOAT), y=x.mean(axes).argmax(1))
    plain_export(Wired(lambda m, x: x.mean(axes)), torch.zeros(1, *x.shape[1:]))
    (found,) = modeltool.compare("plain.onnx", "other.tflite", data="data.npz", min_fidelity=40).comparisons
    assert found.passed and found.outputs[0].fidelity_db < 60
    assert modeltool.evaluate("other.tflite", "data.npz", task="classification").metrics["top1"] > 95
    assert modeltool.inspect("other.tflite").tflite.inputs[0].dtype == "int8"


def test_a_stored_file_still_opens_with_its_layout():
    """It is a 1×1 convolution that doubles each colour. Never regenerate it."""
    model, x = (
        read_tflite(ROOT / "tests/formats/litert-1/double.tflite"),
        np.arange(27, dtype=FLOAT).reshape(1, 3, 3, 3),
    )
    assert model.manifest.steps[-1].name == "litert"
    np.testing.assert_array_equal(LiteRtRunner(model)({"image": x})["doubled"], 2 * x)


def test_ultralytics_shares_become_pixels_and_its_loader_refuses_ours():
    LiteRTBackend = ultralytics(".nn.backends.litert").LiteRTBackend

    image = Tensor((1, 2, 5, 3), FLOAT)
    content = pack({"image": image}, {"table": emit("RESHAPE", [image, constant([1, 10, 3], INT32)], (1, 10, 3))})
    Path("theirs.tflite").write_bytes(content)
    metadata = {"task": "pose", "names": {"0": "a", "1": "b"}, "imgsz": [2, 5], "kpt_shape": [2, 2], "stride": 1}
    with zipfile.ZipFile("theirs.tflite", "a") as archive:
        archive.writestr("metadata.json", json.dumps(metadata))
    model, x = read_tflite(Path("theirs.tflite")), torch.rand(1, 3, 2, 5)
    (expected,) = LiteRTBackend("theirs.tflite", torch.device("cpu")).forward(x)
    assert model.inputs.classes == ("a", "b")
    np.testing.assert_allclose(LiteRtRunner(model)({"image": x.numpy()})["table"], expected)
    LiteRtModel(content, model.manifest.after("litert", channels_last=["image"]), "ours").save(Path("ours.tflite"))
    assert LiteRtRunner(read_tflite(Path("ours.tflite")))({"image": x.numpy()})["table"].max() < 1
    with pytest.raises(ValueError, match="boxes are in pixels"):
        LiteRTBackend("ours.tflite", torch.device("cpu"))
