"""Each target's file against what its runtime asks for."""

import numpy as np
import onnx
import pytest
import torch
from graphs import SHAPE, between, conv, initializers, quantized
from onnx.reference import ReferenceEvaluator
from support import Wired, decibels, plain_export, run_onnx
from torch import nn

import modeltool
from modeltool.backends.openvino import runner as openvino_runner


def residual():
    return between(lambda m, x: (m.b(m.a(y := x.relu()).relu()) + y).relu(), a=conv(), b=conv())


def built(target):
    model, x = residual(), torch.randn(8, *SHAPE)
    report, _ = quantized(model, target=target)
    onnx.checker.check_model(report.output, full_check=True)
    assert decibels(model(x).detach(), run_onnx(report.output, x, optimise=False)[0]) > 30
    assert report.fidelity_db > 30
    return report, onnx.load(report.output).graph, initializers(report.output)


def test_arm_has_signed_activations_and_full_range_weights():
    _, graph, constants = built("arm")
    assert {constants[node.input[2]].dtype.name for node in graph.node if node.op_type == "QuantizeLinear"} == {"int8"}
    peaks = [np.abs(one).max((1, 2, 3)) for one in constants.values() if one.ndim == 4]
    assert all((one[:8] >= 126).all() for one in peaks)  # the channels after these are padding


def test_tensorrt_has_zero_points_of_0_float_biases_and_a_quantized_skip():
    report, graph, constants = built("tensorrt")
    makers = {name: node for node in graph.node for name in node.output}
    for node in graph.node:
        if node.op_type.endswith("Linear"):
            assert constants[node.input[2]].dtype == np.int8 and not constants[node.input[2]].any()
            assert node.op_type != "QuantizeLinear" or getattr(makers.get(node.input[0]), "op_type", "") != "Conv"
        if node.op_type == "Conv":
            assert [makers[name].op_type for name in node.input[:2]] == ["DequantizeLinear"] * 2
            assert constants[node.input[2]].dtype == np.float16
    (add,) = (node for node in graph.node if node.op_type == "Add")
    assert sorted(makers[name].op_type for name in add.input) == ["Conv", "DequantizeLinear"]
    assert report.speed is None


def test_openvino_runs_its_file_on_integer_kernels():
    if not openvino_runner.is_installed():
        pytest.skip("needs the openvino extra")
    report, _, constants = built("openvino")
    assert max(np.abs(one).max() for one in constants.values() if one.ndim == 4) == 64
    assert report.backend == "openvino:cpu"
    assert sum(report.kernels.get(f"Convolution {kind}", 0) for kind in ("u8", "i8")) == 4


def test_openvino_loads_a_float_layer_between_a_split_and_a_reshape():
    """As in YOLO11's attention."""
    if not openvino_runner.is_installed():
        pytest.skip("needs the openvino extra")

    def wiring(m, x):
        kept, attended = m.a(x).relu().split(4, 1)
        return m.b(attended).view(-1, 2, 2, 144).softmax(-1).view_as(kept) + kept

    x = torch.randn(8, 8, 12, 12)
    source = plain_export(Wired(wiring, a=nn.Conv2d(8, 8, 1), b=nn.Conv2d(4, 4, 1)), x[:2])
    report = modeltool.quantize(source, x, target="openvino", weights_only=True)
    assert report.backend == "openvino:cpu" and report.fidelity_db > 35
    assert decibels(run_onnx(source, x)[0], run_onnx(modeltool.dequantize(report.output).output, x)[0]) > 35


@pytest.mark.parametrize("gate", [lambda x: x * (x + 3).clamp(0, 6) / 6, lambda x: nn.functional.hardsigmoid(x)])
def test_openvino_gets_hard_gates_that_it_can_fuse(gate):
    report, fidelity = quantized(between(lambda m, x: gate(x)), target="openvino")
    assert fidelity > 30 and "HardSigmoid" not in {node.op_type for node in onnx.load(report.output).graph.node}


def in_real_float16(path, x):
    """ONNX Runtime's CPU provider would compute in float32, and hide an overflow."""
    return ReferenceEvaluator(str(path)).run(None, {"in0": x.numpy()})[0]


def test_fp16_halves_the_size_and_keeps_float32_inputs_and_outputs():
    model, x = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.LayerNorm(256), nn.Linear(256, 8)), torch.randn(4, 64)
    report = modeltool.quantize(plain_export(model, x), torch.randn(50, 64), bits=16)
    onnx.checker.check_model(report.output, full_check=True)
    found = in_real_float16(report.output, x)
    assert report.output.name == "plain.fp16.onnx" and report.size_bytes < 0.55 * report.source_bytes
    assert found.dtype == np.float32 and not report.float_layers
    assert report.fidelity_db == pytest.approx(decibels(model(x).detach(), found), abs=6) and report.fidelity_db > 50


