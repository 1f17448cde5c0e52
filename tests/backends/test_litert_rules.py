"""Each rule of the LiteRT writer against ONNX Runtime, on seeded nodes whose inputs lie in memory in any order."""

import os

import numpy as np
import onnx_ir as ir
import pytest
from litert_cases import CASES, Case, Data, floats, ints

from modeltool.backends.litert.convert import RULES, to_litert
from modeltool.backends.litert.runner import LiteRtRunner
from modeltool.backends.onnxruntime.session import open_session
from modeltool.core.errors import InputError
from modeltool.core.manifest import Manifest
from modeltool.load.onnxfile.graph import Builder
from modeltool.load.onnxfile.model import OnnxModel

SEEDS = int(os.environ.get("MODELTOOL_SEEDS", 3))
VARIED = ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "Resize", "Reshape", "Pad", "Slice", "Gather", "MatMul",
          "GridSample", "Col2Im", "Clip")  # fmt: skip
ON_INTEGERS = ("Conv", "Gemm", "MatMul", "Add", "Sub", "Mul", "Concat", "MaxPool", "AveragePool", "GlobalAveragePool",
               "BatchNormalization", "Resize", "Pad", "Slice", "Split", "Transpose", "DepthToSpace", "LeakyRelu",
               "Sigmoid", "HardSigmoid", "HardSwish", "Gelu", "Relu", "Clip", "ConvTranspose")  # fmt: skip


class Graph:
    def __init__(self, random, step=None):
        self.random, self.step, self.feeds = random, step, {}
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": 23}, name="case")
        self.builder = Builder(self.graph)

    def rounded(self, value, scale):
        grid = [
            self.builder.constant("grid", part) for part in (np.float32(scale), np.int8(self.random.integers(-9, 9)))
        ]
        codes = self.builder.node("QuantizeLinear", [value, *grid], "codes")
        return self.builder.node("DequantizeLinear", [codes, *grid], "rounded")

    def operand(self, given):
        if not isinstance(given, Data):
            return None if given is None else self.builder.constant("constant", given)
        order, name = self.random.permutation(given.array.ndim), self.builder.name("x")
        self.feeds[name] = array = np.asarray(given.array.transpose(order), order="C")
        self.graph.inputs.append(value := ir.val(name, ir.DataType.from_numpy(array.dtype), array.shape))
        value = (
            self.builder.node("Transpose", [value], "turned", perm=order.argsort().tolist()) if array.ndim else value
        )
        return self.rounded(value, self.step) if self.step and array.dtype.kind == "f" else value

    def weights(self, array, axis):
        scales = np.abs(np.moveaxis(array, axis, 0)).reshape(array.shape[axis], -1).max(1) / 127
        codes = np.moveaxis(np.moveaxis(array, axis, -1) / scales, -1, axis).round().astype(np.int8)
        operands = [self.builder.constant("weights", part) for part in (codes, scales)]
        return self.builder.node("DequantizeLinear", operands, "weights", axis=axis)

    def add(self, op_type, case):
        operands = list(map(self.operand, case.operands))
        is_layer = op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul") and np.ndim(case.operands[1]) > 1
        if self.step and is_layer and not (op_type == "MatMul" and case.operands[1].ndim > 2):
            operands[1] = self.weights(case.operands[1], int(op_type != "Conv" and not case.attributes.get("transB")))
        self.graph.append(
            node := ir.node(
                op_type, operands, case.attributes, num_outputs=case.outputs, name=self.builder.name("tested")
            )
        )
        for value in node.outputs:
            value.name = self.builder.name("y")
            self.graph.outputs.append(self.rounded(value, 2.37 * self.step) if self.step else value)
        return self

    def model(self):
        return OnnxModel(ir.Model(self.graph, ir_version=11), Manifest(), "case.onnx")

    def both(self):
        """Pairs of outputs, from ONNX Runtime and from LiteRT."""
        expected = open_session(self.model().ir_model, "case", optimise=False, threads=1).run(None, self.feeds)
        self.runner = LiteRtRunner(to_litert(self.model(), feeds=self.feeds), threads=1)
        return zip(expected, self.runner._compute(self.feeds).values(), strict=True)


