"""Fidelity part by part, on what varies.

A sum over a whole tensor lets pixel coordinates, an offset or a residual input hide the values that matter. So an
output is split into parts that differ in meaning or scale, and the signal of each is what remains after taking
away what is known without the model.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from modeltool.verify.decisions.base import Section, Seen
from modeltool.verify.difference import decibels
from modeltool.verify.intervals import of_decibels
from modeltool.verify.judging.known import following

_OWN_PARTS = 16  # up to this many channels, each is a part. More are grouped by their scale
_BAND = 10  # the ratio of the scales within a group
_FEWEST_FOR_A_MEAN = 4
_DEAD = 1e-2  # a channel is nearly dead if its range is below this, and below this share of the widest one
_LEAST_MOVE = 1e-2  # of the picture: boxes that hardly move are taken to move this far
_STANDS_OUT = 10  # times the other channels' error power
_FEWEST_SAMPLES = 5  # that share a channel's error, for it to be more than one sample's bad luck
_MOST_LONE_NUMBERS = 2048
_CONSTANT = " (constant)"
_ROUNDING = 4e-6  # of a channel's mean: float32 cannot hold less than this through a model


@dataclass(frozen=True)
class PartFidelity:
    name: str
    fidelity_db: float
    interval: tuple[float, float] | None  # 95 %
    outputs: tuple[str, ...]
    is_decided: bool  # decisions rest on it, and say more about it than its decibels do
    is_broken: bool = False  # a lone channel that is far worse than the others, which nothing vouches for


@dataclass(frozen=True)
class _Profile:
    """The reference's values in one section."""

    section: Section
    outputs: tuple[str, ...]
    signal: np.ndarray  # samples × channels
    sizes: np.ndarray  # for each sample, the values in a channel
    mean: np.ndarray  # of each channel
    span: np.ndarray  # of each channel, from its lowest value to its highest


@dataclass(frozen=True)
class _Part:
    name: str
    profile: int
    channels: np.ndarray
    signal: np.ndarray  # of each sample
    is_broken: bool = False


