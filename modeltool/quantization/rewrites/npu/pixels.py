"""An integer input whose codes are the picture's own pixels, for a graph that runs on integers alone.

The model takes x = step · (u − offset), with u from 0 to 255, and a step and an offset for each channel. An integer
input has one of each: v = s · (u − z). Where the two differ, the first convolution takes over the rest:
W x = (W · step / s) v − W · step · (offset − z).

The last term counts only the taps inside the picture. So a padded convolution gets one more channel, which marks the
inside with a constant, and whose weights hold the term.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from modeltool.load.onnxfile import units
from modeltool.load.onnxfile.graph import attribute, set_operand, sole_consumer
from modeltool.quantization.layers import Layer
from modeltool.quantization.numerics.ranges import LEVELS, ActivationGrid
from modeltool.quantization.rewrites.rewrite import Draft, Skipped
from modeltool.quantization.rewrites.stem import MARK, PixelGrid, seen_pixel_grid
from modeltool.quantization.samples import finite_inputs

_SAME = 1e-3  # of a level
_UNSEEN_IN_PADDING = 0.51  # of a level: padding that is off by less is as exact as a pixel
_SAMPLES = 8


def find(draft: Draft) -> Iterator[tuple[ir.Value, PixelGrid, Layer | None] | Skipped]:
    for position, value in enumerate(draft.graph.inputs):
        stated = _stated_grid(value, draft)
        if (grid := stated or seen_pixel_grid(position, draft)) is None:
            continue
        if _is_one_grid(grid):
            yield value, grid, None
        elif stated and draft.options.deployment.has_integer_ends:
            layer = draft.editable(sole_consumer(value))
            if layer and layer.groups == 1 and not attribute(layer.node, "auto_pad", "").startswith("SAME"):
                yield value, grid, layer
            else:
                yield Skipped(str(value.name), "it is not read by one plain convolution")


def _stated_grid(value: ir.Value, draft: Draft) -> PixelGrid | None:
    """From the model's normalisation, if that is known and the samples bear it out."""
    settings, shape = draft.model.inputs.preprocess, draft.shape(value)
    if settings is None or settings.function or settings.unsupported or not settings.source.is_usable:
        return None
    if len(draft.graph.inputs) > 1 or len(shape) != 4 or shape[1] not in (1, 3):
        return None
    mean, std = np.array(settings.mean or [0.0]), np.array(settings.std or [1.0])
    if max(len(mean), len(std)) > shape[1]:
        return None
    level = settings.pixel_max / LEVELS
    step, offset = np.broadcast_to(level / std, shape[1]), np.broadcast_to(mean / level, shape[1])
    for inputs in finite_inputs(draft.data.at_most(_SAMPLES)):
        pixels = next(iter(inputs.values())) / step[:, None, None] + offset[:, None, None]
        if pixels.min() < -0.5 or pixels.max() > LEVELS + 0.5:
            return None
    return (step, offset) if offset.min() >= 0 and offset.max() <= LEVELS else None


def _is_one_grid(grid: PixelGrid) -> bool:
    step, offset = grid
    return bool(np.ptp(step) * LEVELS < _SAME * step[0] and np.abs(offset - offset[0].round()).max() < _SAME)


def apply(match: tuple[ir.Value, PixelGrid, Layer | None], draft: Draft) -> None:
    (value, (step, offset), layer), builder = match, draft.builder
    grid = ActivationGrid(float(np.float32(step.mean())), int(offset.mean().round()))
    if layer is None:
        draft.grids[str(value.name)] = grid
        return
    excess = offset - grid.zero_point
    for op_type, numbers in (("Mul", grid.scale / step), ("Add", grid.scale * excess)):
        value = units.converted(op_type, value, numbers.reshape(1, -1, 1, 1), builder)
    draft.grids[str(value.name)] = grid
    by_level = layer.stored.astype(np.float64) * step[:, None, None]
    correction = -(by_level * excess[:, None, None]).sum(1, keepdims=True)  # of each tap that is inside the picture
    weight, bias = by_level / grid.scale, layer.bias_or_zeros()
    if layer.is_padded and np.abs(excess).max() > _UNSEEN_IN_PADDING:
        mark = grid.scale * (MARK if grid.zero_point < LEVELS // 2 else -MARK)
        value = _with_mark(value, len(step), mark, draft)
        draft.grids[str(value.name)] = grid
        weight = np.concatenate([weight, correction / mark], 1)
    else:
        bias = bias + correction.sum((1, 2, 3))
    set_operand(layer.node, 0, value)
    draft.set_weights(layer, weight, bias)


def _with_mark(value: ir.Value, channels: int, mark: float, draft: Draft) -> ir.Value:
    """A Pad with zeros and an Add, since not every NPU pads with another number."""
    builder, name = draft.builder, f"{value.name}_marked"
    wider = builder.node("Pad", [value, draft.integers(f"{name}.pads", [0, 0, 0, 0, 0, 1, 0, 0])], f"{name}_wider")
    terms = np.array([0] * channels + [mark], np.float32).reshape(1, -1, 1, 1)
    return builder.node("Add", [wider, builder.constant(f"{name}.mark", terms)], name)
