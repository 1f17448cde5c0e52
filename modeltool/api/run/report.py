"""The report of a run, before its gates."""

from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from modeltool.api.results import decoder_report, graph_report
from modeltool.api.run import checks, pictures
from modeltool.api.run.changes import changed_samples
from modeltool.backends.table import native_backend
from modeltool.core.cpu import this_cpu
from modeltool.core.model import Model, as_shipped
from modeltool.driver import keys
from modeltool.driver.cache import StageCache
from modeltool.driver.drive import Outcome, drafted
from modeltool.driver.judge import Setup, outputs_of, runner_of, score
from modeltool.driver.recipe import Recipe
from modeltool.formats.base import Basis
from modeltool.formats.table import (
    PLAIN,
)
from modeltool.reports.run_report import FLOAT_ROW, Pictures, RunReport, StageRow
from modeltool.stages.examine.generation import generation_scores
from modeltool.stages.score import eval_report
from modeltool.stages.source.job import Job
from modeltool.stages.verify_quantized import TIMING_SECONDS
from modeltool.verify.difference import worst_fidelity
from modeltool.verify.evaluate import Evaluation
from modeltool.verify.parity import CompareReport
from modeltool.verify.timing import SpeedUp

_GATED_TIMING_SECONDS = 3


def run_report(
    recipe: Recipe, job: Job, outcome: Outcome, cache: StageCache
) -> tuple[RunReport, dict[str, Evaluation]]:
    """The report, and the score of each model on the way, by its role."""
    if outcome.artifact.model.generates:
        return _of_generation(recipe, outcome), {}
    return _of_outputs(recipe, job, outcome, cache), outcome.judgement.scores


def _of_generation(recipe: Recipe, outcome: Outcome) -> RunReport:
    judgement, data = outcome.judgement, outcome.artifact.judged
    made = replace(decoder_report(outcome), passed=judgement.passed, judged_on=judgement.judged_on)
    assert data
    metric, speed, backend = next(iter(made.metrics)), made.speed, native_backend(outcome.artifact.model)
    latency = speed.latency_ms if speed else None
    rows = [StageRow(recipe.format.short_title, backend, made.metrics[metric], made.size_bytes, latency)]
    if speed:
        accuracy = made.reference_metrics[metric]
        rows.insert(0, StageRow("float32", backend, accuracy, made.source_bytes, speed.reference_ms))
    return RunReport(
        **_heading(recipe, outcome),
        metric=metric,
        accuracy=made.metrics[metric],
        kl_divergence=made.kl_divergence,
        data_digest=keys.data_digest(data),
        stages=tuple(rows),
        generation=made,
        eval=generation_scores(made, recipe.final_name.name, backend, data),
        compare=CompareReport(passed=True, inputs=judgement.judged_on or "", comparisons=()),
    )


def _heading(recipe: Recipe, outcome: Outcome) -> dict[str, Any]:
    """The fields that every run has."""
    return {
        "model": recipe.config.model,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "folder": recipe.folder,
        "output": recipe.final_name,
        "size_bytes": outcome.size_bytes(),
        "cpu": str(this_cpu()),
    }


