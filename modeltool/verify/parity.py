"""Judging whether two runners compute the same. Running them is the caller's business."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from modeltool.backends.base import Runner
from modeltool.core.examples import Arrays
from modeltool.core.report import Report
from modeltool.verify.difference import Difference, differences, worst_error, worst_fidelity
from modeltool.verify.judging.floors import FLOOR, floors_and_limits
from modeltool.verify.judging.reference import Figures, Reference
from modeltool.verify.verdict import Verdict, at_least

TOLERANCES = {"float32": 1e-4, "tf32": 1e-2, "float16": 2e-2}
_FIDELITY_ON_INVENTED_INPUTS_DB = 12.0  # of a quantized model; on real ones, its decisions judge it
_FLOAT_AGREEMENT = 99.0  # of outputs whose length depends on the data, where a tolerance cannot reach
_ROUNDINGS = 8  # float32 runtimes may differ by this many times what one rounding of the input changes
_LOOSEST_FLOAT32 = 2e-3


@dataclass(frozen=True)
class ParityLimits:
    tolerance: float | None = None
    min_fidelity: float | None = None
    min_agreement: float | None = None  # None, here and below: the floor
    min_part_fidelity: float | None = None

    def needs(self, error: float, fidelity: float) -> list[str]:
        """The flags under which these figures would pass. Empty if they do."""
        needs = []
        if self.tolerance is not None and not error <= self.tolerance:
            needs.append(f"--tolerance {error * 1.06:.1e}")  # rounded up
        if self.min_fidelity is not None and not fidelity >= self.min_fidelity:
            needs.append(f"--min-fidelity {fidelity - 0.051:.1f}")
        return needs


@dataclass(frozen=True)
class LayerDifference:
    name: str
    max_relative_error: float
    fidelity_db: float


@dataclass(frozen=True)
class Comparison(Figures):
    reference: str
    candidate: str
    backend: str
    passed: bool
    tolerance: float | None
    min_fidelity: float | None
    would_pass_with: str | None  # the flags, where this failed and some would do
    outputs: tuple[Difference, ...]
    verdicts: tuple[Verdict, ...] = ()  # on the agreement and the worst part
    layers: tuple[LayerDifference, ...] | None = None
    first_divergence: str | None = None

    @property
    def all_verdicts(self) -> tuple[Verdict, ...]:
        return (*at_least("min_fidelity", worst_fidelity(self.outputs), self.min_fidelity), *self.verdicts)


@dataclass(frozen=True)
class Absent:
    backend: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class CompareReport(Figures, Report):
    """Each model and backend against the reference. The figures at the top are those of the worst comparison."""

    passed: bool
    inputs: str
    tf32: bool = False
    comparisons: tuple[Comparison, ...]
    absent: tuple[Absent, ...] = ()
    saved: str | None = None


def usual_limits(precisions: Iterable[str], float32_tolerance: float, has_real_inputs: bool) -> ParityLimits:
    """The default limits for these precisions: on the largest error, or for a quantized model only the floors."""
    kinds = set(precisions)
    if "quantized" in kinds:
        return ParityLimits(min_fidelity=None if has_real_inputs else _FIDELITY_ON_INVENTED_INPUTS_DB)
    return ParityLimits(max(float32_tolerance, *(TOLERANCES[kind] for kind in kinds)))


def float32_tolerance(runner: Runner, inputs: Arrays) -> float:
    """How far two float32 runtimes may differ on this model, from the effect of rounding its inputs once."""
    if runner.precision != "float32":
        return TOLERANCES["float32"]
    nudged = {
        name: np.nextafter(array, np.inf) if array.dtype == np.float32 else array for name, array in inputs.items()
    }
    found = differences([(runner(inputs), runner(nudged))])
    floor = worst_error(output for output in found if not output.shapes_differ)
    return float(f"{np.clip(_ROUNDINGS * floor, TOLERANCES['float32'], _LOOSEST_FLOAT32):.1e}")


def judge(
    title: str, candidate: str, backend: str, reference: Reference, outputs: Sequence[Arrays], limits: ParityLimits
) -> Comparison:
    found, figures = reference.measure(outputs)
    needs, is_broken = limits.needs(worst_error(found), worst_fidelity(found)), any(output.fault for output in found)
    if limits.tolerance is not None and limits.min_agreement is None and reference.varying:
        limits = replace(limits, min_agreement=None if figures.agreement is None else _FLOAT_AGREEMENT)
    verdicts = [] if is_broken else floors_and_limits(figures, limits.min_agreement, limits.min_part_fidelity)
    failed = [verdict for verdict in verdicts if not verdict.passed]
    # Only a limit below the main floor also lifts those on the rare decisions and the details.
    floors = [agreement.overall.floor - 1 for agreement in figures.agreements if agreement.overall]
    for verdict in failed:
        is_floor = verdict.name == "min_agreement" and (verdict.note or "").startswith(FLOOR)
        needs.append(
            f"--{verdict.name.replace('_', '-')} {max(0, math.floor(min([verdict.value or 0, *floors * is_floor])))}"
        )
    return Comparison(
        title,
        f"{candidate} ({backend})",
        backend,
        not needs and not is_broken,
        limits.tolerance,
        limits.min_fidelity,
        " ".join(needs) if needs and not is_broken else None,
        found,
        tuple(verdicts),
        **figures.figures(),
    )


def compare_report(
    found: Sequence[Comparison], inputs: str, absent: Iterable[Absent], tf32: bool = False
) -> CompareReport:
    def rank(side: Comparison) -> tuple[float, ...]:
        return side.passed, *(math.inf if value is None else value for value in (side.agreement, side.part_fidelity_db))

    worst = min(found, key=rank, default=Figures())
    passed = all(comparison.passed for comparison in found)
    return CompareReport(
        passed=passed, inputs=inputs, tf32=tf32, comparisons=tuple(found), absent=tuple(absent), **worst.figures()
    )
