"""The promise: a model loses at most one point of its task's metric on each output, or what --max-drop allows.

A model is rejected when the evidence says that it loses more. Where the evidence says neither, it passes, and its
verdict carries the doubt.
"""

import math
from dataclasses import dataclass, replace

from modeltool.verify.intervals import Z
from modeltool.verify.judging.limits import PROMISED_POINTS, Limits
from modeltool.verify.judging.loss import Loss
from modeltool.verify.judging.measurements import Intent, Measurements, Score
from modeltool.verify.metrics import METRICS
from modeltool.verify.verdict import Verdict, is_within

# Standard errors. A drop on labels must be beyond chance, at 95 % on one side. The error of an estimate allows for the
# inexactness of its law, which more samples would not lessen, so less is asked of it.
_SURE, _LIKELY = 1.645, 0.75
_WITHOUT_DATA = "Nothing was measured on data, so the loss of accuracy is not known. Pass --data to measure it."
_WITHOUT_DECISIONS = "The samples show too few decisions to estimate the loss. Pass --data with things to find."
_WITHOUT_LABELS = (
    "The new statistics fit the data better, but without labels nothing shows whether the model is more accurate. "
    "Pass labelled --data to let that decide."
)


@dataclass(frozen=True)
class _Evidence:
    """What is known of the loss on one output, in points."""

    outputs: tuple[str, ...]
    points: float  # the best estimate
    error: float  # its standard error
    samples: int
    spread: float  # the standard deviation of one labelled sample's part in the drop
    point: float  # the size of one point in the metric's units
    metric: str | None
    score: Score | None = None
    is_estimated: bool = True  # it rests on the decisions that changed, wholly or beside labels

    @property
    def measured(self) -> float | None:
        """The drop on the labels."""
        return self.score.paired.largest_drop / self.point if self.score else None


def promise(found: Measurements, limits: Limits) -> list[Verdict]:
    """A verdict for each output whose loss was measured or can be estimated."""
    if limits.max_drop is None and (found.intent is Intent.SAME or limits.has_own_quality):
        return []
    evidence = _evidence(found)
    if not evidence and limits.max_drop is not None:
        if found.intent is Intent.SAME and not found.figures.has_real_inputs:  # its tolerance leaves no room for a loss
            return []
        return [Verdict("max_drop", False, None, limits.max_drop, "not measured: it needs data, with things to find")]
    # Labelled heads may each have other units, so a limit on several of them is in points.
    unit = evidence[0].point if evidence and len(found.scores) <= 1 else 1.0
    allowed = PROMISED_POINTS if limits.max_drop is None else limits.max_drop / unit
    verdicts = []
    for one in evidence:
        # A limit below the promise is there to be measured. An output without labels cannot show so small a loss.
        most = max(allowed, PROMISED_POINTS) if found.scores and one.score is None else allowed
        verdict = _verdict(one, most, unit, limits)
        verdicts.append(replace(verdict, name=f"max_drop {one.outputs[0]}") if len(evidence) > 1 else verdict)
    return verdicts


def doubt_without_verdict(found: Measurements, limits: Limits) -> str | None:
    """Why nothing is known of the loss of a model that is held to the promise."""
    if found.intent is Intent.SAME or limits.promised_points() is None or _evidence(found):
        return None
    if any(step.fits_data_better for step in found.steps or (found,)):
        return _WITHOUT_LABELS
    return _WITHOUT_DECISIONS if found.figures.has_real_inputs else _WITHOUT_DATA


def _evidence(found: Measurements) -> list[_Evidence]:
    estimates = {loss.outputs: loss for loss in found.figures.losses}
    evidence = [_of_labels(score, estimates.get(score.outputs), found.intent) for score in found.scores]
    labelled = {name for score in found.scores for name in score.outputs}
    worst: dict[tuple[str, ...], Loss] = {}
    for step in found.steps or (found,):
        if step.fits_data_better:
            continue
        for loss in step.figures.losses:
            is_worst = loss.outputs not in worst or loss.points > worst[loss.outputs].points
            if is_worst and labelled.isdisjoint(loss.outputs):
                worst[loss.outputs] = loss
    return evidence + [_of_estimate(loss) for loss in worst.values()]


def _of_estimate(loss: Loss) -> _Evidence:
    return _Evidence(loss.outputs, loss.points, loss.error, loss.samples, loss.luck(1), loss.point, loss.metric)