def seeds(op_type):
    return [np.random.default_rng([seed, *op_type.encode()]) for seed in range(SEEDS * (4 if op_type in VARIED else 1))]


def test_every_rule_has_cases():
    assert RULES.keys() - CASES.keys() == {"QuantizeLinear", "DequantizeLinear"}


@pytest.mark.parametrize("op_type", CASES)
def test_an_operator_computes_what_onnx_runtime_does(op_type):
    for random in seeds(op_type):
        case = CASES[op_type](random)
        for expected, found in Graph(random).add(op_type, case).both():
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype), case.attributes
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4, err_msg=str(case.attributes))


@pytest.mark.parametrize("op_type", ON_INTEGERS)
def test_a_rounded_operator_is_within_one_step(op_type):
    for random in seeds(op_type):
        case = CASES[op_type](random)
        if any(np.asarray(getattr(x, "array", x)).dtype.kind == "i" for x in case.operands[:1]):
            continue
        for expected, found in Graph(random, step=0.0413).add(op_type, case).both():
            steps = np.abs(found - expected) / (2.37 * 0.0413)
            assert steps.max() < 1.01, case.attributes
            assert steps.size < 50 or steps.mean() < 0.15, case.attributes


@pytest.mark.parametrize("op_type", ["Conv", "MaxPool", "AveragePool", "Concat", "HardSwish", "Gelu", "DepthToSpace"])
def test_xnnpack_takes_the_whole_of_a_rounded_operator(op_type):
    for random in seeds(op_type)[:8]:
        case = CASES[op_type](random)
        if "Pool" in op_type:  # XNNPACK takes no pool that skips pixels
            case.attributes["strides"] = np.minimum(
                case.attributes["strides"], case.attributes["kernel_shape"]
            ).tolist()
        graph = Graph(random, step=0.05).add(op_type, case)
        graph.both()
        found = graph.runner.delegation()
        assert (found.partitions, found.outside) == (1, {})


@pytest.mark.parametrize("pads", [[0, 0, 0, 0], [1, 0, 2, 1]])
@pytest.mark.parametrize("kernel", [[2560, 2560], [2560, 3], [7, 8]])
@pytest.mark.parametrize(
    ("op_type", "more"), [("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})]
)
def test_a_pool_may_be_larger_than_its_map(op_type, more, kernel, pads):
    random = np.random.default_rng(0)
    attributes = {"kernel_shape": kernel, "strides": kernel, "pads": pads, "ceil_mode": 1, **more}
    graph = Graph(random).add(op_type, Case([Data(floats(random, 1, 640, 5, 6))], attributes))
    for expected, found in graph.both():
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_what_xnnpack_leaves_is_counted():
    random = np.random.default_rng(0)
    graph = Graph(random).add("CumSum", Case([Data(floats(random, 3, 4)), np.int64(1)]))
    graph.add("Exp", Case([Data(floats(random, 3))])).both()
    assert graph.runner.delegation().outside == {"CUMSUM": 1}


@pytest.mark.parametrize(
    ("op_type", "case", "message"),
    [
        ("NonZero", Case([Data(np.ones(3, np.float32))]), r"NonZero \(node 'tested'\)"),
        ("Reshape", Case([np.ones(4, np.float32), Data(ints(2, 2))]), "Reshape .* depends on the data"),
        ("MaxPool", Case([Data(np.ones((1, 1, 5), "f"))], {"kernel_shape": [2], "dilations": [2]}), "Pool .* dilated"),
    ],
)
def test_an_operator_with_no_form_is_refused_by_name(op_type, case, message):
    graph = Graph(np.random.default_rng(0)).add(op_type, case)
    with pytest.raises(InputError, match=message):
        to_litert(graph.model(), feeds=graph.feeds)
