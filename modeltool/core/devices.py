"""Choosing a torch device, and holding float32 to its full precision there."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from modeltool.core.errors import DeviceError, InputError

if TYPE_CHECKING:
    import torch


def parse_device(device: object) -> tuple[str, int]:
    match = re.fullmatch(r"(cpu|cuda)(?::(\d+))?", str(device))
    if not match:
        raise InputError(f"Unknown device '{device}'. Use cpu, cuda or cuda:N.")
    return match[1], int(match[2] or 0)


def torch_device(device: object) -> "torch.device":
    import torch

    kind, index = parse_device(device)
    if kind == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        remedy = (
            "Check the driver with nvidia-smi (in Docker, pass --gpus all)"
            if torch.version.cuda
            else "This torch is a CPU build; install a CUDA build"
        )
        raise DeviceError(f"CUDA was asked for, but torch finds no GPU. {remedy}, or use --device cpu.")
    if index >= torch.cuda.device_count():
        raise DeviceError(f"There is no cuda:{index}; torch finds {torch.cuda.device_count()} GPU(s).")
    return torch.device("cuda", index)


def gpu_names(backends: Iterable[str]) -> str | None:
    """The GPUs on which backends such as onnxruntime:cuda:1 run, or None if they all run on the CPU."""
    devices = {backend.partition(":")[2].replace("tensorrt", "cuda") for backend in backends}
    indices = sorted({parse_device(device)[1] for device in devices if device.startswith("cuda")})
    if not indices:
        return None
    import torch

    if not torch.cuda.is_available():  # ONNX Runtime has a GPU, and this torch is a build for the CPU
        return ", ".join(f"GPU {index}" for index in indices)
    return ", ".join(dict.fromkeys(torch.cuda.get_device_name(index) for index in indices))


@contextmanager
def float32_precision(tf32: bool = False) -> Iterator[None]:
    """Switch TF32 off, or on, inside the block. cuDNN's default of 10 bits would hide or fake a difference."""
    import torch

    backends: Any = torch.backends
    switches = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    before = [switch.fp32_precision for switch in switches]
    try:
        backends.cudnn.allow_tf32 = tf32  # the older switch: `cudnn.flags` in a forward fails unless both agree
        for switch in switches:
            switch.fp32_precision = "tf32" if tf32 else "ieee"
        yield
    finally:
        backends.cudnn.allow_tf32 = before[1] == "tf32"
        for switch, value in zip(switches, before, strict=True):
            switch.fp32_precision = value
