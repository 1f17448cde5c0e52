"""The report of how far two models agree, and how far float runtimes may differ."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from modeltool.backends.base import Runner
from modeltool.core.examples import Arrays
from modeltool.core.report import Report
from modeltool.verify.difference import Difference, differences, worst_error
from modeltool.verify.judging.decide import decide, tolerance_of
from modeltool.verify.judging.limits import Limits
from modeltool.verify.judging.measurements import Intent, Measurements
from modeltool.verify.judging.reference import Figures, Reference
from modeltool.verify.verdict import Verdict

TOLERANCES = {"float32": 1e-4, "tf32": 1e-2, "float16": 2e-2}
_ROUNDINGS = 8  # float32 runtimes may differ by this many times what one rounding of the input changes
_LOOSEST_FLOAT32 = 2e-3
_SHOWN_APART = ("max_parity_error", "min_fidelity", "outputs")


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
    verdicts: tuple[Verdict, ...] = ()  # on all but the two limits above
    layers: tuple[LayerDifference, ...] | None = None
    first_divergence: str | None = None
    doubt: str | None = None  # why a pass is not sure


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
    doubt: str | None = None  # why a pass is not sure


def usual_tolerance(precisions: Iterable[str], float32_tolerance: float) -> float | None:
    """How far models of these precisions may differ. None if one is quantized, and so only comes near."""
    kinds = set(precisions)
    if "quantized" in kinds:
        return None
    return max(float32_tolerance, *(TOLERANCES[kind] for kind in kinds))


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


def measure(reference: Reference, outputs: Sequence[Arrays], tolerance: float | None = None) -> Measurements:
    """A model's outputs against the reference's. With a `tolerance`, the two must compute the same."""
    found, figures = reference.measure(outputs)
    intent = Intent.NEAR if tolerance is None else Intent.SAME
    return Measurements(intent=intent, tolerance=tolerance, differences=found, figures=figures)


def comparison_of(title: str, candidate: str, backend: str, found: Measurements, limits: Limits) -> Comparison:
    """Decide on the measurements, for a report."""
    decision = decide(found, limits)
    flags = [verdict.passes_with for verdict in decision.verdicts if not verdict.passed]
    fidelities = (verdict.limit for verdict in decision.verdicts if verdict.name == "min_fidelity")
    others = (verdict for verdict in decision.verdicts if verdict.name not in _SHOWN_APART)
    return Comparison(
        reference=title,
        candidate=f"{candidate} ({backend})",
        backend=backend,
        passed=decision.passed,
        tolerance=tolerance_of(found, limits),
        min_fidelity=next(fidelities, limits.min_fidelity),
        would_pass_with=" ".join(dict.fromkeys(map(str, flags))) if flags and all(flags) else None,
        outputs=found.differences,
        verdicts=tuple(replace(verdict, advice=None) for verdict in others),  # it is advice for making a model
        doubt=decision.doubt,
        **found.figures.figures(),
    )


def compare_report(
    found: Sequence[Comparison], inputs: str, absent: Iterable[Absent], tf32: bool = False
) -> CompareReport:
    def rank(side: Comparison) -> tuple[float, ...]:
        return side.passed, *(math.inf if value is None else value for value in (side.agreement, side.part_fidelity_db))

    worst = min(found, key=rank, default=Figures())
    passed = all(comparison.passed for comparison in found)
    doubt = next((comparison.doubt for comparison in found if comparison.doubt and passed), None)
    return CompareReport(
        passed=passed,
        inputs=inputs,
        tf32=tf32,
        comparisons=tuple(found),
        absent=tuple(absent),
        doubt=doubt,
        **worst.figures(),
    )
