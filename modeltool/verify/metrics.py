"""The metrics that a loss can be measured in, one row each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from modeltool.core.errors import InputError

Columns = Mapping[str, np.ndarray]
Goal = Literal["max", "min"]


@dataclass(frozen=True)
class Metric:
    trivial: Callable[[Columns], float]  # what a model scores that ignores its input
    least_collapse: float = 0  # a smaller loss is never a collapse
    goal: Goal = "max"
    is_in_points: bool = True  # of a hundred; otherwise a point is a hundredth of what a model scores above trivial


@dataclass(frozen=True)
class OwnMetric:
    """What is known of one of the user's metrics. Its name says nothing."""

    goal: Goal | None = None
    shuffled: float | None = None  # its value on outputs that belong to other samples, where that tells the goal


def loss(metric: str | None, goal: Goal | None, before: float, after: float) -> float:
    """How much worse `after` is."""
    if goal is None and before != after:
        raise InputError(
            f"The data does not show whether a higher or a lower '{metric}' is better. Pass --metric-goal max or min."
        )
    return after - before if goal == "min" else before - after


def _commonest_label(columns: Columns) -> float:
    return 100 * np.unique(columns["label"], axis=0, return_counts=True)[1].max() / len(columns["label"])


def _distance_from_the_mean(columns: Columns) -> float:
    return float(np.abs(columns["some_labels"] - columns["some_labels"].mean(0)).mean())


_SHARE = Metric(lambda _: 0, least_collapse=5)
METRICS = {
    "top1": Metric(_commonest_label, least_collapse=5),
    "auroc": Metric(lambda _: 50, least_collapse=5),
    **dict.fromkeys(("f1", "miou", "map", "map50", "mask_map", "keypoint_map"), _SHARE),
    **dict.fromkeys(("spearman", "mrr", "recall_at_10"), _SHARE),
    "mae": Metric(_distance_from_the_mean, goal="min", is_in_points=False),
    **dict.fromkeys(("wer", "cer"), Metric(lambda _: 100, least_collapse=5, goal="min")),
    "psnr": Metric(lambda _: 12, least_collapse=1, is_in_points=False),  # plain grey has about 12 dB against a photo
}
