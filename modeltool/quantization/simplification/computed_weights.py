"""Storing the weights that a graph computes from constants on each run, such as standardised ones."""

from math import prod

import onnx_ir as ir

from modeltool.backends.onnxruntime.session import open_session
from modeltool.load.onnxfile.graph import LAYER_TYPES, Builder, is_constant, is_op, layer_name, set_operand, tidy

_ROUNDING = ("QuantizeLinear", "DequantizeLinear")
_DRAWING = ("Random", "Dropout", "Bernoulli", "Multinomial")
_MOST_VALUES = 2**24  # more is a tied embedding, which must not be stored twice


def store_computed_weights(ir_model: ir.Model, label: str) -> set[str]:
    """Returns the names of the layers that changed.

    The optimizer leaves these, since it folds no node with several outputs, as a BatchNorm in training mode has.
    """
    graph, fixed = ir_model.graph, set[ir.Value]()
    for node in filter(_is_plain, graph):
        if all(value in fixed or is_constant(value) for value in node.inputs if value):
            fixed.update(node.outputs)
    slots = {
        (node, position): value
        for node in graph
        for position, value in enumerate(node.inputs)
        if is_op(node, *LAYER_TYPES) and position and value and value in fixed and _size(value) <= _MOST_VALUES
    }
    if not (weights := list(dict.fromkeys(slots.values()))):
        return set()
    part = ir.Model(ir.convenience.extract(graph, [], weights), ir_version=ir_model.ir_version)
    arrays, builder = open_session(part, label, optimise=False, arena=False).run(None, {}), Builder(graph)
    stored = {old: builder.constant(f"{old.name}.stored", array) for old, array in zip(weights, arrays, strict=True)}
    for slot, value in slots.items():
        set_operand(*slot, stored[value])
    tidy(ir_model)
    return {layer_name(node) for node, _ in slots}


def _is_plain(node: ir.Node) -> bool:
    """Whether a node's inputs alone decide its result, and it does not unpack integers."""
    has_branches = any(found.type == ir.AttributeType.GRAPH for found in node.attributes.values())
    return node.domain in ("", "ai.onnx") and not (has_branches or node.op_type.startswith(_ROUNDING + _DRAWING))


def _size(value: ir.Value) -> int:
    return prod(size for size in value.shape or () if isinstance(size, int))
