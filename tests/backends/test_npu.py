"""Files for NPUs and microcontrollers, held to torch through the vendors' own runtimes and Arm's compiler."""

import importlib.util
import json
from pathlib import Path

import jsonschema
import numpy as np
import onnx
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter
from npu_nets import SHAPES, Gated, Residual, Segmenter, Spotter, Table, Waves, seeded
from npu_patterns import PATTERNS
from support import ROOT, cli, cli_json, decibels, plain_export, refused, run_onnx
from torch import nn
from yolo import lively_yolo, pictures, save, ultralytics

import modeltool
from modeltool.backends.micro.runner import MicroRunner
from modeltool.backends.table import open_runner
from modeltool.formats.table import read_model
from modeltool.verify.judging import emulation

pytestmark = pytest.mark.usefixtures("shared_exports")
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
NORMALISED = {"mean": MEAN, "std": STD}
TARGETS = ("litert-int8", "qnn")


def needs(package, extra):
    return pytest.mark.skipif(importlib.util.find_spec(package) is None, reason=f"needs the {extra} extra")


micro, vela, qnn = needs("tflite_micro", "micro"), needs("ethosu", "vela"), needs("onnxruntime_qnn", "qnn")


def pixels(count, seed=0):
    """Each picture has a colour of its own, or pooling would leave the same features of all."""
    random = np.random.default_rng(seed)
    colours = random.uniform(30, 225, (count, 1, 1, 3))
    return random.normal(colours, 40, (count, 16, 16, 3)).clip(0, 255).astype(np.uint8)


def normalised(images):
    return ((images / 255 - MEAN) / STD).transpose(0, 3, 1, 2).astype(np.float32)


def samples(kind, count, seed=0):
    if SHAPES[kind] == (3, 16, 16):
        return normalised(pixels(count, seed))
    random = np.random.default_rng(seed)
    levels = random.uniform(-2, 2, (count, *[1] * len(SHAPES[kind])))
    return random.normal(levels, size=(count, *SHAPES[kind])).astype(np.float32)


def fidelity(expected, found):
    """Of what differs between the samples. A network's biases alone would give 20 dB."""
    return decibels(expected - expected.mean(0), found - expected.mean(0))


def quantized(kind, target, **options):
    """The report, unseen samples, and what torch gives on those."""
    network, unseen = seeded(kind), samples(kind, 8, seed=1)
    source = plain_export(network, torch.tensor(unseen[:1]), do_constant_folding=True)
    options = {"floors": False, "npu": "none"} | (NORMALISED if SHAPES[kind][0] == 3 else {}) | options
    report = modeltool.quantize(source, torch.tensor(samples(kind, 48)), target=target, **options)
    return report, unseen, network(torch.tensor(unseen)).detach().numpy()


def run_in(backend, path, inputs):
    (output,) = open_runner(read_model(path), backend)({"in0": inputs}).values()
    return output


def description_of(report):
    return json.loads(report.output.with_suffix(".model.json").read_text())


def as_described(report, values):
    """The outputs of the bare file, with nothing but its description to go by."""
    (given,), (taken,) = (description_of(report)[side] for side in ("inputs", "outputs"))
    limits, call = np.iinfo(given["dtype"]), Interpreter(str(report.output)).get_signature_runner()
    codes = (np.rint(values / given["scale"]) + given["zero_point"]).clip(limits.min, limits.max).astype(given["dtype"])
    found = np.concatenate([call(**{given["name"]: row[None]})[taken["name"]] for row in codes])
    return (found.astype(np.float32) - taken["zero_point"]) * taken["scale"] * np.array(taken.get("factors", 1))


@pytest.mark.parametrize("kind", SHAPES)
def test_every_tensor_of_a_litert_file_is_an_integer(kind):
    report, unseen, expected = quantized(kind, "litert-int8")
    types = {np.dtype(tensor["dtype"]).kind for tensor in Interpreter(str(report.output)).get_tensor_details()}
    assert report.passed and types == {"i"}
    assert fidelity(expected, run_in("litert:cpu", report.output, unseen)) > 15


