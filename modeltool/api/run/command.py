"""`modeltool run`: the whole job, from a config to a gated model."""

from dataclasses import fields, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, Unpack, overload

from modeltool.api.generative import drive_generative
from modeltool.api.quantize import graph_report
from modeltool.api.run import baseline as baselines
from modeltool.api.run import checks, pictures
from modeltool.api.run.changes import changed_samples
from modeltool.api.run.files import publish_run
from modeltool.api.run.gates import check_gates
from modeltool.api.run.generative import generative_report
from modeltool.backends.table import require
from modeltool.core.cpu import this_cpu
from modeltool.core.devices import torch_device
from modeltool.core.files import PathLike, sha256
from modeltool.core.messages import logger
from modeltool.core.model import as_shipped
from modeltool.core.report import as_command
from modeltool.driver import keys
from modeltool.driver.cache import StageCache
from modeltool.driver.config import Gates, read_config
from modeltool.driver.drive import Command, Outcome, drafted, drive, start
from modeltool.driver.judge import Setup, outputs_of, runner_of, score
from modeltool.driver.recipe import Recipe, folder_of, read_recipe
from modeltool.driver.run_folder import RunFolder, occupied
from modeltool.load.data.dataset import Data
from modeltool.load.data.source import Source
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.options.keywords import RunKeywords
from modeltool.options.settings import parse_settings
from modeltool.reports.run_report import Pictures, RunPlan, RunReport, StageRow
from modeltool.reports.unfinished import unfinished_reports
from modeltool.stages.export import require_float
from modeltool.stages.score import eval_report
from modeltool.stages.source.job import Job, open_job
from modeltool.stages.verify_quantized import TIMING_SECONDS
from modeltool.verify.difference import worst_fidelity
from modeltool.verify.evaluate import Evaluation
from modeltool.verify.timing import SpeedUp

_GATED_TIMING_SECONDS = 3


@overload
def run(
    config: PathLike | None = None,
    *,
    cache: bool = True,
    end_to_end: bool | None = None,
    dry_run: Literal[False] = False,
    **options: Unpack[RunKeywords],
) -> RunReport: ...
@overload
def run(
    config: PathLike | None = None,
    *,
    cache: bool = True,
    end_to_end: bool | None = None,
    dry_run: Literal[True],
    **options: Unpack[RunKeywords],
) -> RunPlan: ...
@overload
def run(
    config: PathLike | None = None,
    *,
    cache: bool = True,
    end_to_end: bool | None = None,
    dry_run: bool,
    **options: Unpack[RunKeywords],
) -> RunReport | RunPlan: ...
def run(
    config: PathLike | None = None,
    *,
    cache: bool = True,
    end_to_end: bool | None = None,
    dry_run: bool = False,
    **options: Unpack[RunKeywords],
) -> RunReport | RunPlan:
    """Load, recalibrate, absorb, export, quantize, evaluate, compare and gate, as the config says.

    `config` is a modeltool.toml, a pyproject.toml, or the folder of one; by default the current folder.
    With `dry_run`, the config is checked and the plan returned, and nothing is written.
    """
    with as_command() as warnings:
        folder = folder_of(config, parse_settings(options, RunKeywords).run.output)
        if dry_run:
            return _plan(read_recipe(read_config(config), folder.path, cache, end_to_end=end_to_end, **options))
        with occupied(folder, unfinished_reports):
            return _run(
                read_recipe(read_config(config), folder.path, cache, end_to_end=end_to_end, **options), folder, warnings
            )


