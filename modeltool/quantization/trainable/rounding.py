"""Weights and activations that are rounded as they will be deployed, and pass their gradient straight through."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from modeltool.quantization.layers import Layer
from modeltool.quantization.numerics.ranges import LEVELS, ActivationGrid
from modeltool.quantization.numerics.rounding import WeightLimits, round_nearest
from modeltool.quantization.qdq.solve import LARGEST_BIAS, Solution

_START_WITHIN = 0.3  # of a step: how far from its integer a weight starts, toward its float value
_STEPS_A_SPREAD = 16  # about how many steps of a grid make the standard deviation of its values


class _ToGrid(torch.autograd.Function):
    """The gradient of a value inside the range is 1. That of the log of the step is the error, or the end it hit."""

    @staticmethod
    def forward(context: Any, x: Tensor, log_gain: Tensor, grid: ActivationGrid) -> Tensor:
        step = grid.scale * float(log_gain.exp())
        low, high = -grid.zero_point, grid.levels - grid.zero_point
        result = x.div(step).round_().clamp_(low, high).mul_(step)
        context.save_for_backward(x, result)
        context.ends = (low - 0.5) * step, (high + 0.5) * step
        return result

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (x, result), (gradient,) = context.saved_tensors, gradients
        inside = torch.ops.aten.hardtanh_backward(gradient, x, *context.ends)
        of_step = (gradient * result).addcmul_(inside, x, value=-1).sum() if context.needs_input_grad[1] else None
        return inside, of_step, None


class RoundedTensor(nn.Module):
    def __init__(self, grid: ActivationGrid, is_trained: bool) -> None:
        super().__init__()
        self.first, self.log_gain = grid, nn.Parameter(torch.zeros(()), is_trained)

    def forward(self, x: Tensor) -> Tensor:
        return _ToGrid.apply(x.float(), self.log_gain, self.first)

    def grid(self) -> ActivationGrid:
        return replace(self.first, scale=float(np.float32(self.first.scale * float(self.log_gain.detach().exp()))))


def rounded_by_row(x: Tensor, zero_point: int, lowest: float | None) -> Tensor:
    """Each row on a grid of its own, as run-time scaling does."""
    low, high = x.detach().float().aminmax(dim=-1, keepdim=True)
    low = low if lowest is None else torch.full_like(low, lowest)
    step = torch.maximum(high / (LEVELS - zero_point), -low / zero_point).clamp(min=1e-20)
    return x + ((x / step).round() * step - x).detach()


class RoundedLayer(nn.Module):
    """A layer's weights in units of their step, with a gain for each output's step, and its bias."""

    step: Tensor
    bias_unit: Tensor

    def __init__(self, layer: Layer, solution: Solution, limits: WeightLimits, input_step: float | None) -> None:
        super().__init__()
        self.layer, self.first, self.limits, self.input_step = layer, solution, limits, input_step
        integers, floats = (
            torch.tensor(np.moveaxis(array, layer.output_axis, 0)).float()
            for array in (solution.integers, layer.stored)
        )
        self.register_buffer("step", torch.tensor(solution.scale).view(-1, *[1] * (floats.ndim - 1)))
        offsets = 2 * _START_WITHIN * (floats / self.step - integers).clamp(-0.5, 0.5)
        self.latent = nn.Parameter((integers + offsets).contiguous())
        self.log_gain = nn.Parameter(torch.zeros_like(self.step))
        # A bias moves in units of its output's spread, so that one rate suits every layer.
        spread = floats.flatten(1).norm(dim=1) * (_STEPS_A_SPREAD * input_step if input_step else 1)
        self.register_buffer("bias_unit", spread.clamp(min=float(spread.mean()) / 100 + 1e-12))
        bias = layer.bias_or_zeros() if solution.bias is None else solution.bias
        has_bias = layer.bias_slot is not None and len(bias) == len(floats)
        self.bias = nn.Parameter(torch.tensor(bias).float() / self.bias_unit) if has_bias else None

    def _integers(self) -> Tensor:
        return round_nearest(self.latent.detach().flatten(1), self.limits).view_as(self.latent)

    def _steps(self) -> Tensor:
        return self.step * self.log_gain.exp()

    def weight(self) -> Tensor:
        """In the layout of the graph."""
        rounded = self._integers() + (self.latent - self.latent.detach())
        return (rounded * self._steps()).movedim(0, self.layer.output_axis)

    def real_bias(self) -> Tensor | None:
        if self.bias is None:
            return None
        largest = (LARGEST_BIAS * self.input_step if self.input_step else torch.inf) * self._steps().detach().flatten()
        return (self.bias * self.bias_unit).clamp(-largest, largest)

    def constrain(self) -> None:
        self.latent.data.clamp_(self.limits.lowest - 0.5, self.limits.largest + 0.5)

    @torch.no_grad()
    def solution(self) -> Solution:
        integers, bias = self.layer.as_stored(self._integers().to("cpu", torch.int8).numpy()), self.real_bias()
        trained = self.first.bias if bias is None else bias.cpu().numpy()
        return replace(self.first, integers=integers, scale=self._steps().flatten().cpu().numpy(), bias=trained)
