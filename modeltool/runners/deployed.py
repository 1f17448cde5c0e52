"""Running a quantized model so that it gives the outputs that it will give on its target."""

from modeltool.core.cpu import this_cpu
from modeltool.onnxfile.read import OnnxModel
from modeltool.runners import openvino_runner
from modeltool.runners.base import Runner
from modeltool.runners.graph_runner import GraphRunner
from modeltool.runners.onnx_runner import OnnxRunner, target_of, would_saturate


def runner_as_deployed(model: OnnxModel, target: str | None = None) -> Runner:
    target = target or target_of(model)
    if target == "openvino" and openvino_runner.is_installed():
        return openvino_runner.OpenVinoRunner(model)
    if target == "tensorrt":
        runner = OnnxRunner(model, optimise=False)
        runner.backend += ", Q/DQ simulated in float"
    elif would_saturate(target):  # the runtime then converts the weights to uint8, whose kernels add in 32 bits
        runner = OnnxRunner(model, settings={"session.x64quantprecision": "1"})
        runner.backend += ", emulating full-range kernels"
    else:
        runner = OnnxRunner(model)
    return runner


def runners_to_time(
    reference: OnnxModel, model: OnnxModel, device: str, opened: tuple[Runner, Runner] | None = None
) -> tuple[GraphRunner, GraphRunner] | None:
    """Both in the runtime that `model` was made for, or None if a timing here would say nothing about it.

    Of the `opened` runners of the two, those that suit are used again.
    """
    target = target_of(model)
    if target == "openvino" and openvino_runner.is_installed():
        return openvino_runner.OpenVinoRunner(reference), openvino_runner.OpenVinoRunner(model)
    if target == "fp16" and device != "cpu":
        return OnnxRunner(reference, device), OnnxRunner(model, device)
    if target in ("fp16", "tensorrt", "openvino") or (target == "arm" and this_cpu().is_x86):
        return None
    first, second = (
        runner if isinstance(runner, OnnxRunner) and runner.backend == "onnxruntime:cpu" else OnnxRunner(one)
        for runner, one in zip(opened or (None, None), (reference, model), strict=True)
    )
    return first, second
