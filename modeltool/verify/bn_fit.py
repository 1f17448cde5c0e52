"""How well the activations of real data match the statistics that the BN layers stored in training."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from modeltool.backends.torch.runner import TorchRunner
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.load.checkpoint.edits import batch_norms

SAMPLES = 32


class _Enough(BaseException):
    """Ends a forward pass early."""


def divergence(mean: torch.Tensor, var: torch.Tensor, old_mean: torch.Tensor, old_var: torch.Tensor) -> torch.Tensor:
    """Per channel: the Bhattacharyya distance of two normal distributions, times 4. Zero when equal."""
    return (mean - old_mean) ** 2 / (var + old_var) + 2 * torch.log((var + old_var) / (2 * (var * old_var).sqrt()))


def mismatches(model: TorchModel, inputs: Mapping[str, np.ndarray], first_only: bool = False) -> list[float]:
    """The median divergence of each trained BN layer, in the order in which they run."""
    found: list[float] = []

    def observe(layer: Any, arguments: tuple[torch.Tensor, ...]) -> None:
        values, stored = arguments[0], layer.running_var
        is_trained = stored is not None and len(stored.unique()) > min(1, len(stored) - 1)
        if is_trained and values.shape[1] == len(stored) and values.numel() >= 8 * len(stored):
            var, mean = torch.var_mean(values, [0, *range(2, values.ndim)])
            found.append(float(divergence(mean, var + 1e-5, layer.running_mean, stored + 1e-5).median()))
        if first_only:
            raise _Enough

    hooks = [layer.register_forward_pre_hook(observe) for layer in batch_norms(model.module).values()]
    try:
        if hooks:
            TorchRunner(model)(inputs)
    except _Enough:
        pass
    finally:
        for hook in hooks:
            hook.remove()
    return found
