"""Bringing the layers before a BN into the form that the planner folds: one weight and one plain bias."""

import numpy as np
import onnx_ir as ir

from modeltool.load.onnxfile.graph import (
    Builder,
    attribute,
    constant,
    is_op,
    operand,
    redirect,
    set_operand,
    sole_consumer,
    tidy,
)


def gather_biases(ir_model: ir.Model) -> None:
    """Move a separate bias Add, and a Gemm's alpha and beta, into the layer's own tensors, in place."""
    builder = Builder(ir_model.graph)
    for node in list(ir_model.graph):
        if is_op(node, "Conv", "ConvTranspose", "Gemm") and (weight := constant(node.inputs[1])) is not None:
            _gather(node, weight, builder)
    tidy(ir_model)


def _gather(node: ir.Node, weight: np.ndarray, builder: Builder) -> None:
    output, own = node.outputs[0], operand(node, 2)
    after = sole_consumer(output)
    add = after if after is not None and is_op(after, "Add") else None
    if not is_op(sole_consumer(add.outputs[0]) if add else after, "BatchNormalization"):
        return
    is_row = is_op(node, "Conv") or attribute(node, "transB", 0)
    channels = weight.shape[0] if is_row else weight.shape[1] * attribute(node, "group", 1)
    parts = [_per_channel(own, 2, channels, attribute(node, "beta", 1))] if own else []
    parts += [_per_channel(add.inputs[add.inputs[0] is output], weight.ndim, channels)] if add else []
    known = [part for part in parts if part is not None]
    if len(known) < len(parts):
        return
    is_plain = add is None and attribute(node, "beta", 1) == 1 and (own is None or len(own.shape or ()) == 1)
    if known and not is_plain:
        set_operand(node, 2, builder.constant(f"{output.name}.bias", np.sum(known, 0).astype(weight.dtype)))
    if (alpha := attribute(node, "alpha", 1)) != 1:
        set_operand(node, 1, builder.constant(f"{output.name}.weight", (weight * alpha).astype(weight.dtype)))
    for name in node.attributes.keys() & {"alpha", "beta"}:
        del node.attributes[name]
    if add:
        redirect(add.outputs[0], output, builder)


def _per_channel(value: ir.Value | None, rank: int, channels: int, factor: float = 1) -> np.ndarray | None:
    """The constant as one value a channel, if that is how it broadcasts over a tensor of this rank."""
    array, maker = constant(value), value.producer() if value else None
    if maker is not None and is_op(maker, "Reshape"):  # Paddle stores a vector, and reshapes it in the graph
        vector, shape = map(constant, maker.inputs)
        array = None if vector is None or shape is None or 0 in shape else vector.reshape(shape)
    if array is None or array.ndim > rank or array.size not in (1, channels):
        return None
    sizes = (1,) * (rank - array.ndim) + array.shape
    return np.broadcast_to(factor * array.astype(np.float64).ravel(), channels) if sizes[1] == array.size else None
