"""What every comparison shares: which backends take part, and by which limits they are judged."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from modeltool.backends.base import Runner
from modeltool.backends.deployed import runner_as_deployed
from modeltool.backends.table import (
    open_runner,
    parse_backends,
    require,
    usual_backends,
    why_absent,
)
from modeltool.core.devices import parse_device
from modeltool.core.errors import InputError
from modeltool.options.groups import CompareOptions
from modeltool.verify.judging.floors import warn_about_doubt
from modeltool.verify.parity import Absent, CompareReport, Comparison, ParityLimits, compare_report, usual_limits


@dataclass(frozen=True)
class Candidates:
    options: CompareOptions

    def runner(self, model: Any, backend: str) -> Runner:
        """Open the model on a backend. The CPU would compute an fp16 model in float32, so its rounding is simulated."""
        if backend == "onnxruntime:cpu" and model.target is not None and not model.target.is_integer:
            runner = runner_as_deployed(model)
            runner.backend = backend
            return runner
        return open_runner(model, backend, tf32=self.options.tf32)

    def limits(self, precisions: list[str], backend: str, tolerance: float, has_real_inputs: bool) -> ParityLimits:
        """The limits that were given, or else the usual ones. `tolerance` is for float32."""
        options = self.options
        given = ParityLimits(options.tolerance, options.min_fidelity, options.min_agreement, options.min_part_fidelity)
        if given != ParityLimits():
            return given
        is_rounded = options.tf32 and not backend.endswith(":cpu")
        return usual_limits(precisions + ["tf32"] * is_rounded, tolerance, has_real_inputs)

    def report(self, found: Sequence[Comparison], inputs: str, absent: Sequence[Absent]) -> CompareReport:
        for comparison in (comparison for comparison in found if comparison.tolerance is None):
            warn_about_doubt(comparison, comparison.all_verdicts)
        return compare_report(found, inputs, absent, self.options.tf32)


def choose_backends(options: CompareOptions, formats: Collection[str]) -> tuple[list[str], list[Absent]]:
    """The backends to compare on, and the usual ones that are absent. One that was asked for must be present."""
    named = parse_backends(options.backends)
    usual = usual_backends(formats)
    if options.device is not None:
        if named:
            raise InputError("--backends names the devices already. Leave out --device.")
        parse_device(options.device)
        named = list(dict.fromkeys(backend.replace("cuda", options.device) for backend in usual))
    for backend in named or [backend for backend in usual if backend.endswith(":cpu")]:
        require(backend)
    absent = (
        []
        if named
        else [Absent(backend, reason) for backend in usual if "cuda" in backend and (reason := why_absent(backend))]
    )
    return named or [backend for backend in usual if all(backend != gone.backend for gone in absent)], absent