@pytest.mark.parametrize("kind", SHAPES)
def test_every_node_of_a_qnn_file_stands_between_integers(kind):
    report, unseen, expected = quantized(kind, "qnn")
    graph = onnx.load(report.output).graph
    makers = {name: node.op_type for node in graph.node for name in node.output}
    others = [node for node in graph.node if not node.op_type.endswith("uantizeLinear")]
    assert all(makers[node.input[0]] == "DequantizeLinear" for node in others)
    assert [size.dim_value for size in graph.input[0].type.tensor_type.shape.dim] == [1, *SHAPES[kind]]
    found = np.concatenate([run_onnx(report.output, row[None], optimise=False)[0] for row in unseen])
    assert report.passed and fidelity(expected, found) > 15


@pytest.mark.parametrize(("kind", "bits"), [*((kind, 16) for kind in SHAPES), (Gated, 8), (Segmenter, 8)])
@pytest.mark.parametrize(
    ("target", "backend"),
    [pytest.param("litert-int8", "micro:cpu", marks=micro), pytest.param("qnn", "qnn:npu", marks=qnn)],
)
def test_the_devices_own_kernels_give_the_models_outputs(target, backend, kind, bits):
    report, unseen, expected = quantized(kind, target, activation_bits=bits)
    assert fidelity(expected, run_in(backend, report.output, unseen)) > {8: 15, 16: 25}[bits]
    assert report.device.emulation.backend == backend and report.device.emulation.samples > 0


def of_pattern(name, target, **options):
    """The report, unseen samples, and what torch gives on those."""
    build, shape = PATTERNS[name]
    network, inputs = seeded(build), torch.randn(40, *shape) + torch.randn(40, shape[0], *[1] * len(shape[1:]))
    source = plain_export(network, inputs[:1], do_constant_folding=True)
    options = {"floors": False, "npu": "none", "activation_bits": 16, "data": inputs[32:33]} | options
    report = modeltool.quantize(source, inputs[:32], target=target, **options)
    return report, inputs[32:].numpy(), network(inputs[32:]).detach().numpy()


@micro
@pytest.mark.parametrize(
    "name",
    [
        *("encoder", "spatial gate", "nearest to a size", "bilinear by corners", "global maximum", "sum", "maxout"),
        *("absolute", "clamp above zero", "gelu", "elu", "instance norm", "depthwise patches", "unit length"),
    ],
)
def test_respelled_operators_keep_their_function_and_need_no_cpu_kernel(name):
    report, unseen, expected = of_pattern(name, "litert-int8")
    assert fidelity(expected, run_in("micro:cpu", report.output, unseen)) > 28
    assert {"GATHER", "RESIZE_BILINEAR"}.isdisjoint(code for code, _ in read_model(report.output).operators)


@vela
@pytest.mark.parametrize("name", ["encoder", "spatial gate", "bilinear by 4", "depthwise patches"])
def test_vela_takes_the_respelled_operators(name):
    assert of_pattern(name, "litert-int8", npu="ethos-u55-128")[0].device.footprint.cpu_operators == {}


@qnn
@pytest.mark.parametrize("name", ["hard tanh", "clamp above zero", "clip beside ReLU", "encoder", "picks"])
def test_qualcomms_emulator_keeps_clips_and_takes_norms(name):
    report, unseen, expected = of_pattern(name, "qnn")
    assert fidelity(expected, run_in("qnn:npu", report.output, unseen)) > 28


def test_litert_normalises_small_tokens_beside_large_ones():
    report, unseen, expected = of_pattern("uneven tokens", "litert-int8")
    assert fidelity(expected, run_in("litert:cpu", report.output, unseen)) > 35


@qnn
def test_qualcomms_emulator_multiplies_two_tensors_at_16_bits():
    report, unseen, _ = of_pattern("product", "qnn")
    assert decibels(*(run_in(backend, report.output, unseen) for backend in ("onnxruntime:cpu", "qnn:npu"))) > 55


