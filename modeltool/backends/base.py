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
    multiply: Callable[[np.ndarray, str], np.ndarray] | None = None  # a 4×4 matrix by itself on a device, for `doctor`
