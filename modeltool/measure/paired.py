"""Two models on the same samples. Pairing cancels what they share, so far smaller gaps show."""

from dataclasses import dataclass

import numpy as np

from modeltool.core.errors import InputError
from modeltool.core.messages import warn
from modeltool.measure.evaluate import TASKS, Evaluation
from modeltool.measure.intervals import of_mean, paired_shares
from modeltool.measure.metrics import metric_row

MOST_FLIPS_LISTED = 1000


@dataclass(frozen=True)
class Flip:
    sample: str
    label: object
    before: object
    after: object
    is_right_now: bool
    number: int  # the sample's position in its source


@dataclass(frozen=True)
class Paired:
    metric: str
    baseline: float
    difference: float  # this model's value minus the baseline's
    interval_of: str | None = None
    interval: tuple[float, float] | None = None
    agreement: float | None = None
    gained: int | None = None
    lost: int | None = None
    flipped: tuple[Flip, ...] = ()

    @property
    def drop(self) -> float:
        """How much worse this model is. For an error measure, that is the rise."""
        return metric_row(self.metric).loss(0.0, self.difference)


def pair(baseline: Evaluation, model: Evaluation) -> Paired:
    before, after = baseline.columns, model.columns
    if baseline.task != model.task or not all(
        np.array_equal(before[n], after[n]) for n in ("id", "label") if n in after
    ):
        raise InputError(
            "The two models did not see the same samples and labels. They need the same task and class order, "
            "and a data loader that does not shuffle."
        )
    found = (model.headline, baseline.value, model.value - baseline.value)
    if "score" not in after:
        return Paired(*found)
    if after["score"].dtype != bool:
        return Paired(*found, TASKS[model.task].SCORE, of_mean(after["score"] - before["score"]))
    count = len(after["id"])
    gained, lost = (int((after["score"] > before["score"]).sum()), int((after["score"] < before["score"]).sum()))
    same = (before["prediction"] == after["prediction"]).reshape(count, -1).all(1)
    flipped = tuple(
        Flip(
            model.context.data.name(int(after["id"][at])),
            after["label"][at].tolist(),
            before["prediction"][at].tolist(),
            after["prediction"][at].tolist(),
            is_right_now=bool(after["score"][at]),
            number=int(after["id"][at]),
        )
        for at in np.flatnonzero(after["score"] != before["score"])[:MOST_FLIPS_LISTED]
    )
    interval = paired_shares(gained, lost, count)
    return Paired(*found, model.headline, interval, 100 * float(same.mean()), gained, lost, flipped)


def warn_if_unresolved(paired: Paired, max_drop: float, samples: int) -> None:
    if paired.interval is None or paired.interval_of != paired.metric:
        return
    low, high = sorted(metric_row(paired.metric).loss(0, end) for end in paired.interval)
    if low <= max_drop < high:
        needed = samples * ((high - low) / 2 / max_drop) ** 2 if max_drop else 0
        advice = f" About {needed:,.0f} samples would resolve a drop of that size." if needed > samples else ""
        warn(
            f"{samples:,} samples are too few to tell whether the drop is within {max_drop:g}: it lies "
            f"between {low:.2f} and {high:.2f} (95 %).{advice}"
        )
