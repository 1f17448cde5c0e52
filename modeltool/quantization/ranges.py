"""Choosing the range of an activation tensor from a streamed histogram. No graph knowledge here."""

from dataclasses import dataclass

import numpy as np
import torch

from modeltool.quantization.covariance import TUNE

LEVELS = 255
_CANDIDATES = 96
# A float's top 16 bits: its sign, its exponent and 7 bits more. These bins need no range in advance.
_BIN_CENTRES = ((np.arange(2**16, dtype=np.uint32) << 16) | 0x8000).view(np.float32)


@dataclass(frozen=True)
class ActivationGrid:
    scale: float
    zero_point: int


class Histogram:
    def __init__(self) -> None:
        self.counts = torch.zeros(2**16, dtype=torch.int64)
        self.exposed = 0  # how many of the counted values pass their rounding error on
        self.low = self.high = 0.0

    def add(self, sample: torch.Tensor, exposed: int) -> None:
        bins = (sample.contiguous().view(torch.int32) >> 16) & 0xFFFF
        self.counts += torch.bincount(bins.flatten(), minlength=2**16).cpu()
        self.exposed += exposed

    def widen(self, low: float, high: float) -> None:
        self.low, self.high = min(self.low, low), max(self.high, high)

    def best_grid(self) -> ActivationGrid:
        """Minimise Σ |error|^p. Rounding error is uniform, so its share is (step / 2)^p / (p + 1) a value."""
        power, span = TUNE["power"], self.high - self.low
        if span < 1e-30:
            return ActivationGrid(1.0, 0)
        used = np.flatnonzero(self.counts.numpy())
        values, counts = (
            _BIN_CENTRES[used].astype(np.float64).clip(self.low, self.high) / span,
            self.counts.numpy()[used],
        )
        shares = np.geomspace(1, 0.05, _CANDIDATES)
        lows, highs = shares * self.low / span, shares * self.high / span
        below = (lows[:, None] - values).clip(min=0) ** power @ counts
        above = (values - highs[:, None]).clip(min=0) ** power @ counts
        steps = (highs - lows[:, None]) / LEVELS
        errors = below[:, None] + above + self.exposed * (steps / 2) ** power / (power + 1)
        low, high = np.unravel_index(errors.argmin(), errors.shape)
        return spanning(float(lows[low] * span), float(highs[high] * span))


def spanning(low: float, high: float) -> ActivationGrid:
    # Rounded down, so that the top of the grid never passes the bound of a Clip: only then is it fused.
    scale = float(np.nextafter(np.float32((high - low) / LEVELS), np.float32(0)))
    return ActivationGrid(scale, int(np.clip(round(-low / scale), 0, LEVELS)))
