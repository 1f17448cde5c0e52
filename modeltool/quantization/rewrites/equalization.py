"""Cross-layer equalization: a gain for each channel of a tensor between convolutions.

One scale serves the whole tensor, so a channel with a small range gets few levels. ReLU and pooling commute with
a positive gain, so the layer before can multiply each channel by one, and the layers after divide by it. That
costs their weights some precision. Some samples give the candidates for the gains, and others score them.
ReLU6 commutes only below its bound, so it is crossed only where the values stay well clear of that.

SiLU and hard-swish do not commute, but  g · x · gate(x) = (g x) · gate((g x) / g). The division is one more pass
over the tensor, so it is spent only where it removes a large part of the model's noise.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch

from modeltool.backends.onnxruntime.cost import channel_pass_time, layer_time
from modeltool.load.onnxfile.gains import note_gains
from modeltool.load.onnxfile.graph import is_op, set_operand
from modeltool.load.onnxfile.patterns import SelfGate, gate_bounds, hard_terms, scalar_operand, source_of
from modeltool.quantization.efforts import EFFORTS
from modeltool.quantization.layers import layers_of
from modeltool.quantization.numerics.ranges import LEVELS
from modeltool.quantization.plan import STATIC, Precision
from modeltool.quantization.rewrites.affine import as_norm
from modeltool.quantization.rewrites.links import Link, Reader, links
from modeltool.quantization.rewrites.rewrite import Draft, Skipped, Tensors

_POWERS = (0.25, 0.5, 0.75, 1.0)  # how much of the way to equal ranges
_LARGEST_GAIN = 16
_LEAST_BENEFIT, _LEAST_PAID_BENEFIT = 1.2, 2.0  # the estimate rests on few samples
_HEADROOM = 1.25  # below the bound of a Clip
_WEIGHT_LEVELS = 200  # rounding with error feedback is about as good as plain rounding with these
_EXCHANGE = 3  # 1 % more time must buy this many percent less noise
_MOST_ADDED = 0.015  # the share of the time for passes that a SiLU would not need otherwise
_MAIN_SHARE = 0.1  # a tensor with this much of all the noise gets its pass even beyond that


@dataclass(frozen=True, eq=False)
class Offer:
    """The best gains for a link. Noise is over the variance of its readers' outputs."""

    link: Link
    gain: np.ndarray
    before: float
    after: float
    obstacle: str | None = None


def find(draft: Draft) -> Iterator[Offer | Skipped]:
    # Coarse weights have no precision to spare for the activations.
    static = {name for name, precision in draft.plan.layers.items() if precision == Precision(8, STATIC)}
    if not EFFORTS[draft.options.effort].patches or not (
        found := list(links(draft, static.difference(draft.stored_integers)))
    ):
        return
    values = list(dict.fromkeys(value for link in found for value in _rounded(link)))
    first, second = (_summaries(values, part) for part in draft.two_parts(values))
    offers = [_best(link, *([part[value] for value in _rounded(link)] for part in (first, second))) for link in found]
    costs = [_cost(offer.link, draft) for offer in offers]
    whole = sum(layer_time(layer.node, draft.shape, True) for layer in layers_of(draft.graph)) if any(costs) else 1
    total = sum(offer.before for offer in offers)
    rate, spare = _EXCHANGE * total / whole, _MOST_ADDED * whole
    for offer, cost in sorted(zip(offers, costs, strict=True), key=lambda pair: _price(*pair)):
        added = cost if _adds_a_pass(offer.link) and offer.before - offer.after < _MAIN_SHARE * total else 0
        if offer.obstacle or offer.before <= (_LEAST_PAID_BENEFIT if cost else _LEAST_BENEFIT) * offer.after:
            yield Skipped(offer.link.maker.name, offer.obstacle or "it would remove too little noise")
        elif offer.before - offer.after < rate * cost or added > spare:
            yield Skipped(offer.link.maker.name, "it would take more time than its noise is worth")
        else:
            spare -= added
            yield offer


def _price(offer: Offer, cost: float) -> float:
    return cost / max(offer.before - offer.after, 1e-30)


def _adds_a_pass(link: Link) -> bool:
    return link.gated is not None and is_op(link.gated.gate, "Sigmoid")


def _rounded(link: Link) -> list[ir.Value]:
    return [link.value, *[link.maker.node.outputs[0]] * (link.gated is not None)]


def _cost(link: Link, draft: Draft) -> float:
    """The time that the gains add. A hard gate and a shift each take half a pass even without them."""
    of_gate = 0 if link.gated is None else 1 if _adds_a_pass(link) else 0.5
    passes = of_gate + len(link.shifts) / 2
    return passes * channel_pass_time(draft.shape(link.value)) if passes else 0