def _of_labels(score: Score, loss: Loss | None, intent: Intent) -> _Evidence:
    """The paired difference. Where the estimate is of the same metric, each counts by its precision."""
    paired = score.paired
    drop, error = paired.largest_drop / paired.point, 0.0
    if paired.interval is not None and paired.interval_of == paired.metric:
        error = (paired.interval[1] - paired.interval[0]) / (2 * Z) / paired.point
    elif loss is not None:  # a metric such as mAP has no part for each sample
        error = loss.luck(score.samples)
    spread = error * math.sqrt(score.samples)
    measured = _Evidence(score.outputs, drop, error, score.samples, spread, paired.point, paired.metric, score, False)
    # A model that has learnt something departs from its reference toward the labels, which the law does not foresee.
    if loss is None or loss.metric != paired.metric or intent.is_change or paired.is_better:
        return measured
    if paired.own_error is not None and loss.is_of_decisions:
        loss = loss.given(paired.own_error)
    both = math.hypot(error, loss.error)
    if not 0 < both < math.inf or abs(drop - loss.points) > Z * both:  # where the two disagree, the labels are right
        return measured
    points = loss.points + (loss.error / both) ** 2 * (drop - loss.points)
    return replace(measured, points=points, error=error * loss.error / both, is_estimated=True)


def _is_broken(one: _Evidence, allowed: float, is_asked: bool) -> bool:
    if one.measured is not None:
        # A limit that the user gave is held to the very figure that the report shows.
        chance = 0 if is_asked else _SURE * one.spread / math.sqrt(one.samples)
        if not is_within(one.measured - chance, allowed):
            return True
    return one.is_estimated and not is_within(one.points - _LIKELY * one.error, allowed)


def _verdict(one: _Evidence, allowed: float, unit: float, limits: Limits) -> Verdict:
    is_broken = _is_broken(one, allowed, is_asked=limits.max_drop is not None)
    shown, note = one.points, f"{_subject(one)} is estimated to lose {_amount(one.points, one)}"
    scores, is_estimate = None, True
    if one.score is not None and one.measured is not None:
        paired = one.score.paired
        change = f"{paired.metric} {paired.baseline:.4g} → {paired.baseline + paired.difference:.4g}"
        if is_broken and is_within(one.measured, allowed):
            note = f"{change} on too few labels; from the decisions that changed, {note}"
        else:
            shown, note, is_estimate = one.measured, change, False
        if paired.drop == paired.largest_drop:
            scores = paired.baseline, paired.baseline + paired.difference
    if not is_broken and not is_within(shown, allowed):
        note += "; within chance"
    verdict = Verdict("max_drop", not is_broken, shown * one.point, allowed * one.point, note)
    verdict = replace(
        verdict, is_default=limits.max_drop is None, metric=one.metric, scores=scores, is_estimate=is_estimate
    )
    if not is_broken:
        return replace(verdict, doubt=_doubt(one, allowed))
    enough = _rounded_up(max(one.points, one.measured or 0, 0) * unit)
    return replace(verdict, passes_with=f"--max-drop {enough:g}")


def _doubt(one: _Evidence, allowed: float) -> str | None:
    """What to say if the loss may well be over the limit. No samples show a fault that is rarer than one in them."""
    unseen = 100 / one.samples
    is_sure = one.points + _SURE * math.hypot(one.error, unseen) <= allowed and is_within(one.measured or 0, allowed)
    if is_sure or allowed <= 0:
        return None
    gap = max(abs(allowed - one.points), allowed / 2)
    counted = one.score.counted if one.score else "samples"
    needed, kind = _SURE * 100 / gap, counted
    if one.score or one.points + _SURE * one.error > allowed:  # then only labels can tell
        needed, kind = max(needed, (_SURE * one.spread / gap) ** 2), f"labelled {counted}"
    needed = max(needed, 1.5 * one.samples) if math.isfinite(needed) else _SURE * 100 / gap
    return (
        f"{one.samples:,} {counted} are too few to tell whether {_subject(one)} loses at most "
        f"{_amount(allowed, one)}. About {_rounded_up(needed):,.0f} {kind} in --data would do."
    )


def _subject(one: _Evidence) -> str:
    return f"'{', '.join(one.outputs)}'" if one.outputs else "the model"


def _amount(points: float, one: _Evidence) -> str:
    if one.metric is not None and (one.metric not in METRICS or not METRICS[one.metric].is_in_points):
        return f"{points * one.point:.3g} of {one.metric}"
    return "1 point" if points == 1 else f"{points:.2g} points"


def _rounded_up(value: float) -> float:
    """The next larger number of two significant digits."""
    if not 0 < value < math.inf:
        return value
    step = 10.0 ** (math.floor(math.log10(value)) - 1)
    return float(f"{(math.floor(value / step + 1e-6) + 1) * step:.2g}")
