"""Feeding the first convolution the pixels themselves.

Normalised images lie on one grid a channel: x = step·(u − offset), with u from 0 to 255. A single scale for
the whole tensor cannot hold those three grids, and rounds every pixel. So the graph maps x back to u, and the
convolution takes over the normalisation:  W x + c  =  (W·step) u + (c − W·step·offset).
"""

from collections.abc import Iterable, Iterator

import numpy as np
import onnx_ir as ir

from modeltool.onnxfile.graph import attribute, set_operand
from modeltool.quantization.layers import Layer, layers_of
from modeltool.quantization.numerics.ranges import LEVELS, ActivationGrid
from modeltool.quantization.plan import STATIC
from modeltool.quantization.qdq.placement import reaching_outputs
from modeltool.quantization.rewrites.rewrite import Draft, Skipped
from modeltool.quantization.samples import finite_inputs

_CHANNEL_MULTIPLE = 4  # ONNX Runtime's direct convolution kernel takes only these; others go through im2col
_LEAST_LEVELS, _SAMPLES = 32, 32


PixelGrid = tuple[np.ndarray, np.ndarray]  # the step and the offset of each channel


def _pixel_grid(batches: Iterable[np.ndarray]) -> PixelGrid | None:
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
    return np.array(steps), np.array(offsets)


def find(draft: Draft) -> Iterator[tuple[Layer, PixelGrid] | Skipped]:
    graph, heads = draft.model.graph, reaching_outputs(draft.model.graph)
    for layer in layers_of(graph):
        is_first = layer.is_conv and layer.input.is_graph_input() and layer.node.outputs[0] not in heads
        if not is_first or draft.plan.layers[layer.name].mode != STATIC or draft.options.deployment.symmetric:
            continue
        position, few = list(graph.inputs).index(layer.input), finite_inputs(draft.data.at_most(_SAMPLES))
        if layer.name in draft.stored_integers:
            yield Skipped(layer.name, "its integer weights keep their grid")
        elif layer.groups > 1 or attribute(layer.node, "auto_pad", "NOTSET").startswith("SAME"):
            yield Skipped(layer.name, "it has groups or automatic padding")
        elif grid := _pixel_grid(list(inputs.values())[position] for inputs in few):
            yield layer, grid
        else:
            yield Skipped(layer.name, "its input is not an image of 8-bit pixels")


def apply(match: tuple[Layer, PixelGrid], draft: Draft) -> None:
    (layer, (step, offset)), builder = match, draft.builder
    node, name = layer.node, f"{layer.input.name}_pixels"
    extra = -len(step) % _CHANNEL_MULTIPLE
    weight = layer.stored.astype(np.float64) * step[:, None, None]
    bias = layer.bias_or_zeros() - (weight * offset[:, None, None]).sum((1, 2, 3))

    def per_channel(values: np.ndarray, role: str) -> ir.Value:
        return builder.constant(f"{name}.{role}", np.pad(values, (0, extra)).astype(np.float32)[:, None, None])

    # The padding is zero before the mapping, not after it, so it moves out of the convolution.
    top, left, bottom, right = layer.pads((0, 0))
    pads = builder.constant(f"{name}.pads", np.array([0, 0, top, left, 0, extra, bottom, right], np.int64))
    padded = builder.node("Pad", [layer.input, pads], f"{name}_padded")
    scaled = builder.node("Mul", [padded, per_channel(1 / step, "scale")], f"{name}_scaled")
    pixels = builder.node("Add", [scaled, per_channel(offset, "offset")], name)
    weight = np.pad(weight, ((0, 0), (0, extra), (0, 0), (0, 0))).astype(np.float32)
    node.attributes.pop("pads", None)
    set_operand(node, 0, pixels)
    set_operand(node, 1, builder.constant(f"{name}.weight", weight))
    set_operand(node, 2, builder.constant(f"{name}.bias", bias.astype(np.float32)))
    pixels.type = padded.type = scaled.type = ir.TensorType(ir.DataType.FLOAT)
    draft.grids[pixels.name or name] = ActivationGrid(1.0, 0)
