"""Feeding the first convolution the pixels themselves.

Normalised images lie on one grid a channel: x = step·(u − offset), with u from 0 to 255. A single scale for
the whole tensor cannot hold those three grids, and rounds every pixel. So the graph maps x to u − z, for one zero
point z, and the convolution takes over the rest:  W x  =  (W·step) (u − z) − W·step·(offset − z).

The last term counts only the taps inside the picture. The direct kernel needs a fourth channel anyway, so that one
marks the inside with a constant, and its weights hold the term.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import onnx_ir as ir

from modeltool.backends.onnxruntime.cost import INPUT_MULTIPLE
from modeltool.load.onnxfile.graph import attribute, set_operand
from modeltool.options.groups import QuantizeOptions
from modeltool.quantization.layers import Layer, layers_of
from modeltool.quantization.numerics.ranges import LEVELS, ActivationGrid
from modeltool.quantization.qdq.placement import reaching_outputs
from modeltool.quantization.rewrites.rewrite import Draft, Skipped
from modeltool.quantization.samples import finite_inputs

_MOST_DIRECT_TAPS = 25  # with more, the general kernel on three channels is faster than the direct one on four
MARK = 16  # large enough that its weights are no larger than the others
_SAME_OFFSET = 1e-4
_LEAST_LEVELS, _SAMPLES = 32, 32


PixelGrid = tuple[np.ndarray, np.ndarray]  # the step and the offset of each channel


def _pixel_grid(batches: Iterable[np.ndarray]) -> PixelGrid | None:
    """The grid that every value of each channel lies on, if there is one."""
    seen: list[np.ndarray] = []
    for batch in batches:
        if batch.ndim != 4 or batch.shape[1] > INPUT_MULTIPLE or batch.dtype != np.float32:
            return None
        seen = seen or [np.empty(0, np.float32)] * batch.shape[1]
        seen = [np.union1d(known, batch[:, channel]) for channel, known in enumerate(seen)]
        if any(len(values) > LEVELS + 1 for values in seen):
            return None
    steps, offsets = [], []
    for values in (batch.astype(np.float64) for batch in seen):
        if len(values) < _LEAST_LEVELS or not np.isfinite(values).all():
            return None
        width = round((values[-1] - values[0]) / np.diff(values).min())
        step = (values[-1] - values[0]) / width
        levels = (values - values[0]) / step
        # Levels that the data never reached are shared between the two ends. Zero must fit, for padding.
        spare, zero = LEVELS - width, -values[0] / step
        offset = zero + np.clip(spare // 2, np.ceil(-zero - 1e-3), np.floor(LEVELS - zero + 1e-3))
        if spare < 0 or np.abs(levels - levels.round()).max() > 0.01 or not -0.01 <= offset - zero <= spare + 0.01:
            return None
        steps.append(step)
        offsets.append(offset)
    return np.array(steps), np.array(offsets)


def seen_pixel_grid(position: int, draft: Draft) -> PixelGrid | None:
    """Of the input at this position, on a few samples."""
    return _pixel_grid(list(inputs.values())[position] for inputs in finite_inputs(draft.data.at_most(_SAMPLES)))


def suits(options: QuantizeOptions) -> bool:
    return not options.deployment.symmetric and not options.deployment.has_integer_ends


def find(draft: Draft) -> Iterator[tuple[Layer, PixelGrid] | Skipped]:
    graph, heads = draft.graph, reaching_outputs(draft.graph, draft.plan)
    for layer in layers_of(graph):
        is_first = layer.is_conv and layer.input.is_graph_input() and layer.node.outputs[0] not in heads
        if not is_first or not draft.is_static(layer.node) or layer.input.name in draft.grids:
            continue
        if layer.name in draft.stored_integers:
            yield Skipped(layer.name, "its integer weights keep their grid")
        elif layer.groups > 1 or attribute(layer.node, "auto_pad", "NOTSET").startswith("SAME"):
            yield Skipped(layer.name, "it has groups or automatic padding")
        elif grid := seen_pixel_grid(list(graph.inputs).index(layer.input), draft):
            yield layer, grid
        else:
            yield Skipped(layer.name, "its input is not an image of 8-bit pixels")


def apply(match: tuple[Layer, PixelGrid], draft: Draft) -> None:
    (layer, (step, offset)), builder = match, draft.builder
    value, name = layer.input, f"{layer.input.name}_pixels"
    zero_point = int(offset.mean().round())
    weight, excess = layer.stored.astype(np.float64) * step[:, None, None], offset - zero_point
    correction = -(weight * excess[:, None, None]).sum(1, keepdims=True)  # of each tap that is inside the picture
    is_small = math.prod(weight.shape[2:]) <= _MOST_DIRECT_TAPS and draft.options.deployment.is_onnxruntime
    extra = -len(step) % INPUT_MULTIPLE * is_small
    is_uneven = layer.is_padded and np.abs(excess).max() > _SAME_OFFSET
    if is_uneven and not extra:  # the padding is zero before the mapping, so it moves out of the convolution
        top, left, bottom, right = layer.pads((0, 0))
        pads = draft.integers(f"{name}.pads", [0, 0, top, left, 0, 0, bottom, right])
        value = builder.node("Pad", [value, pads], f"{name}_padded")
        layer.node.attributes.pop("pads", None)
    for op_type, numbers in (("Mul", 1 / step), ("Add", excess)):
        terms = builder.constant(f"{name}.terms", numbers.astype(np.float32)[:, None, None])
        value = builder.node(op_type, [value, terms], name)
        value.type = ir.TensorType(ir.DataType.FLOAT)
    bias, weight = layer.bias_or_zeros(), np.pad(weight, ((0, 0), (0, extra), (0, 0), (0, 0)))
    mark = MARK if zero_point < LEVELS // 2 else -MARK
    if extra:
        pads = draft.integers(f"{name}.pads", [0, 0, 0, 0, 0, extra, 0, 0])
        value = builder.node("Pad", [value, pads, builder.constant(f"{name}.mark", np.float32(mark))], f"{name}_wide")
        weight[:, -1:] = correction / mark
    else:
        bias = bias + correction.sum((1, 2, 3))
    set_operand(layer.node, 0, value)
    draft.set_weights(layer, weight, bias)
    draft.grids[value.name or ""] = ActivationGrid(1.0, zero_point)
