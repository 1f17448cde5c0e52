"""Feeding the first convolution the pixels themselves.

Normalised images lie on one grid a channel: x = step·(u − offset), with u from 0 to 255. A single scale for
the whole tensor cannot hold those three grids, and rounds every pixel. So the graph maps x back to u, and the
convolution takes over the normalisation:  W x + c  =  (W·step) u + (c − W·step·offset).
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modeltool.onnxfile.graph import Builder, attribute, is_op, set_operand
from modeltool.quantization.layers import Layer
from modeltool.quantization.numerics.ranges import LEVELS

_CHANNEL_MULTIPLE = 4  # ONNX Runtime's direct convolution kernel takes only these; others go through im2col
_LEAST_LEVELS = 32


@dataclass(frozen=True)
class PixelGrid:
    step: np.ndarray
    offset: np.ndarray


def find_pixel_grid(batches: Iterable[np.ndarray]) -> PixelGrid | None:
    """The grid that every value of each channel lies on, if there is one."""
    seen: list[np.ndarray] = []
    for batch in batches:
        if batch.ndim != 4 or batch.shape[1] > _CHANNEL_MULTIPLE or batch.dtype != np.float32:
            return None
        seen = seen or [np.empty(0, np.float32)] * batch.shape[1]
        seen = [np.union1d(known, batch[:, channel]) for channel, known in enumerate(seen)]
        if any(len(values) > LEVELS + 1 for values in seen):
            return None
    steps, offsets = [], []
    for values in (one.astype(np.float64) for one in seen):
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
    return PixelGrid(np.array(steps), np.array(offsets))


def is_stem(layer: Layer) -> bool:
    is_plain = is_op(layer.node, "Conv") and not attribute(layer.node, "auto_pad", "NOTSET").startswith("SAME")
    return is_plain and layer.input.is_graph_input() and layer.groups == 1 and layer.stored.ndim == 4


def feed_pixels(layer: Layer, grid: PixelGrid, builder: Builder) -> str:
    """Rewrites the stem, and returns the name of the tensor that holds the pixels."""
    node, name = layer.node, f"{layer.input.name}_pixels"
    extra = -len(grid.step) % _CHANNEL_MULTIPLE
    weight = layer.stored.astype(np.float64) * grid.step[:, None, None]
    bias = layer.bias()
    bias = (0 if bias is None else bias) - (weight * grid.offset[:, None, None]).sum((1, 2, 3))

    def per_channel(values: np.ndarray, role: str) -> ir.Value:
        return builder.constant(f"{name}.{role}", np.pad(values, (0, extra)).astype(np.float32)[:, None, None])

    # The padding is zero before the mapping, not after it, so it moves out of the convolution.
    top, left, bottom, right = layer.pads((0, 0))
    pads = builder.constant(f"{name}.pads", np.array([0, 0, top, left, 0, extra, bottom, right], np.int64))
    padded = builder.node("Pad", [layer.input, pads], f"{name}_padded")
    scaled = builder.node("Mul", [padded, per_channel(1 / grid.step, "scale")], f"{name}_scaled")
    pixels = builder.node("Add", [scaled, per_channel(grid.offset, "offset")], name)
    weight = np.pad(weight, ((0, 0), (0, extra), (0, 0), (0, 0))).astype(np.float32)
    node.attributes.pop("pads", None)
    set_operand(node, 0, pixels)
    set_operand(node, 1, builder.constant(f"{name}.weight", weight))
    set_operand(node, 2, builder.constant(f"{name}.bias", bias.astype(np.float32)))
    pixels.type = padded.type = scaled.type = ir.TensorType(ir.DataType.FLOAT)
    return pixels.name or name
