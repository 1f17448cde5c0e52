"""95 % confidence intervals."""

import math

import numpy as np

Z = 1.959963984540054


def wilson(hits: np.ndarray) -> tuple[float, float]:
    """The interval of the share of hits, in percent."""
    return wilson_of(float(hits.mean()), len(hits))


def wilson_of(share: float, count: int) -> tuple[float, float]:
    centre = (share + Z**2 / (2 * count)) / (1 + Z**2 / count)
    reach = Z * math.sqrt(share * (1 - share) / count + Z**2 / (4 * count**2)) / (1 + Z**2 / count)
    return max(0.0, 100 * (centre - reach)), min(100.0, 100 * (centre + reach))


def paired_shares(gained: int, lost: int, count: int) -> tuple[float, float]:
    """The interval of the difference of two shares on the same samples, in points.

    Bonett and Price add one sample to each kind of flip, so that no flips does not mean no doubt.
    """
    up, down = (gained + 1) / (count + 2), (lost + 1) / (count + 2)
    reach = Z * math.sqrt((up + down - (up - down) ** 2) / (count + 2))
    return max(-100.0, 100 * (up - down - reach)), min(100.0, 100 * (up - down + reach))


def of_mean(values: np.ndarray) -> tuple[float, float]:
    reach = Z * float(values.std(ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else math.inf
    return float(values.mean()) - reach, float(values.mean()) + reach


def of_decibels(signal: np.ndarray, noise: np.ndarray) -> tuple[float, float] | None:
    """The interval of 10·log10(Σ signal / Σ noise) over samples, from leaving out one sample at a time."""
    count = len(signal)
    if count < 3 or not signal.sum() > 0 or not noise.sum() > 0:
        return None
    others = [(energy.sum() - energy).clip(min=1e-6 * energy.sum()) for energy in (signal, noise)]
    error = float(np.std(10 * np.log10(others[0] / others[1]))) * math.sqrt(count - 1)
    reach = error * (Z + 2.4 / (count - 1) + 4.5 / (count - 1) ** 2)  # Student's t, to within 0.05
    value = 10 * math.log10(signal.sum() / noise.sum())
    return value - reach, value + reach
