"""What the decoders of scores share: telling scores by their values, and choosing among them despite near-ties."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from modeltool.core.output_spec import OutputSpec
from modeltool.verify.decisions.base import Clues, Fit

_TIE_OF_LOGITS = 0.03  # of their spread
_TIE_OF_PROBABILITIES = 0.05  # of the larger one
_FEWEST_ROWS = 8


def in_unit_range(values: np.ndarray) -> bool:
    return bool(values.size and values.min() >= -1e-3 and values.max() <= 1 + 1e-2)


def sums_to_one(rows: np.ndarray) -> bool:
    return in_unit_range(rows) and rows.shape[-1] > 1 and bool(np.allclose(rows.sum(-1), 1, atol=0.02))


def form_of(rows: np.ndarray) -> Literal["logits", "probabilities"]:
    return "probabilities" if in_unit_range(rows) else "logits"


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(logits / 2)


def softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def competition(clues: Clues, name: str, rows: np.ndarray) -> tuple[Fit, str]:
    """How sure it is that the columns are classes of which one wins, and why."""
    if sums_to_one(rows) or clues.makers.get(name) == "LogSoftmax":
        return Fit.CERTAIN, "a softmax"
    rows = rows[np.isfinite(rows).all(1)].astype(np.float64)
    if len(rows) < _FEWEST_ROWS or rows.shape[1] < 2 or not clues.has_real_inputs or in_unit_range(rows):
        return Fit.POSSIBLE, "its shape"
    low, high = np.percentile(rows.std(0), [5, 95])
    if not high < 6 * low or rows.mean(0).std() > 8 * high:
        return Fit.POSSIBLE, "its shape"
    # Cross-entropy's gradient sums to zero over the classes, so training leaves a row's sum nearly constant.
    # Independent columns would give 1 here.
    coupling = rows.shape[1] * rows.mean(1).var() / rows.var(0).mean()
    centred = rows - rows.mean(1, keepdims=True)
    skew = np.median((centred**3).mean(1) / (centred.std(1) ** 3 + 1e-30))
    if (coupling < 0.25 and rows.shape[1] <= 32) or (skew > 0.4 and rows.shape[1] >= 8):
        return Fit.CERTAIN, "values that compete as logits do"
    return Fit.LIKELY, "columns of one scale"


def are_rivals(rows: np.ndarray) -> bool:
    """Whether one of a few columns falls where another rises, as a background's score does. Colours rise together."""
    return 1 < rows.shape[1] <= 32 and len(rows) >= _FEWEST_ROWS and bool((np.corrcoef(rows.T) < -0.5).any())


def is_yes_or_no(clues: Clues, name: str, rows: np.ndarray) -> Fit:
    """How sure it is that each value is the probability of a yes. Regressed shares do not gather at 0 and 1."""
    if not in_unit_range(rows) or sums_to_one(rows) or clues.makers.get(name, "Sigmoid") != "Sigmoid":
        return Fit.POSSIBLE
    is_decisive = clues.has_real_inputs and (np.abs(rows - 0.5) > 0.4).mean() > 0.7
    return Fit.CERTAIN if is_decisive else Fit.LIKELY if name in clues.makers else Fit.POSSIBLE


def as_logits(scores: np.ndarray, spec: OutputSpec) -> np.ndarray:
    """Rows of competing scores on a logarithmic scale. A lone column becomes two: no, and yes."""
    if scores.shape[-1] == 1:
        margin = yes_margin(scores, spec)
        return np.concatenate([np.zeros_like(margin), margin], -1)
    return np.log(scores.astype(np.float32).clip(min=1e-30)) if spec.scores == "probabilities" else scores


def yes_margin(scores: np.ndarray, spec: OutputSpec) -> np.ndarray:
    """How far each score lies above the threshold, in logits."""

    def logit(chance: np.ndarray) -> np.ndarray:
        chance = chance.astype(np.float32).clip(1e-6, 1 - 1e-6)
        return np.log(chance / (1 - chance))

    threshold = np.array(0.5 if spec.threshold is None else spec.threshold)
    return (logit(scores) if spec.scores == "probabilities" else scores) - logit(threshold)


def tie_margin(reference: Sequence[np.ndarray], spec: OutputSpec) -> float:
    """Two of the reference's scores that lie closer than this are a tie, and either may win."""
    if spec.scores == "probabilities":
        return _TIE_OF_PROBABILITIES
    some = [item.ravel()[:: (item.size // 4096) | 1] for item in reference[:: 1 + len(reference) // 64]]
    values = np.concatenate(some)
    values = values[np.isfinite(values)]
    if not values.size:
        return 0.0
    low, high = np.percentile(values, [16, 84])  # unlike the variance, this ignores the huge values that mask a class
    return _TIE_OF_LOGITS * float(high - low) / 2


def choices(reference: np.ndarray, other: np.ndarray, spec: OutputSpec, tie: float) -> tuple[np.ndarray, ...]:
    """For each row: the reference's class, the other model's, and whether the reference was clear of a tie.

    A choice that the reference found as good as its own counts as the reference's.
    """
    ours, theirs = (as_logits(scores, spec) for scores in (reference, other))
    ours, theirs = ours.reshape(-1, ours.shape[-1]), theirs.reshape(-1, theirs.shape[-1])
    best, chosen = ours.argmax(1), theirs.argmax(1)
    is_near = ours >= np.take_along_axis(ours, best[:, None], 1) - tie
    return best, np.where(is_near[np.arange(len(ours)), chosen], best, chosen), np.count_nonzero(is_near, axis=1) == 1
