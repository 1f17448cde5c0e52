"""Cross-layer equalization: a gain for each channel of a tensor between convolutions.

One scale serves the whole tensor, so a channel with a small range gets few levels. ReLU and pooling commute with
a positive gain, so the layer before can multiply each channel by one, and the layers after divide by it. That
costs their weights some precision. Some samples give the candidates for the gains, and others score them.
Layers whose outputs meet in a residual Add share their gains. ReLU6 commutes only below its bound, so it is crossed
only where the values stay well clear of that.

SiLU and hard-swish do not commute, but  g · x · gate(x) = (g x) · gate((g x) / g). The division is one more pass
over the tensor, so it is spent only where it removes a large part of the model's noise.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch

from modeltool.load.onnxfile.gains import note_gains
from modeltool.load.onnxfile.graph import is_op, set_operand
from modeltool.load.onnxfile.patterns import SelfGate, gate_bounds, hard_terms, scalar_operand, source_of
from modeltool.quantization.efforts import EFFORTS
from modeltool.quantization.layers import layers_of
from modeltool.quantization.numerics.ranges import LEVELS
from modeltool.quantization.plan import STATIC, Precision
from modeltool.quantization.rewrites.affine import as_norm
from modeltool.quantization.rewrites.links import Link, Maker, Reader, links
from modeltool.quantization.rewrites.rewrite import FEW_SAMPLES, Draft, Skipped, Tensors

_POWERS = (0.25, 0.5, 0.75, 1.0)  # how much of the way to equal ranges
_LEAST_BENEFIT = 1.2  # the estimate rests on few samples
_HEADROOM = 1.25  # below the bound of a Clip
_WEIGHT_LEVELS = 200  # rounding with error feedback is about as good as plain rounding with these
_MAIN_SHARE = 0.1  # a tensor with this much of all the noise gets its pass even beyond that

Summaries = dict[ir.Value, torch.Tensor]


@dataclass(frozen=True)
class _Terms:
    """How gains are sought, and when they are worth a further pass over a tensor."""

    least_benefit: float  # the noise before, over the noise after
    exchange: float  # 1 % more time must buy this many percent less noise
    most_added: float  # the share of the time for passes that a SiLU would not need otherwise
    samples: int = FEW_SAMPLES
    largest_gains: tuple[int, ...] = (16, 64)


_BESIDE_FLOATS = _Terms(2.0, 3, 0.015)
# A SiLU's step is often as large as its whole lobe below zero. Without float kernels, the only other remedy is 16 bits,
# which double the memory, and which some NPUs lack. With so many gains, a channel that a few samples left quiet would
# often get a large one, and then stretch the whole tensor's range when it fires.
_ON_INTEGERS_ALONE = _Terms(1.5, 0.25, np.inf, samples=128, largest_gains=(16, 64, 256))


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
    terms = _ON_INTEGERS_ALONE if draft.options.deployment.has_only_integers else _BESIDE_FLOATS
    values = list(dict.fromkeys(value for link in found for value in _rounded(link)))
    first, second = (_summaries(values, part) for part in draft.two_parts(values, terms.samples))
    offers = [_best(link, first, second, terms) for link in found]
    costs = [_cost(offer.link, draft) for offer in offers]
    times = (draft.costs.layer_time(layer.node, draft.shape, True) for layer in layers_of(draft.graph))
    whole = sum(times) if any(costs) else 1
    total = sum(offer.before for offer in offers)
    rate, spare = terms.exchange * total / whole, terms.most_added * whole
    for offer, cost in sorted(zip(offers, costs, strict=True), key=lambda pair: _price(*pair)):
        is_minor = offer.before - offer.after < _MAIN_SHARE * total
        added = cost if is_minor and any(map(_adds_a_pass, offer.link.makers)) else 0
        if offer.obstacle or offer.before <= (terms.least_benefit if cost else _LEAST_BENEFIT) * offer.after:
            yield Skipped(offer.link.name, offer.obstacle or "it would remove too little noise")
        elif offer.before - offer.after < rate * cost or added > spare:
            yield Skipped(offer.link.name, "it would take more time than its noise is worth")
        else:
            spare -= added
            yield offer


def _price(offer: Offer, cost: float) -> float:
    return cost / max(offer.before - offer.after, 1e-30)


def _adds_a_pass(maker: Maker) -> bool:
    return maker.gated is not None and is_op(maker.gated.gate, "Sigmoid")


def _rounded(link: Link) -> dict[ir.Value, tuple[float, float]]:
    """Each rounded tensor, with how many times its noise counts, and the lowest value that its grid must hold."""
    found = dict.fromkeys([*link.sums.values(), *link.products], (1.0, -np.inf))
    for maker in link.makers:
        found[maker.value] = 1.0, -np.inf
        if maker.gated:  # before a gate, the slope lets about half of the rounding noise through
            found[maker.layer.node.outputs[0]] = 0.5, gate_bounds(maker.gated.gate)[0]
    return found


def _cost(link: Link, draft: Draft) -> float:
    """The time that the gains add. A hard gate and a shift each take half a pass even without them."""
    passes = sum(1 if _adds_a_pass(maker) else 0.5 for maker in link.makers if maker.gated) + len(link.shifts) / 2
    return passes * draft.costs.channel_pass_time(draft.shape(link.makers[0].value)) if passes else 0


def _summaries(values: list[ir.Value], batches: Iterable[Tensors]) -> Summaries:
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


def _best(link: Link, first: Summaries, second: Summaries, terms: _Terms) -> Offer:
    """`first` and `second` summarise two sets of samples."""
    rounded = _rounded(link)
    both = {value: torch.cat([first[value], second[value]]) for value in rounded}
    ends = {value: _ends(both[value], floor) for value, (_, floor) in rounded.items()}
    variances, active = ({value: found[:, row].mean(0) for value, found in both.items()} for row in (2, 3))
    # A squeeze-and-excite gate shrinks the noise that came before it, as it does the signal.
    passed = {
        product: (variances[product] / variances[source].clamp(min=1e-30)).clamp(max=1)
        for product, source in link.products.items()
    }
    readers = [(reader, *_sizes(reader)) for reader in link.readers if not reader.is_pooled]

    def noise(gain: torch.Tensor, shifts: int) -> float:
        steps = {
            value: ((high * gain).max().clamp(min=0) - (low * gain).min().clamp(max=0)) / LEVELS
            for value, (low, high) in ends.items()
        }
        whole, total = sum(rounded[value][0] * step**2 for value, step in steps.items()), 0.0
        for reader, energy, peak, taps in readers:
            own, last = slice(reader.offset, reader.offset + len(gain)), steps[reader.source] ** 2
            square = (1 + shifts) * last + (whole - last) * passed.get(reader.source, 1)
            total += float((square * energy[own] * active[reader.source] / gain**2).sum())
            if not reader.layer.is_depthwise:  # whose scale for each channel takes up the gain
                rounding = ((peak / _among_inputs(gain, reader)).amax(1) / _WEIGHT_LEVELS).square().sum()
                total += float(rounding * taps * (variances[reader.source] * gain**2).sum())
        return total

    gains, width = list(_candidates(link, first, terms.largest_gains)), len(link.makers[0].layer.stored)
    signal = 12 * sum(
        float((energy[reader.offset :][:width] * variances[reader.source]).sum()) for reader, energy, _, _ in readers
    )
    if not signal > 0 or not gains:
        return Offer(link, np.ones(width), 0, 0, "its output is constant")
    after, gain = min(((noise(gain, len(link.shifts)), gain) for gain in gains), key=lambda pair: pair[0])
    is_near_bound = _HEADROOM * max((high * gain).max() for _, high in ends.values()) > link.bound
    obstacle = "its values come near the bound of a Clip" if is_near_bound else None
    return Offer(link, gain.numpy(), noise(torch.ones_like(gain), 0) / signal, after / signal, obstacle)


def _ends(summary: torch.Tensor, floor: float) -> tuple[torch.Tensor, torch.Tensor]:
    return summary[:, 0].amin(0).clamp(min=floor), summary[:, 1].amax(0)


def _candidates(link: Link, summaries: Summaries, largest: tuple[int, ...]) -> Iterator[torch.Tensor]:
    """Gains that go some of the way to equal ranges: in the link's tensors, in its products, or in both."""
    ends = {value: _ends(summaries[value], floor) for value, (_, floor) in _rounded(link).items()}
    # Under a gate, the small channels are the ones that reach as far below zero as above it.
    for weight in (1, 3) if any(maker.gated for maker in link.makers) else (1,):
        peaks = {value: torch.maximum(high, -weight * low).abs() for value, (low, high) in ends.items()}
        options = [torch.stack([peak for value, peak in peaks.items() if value not in link.products]).amax(0)]
        if link.products:
            after = torch.stack([peaks[product] for product in link.products]).amax(0)
            options += [after, torch.maximum(options[0] / options[0].max(), after / after.max())]
        for peak in (peak for peak in options if peak.max() > 0):
            yield from ((peak.max() / peak).clamp(max=most) ** power for most in largest for power in _POWERS)