def test_a_variance_has_16_bits_in_a_plan_of_8():
    report, unseen, expected = of_pattern("instance norm", "litert-int8", activation_bits=8)
    assert report.precisions.keys() == {"int8"} and report.device.activations.startswith("16 bits")
    assert fidelity(expected, run_in("litert:cpu", report.output, unseen)) > 22


@vela
@pytest.mark.parametrize(
    ("kind", "npu"), [(Gated, "ethos-u55-128"), (Table, "ethos-u65-256"), (Spotter, "ethos-u85-256")]
)
def test_vela_leaves_nothing_on_the_cpu(kind, npu):
    footprint = quantized(kind, "litert-int8", npu=npu, gates={"max_cpu_operators": 0})[0].device.footprint
    assert footprint.npu == npu and footprint.cpu_operators == {}
    assert min(footprint.arena_kb, footprint.flash_kb, footprint.npu_ms) > 0


@vela
def test_each_figure_of_vela_is_a_gate():
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.MaxPool2d((257, 1), 1))  # the NPU pools at most 256 rows
    source, calib = plain_export(network, torch.rand(1, 3, 260, 4)), torch.rand(48, 3, 260, 4)
    gates = {"max_cpu_operators": 0, "max_arena_kb": 0.1, "max_flash_kb": 0.01, "max_npu_ms": 1e-6}
    report = modeltool.quantize(source, calib, target="litert-int8", floors=False, gates=gates)
    assert {verdict.name for verdict in report.budgets if not verdict.passed} == gates.keys()
    assert report.device.footprint.cpu_operators == {"MAX_POOL_2D": 1}


def test_a_gate_fails_where_its_tool_is_missing(monkeypatch):
    monkeypatch.setattr(emulation, "why_absent", lambda backend: "It needs the 'micro' extra.")
    monkeypatch.setattr("modeltool.backends.micro.vela.find_spec", lambda name: None)
    report = quantized(Spotter, "litert-int8", npu="ethos-u55-128", gates={"max_npu_ms": 100})[0]
    assert [verdict.name for verdict in report.budgets if not verdict.passed] == ["max_npu_ms"]
    assert report.device.emulation is None and len(report.device.not_run) == 2


