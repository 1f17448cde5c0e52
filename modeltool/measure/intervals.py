"""95 % confidence intervals."""

import math

import numpy as np

Z = 1.959963984540054


def wilson(hits: np.ndarray) -> tuple[float, float]:
    """The interval of the share of hits, in percent."""
    count, share = len(hits), float(hits.mean())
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
