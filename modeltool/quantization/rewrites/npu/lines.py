"""HardSigmoid, PReLU and BN as lines and rectifiers, which every NPU runs at 8 and at 16 bits.

This comes after equalization, which knows a hard-swish by its HardSigmoid.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from modeltool.load.onnxfile.gains import note_affine
from modeltool.load.onnxfile.graph import constant, is_op, sole_consumer
from modeltool.load.onnxfile.patterns import hard_terms, norm_terms, source_of
from modeltool.quantization.layers import Layer, is_layer
from modeltool.quantization.rewrites.affine import as_norm
from modeltool.quantization.rewrites.rewrite import Draft

_FEATURE_MAPS = (3, 4)  # the ranks at which a BN can be written as a depthwise convolution


def find(draft: Draft) -> Iterator[ir.Node]:
    for node in list(draft.graph):
        is_flat_norm = norm_terms(node) is not None and len(draft.shape(source_of(node))) not in _FEATURE_MAPS
        if is_flat_norm or is_op(node, "HardSigmoid", "PRelu"):
            yield node


def apply(node: ir.Node, draft: Draft) -> None:
    builder, source, name = draft.builder, source_of(node), f"{node.outputs[0].name}_plain"
    if (terms := norm_terms(node)) is not None:
        value = _line(source, *terms, draft)
    elif is_op(node, "HardSigmoid"):
        slope, offset = hard_terms(node)
        bounds = [builder.constant(f"{name}.bound", np.float32(bound)) for bound in (0, 1)]
        value = builder.node("Clip", [_line(source, np.array([slope]), np.array([offset]), draft), *bounds], name, node)
    else:  # PReLU(x) = x + (1 − a) · ReLU(−x)
        slopes = np.asarray(constant(node.inputs[1]))
        below = builder.node("Relu", [_with_constant("Mul", source, np.array(-1), draft)], f"{name}_below")
        value = builder.node("Add", [source, _with_constant("Mul", below, 1 - slopes, draft)], name, node)
    draft.replace(node.outputs[0], value)


def _with_constant(op_type: str, value: ir.Value, numbers: np.ndarray, draft: Draft) -> ir.Value:
    name = f"{value.name}_{op_type.lower()}"
    operand = draft.builder.constant(f"{name}.numbers", numbers.astype(np.float32))
    return draft.builder.node(op_type, [value, operand], name)


def _line(value: ir.Value, scale: np.ndarray, shift: np.ndarray, draft: Draft) -> ir.Value:
    """value · scale + shift, by channel. A layer that nothing else reads takes it in."""
    maker, rank = value.producer(), len(draft.shape(value))
    if maker is not None and is_op(maker, "Conv", "Gemm") and is_layer(maker) and sole_consumer(value):
        layer = Layer(maker)
        if layer.name not in draft.stored_integers:
            draft.set_weights(layer, layer.stored * layer.by_output(scale), layer.bias_or_zeros() * scale + shift)
            note_affine(maker, scale, shift)
            return value
    if rank in _FEATURE_MAPS:
        return as_norm(value, scale, shift, draft)
    by_channel = (-1, *[1] * (rank - 2))
    scaled = _with_constant("Mul", value, scale.reshape(by_channel), draft)
    return _with_constant("Add", scaled, shift.reshape(by_channel), draft)
