"""A reference's outputs, read for what they mean, to measure any number of other models against."""

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from modeltool.core.examples import Arrays
from modeltool.core.output_spec import OutputSpec
from modeltool.verify.decisions.base import Section, Seen
from modeltool.verify.difference import Difference, differences, named_like, worst_fidelity
from modeltool.verify.intervals import of_decibels
from modeltool.verify.judging.agreement import WANTED, Agreement, Share, Tally, agreement_of
from modeltool.verify.judging.loss import Loss, LossEstimator
from modeltool.verify.judging.meaning import Meaning
from modeltool.verify.judging.parts import PartFidelity, Parts, energy

_FEWEST_FOR_A_RANGE, _RANGE_FLOOR = 16, 85


@dataclass(frozen=True, kw_only=True)
class Figures:
    """How well a model keeps the reference's decisions and values. What could not be measured is None."""

    output_spec: tuple[OutputSpec, ...] = ()
    agreement: float | None = None  # percent of the reference's decisions that survive, on the worst output
    agreement_interval: tuple[float, float] | None = None
    part_fidelity_db: float | None = None  # of the worst part of any output, on what varies
    part_fidelity_interval: tuple[float, float] | None = None
    worst_part: str | None = None
    fidelity_interval: tuple[float, float] | None = None
    samples: int = 0
    has_real_inputs: bool = False
    agreements: tuple[Agreement, ...] = ()
    parts: tuple[PartFidelity, ...] = ()  # the worst first
    losses: tuple[Loss, ...] = ()  # estimated without labels, the main output's first

    def figures(self) -> dict[str, Any]:
        """These fields alone, to put into another report."""
        return {name: getattr(self, name) for name in Figures.__dataclass_fields__}

    def is_certain(self, agreement: Agreement) -> bool:
        return all(spec.is_certain for spec in self.output_spec if spec.outputs == agreement.outputs)

    def without(self, outputs: Collection[str]) -> "Figures":
        """The agreements and the parts of the other outputs."""
        agreements = tuple(one for one in self.agreements if set(one.outputs).isdisjoint(outputs))
        parts = tuple(part for part in self.parts if set(part.outputs).isdisjoint(outputs))
        return replace(self, agreements=agreements, parts=parts)


