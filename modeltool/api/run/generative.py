"""The report of a run whose model is a folder for onnxruntime-genai."""

from dataclasses import replace
from datetime import UTC, datetime

from modeltool.api.generative import folder_report, generation_scores
from modeltool.core.cpu import this_cpu
from modeltool.driver import keys
from modeltool.driver.drive import Outcome
from modeltool.driver.recipe import Recipe
from modeltool.reports.run_report import RunReport, StageRow
from modeltool.verify.parity import CompareReport

_BACKEND = "genai:cpu"


def generative_report(recipe: Recipe, outcome: Outcome) -> RunReport:
    judgement, data = outcome.judgement, outcome.artifact.judged
    made = replace(folder_report(outcome), passed=judgement.passed, judged_on=judgement.judged_on)
    assert data
    metric, speed = next(iter(made.metrics)), made.speed
    rows = [StageRow("folder", _BACKEND, made.metrics[metric], made.size_bytes, speed.latency_ms if speed else None)]
    if speed:
        rows.insert(
            0, StageRow("float32", _BACKEND, made.reference_metrics[metric], made.source_bytes, speed.reference_ms)
        )
    return RunReport(
        model=recipe.config.model,
        finished=datetime.now(UTC).isoformat(timespec="seconds"),
        folder=recipe.folder,
        output=recipe.final_name,
        metric=metric,
        accuracy=made.metrics[metric],
        kl_divergence=made.kl_divergence,
        size_bytes=made.size_bytes,
        data_digest=keys.data_digest(data),
        cpu=str(this_cpu()),
        stages=tuple(rows),
        generation=made,
        eval=generation_scores(made, recipe.final_name.name, _BACKEND, data),
        compare=CompareReport(passed=True, inputs=judgement.judged_on or "", comparisons=()),
    )
