"""Scoring a model on labelled data, alone or paired with a baseline."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from modeltool.core.model import Model
from modeltool.core.report import Report
from modeltool.load.data.dataset import Data
from modeltool.options.groups import ScoreOptions
from modeltool.verify.evaluate import Evaluation
from modeltool.verify.metrics import Goal, OwnMetric
from modeltool.verify.paired import Paired, warn_if_unresolved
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


def eval_report(
    model: Model, backend: str, result: Evaluation, paired: Paired | None = None, max_drop: float | None = None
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


def evaluation_from(report: EvalReport, columns: Columns, data: Data, options: ScoreOptions) -> Evaluation:
    """The evaluation that a report was made from, given its row for each sample."""
    confusion = None if report.confusion is None else np.array(report.confusion)
    scores = Scores(report.metrics, report.intervals, report.per_class, confusion, report.output_kind)
    return Evaluation(report.task, scores, columns, report.skipped, Context(data, options), report.own_metrics)
