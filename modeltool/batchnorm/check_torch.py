"""Checking that a folded module computes what the original does."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from modeltool.batchnorm.search import TOLERANCE, FoldCheck
from modeltool.core.errors import brief
from modeltool.core.examples import Arrays
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.load.checkpoint.example import run
from modeltool.load.checkpoint.packed import dense
from modeltool.load.checkpoint.safe_construction import clone
from modeltool.verify.difference import differences, worst_error

# Rounding the folded weights to a narrow stored type moves the outputs, whatever the fold.
_NARROW_TOLERANCE = {torch.float16: 2e-2, torch.bfloat16: 1.5e-1}


def rounded(model: TorchModel) -> TorchModel:
    """Return the model with its module rounded to the 16-bit values that its checkpoint stores, if it has any."""
    if not any(stored.dtype in _NARROW_TOLERANCE for stored in model.checkpoint.tensors.values()):
        return model
    model = replace(model, module=clone(model.module))
    state = model.module.state_dict()
    for name, stored in model.checkpoint.tensors.items():
        if stored.dtype in _NARROW_TOLERANCE:
            state[name].copy_(dense(stored))
    return model


def _outputs(module: nn.Module, inputs: Mapping[str, Any]) -> Arrays:
    return {name: tensor.detach().numpy() for name, tensor in run(module, inputs).items()}


def checker(original: TorchModel, inputs: list[Arrays]) -> Callable[[TorchModel], FoldCheck]:
    expected = [_outputs(original.module, value) for value in inputs]
    wide = [{name: a.astype(np.float64) if a.dtype.kind == "f" else a for name, a in value.items()} for value in inputs]
    dtypes = {stored.dtype for stored in original.checkpoint.tensors.values()}
    narrow = max((limit for dtype, limit in _NARROW_TOLERANCE.items() if dtype in dtypes), default=0)

    def compared(module: nn.Module, reference: list[Arrays], given: list[Arrays]) -> Any:
        return differences((want, _outputs(module, batch)) for want, batch in zip(reference, given, strict=True))

    @functools.cache
    def in_float64() -> tuple[list[Arrays], float]:
        exact = [_outputs(clone(original.module).double(), batch) for batch in wide]
        return exact, worst_error(differences(zip(exact, expected, strict=True)))

    def is_only_rounding(module: nn.Module, found: Any) -> bool:
        """Whether the fold is right in float64. Some models amplify float32 rounding, or sort by it."""
        if worst_error(compared(original.module, expected, inputs)) > TOLERANCE:
            return False  # the model is random, which must not pass for rounding
        try:
            exact, own_noise = in_float64()
            error = worst_error(compared(clone(module).double(), exact, wide))
        except RuntimeError:  # the model's code insists on float32
            return False
        if any(not difference.is_float for difference in found):  # a selection, as among boxes
            return error <= TOLERANCE
        return max(error, worst_error(found)) <= 8 * own_noise

    def check(candidate: TorchModel) -> FoldCheck:
        try:
            found = compared(candidate.module, expected, inputs)
            if worst_error(found) > TOLERANCE and not is_only_rounding(candidate.module, found):
                return FoldCheck.of(found, TOLERANCE)
            if narrow:
                found = compared(rounded(candidate).module, expected, inputs)
        except Exception as error:  # the user's code may reach for a tensor that is gone
            return FoldCheck(np.inf, f"the model then fails with {brief(error, 120)}")
        return FoldCheck.of(found, narrow or np.inf)

    return check