def _run(recipe: Recipe, folder: RunFolder, warnings: list[str]) -> RunReport:
    settings, device = recipe.settings, recipe.device
    torch_device(device)
    require("onnxruntime:cpu")
    shipped = recipe.gates.baseline
    baseline = baselines.read_baseline(shipped) if shipped and baselines.is_report(shipped) else None
    logger.info("Loading %s", recipe.config.model)

    def gated(report: RunReport, outcome: Outcome) -> RunReport:
        made, share = report.quantize or report.generation, report.quantize.integer_share if report.quantize else None
        decision = outcome.with_speed(made.speed if made else None, share).judgement.decision
        gates = check_gates(recipe.gates, report, decision.verdicts, recipe.required_backends, baseline)
        passed = all(gate.passed for gate in gates)
        doubt = decision.doubt if passed else None
        return replace(report, gates=gates, passed=passed, doubt=doubt, warnings=tuple(warnings))

    if recipe.is_generative:
        sources = (recipe.config.model, recipe.calib, recipe.data)
        with drive_generative(*sources, settings, recipe.final_name, recipe.limits(), device) as outcome:
            artifact = outcome.artifact
            calib = keys.data_digest(artifact.samples.calibrate if artifact.samples else None)
            facts = _provenance(recipe, artifact.original, data=keys.data_digest(artifact.data), calib=calib)
            return publish_run(gated(generative_report(recipe, outcome), outcome), outcome, recipe, folder, facts)
    stages, recalibrates = recipe.stages(), recipe.config.is_enabled("recalibrate")
    job = open_job(recipe.config.model, settings, recipe.data, recipe.calib, recalibrates=recalibrates)
    require_float(job.model)
    if job.data and _has_a_metric_for_each_class(job.data):
        settings = replace(settings, score=replace(settings.score, per_class=True))
        recipe = replace(recipe, settings=settings)
    near = recipe.config.file.parent.resolve()
    code = keys.user_code(job.model, settings, (recipe.data, recipe.calib), near)
    cache = StageCache(recipe.cache, job, settings, code, near, device)
    command = Command(stages, settings, recipe.final_name, recipe.limits(), device, cache=cache, always_runs=True)
    with drive(start(job, stages), command) as outcome:
        logger.info("Comparing and timing")
        report, scores = _report(recipe, job, outcome, cache)
        if shipped and baseline is None:
            final = outcome.artifact.model
            baseline = baselines.measured_baseline(shipped, scores.get("result"), final, settings, report.data_digest)
        report = gated(baselines.with_retrain(report, baseline, scores), outcome)
        facts = _provenance(recipe, job.model, code=code.digest(), data=cache.data_digest, calib=cache.calib_digest)
        report = publish_run(report, outcome, recipe, folder, facts)
    if recipe.state_file:
        recipe.state_file.unlink(missing_ok=True)
    return report


