"""A first convolution of stride 2, as one of stride 1 over blocks of 2×2 pixels.

A block's 4·C values are enough channels for the direct kernel, and an even kernel needs no more products there.
An odd one gets a row and a column of zeros.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from modeltool.backends.onnxruntime.cost import INPUT_MULTIPLE
from modeltool.load.onnxfile.graph import attribute, layer_name, set_operand
from modeltool.quantization.layers import Layer, layers_of
from modeltool.quantization.rewrites.rewrite import Draft, Skipped

_SMALLEST_KERNEL = 6  # a smaller one is as fast with a fourth channel of zeros
_FEW_OUTPUTS = 48  # with so few, copying the patches takes longer than the products that the zeros add


def find(draft: Draft) -> Iterator[Layer | Skipped]:
    for layer in layers_of(draft.graph):
        if not (draft.editable(layer.node) and draft.is_static(layer.node) and _has_even_steps(layer)):
            continue
        pictures = [value.shape for value in draft.graph.inputs if value.shape is not None and len(value.shape) == 4]
        is_fixed = pictures and all(isinstance(size, int) for shape in pictures for size in shape[2:])
        if is_fixed and not np.any(np.array(draft.shape(layer.input)[2:]) % 2):
            yield layer
        else:
            yield Skipped(layer_name(layer.node), "its picture's sides are free or odd")


def _has_even_steps(layer: Layer) -> bool:
    outputs, channels, *kernel = layer.stored.shape
    if layer.groups > 1 or channels >= INPUT_MULTIPLE or tuple(attribute(layer.node, "strides", ())) != (2, 2):
        return False
    if attribute(layer.node, "auto_pad", "NOTSET") != "NOTSET" or max(attribute(layer.node, "dilations", (1,))) > 1:
        return False
    is_even = not any(size % 2 for size in (*kernel, *layer.pads((0, 0))))
    return min(kernel) >= _SMALLEST_KERNEL and (is_even or outputs <= _FEW_OUTPUTS)


def _with_even_kernel(layer: Layer) -> tuple[np.ndarray, list[int]]:
    """The weights and the padding of the same convolution, with taps of zero that put it on the blocks' grid."""
    pads = np.array(layer.pads((0, 0)))
    before = pads[:2] % 2
    after = (before + layer.stored.shape[2:]) % 2
    weight = np.pad(layer.stored, [(0, 0), (0, 0), *zip(before, after, strict=True)])
    return weight, (pads + np.concatenate([before, after])).tolist()


def apply(layer: Layer, draft: Draft) -> None:
    """The runtime copies whole rows and moves one axis quickly, and it cancels the last move against its own."""
    (_, channels, height, width), value, name = draft.shape(layer.input), layer.input, f"{layer.input.name}_blocks"
    for shape, order in (
        ((0, channels, height // 2, 2, width), (0, 1, 3, 2, 4)),
        ((0, 2 * channels, height // 2, width), (0, 2, 3, 1)),
        ((0, height // 2, width // 2, 4 * channels), (0, 3, 1, 2)),
    ):
        value = draft.builder.node("Reshape", [value, draft.integers(f"{name}.shape", shape)], name)
        value = draft.builder.node("Transpose", [value], name, perm=list(order))
    value.type = ir.TensorType(ir.DataType.FLOAT)
    if layer.input.name in draft.grids:
        draft.grids[value.name or ""] = draft.grids[layer.input.name or ""]
    weight, pads = _with_even_kernel(layer)
    outputs, _, rows, columns = weight.shape
    # A block's values are ordered by column, channel and row.
    weight = weight.reshape(outputs, channels, rows // 2, 2, columns // 2, 2).transpose(0, 5, 1, 3, 2, 4)
    # An odd padding at the end is rounded down: with all else even, no window reaches its last row.
    halved = {"pads": pads, "strides": (2, 2), "kernel_shape": (rows, columns)}
    for title, sizes in halved.items():
        layer.node.attributes[title] = ir.AttrInt64s(title, [size // 2 for size in sizes])
    draft.set_weights(layer, weight.reshape(outputs, 4 * channels, rows // 2, columns // 2))
    set_operand(layer.node, 0, value)
