"""What training needs to know of the model that it changes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from modeltool.options.filters import TensorInfo


@dataclass(frozen=True, eq=False)
class Trained:
    """One trained tensor. Its real value is `parameter` times `unit`. A weight has its outputs first."""

    info: TensorInfo
    parameter: torch.nn.Parameter
    unit: torch.Tensor | float = 1.0
    rate: float = 1.0  # its learning rate, as a multiple of the phase's
    is_prunable: bool = False


@dataclass(frozen=True, eq=False)
class Student:
    module: torch.nn.Module  # takes a dict of tensors, and gives its outputs as a list
    tensors: list[Trained]
    usual_rate: float  # for Adam
    constrain: Callable[[], None] = lambda: None  # after each step