def _sizes(reader: Reader) -> tuple[torch.Tensor, torch.Tensor, int]:
    """The weights' energy for each input channel, their peaks as outputs × inputs, and the number of taps."""
    weights = torch.tensor(reader.layer.stored).flatten(2)
    return weights.square().sum((int(reader.layer.is_depthwise), 2)), weights.abs().amax(2), weights.shape[2]


def _among_inputs(gain: torch.Tensor, reader: Reader) -> torch.Tensor:
    after = reader.layer.groups * reader.layer.stored.shape[1] - reader.offset - len(gain)
    return torch.nn.functional.pad(gain, (reader.offset, after), value=1)


def apply(offer: Offer, draft: Draft) -> None:
    link = offer.link
    draft.smoothed += 1
    for maker in link.makers:
        layer = maker.layer
        gain, bias = note_gains(layer.node, offer.gain), layer.bias()
        draft.set_weights(layer, layer.stored * layer.by_output(gain), None if bias is None else bias * gain)
        if maker.gated is not None:
            _feed_gate(maker.gated, gain, draft)
    for reader in link.readers:
        factors = _among_inputs(torch.from_numpy(1 / gain), reader).numpy()
        draft.set_weights(reader.layer, reader.layer.stored * reader.layer.by_input(factors))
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