def _ends(section: Section, batches: Sequence[Seen]) -> tuple[float, float]:
    """The lowest and the highest value, as the mean over the twentieth of the samples that reach furthest."""
    samples = [sample for seen in batches for sample in section.take(seen)]
    lows, highs = (np.sort(list(map(reduce, samples))) for reduce in (np.min, np.max))
    count = max(3, len(lows) // 20)
    return float(lows[:count].mean()), float(highs[-count:].mean())


class Reference:
    @np.errstate(all="ignore")
    def __init__(self, batches: Sequence[Seen], meaning: Meaning) -> None:
        self.batches, self.meaning = batches, meaning
        self.readings, self.varying = meaning.readings, meaning.varying
        self.samples = sum(seen.count for seen in batches)
        sections = []
        for spec, decoder in self.readings:
            for section in decoder.sections(spec):
                if not spec.is_certain and decoder.rule:  # its channels may each mean something else after all
                    section = replace(section, is_decided=False, splits=section.take(batches[0]).shape[-1] <= 16)
                sections.append((section, spec.outputs))
        # On a large input of noise, an output hardly varies, and what does vary says nothing about the model.
        is_small = max(array[:1].size if array.ndim else 1 for array in batches[0].inputs.values()) <= 256
        self.parts = Parts(batches, sections, centres=meaning.has_real_inputs or is_small)
        self.decided = [self.decode(at, batches) for at in range(len(self.readings))]

    def as_seen(self, outputs: Sequence[Arrays]) -> list[Seen]:
        """Another model's outputs for the same batches, under the reference's names."""
        pairs = zip(self.batches, outputs, strict=True)
        return [Seen(seen.inputs, dict(named_like(seen.outputs, found))) for seen, found in pairs]

    def decode(self, reading: int, batches: Sequence[Seen]) -> list[Any]:
        spec, decoder = self.readings[reading]
        return [item for seen in batches for item in decoder.decode(seen, spec)] if decoder.decode else []

    def tallies(self, reading: int, decided: Sequence[Any]) -> list[Tally]:
        spec, decoder = self.readings[reading]
        return list(decoder.match(self.decided[reading], decided, spec)) if decoder.match else []

    def _agreements(self, other: Sequence[Seen], decided: Sequence[list[Any]]) -> tuple[Agreement, ...]:
        found = []
        for at, (spec, decoder) in enumerate(self.readings):
            if decoder.rule:
                agreement = agreement_of(self.tallies(at, decided[at]), decoder.rule, spec.outputs)
                found.append(replace(agreement, details=(*agreement.details, *self._ranges_of_chances(at, other))))
        return tuple(found)

    @functools.cached_property
    def _estimators(self) -> list[LossEstimator]:
        pairs = zip(self.readings, self.decided, strict=True)
        return [LossEstimator(spec, decoder, self.batches, decided) for (spec, decoder), decided in pairs]

    def _losses(self, decided: Sequence[list[Any]], figures: Figures) -> tuple[Loss, ...]:
        """What a model makes of invented inputs says nothing of its task."""
        if not self.meaning.has_real_inputs:
            return ()
        agreements = {agreement.outputs: agreement for agreement in figures.agreements}
        found = []
        for at, (spec, _) in enumerate(self.readings):
            found.append(self._estimators[at].estimate(decided[at], agreements.get(spec.outputs), figures.parts))
        return tuple(loss for loss in found if loss is not None)

    def _ranges_of_chances(self, reading: int, other: Sequence[Seen]) -> Iterator[Share]:
        """How much of the probabilities' range is left. Clipping keeps every decision, but moves any threshold."""
        spec, decoder = self.readings[reading]
        for section in decoder.sections(spec) if self.samples >= _FEWEST_FOR_A_RANGE else ():
            if section.is_probability and section.take(self.batches[0]).size:
                (low, high), (other_low, other_high) = (_ends(section, side) for side in (self.batches, other))
                left = 100 * (1 - max(0, high - other_high, other_low - low))
                yield Share(f"the range of the probabilities in {section.name}", left, (left, left), _RANGE_FLOOR)

    @np.errstate(all="ignore")
    def measure(self, outputs: Sequence[Arrays]) -> tuple[tuple[Difference, ...], Figures]:
        other = self.as_seen(outputs)
        found = differences(((a.outputs, b.outputs) for a, b in zip(self.batches, other, strict=True)), self.varying)
        figures = Figures(
            output_spec=self.meaning.specs, samples=self.samples, has_real_inputs=self.meaning.has_real_inputs
        )
        if any(output.fault for output in found):
            return found, figures
        decided = [self.decode(at, other) for at in range(len(self.readings))]
        figures = replace(figures, agreements=self._agreements(other, decided), parts=self.parts.measure(other))
        figures = replace(figures, losses=self._losses(decided, figures))
        judged = [agreement for agreement in figures.agreements if agreement.overall]
        sure = [agreement for agreement in judged if figures.is_certain(agreement) and agreement.is_enough]
        if shares := [agreement.overall for agreement in sure or judged if agreement.overall]:
            lowest = min(shares, key=lambda share: share.value)
            figures = replace(figures, agreement=lowest.value, agreement_interval=lowest.interval)
        if figures.parts:
            worst = figures.parts[0]
            figures = replace(figures, part_fidelity_db=worst.fidelity_db, part_fidelity_interval=worst.interval)
            figures = replace(figures, worst_part=worst.name)
        name = next((output.name for output in found if output.fidelity_db == worst_fidelity(found)), None)
        if name is not None and name not in self.varying:
            figures = replace(figures, fidelity_interval=of_decibels(*self.energies(name, other)))
        return found, figures

    def energies(self, name: str, other: Sequence[Seen]) -> tuple[np.ndarray, np.ndarray]:
        """For each sample, the energy of a whole output and of its error. Masked values are left out."""
        signal, noise = [], []
        for ours, theirs in zip(self.batches, other, strict=True):
            wanted, found = (seen.rows(name).astype(np.float32, copy=False) for seen in (ours, theirs))
            signal.append(energy(wanted.reshape(len(wanted), -1, 1)))
            noise.append(energy((wanted - found).reshape(len(wanted), -1, 1)))
        return np.concatenate(signal).ravel(), np.concatenate(noise).ravel()

    @np.errstate(all="ignore")
    def noise_ratios(self, outputs: Sequence[Arrays]) -> np.ndarray:
        """Noise power over signal power: first summed over the whole outputs, and then in each part."""
        other, whole = self.as_seen(outputs), 0.0
        for name, array in self.batches[0].outputs.items():
            if array.dtype.kind == "f" and name not in self.varying:
                signal, noise = self.energies(name, other)
                whole += noise.sum() / signal.sum() if signal.sum() else 0
        return np.array([whole, *self.parts.noise_ratios(other)])

    @np.errstate(all="ignore")
    def most_changed(self, outputs: Sequence[Arrays], count: int) -> list[int]:
        """The positions of the samples that lost or gained the most decisions, and then of the noisiest."""
        other = self.as_seen(outputs)
        noise = sum((part / part.sum() for part in self.parts.noise(other) if part.sum() > 0), np.zeros(self.samples))
        lost = np.zeros(self.samples)
        for at, tally in enumerate(self.tallies(0, self.decode(0, other))):
            hits, wanted, said, *_ = tally.counts.sum(0)
            lost[at] = (wanted + said - 2 * hits) / (tally.counts[:, WANTED].sum() + 4)
        return [int(at) for at in np.lexsort((-noise, -lost))[:count] if noise[at] or lost[at]]
