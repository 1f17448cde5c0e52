"""Passes around softmax(Q Kᵀ) V that the function does not need.

A bias of the keys adds the same number to every score of a query, which Softmax ignores. Each row of the Softmax sums
to 1, so a gain or a shift for each channel can move between the values and the layer that reads the result.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modeltool.load.onnxfile.gains import note_affine
from modeltool.load.onnxfile.graph import attribute, is_op, layer_name, set_operand
from modeltool.load.onnxfile.patterns import constant_operand, only_reader, scalar_operand, source_of
from modeltool.quantization.layers import Layer, is_layer
from modeltool.quantization.qdq.placement import is_product
from modeltool.quantization.rewrites.rewrite import Draft

_MOVES = ("Reshape", "Transpose")


@dataclass(frozen=True, eq=False)
class Values:
    """The layer that makes an attention's values, the result, and the smoothing that follows that."""

    layer: Layer
    result: ir.Value
    shift: ir.Node | None
    gain: ir.Node | None


def find_biases(draft: Draft) -> Iterator[Layer | Values]:
    """The layers that make keys, and those that make values."""
    for product in [node for node in draft.graph if is_product(node)]:
        if _only_feeds_softmax(product.outputs[0], draft):
            layer, moves = _maker(product.inputs[1], with_scalars=True)
            if layer and layer.bias_slot and _is_constant_along(_channels(layer, moves, draft), -1):
                yield layer
    for value in dict.fromkeys(Layer(node).input for node in draft.graph if _is_dense(node)):
        gain = _vector_pass(value, "Mul")
        shift = _vector_pass(source_of(gain) if gain else value, "Add")
        result = source_of(first) if (first := shift or gain) else value
        is_private = all(map(_is_dense, value.consumers())) and not value.is_graph_output()
        if is_private and (layer := values_layer(result, draft)) and (layer.bias_slot or (gain and not shift)):
            yield Values(layer, result, shift, gain)


def values_layer(result: ir.Value, draft: Draft) -> Layer | None:
    """If the tensor is an attention's result: the layer whose channels it has, in their order, and that may change."""
    mixed, merging = _before_moves(result)
    product = mixed.producer()
    if not (product and is_product(product) and _is_softmax(source_of(product).producer(), draft)):
        return None
    layer, splitting = _maker(product.inputs[1])
    if layer is None or layer.name in draft.stored_integers or not merging:
        return None
    channels = _channels(layer, splitting, draft)
    if not _is_constant_along(channels, -2):
        return None
    channels = _moved(np.broadcast_to(channels[..., :1, :], draft.shape(mixed)), merging, draft)
    return layer if channels.shape[-1] == layer.stored.shape[1] and (np.diff(channels) == 1).all() else None


def apply_biases(match: Layer | Values, draft: Draft) -> None:
    if isinstance(match, Layer):
        _set_output(match, np.ones(1, np.float32), None, draft)
        return
    layer, last = match.layer, match.gain or match.shift
    readers = [Layer(node) for node in (last.outputs[0] if last else match.result).consumers()]
    gain = np.ones(1, np.float32) if match.gain is None else np.asarray(constant_operand(match.gain, "Mul"))
    bias = gain * (layer.bias_or_zeros() + (0 if match.shift is None else constant_operand(match.shift, "Add")))
    # Smoothing shifts the result to centre it, so then the bias must come before the rounding.
    slots = [slot for reader in readers if (slot := reader.bias_slot)]
    stays = match.shift is not None or len(slots) < len(readers)
    for reader, slot in () if stays else zip(readers, slots, strict=True):
        moved = reader.bias_or_zeros() + reader.matrix()[0].double().numpy() @ bias
        set_operand(*slot, draft.builder.constant(f"{reader.name}.bias", moved.astype(np.float32)))
    _set_output(layer, gain, bias if stays else None, draft)
    if last is not None:
        draft.replace(last.outputs[0], match.result)


