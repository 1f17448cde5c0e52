"""Scoring a model on labelled data, alone or paired with a baseline."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from modeltool.core.errors import InputError, some
from modeltool.core.model import Model
from modeltool.core.report import Report
from modeltool.load.data.dataset import Data
from modeltool.options.groups import ScoreOptions
from modeltool.verify.evaluate import Evaluation, head_contexts, of_heads
from modeltool.verify.metrics import Goal, OwnMetric
from modeltool.verify.paired import Paired, pair, warn_if_unresolved
from modeltool.verify.tasks.base import Columns, Context, Scores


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
    goal: Goal | None = "max"  # which way the metric of drops and gates is better
    baseline: Paired | None = None
    passed: bool = True  # False only where `max_drop` is exceeded
    # Where several outputs have labels. `metrics` then has OUTPUT.METRIC, and `baseline` is the worst head's.
    heads: dict[str, "EvalReport"] = field(default_factory=dict)


def pair_heads(baseline: Evaluation, model: Evaluation) -> dict[str, Paired]:
    """A paired comparison for each of `Evaluation.each`."""
    if baseline.each.keys() != model.each.keys():
        ours, theirs = (some(side.heads) or "one output" for side in (model, baseline))
        raise InputError(f"The labels are for {ours} of one model, and {theirs} of the other. See --output-key.")
    return {name: pair(baseline.each[name], head) for name, head in model.each.items()}


def eval_report(
    model: Model,
    backend: str,
    result: Evaluation,
    paired: Paired | Mapping[str, Paired] | None = None,
    max_drop: float | None = None,
) -> EvalReport:
    """`paired` is the comparison with a baseline, or one for each of `result.each`."""
    pairs = {"": paired} if isinstance(paired, Paired) else paired or {}
    if not result.heads:
        return _of_one(model, backend, result, pairs.get(""), max_drop)
    heads = {name: _of_one(model, backend, head, pairs.get(name), max_drop) for name, head in result.heads.items()}
    named = [_named(name, pairs[name]) for name in heads if name in pairs]
    return replace(
        _of_one(model, backend, result, None, None),
        heads=heads,
        baseline=max(named, key=lambda found: found.drop / (abs(found.baseline) or 1), default=None),
        passed=all(head.passed for head in heads.values()),
    )


def _named(head: str, paired: Paired) -> Paired:
    interval_of = paired.interval_of and f"{head}.{paired.interval_of}"
    return replace(paired, metric=f"{head}.{paired.metric}", interval_of=interval_of, flipped=())


def _of_one(
    model: Model, backend: str, result: Evaluation, paired: Paired | None, max_drop: float | None
) -> EvalReport:
    scores, data, samples = result.scores, result.context.data, len(result.columns["id"])
    if paired is not None and max_drop is not None:
        warn_if_unresolved(paired, max_drop, samples)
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
        goal=paired.goal if paired else result.goal,
        baseline=paired,
        passed=paired is None or max_drop is None or paired.largest_drop <= max_drop + 1e-9,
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
