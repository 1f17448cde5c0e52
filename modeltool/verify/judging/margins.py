"""What the margins between class scores tell: how often a choice flips, and how many choices are close calls.

A few hundred samples hold only a handful of flips, so counting them is mostly luck. But an error could as well have
had the opposite sign, or have hit another sample with a similar margin. Counting all those cases is far steadier.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# A choice whose margin is under this share of the mean margin is a close call. Trained models get about as many
# samples wrong as they have close calls, whatever the scale of their logits.
CLOSE_CALL = 0.25
_FEWEST_IN_A_BIN = 8


@dataclass(frozen=True)
class Flips:
    """Each figure is a share of the choices, from 0 to 1."""

    share: float
    error: float  # the standard error of `share`
    of_confident: float  # flips of the choices whose margin is above the mean


class Margins:
    """The reference's choices. Each sample has rows of logits: one row, or one for each position of a sequence."""

    def __init__(self, samples: Sequence[np.ndarray]) -> None:
        self._samples = samples
        self._choices = [rows.argmax(1) for rows in samples]
        self._owners = np.repeat(np.arange(len(samples)), [len(rows) for rows in samples])
        self._margins = self._leads(samples)
        # Margins are taken to be spread evenly within each bin. The first starts at 0, where the flips happen.
        count = len(self._margins)
        bins = max(1, round(count / max(_FEWEST_IN_A_BIN, 1.5 * math.sqrt(count))))
        self._edges = np.quantile(self._margins, np.linspace(0, 1, bins + 1))
        self._edges[0] = 0

    def _leads(self, samples: Sequence[np.ndarray]) -> np.ndarray:
        """How far the reference's choice lies ahead of its best rival in each row. A flip is a negative lead."""
        leads = []
        for rows, choices in zip(samples, self._choices, strict=True):
            rivals, positions = np.array(rows, np.float32), np.arange(len(rows))
            chosen = rivals[positions, choices]
            rivals[positions, choices] = -np.inf
            leads.append(chosen - rivals.max(1))
        return np.nan_to_num(np.concatenate(leads).astype(np.float64), nan=0, posinf=0, neginf=0)

    @property
    def close_calls(self) -> float:
        """The share of the choices that are close calls."""
        shares = np.linspace(0, 1, len(self._edges))
        return float(np.interp(CLOSE_CALL * self._margins.mean(), self._edges, shares))

    def flips(self, other: Sequence[np.ndarray]) -> Flips:
        margins, leads = self._margins, self._leads(other)
        counted = leads < 0
        # Logits that only shrink or grow flip nothing, so errors are measured after taking out a common scale.
        scale = float(leads @ margins / (margins @ margins)) if margins.any() else 0.0
        likely = np.zeros(len(margins))
        if scale > 0:
            mirrored = [2 * scale * ours - theirs for ours, theirs in zip(self._samples, other, strict=True)]
            likely = (self._chances(leads / scale) + self._chances(self._leads(mirrored) / scale)) / 2
        share, error = self._mean(likely)
        # The mean of the margins' density is itself only known from the samples that lie within the errors' reach.
        error = math.hypot(error, share / math.sqrt(max(_FEWEST_IN_A_BIN, 4 * share * len(margins))))
        counted_share, counted_error = self._mean(counted)
        if counted_share - counted_error > share:  # errors that go one way only, which mirroring would halve
            share, error = counted_share, counted_error
        return Flips(share, error, float((counted & (margins > margins.mean())).mean()))

    def _chances(self, leads: np.ndarray) -> np.ndarray:
        """For each row, the share of the margins in its bin that its error would overturn."""
        bins = np.searchsorted(self._edges[1:-1], self._margins)
        low, high = self._edges[bins], self._edges[bins + 1]
        errors = self._margins - leads
        return ((errors - low) / np.maximum(high - low, 1e-30)).clip(0, 1)

    def _mean(self, values: np.ndarray) -> tuple[float, float]:
        """The mean over the rows, and its standard error. The rows of one sample go together."""
        mean = float(values.mean())
        residuals = np.bincount(self._owners, values - mean)
        return mean, float(np.linalg.norm(residuals)) / len(values)
