"""What every comparison shares: which backends take part, and by which limits they are judged."""

from collections.abc import Sequence
from dataclasses import dataclass

from modeltool.core.devices import parse_device
from modeltool.core.errors import InputError
from modeltool.core.options import CompareOptions
from modeltool.measure.parity import Absent, CompareReport, Comparison, ParityLimits, usual_limits
from modeltool.runners.backends import USUAL, parse_backends, require, runs_checkpoints, why_absent


@dataclass(frozen=True)
class Contest:
    options: CompareOptions

    def limits(self, precisions: list[str], backend: str, float32_tolerance: float) -> ParityLimits:
        if self.options.tolerance is not None or self.options.min_fidelity is not None:
            return ParityLimits(self.options.tolerance, self.options.min_fidelity)
        is_rounded = self.options.tf32 and not backend.endswith(":cpu")
        return usual_limits(precisions + ["tf32"] * is_rounded, float32_tolerance)

    def report(self, found: Sequence[Comparison], inputs: str, absent: Sequence[Absent]) -> CompareReport:
        passed = all(one.passed for one in found)
        return CompareReport(
            passed=passed, inputs=inputs, tf32=self.options.tf32, comparisons=tuple(found), absent=tuple(absent)
        )


def choose_backends(options: CompareOptions, *, torch: bool, onnx: bool) -> tuple[list[str], list[Absent]]:
    """The backends to compare on, and the usual ones that are absent. One that was asked for must be present."""
    named = parse_backends(options.backends)
    usual = [one for one in USUAL if (torch if runs_checkpoints(one) else onnx)]
    if options.device is not None:
        if named:
            raise InputError("--backends names the devices already. Leave out --device.")
        parse_device(options.device)
        named = list(dict.fromkeys(one.replace("cuda", options.device) for one in usual))
    for backend in named or [one for one in usual if one.endswith(":cpu")]:
        require(backend)
    absent = [] if named else [Absent(one, reason) for one in usual if "cuda" in one and (reason := why_absent(one))]
    return named or [one for one in usual if all(one != gone.backend for gone in absent)], absent