def _of_outputs(recipe: Recipe, job: Job, outcome: Outcome, cache: StageCache) -> RunReport:
    judgement, final = outcome.judgement, outcome.artifact.model
    floating = final
    expected, shipped, evaluation = judgement.expected, judgement.comparison, judgement.evaluation
    assert expected and shipped
    # The checkpoint that was exported: the user's, unless it was recalibrated or trained.
    checkpoints = (step.model for step in outcome.steps.values() if not step.model.is_exported)
    exported, setup = (job.model, *checkpoints)[-1], Setup(recipe.settings, recipe.device, cache=cache)
    intended = expected if exported is job.model else outputs_of(exported, outcome.artifact, setup)
    backends, quantized, quantized_compared = checks.backends_of(recipe), None, None
    pruned = outcome.steps["prune"].model if "prune" in outcome.steps else None
    if pruned or "quantize" in outcome.steps:
        assert outcome.artifact.floating is not None
        plain = PLAIN[Basis.GRAPH]
        floating = drafted(
            outcome.artifact.floating, plain, recipe.float_name, outcome.artifact, outcome.draft, recipe.settings
        )
    if "quantize" in outcome.steps:
        quantized_compared = checks.quantized_parity(recipe, backends, judgement, intended, pruned or floating, final)
        seconds = TIMING_SECONDS if recipe.gates.min_speedup is None else _GATED_TIMING_SECONDS
        quantized = graph_report(outcome, recipe.device, seconds)
        decision = outcome.with_speed(quantized.speed, quantized.integer_share).judgement.decision
        quantized = replace(quantized, passed=decision.passed, budgets=decision.verdicts, doubt=decision.doubt)
    compared = checks.float_parity(recipe, backends, intended, exported, floating)
    recalibration, exporting = outcome.report("recalibrate"), outcome.report("export")
    drift = recalibration.layers if recalibration else checks.observed_drift(job, cache, recipe.device)
    stages = _stage_rows(outcome, setup, exported, floating, quantized.speed if quantized else None)
    before, after = (judgement.scores.get(role) for role in ("original", "result"))
    shows, classes = recipe.settings.run.thumbnails, final.inputs.classes or ()
    flips = evaluation.baseline.flipped if evaluation and evaluation.baseline and shows else ()
    return RunReport(
        **_heading(recipe, outcome),
        metric=after.headline if after else None,
        accuracy=after.value if after else None,
        fidelity_db=worst_fidelity(shipped.outputs),
        **shipped.figures(),
        data_digest=cache.data_digest or cache.calib_digest,
        stages=stages,
        reused=tuple(cache.reused),
        drift=drift,
        source=eval_report(job.model, stages[0].backend, before) if before else None,
        recalibrate=recalibration,
        finetune=outcome.report("train"),
        absorb=outcome.report("fold"),
        export=exporting and exporting.saved_as(as_shipped(floating)),
        prune=outcome.report("prune"),
        quantize=quantized,
        eval=evaluation,
        compare=compared,
        quantized_compare=quantized_compared,
        pictures=Pictures(
            pictures.distributions(floating),
            pictures.thumbnails(after.context.data, flips) if after else {},
            classes,
            changed_samples(expected, judgement.outputs, outcome.artifact.judged, classes)
            if shows and quantized
            else (),
        ),
    )


def _stage_rows(
    outcome: Outcome, setup: Setup, exported: Model, floating: Model, speed: SpeedUp | None
) -> tuple[StageRow, ...]:
    """The accuracy, size and latency of the model after each stage."""
    judgement, original, final = outcome.judgement, outcome.artifact.original, outcome.artifact.model
    scores, expected = judgement.scores, judgement.expected
    assert expected and judgement.runner

    def accuracy(role: str, model: Model) -> float | None:
        if scores and role not in scores:
            data = scores["original"].context.data
            scores[role] = score(role, model, runner_of(model, setup.device), data, original, setup)
        return scores[role].value if scores else None

    latency = speed.reference_ms if speed else checks.latency(floating, expected, floating)
    role = "result" if floating is final else "float"
    rows = [StageRow(FLOAT_ROW, native_backend(floating), accuracy(role, floating), floating.size_bytes, latency)]
    if "prune" in outcome.steps:
        is_last = "quantize" not in outcome.steps
        pruned = final if is_last else outcome.steps["prune"].model
        figures = accuracy("result" if is_last else "pruned", pruned), pruned.size_bytes
        rows.append(StageRow("pruned", native_backend(pruned), *figures, checks.latency(pruned, expected, floating)))
    if "quantize" in outcome.steps:
        measured = accuracy("result", final), final.size_bytes, speed.latency_ms if speed else None
        rows.append(StageRow(f"quantized {outcome.format.short_title}", judgement.runner.backend, *measured))
    latency = checks.latency(original, expected, floating)  # last, since torch's threads spin on after their work
    first = StageRow(
        "checkpoint",
        f"{original.runtime}:{setup.device}",
        accuracy("original", original),
        original.weight_bytes,
        latency,
    )
    if exported is not original:
        name = "finetuned" if "train" in outcome.steps and "quantize" not in outcome.steps else "recalibrated"
        rows.insert(0, replace(first, name=name, accuracy=accuracy("changed", exported)))
    return first, *rows
