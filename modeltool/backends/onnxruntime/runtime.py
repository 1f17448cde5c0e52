"""The row of ONNX Runtime in the table of runtimes. It also stands in for the targets that this machine lacks."""

from typing import Any

import onnx_ir as ir

from modeltool.backends.base import Runner, Runtime
from modeltool.backends.onnxruntime.cost import costs_for
from modeltool.backends.onnxruntime.float16 import with_simulated_float16
from modeltool.backends.onnxruntime.runner import OnnxRunner, would_saturate
from modeltool.backends.onnxruntime.session import no_tensorrt, open_session
from modeltool.core.cpu import this_cpu
from modeltool.core.errors import DeviceError, InputError
from modeltool.core.targets import Target
from modeltool.load.onnxfile.model import OnnxModel

_PROBE = '<ir_version: 7, opset_import: ["": 13]> probe (float[4,4] x) => (float[4,4] y) { y = MatMul(x, x) }'


def _open_probe(device: str) -> Any:
    try:
        return open_session(ir.from_onnx_text(_PROBE), "a probe", device, tf32=True)  # this leaves TF32's switch alone
    except InputError as error:  # the probe itself is sound
        if device == "tensorrt":
            raise no_tensorrt() from error
        raise DeviceError(f"onnxruntime:{device} does not start: {error}. See: modeltool doctor") from error


def _as_deployed(model: OnnxModel, target: Target, device: str) -> Runner:
    if not target.is_integer and device != "cpu":
        runner = OnnxRunner(model, device)
    elif not target.is_integer:
        runner = OnnxRunner(with_simulated_float16(model), optimise=False)
        runner.backend, runner.precision = f"{runner.backend}, float16 rounding simulated", "float16"
    elif target.halves_the_rest:
        runner = OnnxRunner(with_simulated_float16(model), optimise=False)
        runner.backend += ", Q/DQ simulated in float"
    else:
        runner = OnnxRunner(model, target=target)
        runner.backend += ", emulating full-range kernels" * would_saturate(target)
    return runner


def _can_be_timed(target: Target, device: str) -> bool:
    if not target.is_integer:
        return device != "cpu"
    return not would_saturate(target) and (target.processor == "cpu" or not this_cpu().is_x86)


ONNXRUNTIME = Runtime(
    devices=("cpu", "cuda", "tensorrt"),
    formats=("onnx",),
    start=_open_probe,
    open=OnnxRunner,
    as_deployed=_as_deployed,
    can_be_timed=_can_be_timed,
    costs=costs_for,
    multiply=lambda matrix, device: _open_probe(device).run(None, {"x": matrix})[0],
)