def _report(recipe: Recipe, job: Job, outcome: Outcome, cache: StageCache) -> tuple[RunReport, dict[str, Evaluation]]:
    judgement, final = outcome.judgement, outcome.artifact.model
    floating: Any = final
    expected, shipped, evaluation = judgement.expected, judgement.comparison, judgement.evaluation
    assert expected and shipped
    # The checkpoint that was exported: the user's, unless it was recalibrated or trained.
    checkpoints = (step.model for step in outcome.steps.values() if not step.model.is_exported)
    exported, setup = (job.model, *checkpoints)[-1], Setup(recipe.settings, recipe.device, cache=cache)
    intended = expected if exported is job.model else outputs_of(exported, outcome.artifact, setup)
    backends, quantized, quantized_compared = checks.backends_of(recipe), None, None
    if "quantize" in outcome.steps:
        floating = drafted(
            outcome.steps["export"].model, recipe.float_name, outcome.artifact, outcome.draft, recipe.settings
        )
        quantized_compared = checks.quantized_parity(recipe, backends, judgement, intended, floating, final)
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
    report = RunReport(
        model=recipe.config.model,
        finished=datetime.now(UTC).isoformat(timespec="seconds"),
        folder=recipe.folder,
        output=recipe.final_name,
        metric=after.headline if after else None,
        accuracy=after.value if after else None,
        fidelity_db=worst_fidelity(shipped.outputs),
        **shipped.figures(),
        size_bytes=outcome.size_bytes(),
        data_digest=cache.data_digest or cache.calib_digest,
        cpu=str(this_cpu()),
        stages=stages,
        reused=tuple(cache.reused),
        drift=drift,
        source=eval_report(job.model, stages[0].backend, before) if before else None,
        recalibrate=recalibration,
        finetune=outcome.report("train"),
        absorb=outcome.report("fold"),
        export=exporting and exporting.saved_as(as_shipped(floating)),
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
    return report, judgement.scores


def _has_a_metric_for_each_class(data: Data) -> bool:
    """Boxes and masks have no hit for each sample, so a later run can only compare their classes' metrics."""
    source = data.source
    return isinstance(source, Source) and not source.has_pictures and (source.coco or source.target) is not None


def _stage_rows(
    outcome: Outcome, setup: Setup, exported: Any, floating: OnnxModel, speed: SpeedUp | None
) -> tuple[StageRow, ...]:
    """The accuracy, size and latency of the model after each stage."""
    judgement, original, final = outcome.judgement, outcome.artifact.original, outcome.artifact.model
    scores, expected = judgement.scores, judgement.expected
    assert expected and judgement.runner

    def accuracy(role: str, model: Any) -> float | None:
        if scores and role not in scores:
            data = scores["original"].context.data
            scores[role] = score(role, model, runner_of(model, setup.device), data, original, setup)
        return scores[role].value if scores else None

    latency = speed.reference_ms if speed else checks.latency(floating, expected, floating)
    role = "result" if floating is final else "float"
    rows = [StageRow("float ONNX", "onnxruntime:cpu", accuracy(role, floating), floating.size_bytes, latency)]
    if floating is not final:
        figures = accuracy("result", final), final.size_bytes, speed.latency_ms if speed else None
        name = "quantized LiteRT" if final.model_format == "tflite" else "quantized ONNX"
        rows.append(StageRow(name, judgement.runner.backend, *figures))
    latency = checks.latency(original, expected, floating)  # last, since torch's threads spin on after their work
    first = StageRow(
        "checkpoint",
        f"{original.runtime}:{setup.device}",
        accuracy("original", original),
        original.weight_bytes,
        latency,
    )
    if exported is not original:
        name = "finetuned" if "train" in outcome.steps and floating is final else "recalibrated"
        rows.insert(0, replace(first, name=name, accuracy=accuracy("changed", exported)))
    return first, *rows


def _provenance(recipe: Recipe, model: Any, **digests: str | None) -> dict[str, Any]:
    path = model.path
    source = {"name": Path(recipe.config.model).name, "sha256": path and sha256(path)}
    if recipe.config.model.startswith("hf:") and path:  # the hub client keeps each revision in a folder of that name
        source |= {"name": recipe.config.model, "revision": (path if path.is_dir() else path.parent).name}
    return {
        "inputs": {"model": source, "config": sha256(recipe.config.file), **digests},
        "versions": keys.versions(),
        "cpu": str(this_cpu()),
        "device": recipe.device,
        "seed": recipe.settings.data.seed,
        "settings": recipe.config.sections,
    }


def _plan(recipe: Recipe) -> RunPlan:
    config, options, data = recipe.config, recipe.settings.quantize, recipe.settings.data
    calib = (
        recipe.calib or (recipe.data and (data.holdout or data.calib_split) and f"a part of {recipe.data}") or "no data"
    )
    quantizing = f"{recipe.final_name.name}: target {options.target}, effort {options.effort}, on {calib}"
    steps = {
        "load": config.model,
        "recalibrate": f"on {calib}" if config.is_enabled("recalibrate") else "off",
        "absorb": "every BN layer that is safe to fold" if config.is_enabled("absorb") else "off",
        "export": recipe.float_name.name,
        "quantize": quantizing if config.is_enabled("quantize") else "off",
        **({"finetune": f"on {calib}"} if config.is_enabled("finetune") else {}),
        "evaluate": f"on {recipe.data}" if recipe.data else "off: there is no data",
        "compare": ", ".join(recipe.required_backends) or "torch and ONNX Runtime, on every device present",
        "cache": str(recipe.cache or "off"),
    }
    if recipe.is_generative:
        steps = {name: steps[name] for name in ("load", "quantize", "evaluate")} | {"compare": "genai:cpu"}
    given = config.options("gates")
    gates = [f"{field.name} = {given[field.name]}" for field in fields(Gates) if field.name in given]
    return RunPlan(
        config=config.file,
        steps=steps,
        gates=("parity", "the floors", *gates),
        output=recipe.final_name,
    )
