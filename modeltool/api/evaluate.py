"""`modeltool eval`."""

import csv
import io
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import numpy as np

from modeltool.core.errors import InputError
from modeltool.core.files import PathLike, check_output, write_text
from modeltool.core.messages import warn
from modeltool.core.ranks import join
from modeltool.core.report import with_warnings
from modeltool.core.text import csv_cell
from modeltool.formats.table import (
    any_generates,
)
from modeltool.options.keywords import EvaluateKeywords
from modeltool.options.settings import parse_settings
from modeltool.options.sources import DataSource, ModelSource
from modeltool.stages.examine.generation import evaluate_generator
from modeltool.stages.measure import scores_of
from modeltool.stages.score import EvalReport, eval_report, held_to
from modeltool.stages.source.job import open_job, open_second, runner_for
from modeltool.verify.decisions.facts import facts_of
from modeltool.verify.evaluate import Evaluation
from modeltool.verify.evaluate import evaluate as score
from modeltool.verify.judging.limits import limits_of
from modeltool.verify.judging.measurements import Score

DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


@with_warnings
def evaluate(
    model: ModelSource,
    data: DataSource | None = None,
    *,
    baseline: ModelSource | None = None,
    max_drop: float | None = None,
    predictions: PathLike | None = None,
    device: str = "cpu",
    dtype: str = "fp32",
    **options: Unpack[EvaluateKeywords],
) -> EvalReport:
    """Score a model on labelled data: a path, arrays, a Dataset or a DataLoader.

    `baseline` is a second model to pair it with, which runs in its own precision. `predictions` names a CSV
    file for a row a sample. Under torchrun the ranks share the samples, and each gets the whole report.
    """
    settings = parse_settings(options, EvaluateKeywords)
    if data is None:
        raise InputError("There is no data to score. Pass --data: a folder, a label list, arrays or an archive.")
    if max_drop is not None and baseline is None:
        raise InputError("--max-drop needs a model to drop from. Pass --baseline MODEL.")
    if dtype not in (*DTYPES, *DTYPES.values()):
        raise InputError(f"Unknown dtype '{dtype}'. Use one of: {', '.join(DTYPES)}.")
    limits = limits_of(settings)
    if max_drop is not None:
        limits = replace(limits, max_drop=max_drop)
    if any_generates(model, baseline):
        if predictions or dtype != "fp32":
            raise InputError("--predictions and --dtype do not apply to a model that generates text.")
        return held_to(evaluate_generator(model, data, baseline, limits.max_drop, settings, device), (), limits)
    inputs = [model, data, baseline, settings.data.labels, settings.data.classes]
    table = None if predictions is None else check_output(Path(predictions), inputs)
    ranks, device = join(device)
    job = open_job(model, settings, data, partner=baseline, only_runs=True)
    second = None if baseline is None else open_second(baseline, settings, job.model, data)
    assert job.data is not None
    runner = runner_for(job.model, device, DTYPES.get(dtype, dtype))
    result = score(runner, job.data, settings.score, ranks, facts_of(job.model), second is not None)
    scores: tuple[Score, ...] = ()
    if second is not None and second.data is not None:
        facts = facts_of(second.model, job.model)
        scores = scores_of(score(runner_for(second.model, device), second.data, settings.score, ranks, facts), result)
    if table is not None and ranks.writes:
        write_text(table, _predictions(result))
    report = held_to(eval_report(job.model, runner.backend, result, [one.paired for one in scores]), scores, limits)
    for doubt in filter(None, (verdict.doubt for verdict in report.verdicts)):
        warn(doubt)
    return report


def _predictions(result: Evaluation) -> str:
    columns, text = result.columns, io.StringIO()
    writer, name = csv.writer(text), result.context.data.name
    if "detections" in columns:
        writer.writerow(["sample", "x", "y", "width", "height", "score", "label"])
        for number, boxes in zip(columns["id"], columns["detections"], strict=True):
            writer.writerows([csv_cell(name(number)), *box[:5], int(box[5])] for box in boxes.tolist())
        return text.getvalue()
    cells = {
        f"{head}.{title}" if head else title: by_sample
        for head, own in result.each.items()
        for title, by_sample in _cells(own).items()
    }
    writer.writerow(["sample", *map(csv_cell, cells)])
    for number in columns["id"].tolist():
        writer.writerow([csv_cell(name(number)), *(by_sample.get(number, "") for by_sample in cells.values())])
    return text.getvalue()


def _cells(result: Evaluation) -> dict[str, dict[int, str]]:
    """For each column of the table, its text for each sample that was scored."""
    cells = {}
    for key in ("label", "prediction", "score"):
        if (column := result.columns.get(key)) is not None:
            texts = (" ".join(map(str, np.ravel(row * 1))) for row in column)
            title = "correct" if key == "score" and column.dtype == bool else key
            cells[title] = dict(zip(result.columns["id"].tolist(), texts, strict=True))
    return cells
