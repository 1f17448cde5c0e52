"""The one interface that calibration, evaluation, comparison and timing know."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np


class Runner(Protocol):
    backend: str  # such as onnxruntime:cpu
    precision: str  # float32, float16, bfloat16 or quantized

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]: ...
