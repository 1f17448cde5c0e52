"""Activations that are scaled at run time, each row (token) by itself.

x = step · u, where the row's step is the smallest that fits u into 0..255 around a fixed zero point. The layer
multiplies u on integers, and its result is scaled by the step again. No row depends on its batch.
"""

import numpy as np
import onnx_ir as ir

from modeltool.load.onnxfile.graph import Builder, is_op, operand, redirect
from modeltool.load.onnxfile.patterns import is_gelu_output
from modeltool.quantization.layers import Layer
from modeltool.quantization.numerics.ranges import LEVELS

_AXES_AS_INPUT_OPSET = 18
_LOWEST_GELU = -0.171


def usual_zero_point(value: ir.Value) -> int:
    """A zero point chosen without data: low where the operator before gives no negative values."""
    return 1 if is_op(value.producer(), "Relu", "Softmax", "Sigmoid") else 128


def lowest_value(value: ir.Value) -> float | None:
    """The lower bound of a ReLU or a GELU. Nearly every row reaches it, so no pass has to find the row's minimum."""
    return 0.0 if is_op(value.producer(), "Relu") else _LOWEST_GELU if is_gelu_output(value) else None


def reduced(op_type: str, value: ir.Value, axis: int, name: str, builder: Builder) -> ir.Value:
    """A reduction over one axis, which is kept, as the graph's opset spells it."""
    if op_type == "ReduceSum" or builder.graph.opset_imports[""] >= _AXES_AS_INPUT_OPSET:
        return builder.node(op_type, [value, builder.constant(f"{name}.axes", np.array([axis], np.int64))], name)
    return builder.node(op_type, [value], name, axes=[axis])


def row_steps(value: ir.Value, zero_point: int, low: float | None, builder: Builder) -> ir.Value:
    name, needs = f"{value.name}_step", []
    for op_type, room in (("ReduceMax", LEVELS - zero_point), ("ReduceMin", -zero_point))[: 1 + (low is None)]:
        extreme = reduced(op_type, value, -1, name, builder)
        needs.append(builder.node("Mul", [extreme, builder.constant(f"{name}.share", np.float32(1 / room))], name))
    least = np.float32(max(1e-20, -(low or 0) / zero_point))
    return builder.node("Max", [*needs, builder.constant(f"{name}.least", least)], name)


def scale_result(layer: Layer, steps: ir.Value, builder: Builder) -> None:
    """Multiply the layer's product by each row's step, and only then add a Gemm's bias."""
    node, name = layer.node, f"{layer.name}_rescaled"
    product = builder.node(node.op_type, node.inputs[:2], f"{layer.name}_product", node, **node.attributes)
    result = builder.node("Mul", [product, steps], name, node)
    if (bias := operand(node, 2)) is not None:
        result = builder.node("Add", [result, bias], name, node)
    redirect(node.outputs[0], result, builder)