class Parts:
    """The parts of a reference's outputs. `sections` pairs each section with the outputs that it belongs to."""

    def __init__(
        self, reference: Sequence[Seen], sections: Sequence[tuple[Section, tuple[str, ...]]], centres: bool = True
    ) -> None:
        self._reference = reference
        used = [pair for pair in sections if pair[0].take(reference[0]).size]
        self._profiles = [_profile(reference, *pair, centres) for pair in used]
        widest = max((profile.span.max() for profile in self._profiles), default=0)
        parts = [part for at, profile in enumerate(self._profiles) for part in _split(profile, at, widest)]
        self._parts = [part for part in parts if not self._profiles[part.profile].section.is_only_channels]
        self._watched = [part for part in parts if len(part.channels) > 1 and not part.name.endswith(_CONSTANT)]

    def _errors(self, other: Sequence[Seen]) -> list[np.ndarray]:
        """For each section, the energy of the error, as samples × channels."""
        errors = []
        for profile in self._profiles:
            pairs = zip(self._reference, other, strict=True)
            found = np.concatenate([_error(profile, ours, theirs) for ours, theirs in pairs])
            errors.append((found - profile.sizes[:, None] * np.square(_ROUNDING * profile.mean)).clip(min=0))
        return errors

    def noise(self, other: Sequence[Seen]) -> list[np.ndarray]:
        """For each part, the energy of each sample's error."""
        errors = self._errors(other)
        return [errors[part.profile][:, part.channels].sum(1) for part in self._parts]

    def noise_ratios(self, other: Sequence[Seen]) -> np.ndarray:
        return np.array([noise.sum() for noise in self.noise(other)]) / [part.signal.sum() for part in self._parts]

    def weights(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
        """A weight for each value of one sample's outputs, so that Σ weight · error² is the parts' mean noise ratio."""
        sizes = [int(np.prod(shape)) for shape in shapes.values()]
        flat, places = np.zeros(sum(sizes), np.float32), np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
        numbered = Seen({}, {name: index.reshape(1, *shapes[name]) for name, index in zip(shapes, places, strict=True)})
        for part in self._parts:
            profile = self._profiles[part.profile]
            taken = profile.section.take(numbered)
            taken = taken[..., part.channels] if taken.shape[-1] == len(profile.mean) else taken
            variance = part.signal.sum() / profile.sizes.sum() / len(part.channels)
            flat[taken.ravel()] += 1 / (variance * taken.size * len(self._parts))
        return {name: flat[index].reshape(shapes[name]) for name, index in zip(shapes, places, strict=True)}

    def measure(self, other: Sequence[Seen]) -> tuple[PartFidelity, ...]:
        """Every part's fidelity, the worst first."""
        errors, found = self._errors(other), []
        broken = (_broken_channel(self._profiles[part.profile], part, errors[part.profile]) for part in self._watched)
        for part in (*self._parts, *filter(None, broken)):
            profile, noise = self._profiles[part.profile], errors[part.profile][:, part.channels].sum(1)
            figures = decibels(part.signal.sum(), noise.sum()), of_decibels(part.signal, noise)
            found.append(PartFidelity(part.name, *figures, profile.outputs, profile.section.is_decided, part.is_broken))
        return tuple(sorted(found, key=lambda part: part.fidelity_db))


def _broken_channel(profile: _Profile, part: _Part, errors: np.ndarray) -> _Part | None:
    """A channel that is mostly noise, on many samples, while the others of its part are not: a landmark, or a class."""
    section = profile.section
    if section.is_decided and section.scores != "logits":
        return None
    noise, signal = errors.sum(0)[part.channels], profile.signal.sum(0)[part.channels]
    is_lone_number = not section.is_decided and profile.sizes.max() == 1 and len(noise) <= _MOST_LONE_NUMBERS
    is_broken = noise > _STANDS_OUT * (noise.sum() - noise) / (len(noise) - 1)
    is_broken &= noise > signal * (0.1 if is_lone_number else 0.5)
    is_broken &= noise**2 >= _FEWEST_SAMPLES * np.einsum("nc,nc->c", errors, errors)[part.channels]
    if not is_broken.any():
        return None
    channel = part.channels[[np.argmax(is_broken * noise)]]
    return _Part(_name(section, channel, len(profile.mean)), part.profile, channel, profile.signal[:, channel[0]], True)


def _values(section: Section, seen: Seen) -> np.ndarray:
    """The section's values. Padding and masked values, such as −∞ for a forbidden class, are NaN."""
    values = section.take(seen)
    values = values if values.dtype in (np.float32, np.float64) else values.astype(np.float32)
    if (padding := seen.padding(values) if values.ndim == 3 else None) is not None and padding.any():
        values = np.where(padding[..., None], np.nan, values)
    is_masked = not max(-values.min(initial=0), values.max(initial=0)) < 1e9
    return np.where(np.abs(values) < 1e9, values, np.nan) if is_masked else values


def _flat(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1, values.shape[-1])


def energy(values: np.ndarray) -> np.ndarray:
    """Σ x² for each sample and channel, without the values that are NaN or infinite."""
    rows = _flat(values)
    sums = np.einsum("npc,npc->nc", rows, rows).astype(np.float64)
    return sums if np.isfinite(sums).all() else np.square(np.where(np.isfinite(rows), rows, 0), dtype=np.float64).sum(1)


def _error(profile: _Profile, ours: Seen, theirs: Seen) -> np.ndarray:
    sums = energy(_values(profile.section, ours) - profile.section.take(theirs))
    return sums if sums.shape[1] == len(profile.mean) else sums.sum(1, keepdims=True)


def _profile(reference: Sequence[Seen], section: Section, outputs: tuple[str, ...], centres: bool) -> _Profile:
    batches = [_values(section, seen) for seen in reference]
    if len({batch.shape[-1] for batch in batches}) > 1:  # the last axis is a length, and holds no channels
        batches = [batch[..., None] for batch in batches]
    sizes = np.concatenate([(~np.isnan(_flat(batch)[..., 0])).sum(1) for batch in batches])
    low = np.fmin.reduce([np.fmin.reduce(_flat(batch), axis=(0, 1)) for batch in batches])
    high = np.fmax.reduce([np.fmax.reduce(_flat(batch), axis=(0, 1)) for batch in batches])
    mean = _mean(batches, by_position=False)
    if section.splits and (known := following([seen.inputs for seen in reference], batches)):
        batches = [batch - known.predict(reference[at].inputs, batch.shape) for at, batch in enumerate(batches)]
    by_position = centres and len(sizes) >= _FEWEST_FOR_A_MEAN and len({batch.shape[1:] for batch in batches}) == 1
    centre = _mean(batches, by_position) if centres and sizes.sum() >= _FEWEST_FOR_A_MEAN else 0
    signal = np.concatenate([energy(batch - np.asarray(centre, batch.dtype)) for batch in batches])
    signal *= len(sizes) / (len(sizes) - 1) if by_position else 1  # a mean of few samples lies nearer to each
    if section.is_coordinates:
        signal += sizes[:, None] * np.square(_LEAST_MOVE * np.nan_to_num(high - low).max())
    # A channel that differs by position but not by sample has a wide range, and still nothing that varies.
    span = np.minimum(np.nan_to_num(high - low if centres else np.maximum(high, -low)), 2 * np.sqrt(signal.sum(0)))
    return _Profile(section, outputs, signal, sizes, mean, span)


def _mean(batches: Sequence[np.ndarray], by_position: bool) -> np.ndarray:
    rows = batches if by_position else [batch.reshape(-1, batch.shape[-1]) for batch in batches]
    total = sum(part.sum(0, dtype=np.float64, where=part == part) for part in rows)
    return total / np.maximum(sum(np.count_nonzero(part == part, axis=0) for part in rows), 1)


def _split(profile: _Profile, number: int, widest: float) -> Iterator[_Part]:
    section, signal, span = profile.section, profile.signal, profile.span
    variance = signal.sum(0) / max(1, profile.sizes.sum())
    widest = max(widest, section.is_probability)
    active_samples = np.square(signal.sum(0)) / np.square(signal).sum(0).clip(min=1e-300)
    is_dead = (span <= 3 * _ROUNDING * np.abs(profile.mean)) | (span < _DEAD * min(1, widest))
    is_dead |= (active_samples < 3) & (len(signal) >= 12) & (span < 0.1 * max(span.max(), section.is_probability))
    live = np.flatnonzero(~is_dead)
    if len(live) and not section.splits:
        yield _Part(section.name, number, np.arange(len(span)), signal.sum(1))
        return
    bands = np.log(variance.max() / variance[live]) // (2 * np.log(_BAND))
    for channels in live[:, None] if len(span) <= _OWN_PARTS else (live[bands == band] for band in np.unique(bands)):
        yield _Part(_name(section, channels, len(span)), number, channels, signal[:, channels].sum(1))
    if len(dead := np.flatnonzero(is_dead)):
        # Nothing varies there, so only an error that would show beside the other values counts.
        levels = np.square(profile.mean[dead]) + max(variance.max(), (widest / 4) ** 2, 1e-12)
        yield _Part(f"{_name(section, dead, len(span))}{_CONSTANT}", number, dead, profile.sizes * levels.sum() + 1e-30)


def _name(section: Section, channels: np.ndarray, width: int) -> str:
    if len(channels) == width:
        return section.name
    runs = np.split(channels, np.flatnonzero(np.diff(channels) > 1) + 1)
    texts = [f"{run[0]}" if len(run) == 1 else f"{run[0]}–{run[-1]}" for run in runs[:3]]
    return f"{section.name}: channel{'s' * (len(channels) > 1)} {', '.join(texts)}{', …' * (len(runs) > 3)}"