def _summaries(values: list[ir.Value], batches: Iterable[Tensors]) -> dict[ir.Value, torch.Tensor]:
    """For each tensor, as batches × 4 × channels: the lowest and highest value, the variance, and the share not 0."""
    parts: dict[ir.Value, list[torch.Tensor]] = {value: [] for value in values}
    for tensors in batches:
        for value, part in parts.items():
            rows = tensors[value.name or ""].flatten(2)
            count, mean = rows[:, 0].numel(), rows.mean((0, 2))
            variance = (torch.linalg.vector_norm(rows, dim=2).square().sum(0) / count - mean**2).clamp(min=0)
            some = rows[..., :: 1 + rows.shape[2] // 512 | 1]
            part.append(torch.stack([rows.amin((0, 2)), rows.amax((0, 2)), variance, (some != 0).float().mean((0, 2))]))
    return {value: torch.stack(part) for value, part in parts.items()}


def _best(link: Link, first: list[torch.Tensor], second: list[torch.Tensor]) -> Offer:
    """`first` and `second` hold the summaries of the link's rounded tensors, on two sets of samples."""
    floor = gate_bounds(link.gated.gate)[0] if link.gated else -np.inf
    both = [torch.cat(pair) for pair in zip(first, second, strict=True)]
    ends = [(ranges[:, 0].amin(0).clamp(min=floor), ranges[:, 1].amax(0)) for ranges in both]
    variance, active = both[0][:, 2:].mean(0)
    readers = [(reader, *_sizes(reader)) for reader in link.readers if not reader.is_pooled]

    def noise(gain: torch.Tensor, roundings: int) -> float:
        """Before a gate, the slope lets about half of the rounding noise through."""
        steps = [((high * gain).max().clamp(min=0) - (low * gain).min().clamp(max=0)) / LEVELS for low, high in ends]
        square, total = roundings * steps[0] ** 2 + sum(step**2 / 2 for step in steps[1:]), 0.0
        for reader, energy, peak, taps in readers:
            own = slice(reader.offset, reader.offset + len(gain))
            total += float(square * (energy[own] * active / gain**2).sum())
            if not reader.layer.is_depthwise:  # whose scale for each channel takes up the gain
                rounding = ((peak / _among_inputs(gain, reader)).amax(1) / _WEIGHT_LEVELS).square().sum()
                total += float(rounding * taps * (variance * gain**2).sum())
        return total

    low, high = first[-1][:, 0].amin(0).clamp(min=floor), first[-1][:, 1].amax(0)
    signal = 12 * sum(float((energy[reader.offset :][: len(low)] * variance).sum()) for reader, energy, _, _ in readers)
    if not signal > 0 or not torch.maximum(high, -low).max() > 0:
        return Offer(link, np.ones(len(low)), 0, 0, "its output is constant")
    # Under a gate, the small channels are the ones that reach as far below zero as above it.
    peaks = [torch.maximum(high, -weight * low).abs() for weight in ((1, 3) if link.gated else (1,))]
    gains = [(peak.max() / peak).clamp(max=_LARGEST_GAIN) ** power for peak in peaks for power in _POWERS]
    after, gain = min(((noise(gain, 1 + len(link.shifts)), gain) for gain in gains), key=lambda pair: pair[0])
    is_near_bound = _HEADROOM * (ends[0][1] * gain).max() > link.bound
    obstacle = "its values come near the bound of a Clip" if is_near_bound else None
    return Offer(link, gain.numpy(), noise(torch.ones_like(gain), 1) / signal, after / signal, obstacle)


def _sizes(reader: Reader) -> tuple[torch.Tensor, torch.Tensor, int]:
    """The weights' energy for each input channel, their peaks as outputs × inputs, and the number of taps."""
    weights = torch.tensor(reader.layer.stored).flatten(2)
    return weights.square().sum((int(reader.layer.is_depthwise), 2)), weights.abs().amax(2), weights.shape[2]


def _among_inputs(gain: torch.Tensor, reader: Reader) -> torch.Tensor:
    after = reader.layer.groups * reader.layer.stored.shape[1] - reader.offset - len(gain)
    return torch.nn.functional.pad(gain, (reader.offset, after), value=1)


def apply(offer: Offer, draft: Draft) -> None:
    link, maker = offer.link, offer.link.maker
    draft.smoothed += 1
    gain, bias = note_gains(maker.node, offer.gain), maker.bias()
    draft.set_weights(maker, maker.stored * maker.by_output(gain), None if bias is None else bias * gain)
    for reader in link.readers:
        factors = _among_inputs(torch.from_numpy(1 / gain), reader).numpy()
        draft.set_weights(reader.layer, reader.layer.stored * reader.layer.by_input(factors))
    if link.gated is not None:
        _feed_gate(link.gated, gain, draft)
    for node in link.shifts:
        shift = gain * (scalar_operand(node, "Add") or 0)
        draft.replace(node.outputs[0], as_norm(source_of(node), np.ones(1), shift, draft))


def _feed_gate(gated: SelfGate, gain: np.ndarray, draft: Draft) -> None:
    """Divide the gains out before the gate. A hard gate's slope and offset go into the same pass."""
    gate, source = gated.gate, source_of(gated.gate)
    if is_op(gate, "Sigmoid"):
        set_operand(gate, 0, as_norm(source, 1 / gain, np.zeros(1), draft))
        return
    (slope, offset), name = hard_terms(gate), f"{gate.outputs[0].name}_clipped"
    bounds = [draft.builder.constant(f"{name}.bound", np.float32(bound)) for bound in (0, 1)]
    line = as_norm(source, slope / gain, np.array([offset]), draft)
    draft.replace(gate.outputs[0], draft.builder.node("Clip", [line, *bounds], name, gate))
