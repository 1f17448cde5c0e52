"""Running a quantized model so that it gives the outputs that it will give on its target."""

from modeltool.core.cpu import this_cpu
from modeltool.core.targets import TARGETS, USUAL_TARGET, Target
from modeltool.onnxfile.model import OnnxModel
from modeltool.runners import openvino_runner
from modeltool.runners.base import Runner
from modeltool.runners.float16 import with_simulated_float16
from modeltool.runners.graph_runner import GraphRunner
from modeltool.runners.onnx_runner import OnnxRunner, would_saturate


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


def runners_to_time(reference: OnnxModel, model: OnnxModel, device: str) -> tuple[GraphRunner, GraphRunner] | None:
    """Both in the runtime that `model` was made for, or None if a timing here would say nothing about it."""
    target = model.target or TARGETS[USUAL_TARGET]
    if target.runtime == "openvino" and openvino_runner.is_installed():
        return openvino_runner.OpenVinoRunner(reference), openvino_runner.OpenVinoRunner(model)
    if not target.is_integer and device != "cpu":
        return OnnxRunner(reference, device), OnnxRunner(model, device)
    if not target.is_onnxruntime or target.processor == "gpu" or (target.processor == "arm" and this_cpu().is_x86):
        return None
    return OnnxRunner(reference), OnnxRunner(model)
