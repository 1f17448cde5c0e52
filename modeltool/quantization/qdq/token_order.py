"""Computing attention's queries, keys and values as tokens × batch × channels.

From that order, ONNX Runtime's MatMul reads each head where it lies. From the usual one, it first copies the heads out.
So one Transpose of the input stands in for three of the results, and at batch 1 it is a plain copy.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modeltool.backends.costs import ShapeOf
from modeltool.load.onnxfile.gains import TOKENS_FIRST
from modeltool.load.onnxfile.graph import Builder, attribute, is_constant, is_op, redirect, sole_consumer
from modeltool.load.onnxfile.patterns import constant_operand, only_reader, scalar_operand

_SWAPPED = [1, 0, 2]
_TO_HEADS = ([0, 2, 1, 3], [0, 2, 3, 1])  # the second for keys


@dataclass(frozen=True)
class _Projection:
    """A layer, and the way from its result to the heads that a product reads."""

    layer: tuple[ir.Node, ...]  # the MatMul, and any Add of its bias
    reshape: ir.Node
    transpose: ir.Node
    heads: tuple[int, int]  # how many, and how wide


def put_tokens_first(builder: Builder, shape: ShapeOf) -> None:
    """Change each rounded tensor that only such layers read, if there are several."""
    for rounding in [node for node in builder.graph if is_op(node, "QuantizeLinear")]:
        source = rounding.inputs[0]
        assert source is not None
        found = [_projection(reader, shape(source), shape) for reader in _readers(rounding)]
        projections = [one for one in found if one is not None]
        if len(projections) < max(2, len(found)):
            continue
        rounding.replace_input_with(0, _swapped(source, builder))
        for value in (rounding.outputs[0], *(node.outputs[0] for node in rounding.successors())):
            value.shape = None
        for projection in projections:
            _reorder(projection, builder)


def restore_token_order(builder: Builder) -> None:
    for node in [node for node in builder.graph if node.metadata_props.pop(TOKENS_FIRST, None)]:
        source, order = node.inputs[0], list(attribute(node, "perm", ()))
        if source is not None and order == _SWAPPED:
            redirect(node.outputs[0], source, builder)
        elif order:
            _swap_sources(node)
        node.outputs[0].shape = None


def _readers(rounding: ir.Node) -> Iterator[ir.Node]:
    for after in rounding.successors():
        yield from after.successors() if is_op(after, "DequantizeLinear") else [after]


def _projection(node: ir.Node, rows: tuple[int, ...], shape: ShapeOf) -> _Projection | None:
    """`rows` is the shape of the node's input."""
    weight = node.inputs[-1].producer() if is_op(node, "MatMul") and node.inputs[-1] else None
    if weight is None or not is_op(weight, "DequantizeLinear") or not is_constant(weight.inputs[0]):
        return None
    bias = sole_consumer(node.outputs[0])
    is_biased = (array := constant_operand(bias, "Add")) is not None and array.ndim == 1
    layer = (node, bias) if bias and is_biased else (node,)
    reshape = only_reader(layer[-1].outputs[0])
    transpose = sole_consumer(reshape.outputs[0]) if reshape and is_op(reshape, "Reshape") else None
    if reshape is None or transpose is None or (order := list(attribute(transpose, "perm", ()))) not in _TO_HEADS:
        return None
    operand = _as_operand(transpose.outputs[0])
    if operand is None or len(rows) != 3 or len(shape(operand)) != 4:
        return None
    batch, tokens, heads, width = (shape(operand)[order.index(axis)] for axis in range(4))
    return _Projection(layer, reshape, transpose, (heads, width)) if (batch, tokens) == rows[:2] else None


def _as_operand(value: ir.Value) -> ir.Value | None:
    """The tensor as a float MatMul reads it, which may be after a factor. None if something else reads it."""
    reader = only_reader(value)
    if reader is not None and scalar_operand(reader, "Mul", "Div") is not None:
        return _as_operand(reader.outputs[0])
    return value if is_op(reader, "MatMul") else None


def _reorder(projection: _Projection, builder: Builder) -> None:
    reshape, result = projection.reshape, projection.layer[-1].outputs[0]
    sizes = np.array([0, 0, *projection.heads], np.int64)  # 0 keeps an axis as it is
    reshape.replace_input_with(1, builder.constant(f"{reshape.name}.heads", sizes))
    reshape.attributes.pop("allowzero", None)
    for reader in [node for node in result.consumers() if node is not reshape]:  # these ask for its shape
        reader.replace_input_with(0, _swapped(result, builder))
    _swap_sources(projection.transpose)
    for node in (*projection.layer, reshape, projection.transpose):
        node.metadata_props[TOKENS_FIRST] = "1"
        node.outputs[0].shape = None


def _swapped(value: ir.Value, builder: Builder) -> ir.Value:
    result = builder.node("Transpose", [value], f"{value.name}_swapped", value.producer(), perm=_SWAPPED)
    builder.graph[-1].metadata_props[TOKENS_FIRST] = "1"
    return result


def _swap_sources(transpose: ir.Node) -> None:
    """Make a Transpose give the same result from an input whose first two axes are swapped."""
    order = [1 - axis if axis < 2 else axis for axis in attribute(transpose, "perm")]
    transpose.attributes["perm"] = ir.AttrInt64s("perm", order)
