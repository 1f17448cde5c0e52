"""From a loss of accuracy to the fidelity that keeps within it, without labels."""

import math

import numpy as np

# Noise flips the samples near a boundary, which the float model often gets wrong too. So a part of the flips
# is gained and a part changes nothing.
_LOST_SHARE = 1 / 3
_STANDARD_ERRORS = 1.3
_FIDELITIES = np.arange(60, 0, -0.25)
_NEAREST_SHARE = 0.3


def fidelity_for_drop(scores: np.ndarray, max_drop: float, scored: int | None) -> tuple[float, float]:
    """The dB at which the drop is expected to be within the limit, and at which it very likely is on `scored`
    samples. `scores` is samples × classes.
    """
    rows = np.where(np.isfinite(scores), scores, scores[np.isfinite(scores)].min()).astype(np.float64)
    margins = np.sort(np.diff(np.sort(rows)[:, -2:]).ravel())
    # A few samples say little about the smallest margins, so take the density near zero to be flat.
    count = math.ceil(_NEAREST_SHARE * len(margins))
    density = count / len(margins) / max(margins[count - 1], 1e-30)
    # The difference of two logits has noise √2·σ, and flips ∫ density · Φ(−m / √2σ) dm = density · σ / √π.
    sigmas = np.sqrt(np.square(rows).mean()) * 10 ** (-_FIDELITIES / 20)
    flips = density * sigmas / math.sqrt(math.pi)
    expected = 100 * _LOST_SHARE * flips
    likely = expected + 100 * _STANDARD_ERRORS * np.sqrt(flips / (scored or 1000))
    first, second = (float(_FIDELITIES[drop <= max_drop].min(initial=_FIDELITIES[0])) for drop in (expected, likely))
    return first, second
