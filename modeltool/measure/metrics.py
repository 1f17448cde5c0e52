"""The metrics that a drop can be measured in, one row each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    is_error: bool = False  # lower is better

    def loss(self, before: float, after: float) -> float:
        """How much worse `after` is."""
        return after - before if self.is_error else before - after


_METRICS = {"mae": Metric(is_error=True)}


def metric_row(name: str | None) -> Metric:
    return _METRICS.get(name or "", Metric())
