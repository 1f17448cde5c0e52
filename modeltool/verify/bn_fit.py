"""How well the activations of real data match the statistics that the BN layers stored in training."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from modeltool.backends.torch.runner import TorchRunner
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.load.checkpoint.edits import batch_norms

SAMPLES = 32
_FEWEST_FILTERS = 16
_MISFIT_OF_MEANS = 0.1  # in standard deviations; padding makes up to 0.05


class _Enough(BaseException):
    """Ends a forward pass early."""


def divergence(mean: torch.Tensor, var: torch.Tensor, old_mean: torch.Tensor, old_var: torch.Tensor) -> torch.Tensor:
    """Per channel: the Bhattacharyya distance of two normal distributions, times 4. Zero when equal."""
    return (mean - old_mean) ** 2 / (var + old_var) + 2 * torch.log((var + old_var) / (2 * (var * old_var).sqrt()))


def spread_in_training(model: TorchModel) -> float | None:
    """The standard deviation of the inputs in training, as the BN behind the first convolution shows.

    A filter's mean is the input's times the sum of its taps. Neighbouring pixels are alike, so its variance is mostly
    the input's times that sum squared; the rest comes from colour and from fine detail. None if the means do not fit.
    """
    layers = [part for part in model.module.modules() if next(part.parameters(recurse=False), None) is not None]
    if len(layers) < 2 or not isinstance(layers[0], nn.Conv2d) or not isinstance(layers[1], nn.BatchNorm2d):
        return None
    convolution, means, variances = layers[0], layers[1].running_mean, layers[1].running_var
    if means is None or variances is None or len(means) != convolution.out_channels or not means.any():
        return None
    is_alive = variances > 1e-4 * variances.median()
    centres = means if convolution.bias is None else means - convolution.bias
    weight, mean, spread = (
        values.detach()[is_alive].double().numpy() for values in (convolution.weight, centres, variances.sqrt())
    )
    if len(weight) < _FEWEST_FILTERS or convolution.groups > 1:
        return None
    weight, mean = weight / spread[:, None, None, None], mean / spread
    sums = weight.sum((2, 3))
    input_means = np.linalg.lstsq(sums, mean)[0]
    if np.abs(sums @ input_means - mean).mean() > _MISFIT_OF_MEANS:
        return None
    energies = np.c_[sums.sum(1) ** 2, sums.var(1), np.square(weight.sum(1)).sum((1, 2))]
    brightness, _, detail = np.linalg.lstsq(energies, np.ones(len(energies)))[0].clip(0)
    return float(np.sqrt(brightness + detail))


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
