"""What the margins between class scores tell: how often a choice flips, and how many choices are close calls.

A few hundred samples hold only a handful of flips, so counting them is mostly luck. But an error could as well have
had the opposite sign, or have hit another sample with a similar margin. Counting all those cases is far steadier.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

CLOSE_CALL = 0.25  # a choice whose margin is under this share of the mean margin, whatever the scale of the logits
_MASKED = 1e4  # a logit this large only forbids a class
_ROUNDING = 1e-5  # of the mean margin: what float32 leaves of an error of nothing
_BETWEEN_KNOTS, _FEWEST_IN_A_BIN = 4, 8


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
        count = len(self._margins)
        # The margins' distribution, drawn through every few of them. It starts at 0, where the flips happen.
        self._shares = np.linspace(0, 1, 1 + math.ceil(count / _BETWEEN_KNOTS))
        self._knots = np.quantile(self._margins, self._shares)
        self._knots[0] = 0
        # Errors depend on the margin, so only rows in one bin of similar margins exchange theirs.
        self._bin_count = max(1, round(count / max(_FEWEST_IN_A_BIN, 1.5 * math.sqrt(count))))
        self._bins = self._margins.argsort(kind="stable").argsort() * self._bin_count // count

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
        return float(np.interp(CLOSE_CALL * self._margins.mean(), self._knots, self._shares))

    def flips(self, other: Sequence[np.ndarray]) -> Flips:
        margins, leads = self._margins, self._leads(other)
        counted = leads < 0
        # Logits that only shrink or grow flip nothing, so errors are measured after taking out a common scale.
        scale = self._scale(other)
        likely = np.zeros(len(margins))
        if scale > 0:
            mirrored = [_mirrored(ours, theirs, scale) for ours, theirs in zip(self._samples, other, strict=True)]
            likely = (self._chances(leads / scale) + self._chances(self._leads(mirrored) / scale)) / 2
        share, error = self._mean(likely)
        # The margins' density is itself only known from the samples that lie within the errors' reach.
        error = math.hypot(error, share / math.sqrt(max(_FEWEST_IN_A_BIN, 4 * share * len(margins))))
        counted_share, counted_error = self._mean(counted)
        if counted_share - counted_error > share:  # errors that go one way only, which mirroring would halve
            share, error = counted_share, counted_error
        return Flips(share, error, float((counted & (margins > margins.mean())).mean()))

    def _scale(self, other: Sequence[np.ndarray]) -> float:
        """The least-squares slope of the other model's logits on the reference's, each row less its mean."""
        product = energy = 0.0
        for ours, theirs in zip(self._samples, other, strict=True):
            is_used = np.isfinite(ours) & np.isfinite(theirs) & (np.abs(ours) < _MASKED)
            kept = np.where(is_used, ours, 0)
            centred = is_used * (kept - kept.sum(1, keepdims=True) / is_used.sum(1, keepdims=True).clip(min=1))
            product += float((centred * np.where(is_used, theirs, 0)).sum())
            energy += float(np.square(centred).sum())
        return product / energy if energy else 0.0

    def _chances(self, leads: np.ndarray) -> np.ndarray:
        """For each row, the share of the margins in its bin that its error would overturn."""
        lost = self._margins - leads
        # Exact ties put several knots at 0, and an error of nothing would seem to overturn them all.
        overturned = np.where(lost > _ROUNDING * self._margins.mean(), np.interp(lost, self._knots, self._shares), 0)
        return (overturned * self._bin_count - self._bins).clip(0, 1)

    def _mean(self, values: np.ndarray) -> tuple[float, float]:
        """The mean over the rows, and its standard error. The rows of one sample go together."""
        mean = float(values.mean())
        residuals = np.bincount(self._owners, values - mean)
        return mean, float(np.linalg.norm(residuals)) / len(values)


def _mirrored(ours: np.ndarray, theirs: np.ndarray, scale: float) -> np.ndarray:
    """The other model's logits, had its errors had the opposite sign. A class that is forbidden stays so."""
    with np.errstate(invalid="ignore"):
        return np.where(np.abs(ours) < _MASKED, 2 * scale * ours - theirs, theirs)
