"""Two models on the same samples. Pairing cancels what they share, so far smaller gaps show."""

from dataclasses import dataclass, replace

import numpy as np

from modeltool.core.errors import InputError
from modeltool.verify.evaluate import TASKS, Evaluation
from modeltool.verify.intervals import of_mean, paired_shares
from modeltool.verify.metrics import METRICS, Goal, OwnMetric, loss

MOST_FLIPS_LISTED = 1000
_CLEAR_SHARE = 0.01  # of a metric that has no interval, a smaller change is taken for chance
_FEWEST_FLIPS = 3  # fewer samples lost than this say nothing, however few there are
_TRIVIAL_ERROR = 10  # times the reference's, at most, for an error of the user's
_LEAST_COLLAPSE = 0.05  # of the way from the reference's value to that of shuffled outputs


@dataclass(frozen=True)
class Flip:
    sample: str
    label: object
    before: object
    after: object
    is_right_now: bool
    number: int  # the sample's position in its source


@dataclass(frozen=True)
class Collapse:
    metric: str
    before: float
    after: float
    percent: float  # lost, of what the baseline scores above a model that ignores its input
    is_clear: bool  # it is large enough to count, in the metric's own units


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
    collapse: Collapse | None = None  # of the metric that lost the most
    goal: Goal | None = "max"  # None where neither the data nor --metric-goal tells
    box_difference: float | None = None  # in map, where the metric is that of masks or key points
    point: float = 1.0  # in the metric's units; if those are not points, a hundredth of the baseline's skill
    own_error: float | None = None  # of the baseline, in points, where the metric tells it

    @property
    def drop(self) -> float:
        """How much worse this model is. For an error measure, that is the rise."""
        return loss(self.metric, self.goal, 0.0, self.difference)

    @property
    def largest_drop(self) -> float:
        """What max_drop limits: the boxes must hold as well as the masks or key points."""
        return self.drop if self.box_difference is None else max(self.drop, -self.box_difference)

    @property
    def is_worse(self) -> bool:
        """Whether the drop is beyond chance."""
        return self.drop > 0 and self._is_clear

    @property
    def is_better(self) -> bool:
        return self.drop < 0 and self._is_clear

    @property
    def _is_clear(self) -> bool:
        if self.interval is None or self.interval_of != self.metric:
            return abs(self.difference) > _CLEAR_SHARE * abs(self.baseline)
        return self.interval[0] > 0 or self.interval[1] < 0


def pair(baseline: Evaluation, model: Evaluation) -> Paired:
    paired = _paired(baseline, model)
    if model.task == "detection" and paired.metric != "map":
        paired = replace(paired, box_difference=model.scores.metrics["map"] - baseline.scores.metrics["map"])
    is_clear = paired.lost is None or paired.lost - (paired.gained or 0) >= _FEWEST_FLIPS or model.task == "multilabel"
    own = {name: _better_known(name, baseline, model) for name in baseline.own_metrics}
    names = [name for name in baseline.scores.metrics if (own[name].goal if name in own else name in METRICS)]
    found = filter(None, (_collapse(name, own.get(name), baseline, model, is_clear) for name in names))
    worst = max(found, key=lambda collapse: (collapse.is_clear, collapse.percent), default=None)
    paired = replace(paired, collapse=worst, goal=own[paired.metric].goal if paired.metric in own else baseline.goal)
    return _in_points(paired, own.get(paired.metric), baseline)


def _in_points(paired: Paired, own: OwnMetric | None, baseline: Evaluation) -> Paired:
    """Add the size of a point, and how many points the baseline is from perfect."""
    if own is None and METRICS[paired.metric].is_in_points:
        return replace(paired, own_error=paired.baseline if paired.goal == "min" else 100 - paired.baseline)
    point = _skill(paired.metric, own, baseline) / 100
    if not point > 0:
        return paired
    return replace(paired, point=point, own_error=paired.baseline / point if paired.metric == "mae" else None)


def _better_known(name: str, *both: Evaluation) -> OwnMetric:
    """A model that is worse than chance points the wrong way. So the one that lies far further from chance tells."""

    def reach(side: Evaluation) -> float:
        shuffled = side.own_metrics[name].shuffled
        return 0 if shuffled is None else abs(side.scores.metrics[name] - shuffled)

    sides = sorted((side for side in both if side.own_metrics.get(name, OwnMetric()).goal), key=reach, reverse=True)
    is_disputed = len({side.own_metrics[name].goal for side in sides}) > 1 and reach(sides[0]) < 1.5 * reach(sides[1])
    return OwnMetric() if is_disputed or not sides else sides[0].own_metrics[name]


def _skill(name: str, own: OwnMetric | None, baseline: Evaluation) -> float:
    """What the baseline scores above a model that ignores its input."""
    value = baseline.scores.metrics[name]
    if own is None:
        skill = loss(name, METRICS[name].goal, value, METRICS[name].trivial(baseline.columns))
    else:
        usual = abs(value) * (_TRIVIAL_ERROR - 1 if own.goal == "min" else 1)
        skill = usual if own.shuffled is None else abs(value - own.shuffled)
        skill = min(skill, usual or skill)
    # A baseline that is hardly better than trivial has no skill to measure a loss by, so a share of its value serves.
    return float(max(skill, 0.1 * abs(value)))


def _collapse(
    name: str, own: OwnMetric | None, baseline: Evaluation, model: Evaluation, may_be_clear: bool
) -> Collapse | None:
    before, after = baseline.scores.metrics[name], model.scores.metrics.get(name, np.nan)
    skill = _skill(name, own, baseline)
    if own is None:
        goal, least = METRICS[name].goal, METRICS[name].least_collapse
    else:
        goal, least = (
            own.goal or "max",
            _LEAST_COLLAPSE * (skill if own.shuffled is None else abs(before - own.shuffled)),
        )
    lost = loss(name, goal, before, after)
    if not skill > 0 or np.isnan(lost):
        return None
    return Collapse(name, before, after, float(100 * lost / skill), bool(may_be_clear and lost >= least))


def _paired(baseline: Evaluation, model: Evaluation) -> Paired:
    before, after = baseline.columns, model.columns
    if baseline.task != model.task or not all(
        np.array_equal(before[n], after[n]) for n in ("id", "label") if n in after
    ):
        raise InputError(
            "The two models did not see the same samples and labels. They need the same task and class order, "
            "and a data loader that does not shuffle."
        )
    name = model.headline if model.headline == baseline.headline or model.task != "detection" else "map"
    values = [side.scores.metrics.get(name, np.nan) for side in (baseline, model)]
    found = (name, values[0], values[1] - values[0])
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
