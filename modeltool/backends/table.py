"""Backends by name, such as torch:cuda. torch is imported only for a torch backend."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from modeltool.backends.base import Runner
from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.backends.onnxruntime.session import open_session
from modeltool.backends.openvino import runner as openvino_runner
from modeltool.core.devices import parse_device, torch_device
from modeltool.core.errors import DeviceError, InputError, missing_extra, nearest

USUAL = ("torch:cpu", "torch:cuda", "onnxruntime:cpu", "onnxruntime:cuda")
_KNOWN = (*USUAL, "openvino:cpu", "onnxruntime:tensorrt")
_PROBE = '<ir_version: 7, opset_import: ["": 13]> probe (float[4,4] x) => (float[4,4] y) { y = MatMul(x, x) }'


def parse_backends(given: str | Iterable[str] | None) -> list[str]:
    texts = [given] if isinstance(given, str) else given or ()
    names = [name.strip() for text in texts for name in text.split(",") if name.strip()]
    for name in names:
        if re.sub(r"(?<=cuda):\d+$", "", name) not in _KNOWN:
            raise InputError(f"Unknown backend '{name}'.{nearest(name, _KNOWN)} Use: {', '.join(_KNOWN)}.")
    return list(dict.fromkeys(names))


def runs_checkpoints(backend: str) -> bool:
    return backend.startswith("torch:")


def native_backend(model: Any, device: str = "cpu") -> str:
    parse_device(device)
    return f"{model.runtime}:{device}"


def require(backend: str) -> None:
    """Start the backend, or raise a DeviceError with the remedy."""
    runtime, _, device = backend.partition(":")
    if runtime == "torch":
        torch_device(device)
    elif runtime == "onnxruntime":
        try:
            open_session(ir.from_onnx_text(_PROBE), "a probe", device, tf32=True)  # this leaves TF32's switch alone
        except InputError as error:  # the probe itself is sound
            raise DeviceError(f"{backend} does not start: {error}. See: modeltool doctor") from error
    elif not openvino_runner.is_installed():
        raise missing_extra("OpenVINO", "openvino")


def try_kernel(backend: str) -> None:
    """Multiply two matrices on a backend. One that starts may still lack kernels for the GPU that it finds."""
    (runtime, _, device), ones = backend.partition(":"), np.ones((4, 4), np.float32)
    if runtime == "torch":
        import torch

        on_device = torch.tensor(ones, device=torch_device(device))
        product = (on_device @ on_device).cpu().numpy()
    else:
        (product,) = open_session(ir.from_onnx_text(_PROBE), "a probe", device, tf32=True).run(None, {"x": ones})
    if (product != 4).any():
        raise DeviceError(f"{backend} multiplies matrices wrongly. Check the driver.")


def why_absent(backend: str) -> str | None:
    try:
        require(backend)
    except DeviceError as error:
        return str(error).removeprefix("CUDA was asked for, but ")
    return None


def open_runner(model: Any, backend: str, *, tf32: bool = False, threads: int | None = None) -> Runner:
    runtime, _, device = backend.partition(":")
    if runtime == "torch":
        from modeltool.backends.torch.runner import TorchRunner

        return TorchRunner(model, device, tf32=tf32, threads=threads)
    if runtime == "openvino":
        return openvino_runner.OpenVinoRunner(model, threads)
    return OnnxRunner(model, device, tf32=tf32, threads=threads)
