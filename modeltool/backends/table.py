"""The runtimes, one row each. A backend is a runtime and a device, such as torch:cuda."""

import re
from collections.abc import Iterable

import numpy as np

from modeltool.backends.base import Emulator, Runner, Runtime
from modeltool.backends.genai.runner import GENAI
from modeltool.backends.litert.runner import LITERT
from modeltool.backends.micro.runner import MICRO
from modeltool.backends.onnxruntime.runtime import ONNXRUNTIME
from modeltool.backends.opencv.runner import OPENCV
from modeltool.backends.openvino.runner import OPENVINO
from modeltool.backends.qnn.runner import QNN
from modeltool.backends.torch.runtime import TORCH
from modeltool.core.devices import parse_device
from modeltool.core.errors import DeviceError, InputError, nearest
from modeltool.core.model import Model

RUNTIMES: dict[str, Runtime] = {
    "torch": TORCH,
    "onnxruntime": ONNXRUNTIME,
    "openvino": OPENVINO,
    "litert": LITERT,
    "micro": MICRO,
    "qnn": QNN,
    "opencv": OPENCV,
    "genai": GENAI,
}
USUAL = ("torch:cpu", "torch:cuda", "onnxruntime:cpu", "onnxruntime:cuda")


def _split(backend: str) -> tuple[Runtime, str]:
    name, _, device = backend.partition(":")
    return RUNTIMES[name], device


def runtime_of(backend: str) -> Runtime:
    return _split(backend)[0]


def emulator_of(backend: str) -> Emulator:
    emulator = runtime_of(backend).emulator
    assert emulator is not None
    return emulator


def parse_backends(given: str | Iterable[str] | None) -> list[str]:
    known = [f"{name}:{device}" for name, runtime in RUNTIMES.items() for device in runtime.devices]
    texts = [given] if isinstance(given, str) else given or ()
    names = [name.strip() for text in texts for name in text.split(",") if name.strip()]
    for name in names:
        if re.sub(r"(?<=cuda):\d+$", "", name) not in known:
            raise InputError(f"Unknown backend '{name}'.{nearest(name, known)} Use: {', '.join(known)}.")
    return list(dict.fromkeys(names))


def runs(backend: str, model: Model) -> bool:
    """Whether the backend takes models of this one's format."""
    return takes(backend, model.model_format)


def takes(backend: str, model_format: str) -> bool:
    return model_format in _split(backend)[0].formats


def usual_backends(formats: Iterable[str]) -> list[str]:
    """Those that run models of these formats, unless the user names others."""
    return [backend for backend in (*USUAL, "litert:cpu") if not set(formats).isdisjoint(_split(backend)[0].formats)]


def runs_checkpoints(backend: str) -> bool:
    return "checkpoint" in _split(backend)[0].formats


def native_backend(model: Model, device: str = "cpu") -> str:
    parse_device(device)
    return f"{model.runtime}:{device}"


def require(backend: str) -> None:
    """Start the backend, or raise a DeviceError with the remedy."""
    runtime, device = _split(backend)
    runtime.start(device)


def why_absent(backend: str) -> str | None:
    try:
        require(backend)
    except DeviceError as error:
        return str(error).removeprefix("CUDA was asked for, but ")
    return None


def try_kernel(backend: str) -> None:
    """Multiply two matrices on a backend. One that starts may still lack kernels for the GPU that it finds."""
    runtime, device = _split(backend)
    if runtime.multiply and (runtime.multiply(np.ones((4, 4), np.float32), device) != 4).any():
        raise DeviceError(f"{backend} multiplies matrices wrongly. Check the driver.")


def open_runner(model: Model, backend: str, *, tf32: bool = False, threads: int | None = None) -> Runner:
    runtime, device = _split(backend)
    return runtime.open(model, device, tf32=tf32, threads=threads)
