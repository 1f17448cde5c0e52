"""The baseline of a run: the report of an earlier one, or the model file that ships today."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from modeltool.core.errors import InputError, OutputIsInput, brief
from modeltool.core.files import existing, read_text
from modeltool.core.model import Model
from modeltool.core.report import REPORT_VERSION
from modeltool.core.spec import InputSpec
from modeltool.driver.judge import runner_of
from modeltool.formats.base import Basis
from modeltool.formats.table import (
    PLAIN,
    format_at,
    own_manifest,
)
from modeltool.load.data.dataset import Data
from modeltool.options.settings import Settings
from modeltool.processing.plan import answer, steps_after
from modeltool.reports.run_report import FLOAT_ROW, RunReport
from modeltool.stages.source.job import as_taken_by, open_second
from modeltool.verify.decisions.base import Seen
from modeltool.verify.decisions.facts import facts_of
from modeltool.verify.evaluate import Evaluation, evaluate
from modeltool.verify.judging.meaning import meaning_of
from modeltool.verify.retrain import Hits, Retrain, WentWrong, of_class_metrics, of_samples

_FIGURES = ("passed", "metric", "accuracy", "fidelity_db", "size_bytes", "data_digest")
_CLASS_METRICS = ("map", "ap", "iou", "f1")
_DIGEST_DIGITS = 12


@dataclass(frozen=True)
class Baseline:
    """The figures of what ships today, or why there are none."""

    name: str
    figures: dict[str, Any]
    obstacle: str | None = None
    hits: Hits | None = None
    float_accuracy: float | None = None
    per_class: Sequence[dict[str, Any]] = ()
    metrics: Mapping[str, Any] = field(default_factory=dict)


def is_report(path: str) -> bool:
    return Path(path).suffix.lower() == ".json"


def read_baseline(path: str) -> Baseline:
    try:
        document = json.loads(read_text(existing(path, "The baseline")))
        figures = {key: document[key] for key in _FIGURES}
        if document["report_version"] > REPORT_VERSION:
            return Baseline(path, {}, f"'{path}' is from a newer modeltool")
        hits = TypeAdapter[Hits | None](Hits | None).validate_python(document.get("hits"))
        if hits and {len(bits) for bits in (hits.of_shipped, hits.of_float) if bits} != {len(hits.samples.split())}:
            raise ValueError("its hits are cut off")
        floating = next((stage["accuracy"] for stage in document["stages"] if stage["name"] == FLOAT_ROW), None)
        per_class = (document["eval"] or {}).get("per_class", ())
        metrics = dict((document["eval"] or {}).get("metrics", {}))
    except OutputIsInput:
        raise
    except (InputError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        return Baseline(path, {}, f"'{path}' is not the report.json of a run ({brief(error, 80)})")
    obstacle = None if figures["passed"] else f"'{path}' is from a run that failed"
    return Baseline(path, figures, obstacle, hits, floating, per_class, metrics)


def measured_baseline(
    path: str, new: Evaluation | None, model: Model, settings: Settings, digest: str | None
) -> Baseline:
    """Score the shipped model, and the float file beside it if there is one, on the samples of the new evaluation."""
    file = existing(path, "The baseline")
    if new is None:
        return Baseline(path, {"size_bytes": format_at(file).size(file), "metric": None, "data_digest": digest})
    floating = _float_file_beside(file)
    olds = [_opened(source, settings, model) for source in dict.fromkeys((file, floating)) if source.exists()]
    olds = olds[: 1 + (olds[-1].manifest.origins[:1] == olds[0].manifest.origins[:1])]
    figures = {"size_bytes": format_at(file).size(file), "metric": new.headline, "data_digest": digest}
    sets = [as_taken_by(replace(new.context.data, spec=old.inputs), old) for old in olds]
    if _has_hits(new):
        right = [_right_by_name(old, data, new, model, settings) for old, data in zip(olds, sets, strict=True)]
        hits = Hits(_digests(new), _text(right[1]) if len(right) > 1 else None, _text(right[0]))
        return Baseline(path, figures | {"accuracy": 100 * float(right[0].mean())}, hits=hits)
    scored = [
        evaluate(runner_of(old, "cpu"), data, new.context.options, facts=facts_of(old))
        for old, data in zip(olds, sets, strict=True)
    ]
    float_accuracy = scored[1].value if len(scored) > 1 else None
    figures, shipped = figures | {"accuracy": scored[0].value}, scored[0].scores
    return Baseline(path, figures, None, None, float_accuracy, shipped.per_class, shipped.metrics)


def _float_file_beside(file: Path) -> Path:
    """Where the run that made a quantized model has left its float one."""
    mark = ".previous" if ".previous" in file.name else ""
    with_precision = file.name.replace(".previous", "").removesuffix(format_at(file).suffix)
    return file.with_name(f"{Path(with_precision).stem}{mark}{PLAIN[Basis.GRAPH].suffix}")


def _opened(source: Path, settings: Settings, new: Model) -> Model:
    """The config's classes and preprocessing are the new model's. An old one that records its own keeps them."""
    recorded = manifest.inputs if (manifest := own_manifest(source)) else InputSpec()
    unset = {"classes": None} if recorded.classes else {}
    if recorded.preprocess and not recorded.preprocess.assumed:
        unset |= {name: None for name in vars(recorded.preprocess) if hasattr(settings.data, name)}
    return open_second(source, replace(settings, data=replace(settings.data, **unset)), new).model  # type: ignore[arg-type]


def _right_by_name(old: Model, data: Data, new: Evaluation, model: Model, settings: Settings) -> np.ndarray:
    """Whether the old model is right on each sample. Its classes may be others, or in another order."""
    runner, said = runner_of(old, "cpu"), {}
    steps: Any = None
    for batch in replace(data, indices=new.columns["id"]).batches():
        seen = Seen(batch.inputs, runner(batch.inputs))
        if steps is None:
            options = replace(settings.score, task="binary" if new.task == "binary" else "classification")
            steps = steps_after(meaning_of([seen], facts_of(old), options).specs[0], seen, None)
        if not steps:
            raise InputError(f"The baseline '{old.label}' gives no class scores.")
        for row, number in enumerate(batch.ids.tolist()):
            said[number] = answer(steps, {name: seen.rows(name)[row] for name in seen.outputs}, None)["labels"][0]
    ours, theirs = model.inputs.classes, old.inputs.classes
    labels, chosen = (
        np.ravel(new.columns["label"]).astype(int),
        np.array([said[at] for at in new.columns["id"].tolist()]),
    )
    if ours and theirs:
        return np.take(ours, labels) == np.take(theirs, chosen, mode="clip")
    if steps[0].scores.width != new.columns.get("classes", [1])[0]:
        raise InputError(f"The baseline '{old.label}' has other classes, and one of the two models records no names.")
    return labels == chosen


def _has_hits(evaluation: Evaluation | None) -> bool:
    return evaluation is not None and evaluation.task in ("classification", "binary")


def _hits_of(shipped: Evaluation, floating: Evaluation) -> Hits:
    return Hits(_digests(shipped), _text(floating.columns["score"]), _text(shipped.columns["score"]))


def _digests(evaluation: Evaluation) -> str:
    marks = dict(evaluation.context.data.fingerprints())
    return " ".join(f"{marks[number]:014x}"[:_DIGEST_DIGITS] for number in evaluation.columns["id"].tolist())


def _text(right: np.ndarray) -> str:
    return "".join(map(str, np.ravel(right).astype(int)))


def with_retrain(report: RunReport, baseline: Baseline | None, scores: Mapping[str, Evaluation]) -> RunReport:
    """The report with what a later run needs of this one, and with what changed since the baseline."""
    if not scores:
        return report
    result, floating = scores["result"], scores.get("float", scores["result"])
    hits = _hits_of(result, floating) if _has_hits(result) else None
    if baseline is None:
        return replace(report, hits=hits)
    is_same_data = baseline.figures.get("data_digest") == report.data_digest
    return replace(report, hits=hits, retrain=_retrain_of(baseline, hits, result, floating, is_same_data))


def _retrain_of(
    baseline: Baseline, hits: Hits | None, new: Evaluation, floating: Evaluation, is_same_data: bool
) -> Retrain | None:
    """What changed since the baseline, as far as both were scored on the same samples."""
    if baseline.hits and hits:
        columns, context = new.columns, new.context
        count = int(columns["classes"][0]) if "classes" in columns else 2
        labels, said = (
            [context.class_name(at, count) for at in np.ravel(columns[key]).astype(int).tolist()]
            for key in ("label", "prediction")
        )
        cases = [
            WentWrong(*case) for case in zip(map(context.data.name, columns["id"].tolist()), labels, said, strict=True)
        ]
        return of_samples(baseline.name, baseline.hits, hits, cases)
    if not is_same_data or baseline.figures.get("accuracy") is None:
        return None
    old, now = (_by_name(rows) for rows in (baseline.per_class, new.scores.per_class))
    figures = baseline.float_accuracy, baseline.figures["accuracy"], floating.value, new.value
    return Retrain(
        baseline.name, new.headline, len(new.columns["id"]), *figures, of_class_metrics(old, now) if old and now else ()
    )


def _by_name(rows: Sequence[dict[str, Any]]) -> dict[str, float]:
    metric = next((name for name in _CLASS_METRICS if rows and name in rows[0]), None)
    return {row["name"]: row[metric] for row in rows if metric and row.get(metric) is not None}