@micro
def test_a_file_that_the_device_misreads_is_rejected(monkeypatch):
    invoke = MicroRunner._invoke
    monkeypatch.setattr(MicroRunner, "_invoke", lambda self, inputs: invoke(self, [array // 2 for array in inputs]))
    report = quantized(Waves, "litert-int8", floors=True)[0]
    assert "fidelity in micro:cpu" in [verdict.name for verdict in report.budgets if not verdict.passed]
    assert "rejected" in report.output.name


def test_the_codes_of_a_picture_are_its_pixels():
    report, _, expected = quantized(Residual, "litert-int8", activation_bits=16)
    description, images = description_of(report), pixels(8, seed=1)
    jsonschema.validate(description, json.loads((ROOT / "modeltool/processing/model.schema.json").read_text("utf-8")))
    step, (port,) = description["before"][-1], description["inputs"]
    values = (images / step["divisor"] - step["mean"]) / step["std"]
    np.testing.assert_allclose(values / port["scale"] + port["zero_point"], images - 128.0, atol=1e-3)
    assert port["dtype"] == "int8" and decibels(expected, as_described(report, values)) > 50  # so the borders are exact


@pytest.mark.parametrize("target", TARGETS)
def test_scores_keep_fine_steps_beside_boxes_in_pixels(target):
    report, unseen, expected = quantized(Table, target)
    if target == "qnn":
        found = run_in("onnxruntime:cpu", report.output, unseen)
    else:
        step = description_of(report)["before"][-1]
        found = as_described(report, (pixels(8, seed=1) / step["divisor"] - step["mean"]) / step["std"])
    assert expected[..., :4].max() > 600 and np.abs(found - expected)[..., :4].max() < 1
    assert np.sqrt(np.square(found - expected)[..., 4:].mean()) < 0.003


@pytest.mark.parametrize("target", TARGETS)
def test_the_search_upgrades_to_16_bits_and_its_plan_replays(target):
    plain = quantized(Gated, target)[0]
    asked = plain.fidelity_db + 5
    report = quantized(Gated, target, min_fidelity=asked, save_plan="plan.json")[0]
    assert report.passed and report.fidelity_db >= asked and not report.float_layers
    assert report.precisions.keys() == {"int8", "int8-act16"} and report.device.activations.startswith("16 bits")
    assert plain.precisions.keys() == {"int8"}
    assert quantized(Gated, target, plan="plan.json")[0].outputs == report.outputs


@pytest.mark.parametrize("target", TARGETS)
def test_an_operator_without_an_integer_form_is_refused_before_calibration(target, monkeypatch):
    monkeypatch.setattr("modeltool.quantization.engine.calibrate", None)
    source = plain_export(nn.Sequential(nn.Conv2d(3, 4, 3), nn.Softplus(), nn.Conv2d(4, 4, 1)), torch.rand(1, 3, 8, 8))
    np.save("calib.npy", np.random.default_rng(0).random((40, 3, 8, 8), np.float32))
    assert "Softplus (node '/1/Softplus')" in refused("quantize", source, "--calib", "calib.npy", "--target", target)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--target", "qnn", "--weights-only"), "--weights-only does not go with"),
        (("--target", "qnn", "-o", "model.tflite"), "writes one ONNX file"),
        (("--target", "litert-int8", "--override", "*=int8-weights-only"), "every layer on calibrated integers"),
        (("--override", "*=int8-act16"), "only with --target litert-int8 or qnn"),
    ],
)
def test_options_that_need_floats_are_refused(flags, cause):
    source = plain_export(seeded(Waves), torch.rand(1, 4, 32))
    np.save("calib.npy", samples(Waves, 40))
    assert cause in refused("quantize", source, "--calib", "calib.npy", *flags)


def test_the_other_commands_use_the_scales():
    source = plain_export(seeded(Residual), torch.rand(1, 3, 16, 16), do_constant_folding=True)
    images, flags = pixels(48), ("--mean", ",".join(map(str, MEAN)), "--std", ",".join(map(str, STD)))
    np.savez("set.npz", x=images, y=run_onnx(source, normalised(images))[0].argmax(1))
    text = cli("quantize", source, "--calib", "set.npz", "--target", "litert-int8", "--npu", "none", *flags).stdout
    assert "Its compiler has not run" in text and "XNNPACK" not in text
    assert cli_json("eval", "plain.int8.tflite", "--data", "set.npz")["metrics"]["top1"] > 90
    (comparison,) = cli_json("compare", source, "plain.int8.tflite", "--data", "set.npz", *flags)["comparisons"]
    assert comparison["outputs"][0]["fidelity_db"] > 35


@pytest.mark.parametrize(("head", "args"), [("Detect", ()), ("Pose", ("kpt_shape",))])
def test_ultralytics_opens_a_yolo_file(head, args):
    network, files = lively_yolo(head, *args), pictures(count=40, sides=1)
    options = {"target": "litert-int8", "npu": "none", "activation_bits": 16, "floors": False}
    report = modeltool.quantize(save(network), Path("set/images/val"), **options)
    opened = ultralytics().YOLO(report.output)
    assert opened.predict(files[0], verbose=False)[0].names == {0: "cat", 1: "dog"}
    image = torch.nn.functional.interpolate(torch.rand(1, 3, 7, 7), size=64, mode="bilinear")
    expected, found = network(image)[0].detach().numpy(), np.asarray(opened.predictor.model(image))
    assert decibels(expected[:, :4], found[:, :4]) > 35 and decibels(expected[:, 4:6], found[:, 4:6]) > 20
    assert head == "Detect" or decibels(expected[:, 6:], found[:, 6:]) > 30