def test_fp16_keeps_what_would_overflow_in_float32():
    def wiring(m, x):
        return m.last(m.small(m.large(m.first(x))))

    model = Wired(wiring, **{name: nn.Linear(16, 16) for name in ("first", "large", "small", "last")})
    model.large.weight.data *= 3e5
    model.small.weight.data /= 1e3
    x = torch.randn(4, 16)
    report = modeltool.quantize(plain_export(model, x), torch.randn(50, 16), target="fp16")
    assert [one.name.split("/")[1] for one in report.float_layers] == ["large", "small"]
    assert decibels(model(x).detach(), in_real_float16(report.output, x)) > 50


def types_in(path):
    """Of every tensor, by ONNX's own inference."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(path), check_type=True, strict_mode=True).graph
    types = {one.name: one.type.tensor_type.elem_type for one in (*graph.value_info, *graph.input, *graph.output)}
    types |= {one.name: one.data_type for one in graph.initializer}
    return graph, {name: onnx.helper.tensor_dtype_to_np_dtype(code) for name, code in types.items()}


def test_tensorrt_gets_float16_around_its_integers():
    model = nn.Sequential(conv(8, 16), nn.SiLU(), conv(16, 16, 1), conv(16, 16), nn.GroupNorm(2, 16), conv(16, 4, 1))
    x = torch.randn(56, 8, 6, 6)
    source, expected = plain_export(model, x[:2]), model(x[48:]).detach()
    report = modeltool.quantize(source, x[:48], data=x[48:], target="tensorrt")
    onnx.checker.check_model(report.output, full_check=True)
    graph, types = types_in(report.output)
    assert [types[one.name] for one in (*graph.input, *graph.output)] == [np.float32] * 2
    assert [node.op_type for node in graph.node].count("Cast") == 2
    assert all(types[name] != np.float32 for node in graph.node if node.op_type != "Cast" for name in node.input)
    assert decibels(expected, in_real_float16(report.output, x[48:])) == pytest.approx(report.fidelity_db, abs=1.5)
    assert report.fidelity_db > 28 and decibels(expected, run_onnx(report.output, x[48:])[0]) > 28
    restored = modeltool.dequantize(report.output).output
    assert np.float16 not in types_in(restored)[1].values() and decibels(expected, run_onnx(restored, x[48:])[0]) > 35
    older = modeltool.quantize(source, x[:48], target="tensorrt", opset=18, output="older.onnx").output
    assert np.float16 not in types_in(older)[1].values()


def test_a_layer_that_would_overflow_stays_in_float32_with_its_quantizers():
    model = nn.Sequential(conv(8, 16), nn.ReLU(), conv(16, 16), nn.ReLU(), conv(16, 16), nn.ReLU(), conv(16, 4))
    model[2].weight.data *= 3e5
    model[4].weight.data /= 3e5
    x = torch.randn(56, 8, 6, 6)
    report = modeltool.quantize(plain_export(model, x[:2]), x[:48], target="tensorrt", effort="fast")
    graph, types = types_in(report.output)
    makers, layers = (
        {node.output[0]: node.op_type for node in graph.node},
        [n for n in graph.node if n.op_type == "Conv"],
    )
    assert [types[node.output[0]] for node in layers] == [np.float16, np.float32, np.float32, np.float16]
    assert all(makers[name] == "DequantizeLinear" for node in layers for name in node.input[:2])
    assert decibels(model(x[48:]).detach(), in_real_float16(report.output, x[48:])) > 28


def test_tensorrt_gets_int8_constants_only_in_dequantize_and_casts_a_uint8_input_first():
    def wiring(m, x):
        return m.cell(m.table((m.body(x) * 9).abs().long()).transpose(0, 1))[1][0]

    model = Wired(wiring, body=between(lambda m, x: x), table=nn.Embedding(2**15, 32), cell=nn.GRU(32, 8))
    model.body.first = conv(3)
    source = plain_export(model, torch.randn(2, 3, 12, 12), do_constant_folding=True)
    pixels = np.random.default_rng(0).integers(0, 256, (20, 12, 12, 3), np.uint8)
    output = modeltool.quantize(source, pixels, target="tensorrt", uint8_input=True, mean=0.5, std=0.25).output
    graph, integers = onnx.load(output).graph, {n for n, one in initializers(output).items() if one.dtype == np.int8}
    assert sum(one.size for name, one in initializers(output).items() if name in integers) > 2**20
    assert {node.op_type for node in graph.node if node.input and node.input[0] in integers} == {"DequantizeLinear"}
    assert [node.op_type for node in graph.node if graph.input[0].name in node.input] == ["Cast"]
