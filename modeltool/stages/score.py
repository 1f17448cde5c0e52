"""Scoring a model on labelled data, alone or paired with a baseline."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from modeltool.core.model import Model
from modeltool.core.report import Report
from modeltool.load.data.dataset import Data
from modeltool.options.groups import ScoreOptions
from modeltool.verify.evaluate import Evaluation, head_contexts, of_heads
from modeltool.verify.judging.decide import decide
from modeltool.verify.judging.limits import Limits
from modeltool.verify.judging.measurements import Intent, Measurements, Score
from modeltool.verify.metrics import Goal, OwnMetric
from modeltool.verify.paired import Paired
from modeltool.verify.tasks.base import Columns, Context, Scores
from modeltool.verify.verdict import Verdict


@dataclass(frozen=True, kw_only=True)
class EvalReport(Report):
    """A model's metrics on labelled data. Shares are in percent."""

    source: str
    data: str
    backend: str
    preprocessing: str
    task: str
    samples: int
    skipped: tuple[str, ...]
    top1: float | None = None
    top5: float | None = None
    loss: float | None = None
    metrics: dict[str, float]
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    output_kind: str | None = None
    per_class: tuple[dict[str, Any], ...] = ()
    confusion: list[list[int]] | None = None
    own_metrics: dict[str, OwnMetric] = field(default_factory=dict)  # those of --metric
    metric: str | None = None  # that drops and gates speak of
    goal: Goal | None = "max"  # which way it is better
    baseline: Paired | None = None
    verdicts: tuple[Verdict, ...] = ()  # of `max_drop` and the gates on metrics
    passed: bool = True
    # Where several outputs have labels. `metrics` then has OUTPUT.METRIC, and `baseline` is the worst head's.
    heads: dict[str, "EvalReport"] = field(default_factory=dict)


def eval_report(model: Model, backend: str, result: Evaluation, pairs: Sequence[Paired] = ()) -> EvalReport:
    """`pairs` are the comparisons with a baseline, one for each of `result.each`."""
    paired = dict(zip(result.each, pairs, strict=False))
    if not result.heads:
        return _of_one(model, backend, result, paired.get(""))
    named = [_named(name, found) for name, found in paired.items()]
    return replace(
        _of_one(model, backend, result, max(named, key=lambda found: found.drop / found.point, default=None)),
        heads={name: _of_one(model, backend, head, paired.get(name)) for name, head in result.heads.items()},
    )


def held_to(report: EvalReport, scores: Sequence[Score], limits: Limits) -> EvalReport:
    """The report with a verdict for each of the limits that speaks of labels. No floor applies."""
    on_labels = Limits(
        max_drop=limits.max_drop if scores else None,
        min_top1=limits.min_top1,
        min_metrics=limits.min_metrics,
        max_metrics=limits.max_metrics,
        floors=False,
        in_config=limits.in_config,
    )
    limited = () if limits.max_drop is None else tuple(scores)
    decision = decide(Measurements(intent=Intent.SAME, scores=limited, metrics=report.metrics), on_labels)
    return replace(report, verdicts=decision.verdicts, passed=report.passed and decision.passed)


def _named(head: str, paired: Paired) -> Paired:
    interval_of = paired.interval_of and f"{head}.{paired.interval_of}"
    return replace(paired, metric=f"{head}.{paired.metric}", interval_of=interval_of, flipped=())


def _of_one(model: Model, backend: str, result: Evaluation, paired: Paired | None) -> EvalReport:
    scores, data, samples = result.scores, result.context.data, len(result.columns["id"])
    return EvalReport(
        source=model.label,
        data=data.label,
        backend=backend,
        preprocessing=data.preprocessing(),
        task=result.task,
        samples=samples,
        skipped=result.skipped,
        top1=scores.metrics.get("top1"),
        top5=scores.metrics.get("top5"),
        loss=scores.metrics.get("loss"),
        metrics=scores.metrics,
        intervals=scores.intervals,
        output_kind=scores.output_kind,
        per_class=scores.per_class,
        confusion=None if scores.confusion is None else scores.confusion.tolist(),
        own_metrics=result.own_metrics,
        metric=result.headline,
        goal=paired.goal if paired and not result.heads else result.goal,
        baseline=paired,
    )


def stored_columns(result: Evaluation) -> Columns:
    """What `evaluation_from` needs beside the report: the rows for each sample, as POSITION_OF_HEAD/NAME."""
    return {
        f"{position}/{name}": column
        for position, head in enumerate(result.each.values())
        for name, column in head.columns.items()
        if not column.dtype.hasobject
    }


def evaluation_from(report: EvalReport, stored: Columns, data: Data, options: ScoreOptions) -> Evaluation:
    """The evaluation that a report was made from."""

    def one(position: int, own: EvalReport, context: Context) -> Evaluation:
        prefix = f"{position}/"
        columns = {name.removeprefix(prefix): column for name, column in stored.items() if name.startswith(prefix)}
        confusion = None if own.confusion is None else np.array(own.confusion)
        scores = Scores(own.metrics, own.intervals, own.per_class, confusion, own.output_kind)
        return Evaluation(own.task, scores, columns, own.skipped, context, own.own_metrics)

    if not report.heads:
        return one(0, report, Context(data, options))
    contexts = head_contexts(data, options)
    heads = {name: one(at, report.heads[name], context) for at, (name, context) in enumerate(contexts.items())}
    return of_heads(heads, Context(data, options))
