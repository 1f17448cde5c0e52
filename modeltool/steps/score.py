"""Scoring a model on labelled data, alone or paired with a baseline."""

from dataclasses import dataclass
from typing import Any

from modeltool.core.report import Report
from modeltool.measure.evaluate import Evaluation
from modeltool.measure.paired import Paired, warn_if_unresolved
from modeltool.models.job import Model


@dataclass(frozen=True, kw_only=True)
class EvalReport(Report):
    source: str
    data: str
    backend: str
    preprocessing: str
    task: str
    samples: int
    skipped: tuple[str, ...]
    top1: float | None
    top5: float | None
    loss: float | None
    metrics: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    output_kind: str | None
    per_class: tuple[dict[str, Any], ...]
    confusion: list[list[int]] | None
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
        baseline=paired,
        passed=paired is None or max_drop is None or paired.drop <= max_drop + 1e-9,
    )
