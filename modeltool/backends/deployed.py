"""Running a quantized model so that it gives the outputs that it will give on its target."""

import functools
from collections.abc import Callable

from modeltool.backends.base import Runner
from modeltool.backends.costs import Costs
from modeltool.backends.litert.runner import LiteRtRunner
from modeltool.backends.onnxruntime.runtime import ONNXRUNTIME
from modeltool.backends.table import RUNTIMES, open_runner, runs, runtime_of, why_absent
from modeltool.core.examples import Arrays
from modeltool.core.model import Model
from modeltool.core.targets import TARGETS, USUAL_TARGET, Target


def _runtime_for(model: Model, target: Target) -> str:
    """The target's runtime if it is installed and takes the model, and otherwise the model's own."""
    backend = f"{target.runtime}:cpu"
    is_other = target.runtime != model.runtime and target.runtime in RUNTIMES
    return target.runtime if is_other and runs(backend, model) and not why_absent(backend) else model.runtime


def runner_as_deployed(model: Model, target: Target | None = None, device: str = "cpu") -> Runner:
    """A runner in the runtime and precision of the target, simulated where this machine lacks them."""
    target = target or model.target or TARGETS[USUAL_TARGET]
    runtime = RUNTIMES[_runtime_for(model, target)]
    return runtime.as_deployed(model, target, device) if runtime.as_deployed else runtime.open(model, "cpu")


def costs_of(target: Target) -> Costs:
    """Those of the target's runtime. ONNX Runtime stands in for one that has no row."""
    costs = (runtime_of(target.emulator) if target.emulator else RUNTIMES.get(target.runtime, ONNXRUNTIME)).costs
    assert costs is not None
    return costs(target)


def can_be_timed(target: Target, device: str = "cpu") -> bool:
    """Whether a timing on this machine says anything about the target."""
    runtime = None if target.emulator else RUNTIMES.get(target.runtime)
    return runtime is not None and runtime.can_be_timed(target, device) and not why_absent(f"{target.runtime}:cpu")


def runner_to_time(model: Model, target: Target, device: str = "cpu") -> Runner:
    """A runner in the target's runtime, with nothing simulated. On a GPU it uses TF32, as applications do."""
    return open_runner(model, f"{_runtime_for(model, target)}:{'cpu' if target.is_integer else device}", tf32=True)


def call_to_time(runner: Runner, inputs: Arrays) -> Callable[[], Arrays]:
    """A run on the inputs, with no change of layout that an application would not need."""
    return functools.partial(runner, runner.as_stored(inputs) if isinstance(runner, LiteRtRunner) else inputs)
