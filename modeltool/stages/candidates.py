"""What every comparison shares: which backends take part, and by which limits they are judged."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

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
from modeltool.core.model import Model
from modeltool.options.groups import CompareOptions
from modeltool.verify.judging.decide import decide
from modeltool.verify.judging.doubts import warn_about
from modeltool.verify.judging.limits import Limits, limits_in
from modeltool.verify.judging.measurements import Measurements
from modeltool.verify.parity import Absent, CompareReport, Comparison, compare_report, comparison_of, usual_tolerance


@dataclass(frozen=True)
class Candidates:
    options: CompareOptions
    limits: Limits

    def runner(self, model: Model, backend: str) -> Runner:
        """Open the model on a backend. The CPU would compute an fp16 model in float32, so its rounding is simulated."""
        if backend == "onnxruntime:cpu" and model.target is not None and not model.target.is_integer:
            runner = runner_as_deployed(model)
            runner.backend = backend
            return runner
        return open_runner(model, backend, tf32=self.options.tf32)

    def tolerance(self, precisions: list[str], backend: str, of_float32: float) -> float | None:
        """How far two models of these precisions may differ. None where only limits on their quality judge them."""
        asked = limits_in(self.options)
        if asked.tolerance is None and (asked.has_own_quality or asked.max_drop is not None):
            return None
        if self.options.tf32 and not backend.endswith(":cpu"):
            precisions = [*precisions, "tf32"]
        return usual_tolerance(precisions, of_float32) if asked.tolerance is None else asked.tolerance

    def comparison(self, title: str, name: str, backend: str, found: Measurements) -> Comparison:
        warn_about(decide(found, self.limits), found)
        return comparison_of(title, name, backend, found, self.limits)

    def report(self, found: Sequence[Comparison], inputs: str, absent: Sequence[Absent]) -> CompareReport:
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
