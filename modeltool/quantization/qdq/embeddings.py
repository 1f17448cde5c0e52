"""Embedding tables as int8, with a scale for each row. Only the rows that are looked up become float."""

import numpy as np
import onnx_ir as ir

from modeltool.core.targets import Target
from modeltool.load.onnxfile.graph import (
    Builder,
    attribute,
    constant,
    is_constant,
    is_op,
    layer_name,
    redirect,
    set_operand,
)
from modeltool.options.filters import TensorInfo
from modeltool.quantization.qdq.weights import float_weight

_LEAST_ELEMENTS = 2**20  # a smaller table saves too little for the noise that it adds


def lookups(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in graph if is_op(node, "Gather") and attribute(node, "axis", 0) == 0 and _is_table(node)]


def _is_table(node: ir.Node) -> bool:
    value, table = node.inputs[0], constant(node.inputs[0])
    if value is None or table is None or is_constant(node.inputs[1]):
        return False
    return table.ndim == 2 and table.dtype == np.float32 and table.size >= _LEAST_ELEMENTS and len(value.uses()) == 1


def table_of(node: ir.Node) -> np.ndarray:
    return np.asarray(constant(node.inputs[0]))


def describe(node: ir.Node) -> TensorInfo:
    return TensorInfo(f"{layer_name(node)}.weight", table_of(node).shape, "float32", ("Embedding", "Gather"))


def rounded_table(node: ir.Node, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """The integers, and a scale for each row."""
    table = table_of(node)
    scale = (np.abs(table).max(1, keepdims=True) / (2 ** (bits - 1) - 1)).clip(min=np.finfo(np.float32).tiny)
    return (table / scale).round().astype(np.int8), scale


def quantize_lookup(node: ir.Node, bits: int, target: Target, builder: Builder) -> None:
    (codes, scale), name = rounded_table(node, bits), layer_name(node)
    integers = builder.constant(f"{name}.weight.integers", codes)
    if target.strict_integers:
        set_operand(node, 0, float_weight(integers, scale.ravel(), 0, 2, f"{name}.weight", target, builder))
        return
    rows = builder.node("Gather", [integers, node.inputs[1]], f"{name}_integers", node)
    steps = builder.constant(f"{name}.weight.scale", scale)
    scales = builder.node("Gather", [steps, node.inputs[1]], f"{name}_scale", node)
    floats = builder.node("Cast", [rows], f"{name}_cast", node, to=int(ir.DataType.FLOAT))
    redirect(node.outputs[0], builder.node("Mul", [floats, scales], f"{name}_rows", node), builder)


def float_lookup(node: ir.Node, builder: Builder) -> ir.Value | None:
    """If the node ends a quantized lookup, the same rows from a float table."""
    cast, scales = (value and value.producer() for value in node.inputs) if is_op(node, "Mul") else (None, None)
    rows = cast.inputs[0].producer() if cast and is_op(cast, "Cast") and cast.inputs[0] else None
    if not (rows and scales and rows.op_type == scales.op_type == "Gather" and rows.inputs[1] is scales.inputs[1]):
        return None
    integers, scale, name = constant(rows.inputs[0]), constant(scales.inputs[0]), layer_name(rows)
    if integers is None or scale is None or integers.dtype != np.int8 or attribute(rows, "axis", 0):
        return None
    return builder.node("Gather", [builder.constant(f"{name}.weight", integers * scale), rows.inputs[1]], name, rows)
