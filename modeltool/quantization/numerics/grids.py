"""Choosing a grid for each row of a matrix, from the weights alone."""

from dataclasses import dataclass

import torch

# Shares of the min-max range to try. Few bits gain from clipping; eight gain almost nothing.
_SHRINKS = {2: 0.2, 3: 0.35, 4: 0.5, 5: 0.65, 6: 0.75, 7: 0.85, 8: 1.0}
_TRIALS = 16
# Plain squared error clips the large weights that matter most; a higher power holds on to them.
_POWER = 2.4
_SMALLEST_SCALE = torch.finfo(torch.float32).tiny


@dataclass(frozen=True)
class Grid:
    """value = scale · (code − zero_point), for codes from `lowest` to 2^bits − 1. One row of each a group."""

    scale: torch.Tensor
    zero_point: torch.Tensor
    lowest: int
    highest: int

    def codes(self, values: torch.Tensor) -> torch.Tensor:
        return (values / self.scale).round_().add_(self.zero_point).clamp_(self.lowest, self.highest)


def spanning(low: torch.Tensor, high: torch.Tensor, bits: int, symmetric: bool) -> Grid:
    """The grid that holds low..high and an exact zero."""
    low, high, top = low.clamp(max=0).double(), high.clamp(min=0).double(), 2**bits - 1
    if symmetric:
        scale = (torch.maximum(-low, high) / (top // 2)).float().clamp(min=_SMALLEST_SCALE)
        return Grid(scale, torch.full_like(scale, 2 ** (bits - 1)), 1, top)
    scale = ((high - low) / top).float().clamp(min=_SMALLEST_SCALE)
    return Grid(scale, (-low / scale).round().clamp(0, top).float(), 0, top)


def searched(values: torch.Tensor, low: torch.Tensor, high: torch.Tensor, bits: int, symmetric: bool) -> Grid:
    """For each row of `values`, the share of low..high with the least rounding and clipping error."""
    if _SHRINKS[bits] == 1:
        return spanning(low, high, bits, symmetric)
    shares = torch.linspace(1, _SHRINKS[bits], _TRIALS, device=values.device)
    unit = torch.maximum(-low, high).clamp(min=_SMALLEST_SCALE)
    errors = []
    for share in shares:
        grid = spanning(low * share, high * share, bits, symmetric)
        error = grid.codes(values).sub_(grid.zero_point).mul_(grid.scale).sub_(values).div_(unit)
        errors.append(error.abs_().pow_(_POWER).sum(1, keepdim=True))
    best = shares[torch.stack(errors).argmin(0)]
    return spanning(low * best, high * best, bits, symmetric)
