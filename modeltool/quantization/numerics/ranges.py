"""Choosing the range of an activation tensor from a streamed histogram. No graph knowledge here."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

Curve = Callable[[np.ndarray], np.ndarray]

LEVELS, WIDE_LEVELS = 255, 65535
_NUDGE = 1e-3  # for the slope of a curve
_CANDIDATES = 96
_POWER = 2.4  # plain squared error clips the rare large values that matter most
_FEW_VALUES, _TAIL_VALUES = 2**17, 12
_HEADROOM = 2  # of a 16-bit grid, which can spare a bit for values that calibration did not see
# A float's top 16 bits: its sign, its exponent and 7 bits more. These bins need no range in advance.
_BIN_CENTRES = ((np.arange(2**16, dtype=np.uint32) << 16) | 0x8000).view(np.float32)


@dataclass(frozen=True)
class ActivationGrid:
    """value = scale · (code − zero_point), for codes from 0 to `levels`."""

    scale: float
    zero_point: int
    levels: int = LEVELS

    @property
    def ends(self) -> tuple[float, float]:
        return -self.zero_point * self.scale, (self.levels - self.zero_point) * self.scale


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

    def _bins(self) -> tuple[np.ndarray, np.ndarray]:
        used = np.flatnonzero(self.counts.numpy())
        return _BIN_CENTRES[used].astype(np.float64).clip(self.low, self.high), self.counts.numpy()[used]

    def outlier_ratio(self) -> float | None:
        """The largest magnitude, over the one that 99.9 % of the values other than zero stay below."""
        values, counts = self._bins()
        order = [at for at in np.abs(values).argsort() if abs(values[at]) > 1e-30]
        if not order:
            return None
        totals = counts[order].cumsum()
        return max(-self.low, self.high) / abs(values[order[totals.searchsorted(0.999 * totals[-1])]])

    def spread(self) -> float:
        """The distance between the quartiles of the values other than zero."""
        values, counts = self._bins()
        kept = np.abs(values) > 1e-30
        return (
            float(np.ptp(np.quantile(values[kept], [0.25, 0.75], weights=counts[kept], method="inverted_cdf")))
            if kept.any()
            else np.inf
        )

    def wide_grid(self, symmetric: bool, low: float = -np.inf, high: float = np.inf) -> ActivationGrid:
        """Of 16 bits. No value can be beyond `low` and `high`."""
        if self.high - self.low < 1e-30:
            return _spanning(0, min(1, high) or 1, WIDE_LEVELS, symmetric)
        return _spanning(max(_HEADROOM * self.low, low), min(_HEADROOM * self.high, high), WIDE_LEVELS, symmetric)

    def best_grid(
        self, bits: int = 8, symmetric: bool = False, is_bounded: bool = False, through: Curve | None = None
    ) -> ActivationGrid:
        """Minimise Σ |error|^p, where the error is measured after the activation `through`, if there is one.

        Rounding error is uniform, so its share is (slope · step / 2)^p / (p + 1) a value.
        """
        span, levels = self.high - self.low, 2**bits - 1
        if span < 1e-30:
            return _spanning(0, levels, levels, symmetric)
        if bits > 8:
            return self.wide_grid(symmetric)
        values, counts = self._bins()
        ends = [self.low, self.high]
        if not is_bounded and counts.sum() < _FEW_VALUES:
            ends = [end + np.sign(end) * _tail(np.sign(end) * values, counts) for end in ends]
            values, counts = np.append(values, ends), np.append(counts, [1, 1])
        values, shares = values / span, np.geomspace(1, 0.05, _CANDIDATES)
        lows, highs = shares * ends[0] / span, shares * ends[1] / span
        seen, at_lows, at_highs = (
            through(tensor * span) / span if through else tensor for tensor in (values, lows, highs)
        )
        below = (np.abs(at_lows[:, None] - seen) * (values < lows[:, None])) ** _POWER @ counts
        above = (np.abs(seen - at_highs[:, None]) * (values > highs[:, None])) ** _POWER @ counts
        slopes = (through(values * span + _NUDGE) - seen * span) / _NUDGE if through else None
        exposed = self.exposed if slopes is None else np.abs(slopes) ** _POWER @ counts
        steps = (2 * np.maximum(highs, -lows[:, None]) if symmetric else highs - lows[:, None]) / levels
        errors = below[:, None] + above + exposed * (steps / 2) ** _POWER / (_POWER + 1)
        low, high = np.unravel_index(errors.argmin(), errors.shape)
        return _spanning(float(lows[low] * span), float(highs[high] * span), levels, symmetric)


def _tail(values: np.ndarray, counts: np.ndarray) -> float:
    """Estimate how far unseen values exceed the observed maximum, assuming an exponential tail."""
    largest = np.sort(np.repeat(values, counts))[-_TAIL_VALUES:]
    return 1.5 * float((largest - largest[0]).mean())


def _spanning(low: float, high: float, levels: int, symmetric: bool) -> ActivationGrid:
    step = max(-low, high) / (levels // 2) if symmetric else (high - low) / levels
    # Rounded down, so that the top of the grid never passes the bound of a Clip: only then is it fused.
    scale = float(np.nextafter(np.float32(step), np.float32(0)))
    zero_point = (levels + 1) // 2 if symmetric else int(np.clip(round(-low / scale), 0, levels))
    return ActivationGrid(scale, zero_point, levels)
