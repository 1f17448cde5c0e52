"""Chains of Mul, Add and BN with constants, folded into the convolution before or after them.

What cannot fold becomes one BatchNormalization, which runs on integers as a depthwise convolution.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modeltool.load.onnxfile.gains import note_affine
from modeltool.load.onnxfile.graph import attribute, is_op, set_operand, sole_consumer
from modeltool.load.onnxfile.patterns import (
    affine_terms,
    constant_operand,
    gelu_nodes,
    norm_terms,
    scalar_operand,
    source_of,
)
from modeltool.quantization.layers import Layer
from modeltool.quantization.rewrites.rewrite import Draft

_LEAST_SCALE = 1e-12  # anything smaller cannot be divided by again


@dataclass(frozen=True, eq=False)
class Chain:
    """`end` is source · scale + shift."""

    source: ir.Value
    end: ir.Value
    scale: np.ndarray
    shift: np.ndarray
    maker: Layer | None
    readers: list[Layer]


def find(draft: Draft) -> Iterator[Chain]:
    seen, spatial = gelu_nodes(draft.graph), _feature_maps(draft.graph)
    for first in list(draft.graph):
        is_candidate = norm_terms(first) or constant_operand(first, "Add", "Sub", "Mul", "Div") is not None
        if first in seen or not is_candidate or (source := source_of(first)) not in spatial:
            continue
        shape, nodes, node = draft.shape(source), [], first
        scale, shift = np.ones(1), np.zeros(1)
        while len(shape) > 2 and node not in seen and (terms := affine_terms(node, len(shape))):
            if max(map(len, terms)) > shape[1]:
                break
            scale, shift = scale * terms[0], shift * terms[0] + terms[1]
            nodes.append(node)
            node = sole_consumer(node.outputs[0])  # type: ignore[assignment]
        seen.update(nodes)
        if not nodes or (end := nodes[-1].outputs[0]).is_graph_output():
            continue
        can_fold = np.abs(scale).min() > _LEAST_SCALE
        maker = draft.editable(source.producer()) if can_fold and sole_consumer(source) else None
        readers = [layer for use in end.uses() if (layer := draft.editable(use.node))]
        readers = readers if can_fold and len(readers) == len(end.uses()) else []
        is_settled = len(nodes) == 1 and (norm_terms(first) or scalar_operand(first, "Add", "Mul") is not None)
        has_work = readers and ((scale != 1).any() or not any(layer.is_padded for layer in readers))
        if maker or has_work or not is_settled:
            yield Chain(source, end, scale, shift, maker, readers)


def _feature_maps(graph: ir.Graph) -> set[ir.Value]:
    """The tensors that come from a convolution and lead to one, with their channels still on axis 1."""
    others = ("Transpose", "Reshape", "Flatten", "Shape", "MatMul", "Gemm")
    after, before = set[ir.Value | None](), set[ir.Value | None]()
    for node in graph:
        if is_op(node, "Conv", "ConvTranspose") or not (is_op(node, *others) or after.isdisjoint(node.inputs)):
            after.update(node.outputs)
    for node in reversed(graph):
        if is_op(node, "Conv", "ConvTranspose") or not before.isdisjoint(node.outputs):
            before.update(node.inputs)
    return {value for value in after & before if value}


def apply(chain: Chain, draft: Draft) -> None:
    value, scale, shift = chain.source, chain.scale, chain.shift
    if (maker := chain.maker) is not None:
        draft.set_weights(maker, maker.stored * maker.by_output(scale), maker.bias_or_zeros() * scale + shift)
        note_affine(maker.node, scale, shift)
    elif chain.readers:
        stays = shift.any() and any(layer.is_padded for layer in chain.readers)  # padding is zero after the shift
        for layer in chain.readers:
            draft.set_weights(layer, layer.stored * layer.by_input(scale), None if stays else _shifted(layer, shift))
        value = shifted_by(value, shift / scale, draft) if stays else value
    else:
        value = as_norm(value, scale, shift, draft)
    draft.replace(chain.end, value)


def _shifted(layer: Layer, shift: np.ndarray) -> np.ndarray:
    """The bias with which the layer gives on x what it gave on x + shift."""
    return layer.bias_or_zeros() + (layer.stored * layer.by_input(shift)).reshape(len(layer.stored), -1).sum(1)


def shifted_by(value: ir.Value, shift: np.ndarray, draft: Draft) -> ir.Value:
    if np.ptp(shift):
        return as_norm(value, np.ones(1), shift, draft)
    number = draft.builder.constant(f"{value.name}.shift", np.float32(shift[0]))
    return draft.builder.node("Add", [value, number], f"{value.name}_shifted")


def as_norm(value: ir.Value, scale: np.ndarray, shift: np.ndarray, draft: Draft) -> ir.Value:
    """value · scale + shift, by channel, as a BatchNormalization."""
    name, shape = f"{value.name}_affine", draft.shape(value)
    vectors = [np.broadcast_to(value, shape[1]).astype(np.float32) for value in (scale, shift, 0, 1)]
    operands = [draft.builder.constant(f"{name}.terms", vector) for vector in vectors]
    result = draft.builder.node("BatchNormalization", [value, *operands], name, epsilon=0.0)
    result.type, result.shape = ir.TensorType(ir.DataType.FLOAT), ir.Shape([None, shape[1], *[None] * len(shape[2:])])
    draft.shapes[result] = shape
    return result


def find_shifts(draft: Draft) -> Iterator[tuple[ir.Node, Layer]]:
    """Scalars that are added only for a padded convolution."""
    for node in [node for node in draft.graph if scalar_operand(node, "Add")]:
        layer = draft.editable(sole_consumer(node.outputs[0]))
        is_explicit = layer is not None and attribute(layer.node, "auto_pad", "NOTSET") == "NOTSET"
        if not (layer and is_explicit and draft.is_static(layer.node)) or source_of(node).is_graph_input():
            continue
        if len(draft.shape(source_of(node))) == layer.stored.ndim:
            yield node, layer


def apply_shift(match: tuple[ir.Node, Layer], draft: Draft) -> None:
    """The bias takes the scalar c, and the padding becomes −c. Padding is a copy, which rounds nothing again."""
    (node, layer), builder = match, draft.builder
    shift, name = np.array([scalar_operand(node, "Add")]), f"{node.outputs[0].name}_padded"
    before, after = np.reshape(layer.pads((0,) * (layer.stored.ndim - 2)), (2, -1))
    pads = draft.integers(f"{name}.pads", [0, 0, *before, 0, 0, *after])
    filler = builder.constant(f"{name}.value", np.float32(-shift[0]))
    draft.set_weights(layer, layer.stored, _shifted(layer, shift))
    layer.node.attributes.pop("pads", None)
    set_operand(layer.node, 0, builder.node("Pad", [source_of(node), pads, filler], name))
