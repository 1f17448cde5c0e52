"""Judging whether two runners compute the same. Running them is the caller's business."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from modeltool.core.examples import Arrays
from modeltool.core.report import Report
from modeltool.measure.difference import Difference, differences, worst_error, worst_fidelity
from modeltool.runners.base import Runner

TOLERANCES = {"float32": 1e-4, "tf32": 1e-2, "float16": 2e-2}
QUANTIZED_FIDELITY_DB = 12.0
_ROUNDINGS = 8  # float32 runtimes may differ by this many times what one rounding of the input changes
_LOOSEST_FLOAT32 = 2e-3


@dataclass(frozen=True)
class ParityLimits:
    tolerance: float | None = None
    min_fidelity: float | None = None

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
class Comparison:
    reference: str
    candidate: str
    backend: str
    passed: bool
    tolerance: float | None
    min_fidelity: float | None
    would_pass_with: str | None  # the flags, where this failed and some would do
    outputs: tuple[Difference, ...]
    layers: tuple[LayerDifference, ...] | None = None
    first_divergence: str | None = None


@dataclass(frozen=True)
class Absent:
    backend: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class CompareReport(Report):
    """Each model and backend against the reference."""

    passed: bool
    inputs: str
    tf32: bool = False
    comparisons: tuple[Comparison, ...]
    absent: tuple[Absent, ...] = ()
    saved: str | None = None


def usual_limits(precisions: Iterable[str], float32_tolerance: float = TOLERANCES["float32"]) -> ParityLimits:
    """The default limits for these precisions: on the largest error, or for a quantized model on fidelity."""
    kinds = set(precisions)
    if "quantized" in kinds:
        return ParityLimits(min_fidelity=QUANTIZED_FIDELITY_DB)
    return ParityLimits(max(float32_tolerance, *(TOLERANCES[kind] for kind in kinds)))


def float32_tolerance(runner: Runner, inputs: Arrays) -> float:
    """How far two float32 runtimes may differ on this model, from the effect of rounding its inputs once."""
    if runner.precision != "float32":
        return TOLERANCES["float32"]
    nudged = {
        name: np.nextafter(array, np.inf) if array.dtype == np.float32 else array for name, array in inputs.items()
    }
    floor = worst_error(differences([(runner(inputs), runner(nudged))]))
    return float(f"{np.clip(_ROUNDINGS * floor, TOLERANCES['float32'], _LOOSEST_FLOAT32):.1e}")


def judge(
    reference: str, candidate: str, backend: str, outputs: Iterable[tuple[Arrays, Arrays]], limits: ParityLimits
) -> Comparison:
    found = differences(outputs)
    needs, is_broken = limits.needs(worst_error(found), worst_fidelity(found)), any(one.fault for one in found)
    advice = " ".join(needs) if needs and not is_broken else None
    passed = not needs and not is_broken
    return Comparison(
        reference, f"{candidate} ({backend})", backend, passed, limits.tolerance, limits.min_fidelity, advice, found
    )
