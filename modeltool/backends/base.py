"""The interface of a runner, and what a runtime states about itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from modeltool.backends.costs import Costs
from modeltool.core.targets import Target


class Runner(Protocol):
    backend: str  # such as onnxruntime:cpu
    precision: str  # float32, float16, bfloat16 or quantized

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]: ...


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """What a file takes of a device. What no tool has told is None."""

    npu: str | None = None
    cpu_operators: dict[str, int] | None = None  # those that the NPU leaves to the CPU, by type
    arena_kb: float | None = None  # the working memory
    flash_kb: float | None = None
    npu_ms: float | None = None  # the compiler's estimate


@dataclass(frozen=True, kw_only=True)
class Emulator:
    """What a runtime states about the devices that it stands for, which run on integers alone."""

    operators: tuple[str, ...]  # those of ONNX that they have
    seconds: float  # that a verdict may spend in it
    footprint: Callable[[Any, str], Footprint]  # of a model, on the --npu
    activations: Callable[[Any], str]  # their width in a model, and which devices take that


@dataclass(frozen=True)
class Runtime:
    """A row of the table of runtimes. Each function imports the runtime's library only when it is called."""

    devices: tuple[str, ...]
    formats: tuple[str, ...]  # the `model_format` of the models that it runs
    start: Callable[[str], object]  # on a device; raises a DeviceError with the remedy
    open: Callable[..., Runner]  # (model, device, *, tf32, threads)
    # A runner that gives the outputs of the target, where `open` on the CPU would not: (model, target, device).
    as_deployed: Callable[[Any, Target, str], Runner] | None = None
    # Whether a timing on a device of this machine says anything about the target, once the runtime starts.
    can_be_timed: Callable[[Target, str], bool] = lambda target, device: True
    costs: Callable[[Target], Costs] | None = None  # of a runtime that is a target of quantization
    emulator: Emulator | None = None
    multiply: Callable[[np.ndarray, str], np.ndarray] | None = None  # a 4×4 matrix by itself on a device, for `doctor`