def _set_output(layer: Layer, gain: np.ndarray, bias: np.ndarray | None, draft: Draft) -> None:
    """Multiply a MatMul's weights by a gain for each output, and replace or remove its bias."""
    slot, old, last = layer.bias_slot, layer.bias_or_zeros(), layer.node
    if (gain != 1).any():
        draft.set_weights(layer, layer.stored * gain)
    is_one_layer = slot is not None and layer_name(slot[0]) == layer.name
    if slot and bias is None:
        draft.replace(slot[0].outputs[0], layer.node.outputs[0])
    elif slot and bias is not None:
        set_operand(*slot, draft.builder.constant(f"{layer.name}.bias", bias.astype(np.float32)))
        last = slot[0] if is_one_layer else last
    note_affine(last, gain, is_one_layer * ((0 if bias is None else bias) - gain * old), along_last_axis=True)


def _is_dense(node: ir.Node) -> bool:
    return is_layer(node) and Layer(node).is_dense


def _vector_pass(value: ir.Value, op_type: str) -> ir.Node | None:
    """The node that makes the tensor by one constant for each channel, from a tensor that nothing else reads."""
    node = value.producer()
    is_vector = np.ndim(constant_operand(node, op_type)) == 1  # type: ignore[arg-type]
    return node if node and is_vector and only_reader(source_of(node)) else None


def _is_softmax(node: ir.Node | None, draft: Draft) -> bool:
    """Over the last axis."""
    if node is None or not is_op(node, "Softmax"):
        return False
    return (axis := attribute(node, "axis", -1)) == -1 or axis == len(draft.shape(source_of(node))) - 1


def _only_feeds_softmax(scores: ir.Value, draft: Draft) -> bool:
    """Through nothing but factors, masks and other terms."""
    while (node := only_reader(scores)) and (is_op(node, "Add") or scalar_operand(node, "Mul", "Div") is not None):
        scores = node.outputs[0]
    return _is_softmax(node, draft)


def _before_moves(value: ir.Value, with_scalars: bool = False) -> tuple[ir.Value, list[ir.Node]]:
    """The tensor that this one is moved from, and the moves. No other node sees any tensor on the way."""
    moves: list[ir.Node] = []
    while (node := value.producer()) and (
        is_op(node, *_MOVES) or (with_scalars and scalar_operand(node, "Mul", "Div"))
    ):
        if only_reader(source_of(node)) is not node:
            break
        value, moves = source_of(node), [node, *moves]
    return value, moves


def _maker(operand: ir.Value | None, with_scalars: bool = False) -> tuple[Layer | None, list[ir.Node]]:
    """The MatMul layer whose output, with its bias, only becomes this operand; and the moves between."""
    if operand is None or only_reader(operand) is None:
        return None, []
    value, moves = _before_moves(operand, with_scalars)
    last = value.producer()
    node = source_of(last).producer() if last and constant_operand(last, "Add") is not None else last
    if node is None or not is_op(node, "MatMul") or not is_layer(node):
        return None, []
    layer = Layer(node)
    return layer if node is last or layer.bias_slot else None, moves


def _channels(layer: Layer, moves: Sequence[ir.Node], draft: Draft) -> np.ndarray:
    """For each element after the moves, the layer's output channel that it comes from."""
    shape = draft.shape(layer.node.outputs[0])
    return _moved(np.broadcast_to(np.arange(shape[-1], dtype=np.int32), shape), moves, draft)


def _moved(array: np.ndarray, moves: Sequence[ir.Node], draft: Draft) -> np.ndarray:
    for node in moves:
        is_transpose = is_op(node, "Transpose")
        array = (
            array.transpose(attribute(node, "perm")) if is_transpose else array.reshape(draft.shape(node.outputs[0]))
        )
    return array


def _is_constant_along(array: np.ndarray, axis: int) -> bool:
    """An axis of one element shows nothing."""
    return array.ndim > 1 and array.shape[axis] > 1 and not np.diff(array, axis=axis).any()
