"""The metrics that a loss can be measured in, one row each."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

Columns = Mapping[str, np.ndarray]
_ERROR_NAMES = re.compile(
    r"loss|err|dist|perplex|(^|[^a-z])(mae|r?mse|[wc]er|ppl|nll|epe|eer)($|[^a-z])", re.IGNORECASE
)


@dataclass(frozen=True)
class Metric:
    is_error: bool = False  # lower is better
    trivial: Callable[[Columns], float] | None = None  # what a model scores that ignores its input
    least_collapse: float = 0  # a smaller loss is never a collapse

    def loss(self, before: float, after: float) -> float:
        """How much worse `after` is."""
        return after - before if self.is_error else before - after


def _commonest_label(columns: Columns) -> float:
    return 100 * np.unique(columns["label"], axis=0, return_counts=True)[1].max() / len(columns["label"])


def _distance_from_the_mean(columns: Columns) -> float:
    return float(np.abs(columns["some_labels"] - columns["some_labels"].mean(0)).mean())


_SHARE = Metric(trivial=lambda _: 0, least_collapse=5)
METRICS = {
    "top1": Metric(trivial=_commonest_label, least_collapse=5),
    "auroc": Metric(trivial=lambda _: 50, least_collapse=5),
    **dict.fromkeys(("f1", "miou", "map", "map50"), _SHARE),
    "mae": Metric(is_error=True, trivial=_distance_from_the_mean),
    "psnr": Metric(trivial=lambda _: 12, least_collapse=1),  # plain grey has about 12 dB against a photo
}


def metric_row(name: str | None) -> Metric:
    """The row of a built-in metric. The user's own is an error if its name says so."""
    return METRICS.get(name or "") or Metric(is_error=bool(_ERROR_NAMES.search(name or "")))
