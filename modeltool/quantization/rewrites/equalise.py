"""Evening out the channels of a tensor between two convolutions, at no cost at run time.

One scale serves the whole tensor, so a channel with a small range gets few levels. ReLU and MaxPool commute with
a positive gain, so the layer before can multiply each channel by one, and the layers after divide by it. That
costs their weights some precision. Some samples give the candidates for the gains, and others score them.
ReLU6 commutes only below its bound, so it is crossed only where the values stay well clear of that.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch

from modeltool.onnxfile.gains import note_gains
from modeltool.onnxfile.graph import Builder, constant, is_op, operand, set_operand, sole_consumer
from modeltool.quantization.layers import Layer, layers_of
from modeltool.quantization.numerics.ranges import LEVELS
from modeltool.quantization.qdq.placement import is_rectifier
from modeltool.quantization.rewrites.smoothing import Tensors

_POWERS = (0.25, 0.5, 0.75, 1.0)  # how much of the way to equal ranges
_LARGEST_GAIN = 16
_LEAST_BENEFIT = 1.2  # the estimate rests on few samples
_HEADROOM = 1.25  # below the bound of a Clip
_WEIGHT_LEVELS = 200  # rounding with error feedback is about as good as plain rounding with these


@dataclass(frozen=True, eq=False)
class Link:
    maker: Layer
    value: ir.Value
    readers: list[Layer]
    bound: float  # of the Clip between them, or infinity


def links(graph: ir.Graph, names: Collection[str]) -> list[Link]:
    """Among the convolutions of these names."""
    layers = {layer.node: layer for layer in layers_of(graph) if layer.is_conv and layer.name in names}
    found = []
    for maker in layers.values():
        value, bound = maker.node.outputs[0], np.inf
        while (after := sole_consumer(value)) and _passes_gains(after):
            value, top = after.outputs[0], constant(operand(after, 2))
            bound = bound if top is None else min(bound, float(top))
        readers = [layers.get(use.node) for use in value.uses()]
        if (
            readers
            and not value.is_graph_output()
            and all(one and (one.groups == 1 or one.is_depthwise) for one in readers)
        ):
            found.append(Link(maker, value, [one for one in readers if one], bound))
    return found


def _passes_gains(node: ir.Node) -> bool:
    return (is_rectifier(node) or is_op(node, "MaxPool")) and len(node.outputs) == 1


def choose_gains(found: list[Link], first: Iterable[Tensors], second: Iterable[Tensors]) -> list[np.ndarray | None]:
    return [_best(*case) for case in zip(found, _summaries(found, first), _summaries(found, second), strict=True)]


def _summaries(found: list[Link], batches: Iterable[Tensors]) -> list[torch.Tensor]:
    """For each link, as batches × 4 × channels: the lowest and highest value, the variance, and the share not 0."""
    parts: list[list[torch.Tensor]] = [[] for _ in found]
    for tensors in batches:
        for link, part in zip(found, parts, strict=True):
            rows = tensors[link.value.name or ""].transpose(0, 1).flatten(1)
            part.append(torch.stack([*rows.aminmax(dim=1), rows.var(1, correction=0), (rows != 0).float().mean(1)]))
    return [torch.stack(part) for part in parts]


def _best(link: Link, first: torch.Tensor, second: torch.Tensor) -> np.ndarray | None:
    peaks = first[:, :2].abs().amax((0, 1))
    if not peaks.max() > 0:
        return None
    both = torch.cat([first, second])
    low, high, (variance, active) = both[:, 0].amin(0), both[:, 1].amax(0), both[:, 2:].mean(0)
    weights = [torch.tensor(reader.stored).flatten(2) for reader in link.readers]
    sizes = [(one.square().sum(2), one.abs().amax(2), one.shape[2]) for one in weights]

    def noise(gain: torch.Tensor) -> float:
        step, total = ((high * gain).max().clamp(min=0) - (low * gain).min().clamp(max=0)) / LEVELS, 0.0
        for reader, (energy, peak, taps) in zip(link.readers, sizes, strict=True):
            total += float(step**2 * (energy.sum(int(reader.is_depthwise)) * active / gain**2).sum())
            if not reader.is_depthwise:  # whose scale for each channel takes up the gain
                total += float(
                    ((peak / gain).amax(1) / _WEIGHT_LEVELS).square().sum() * taps * (variance * gain**2).sum()
                )
        return total

    ratios = (peaks.max() / peaks).clamp(max=_LARGEST_GAIN)
    gain = min((ratios**power for power in _POWERS), key=noise)
    if _HEADROOM * (high * gain).max() > link.bound:
        return None
    return gain.numpy() if _LEAST_BENEFIT * noise(gain) < noise(torch.ones_like(gain)) else None


def apply_gain(link: Link, gain: np.ndarray, builder: Builder) -> None:
    def scale(layer: Layer, factors: np.ndarray, axis: int) -> None:
        shaped = factors.reshape([-1 if at == axis else 1 for at in range(layer.stored.ndim)])
        set_operand(layer.node, 1, builder.constant(f"{layer.name}.weight", layer.stored * shaped))

    gain = note_gains(link.maker.node, gain)
    scale(link.maker, gain, 0)
    if (bias := link.maker.bias()) is not None:
        set_operand(link.maker.node, 2, builder.constant(f"{link.maker.name}.bias", bias * gain))
    for reader in link.readers:
        scale(reader, 1 / gain, int(not reader.is_depthwise))
