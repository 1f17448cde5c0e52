"""Running a quantized model so that it gives the outputs that it will give on its target."""

from modeltool.backends.base import Runner
from modeltool.backends.graph_runner import GraphRunner
from modeltool.backends.onnxruntime.float16 import with_simulated_float16
from modeltool.backends.onnxruntime.runner import OnnxRunner, would_saturate
from modeltool.backends.openvino import runner as openvino_runner
from modeltool.core.cpu import this_cpu
from modeltool.core.targets import TARGETS, USUAL_TARGET, Target
from modeltool.load.onnxfile.model import OnnxModel


def runner_as_deployed(model: OnnxModel, target: Target | None = None, device: str = "cpu") -> Runner:
    """A runner in the runtime and precision of the target, simulated where this machine lacks them."""
    target = target or model.target or TARGETS[USUAL_TARGET]
    if target.runtime == "openvino" and openvino_runner.is_installed():
        return openvino_runner.OpenVinoRunner(model)
    if not target.is_integer and device != "cpu":
        runner = OnnxRunner(model, device)
    elif not target.is_integer:
        runner = OnnxRunner(with_simulated_float16(model), optimise=False)
        runner.backend, runner.precision = f"{runner.backend}, float16 rounding simulated", "float16"
    elif target.runtime == "tensorrt":
        runner = OnnxRunner(model, optimise=False)
        runner.backend += ", Q/DQ simulated in float"
    elif would_saturate(target):  # the runtime then converts the weights to uint8, whose kernels add in 32 bits
        runner = OnnxRunner(model, settings={"session.x64quantprecision": "1"})
        runner.backend += ", emulating full-range kernels"
    else:
        runner = OnnxRunner(model)
    return runner


def can_be_timed(target: Target, device: str = "cpu") -> bool:
    """Whether a timing on this machine says anything about the target."""
    if target.runtime == "openvino":
        return openvino_runner.is_installed()
    if not target.is_integer:
        return device != "cpu"
    return target.processor != "gpu" and not (target.processor == "arm" and this_cpu().is_x86)


def runner_to_time(model: OnnxModel, target: Target, device: str = "cpu") -> GraphRunner:
    """A runner in the target's runtime, with nothing simulated."""
    if target.runtime == "openvino":
        return openvino_runner.OpenVinoRunner(model)
    return OnnxRunner(model, "cpu" if target.is_integer else device)
