"""Evening out the channels of a tensor between two convolutions, at no cost at run time.

One scale serves the whole tensor, so a channel with a small range gets few levels. ReLU and MaxPool commute with
a positive gain, so the layer before can multiply each channel by one, and the layers after divide by it. That
costs their weights some precision. Some samples give the candidates for the gains, and others score them.
ReLU6 commutes only below its bound, so it is crossed only where the values stay well clear of that.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch

from modeltool.onnxfile.gains import note_gains
from modeltool.onnxfile.graph import constant, is_op, operand, set_operand, sole_consumer
from modeltool.quantization.efforts import EFFORTS
from modeltool.quantization.layers import Layer, layers_of
from modeltool.quantization.numerics.ranges import LEVELS
from modeltool.quantization.patterns import is_rectifier
from modeltool.quantization.plan import STATIC, Precision
from modeltool.quantization.rewrites.rewrite import Draft, Skipped, Tensors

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


def _links(graph: ir.Graph, names: Collection[str]) -> list[Link]:
    """The tensors that one of the named convolutions makes, and that only such convolutions read."""
    layers = {layer.node: layer for layer in layers_of(graph) if layer.is_conv and layer.name in names}
    found = []
    for maker in layers.values():
        value, bound = maker.node.outputs[0], np.inf
        while (op := sole_consumer(value)) and (is_rectifier(op) or is_op(op, "MaxPool")) and not op.outputs[1:]:
            value, top = op.outputs[0], constant(operand(op, 2))
            bound = bound if top is None else min(bound, float(top))
        readers = [layers.get(use.node) for use in value.uses()]
        can_divide = all(one and (one.groups == 1 or one.is_depthwise) for one in readers)
        if readers and can_divide and not value.is_graph_output():
            found.append(Link(maker, value, [one for one in readers if one], bound))
    return found


def find(draft: Draft) -> Iterator[tuple[Link, np.ndarray] | Skipped]:
    # Coarse weights have no precision to spare for the activations.
    free = {name for name, one in draft.plan.layers.items() if one == Precision(8, STATIC)} - {*draft.stored_integers}
    if EFFORTS[draft.options.effort].patches and (links := _links(draft.model.graph, free)):
        parts = (_summaries(links, part) for part in draft.two_parts([link.value for link in links]))
        yield from [_best(*case) for case in zip(links, *parts, strict=True)]


def _summaries(found: list[Link], batches: Iterable[Tensors]) -> list[torch.Tensor]:
    """For each link, as batches × 4 × channels: the lowest and highest value, the variance, and the share not 0."""
    parts: list[list[torch.Tensor]] = [[] for _ in found]
    for tensors in batches:
        for link, part in zip(found, parts, strict=True):
            rows = tensors[link.value.name or ""].transpose(0, 1).flatten(1)
            part.append(torch.stack([*rows.aminmax(dim=1), rows.var(1, correction=0), (rows != 0).float().mean(1)]))
    return [torch.stack(part) for part in parts]


def _best(link: Link, first: torch.Tensor, second: torch.Tensor) -> tuple[Link, np.ndarray] | Skipped:
    peaks = first[:, :2].abs().amax((0, 1))
    if not peaks.max() > 0:
        return Skipped(link.maker.name, "its output is always zero")
    both = torch.cat([first, second])
    low, high, (variance, active) = both[:, 0].amin(0), both[:, 1].amax(0), both[:, 2:].mean(0)
    weights = [torch.tensor(reader.stored).flatten(2) for reader in link.readers]
    sizes = [(one.square().sum(2), one.abs().amax(2), one.shape[2]) for one in weights]

    def noise(gain: torch.Tensor) -> float:
        step, total = ((high * gain).max().clamp(min=0) - (low * gain).min().clamp(max=0)) / LEVELS, 0.0
        for reader, (energy, peak, taps) in zip(link.readers, sizes, strict=True):
            total += float(step**2 * (energy.sum(int(reader.is_depthwise)) * active / gain**2).sum())
            if not reader.is_depthwise:  # whose scale for each channel takes up the gain
                rounding = ((peak / gain).amax(1) / _WEIGHT_LEVELS).square().sum()
                total += float(rounding * taps * (variance * gain**2).sum())
        return total

    ratios = (peaks.max() / peaks).clamp(max=_LARGEST_GAIN)
    gain = min((ratios**power for power in _POWERS), key=noise)
    if _HEADROOM * (high * gain).max() > link.bound:
        return Skipped(link.maker.name, "its values come near the bound of a Clip")
    pays = _LEAST_BENEFIT * noise(gain) < noise(torch.ones_like(gain))
    return (link, gain.numpy()) if pays else Skipped(link.maker.name, "it would remove too little noise")


def apply(match: tuple[Link, np.ndarray], draft: Draft) -> None:
    (link, gain), builder = match, draft.builder
    draft.smoothed += 1

    def scale(layer: Layer, factors: np.ndarray, axis: int) -> None:
        shaped = factors.reshape([-1 if at == axis else 1 for at in range(layer.stored.ndim)])
        set_operand(layer.node, 1, builder.constant(f"{layer.name}.weight", layer.stored * shaped))

    gain = note_gains(link.maker.node, gain)
    scale(link.maker, gain, 0)
    if (bias := link.maker.bias()) is not None:
        set_operand(link.maker.node, 2, builder.constant(f"{link.maker.name}.bias", bias * gain))
    for reader in link.readers:
        scale(reader, 1 / gain, int(not reader.is_depthwise))
