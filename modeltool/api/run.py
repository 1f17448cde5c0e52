"""`modeltool run`: the whole job, from a config to a gated model."""

from dataclasses import fields, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, overload

from modeltool.api import pictures
from modeltool.api.changes import changed_samples
from modeltool.api.gates import check_gates, read_baseline
from modeltool.api.publish import publish
from modeltool.backends.table import require
from modeltool.core.cpu import this_cpu
from modeltool.core.devices import torch_device
from modeltool.core.files import PathLike, cannot_write, scratch_folder, sha256
from modeltool.core.messages import logger, warn
from modeltool.core.report import as_command
from modeltool.driver import keys
from modeltool.driver.checks import Checks, Products
from modeltool.driver.config import Gates, read_config
from modeltool.driver.recipe import Recipe, read_recipe
from modeltool.driver.stages import Scored, Stages
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.quantization.engine import samples_for
from modeltool.reports.run_report import Pictures, RunPlan, RunReport, Stage, shipped_in
from modeltool.stages.export import require_float
from modeltool.stages.score import eval_report
from modeltool.stages.source.job import Job, open_job
from modeltool.stages.source.saving import size_of
from modeltool.verify.difference import worst_fidelity
from modeltool.verify.paired import pair


@overload
def run(
    config: PathLike | None = None,
    *,
    output: PathLike | None = None,
    device: str | None = None,
    cache: bool = True,
    dry_run: Literal[False] = False,
) -> RunReport: ...
@overload
def run(
    config: PathLike | None = None,
    *,
    output: PathLike | None = None,
    device: str | None = None,
    cache: bool = True,
    dry_run: Literal[True],
) -> RunPlan: ...
@overload
def run(
    config: PathLike | None = None,
    *,
    output: PathLike | None = None,
    device: str | None = None,
    cache: bool = True,
    dry_run: bool,
) -> RunReport | RunPlan: ...
def run(
    config: PathLike | None = None,
    *,
    output: PathLike | None = None,
    device: str | None = None,
    cache: bool = True,
    dry_run: bool = False,
) -> RunReport | RunPlan:
    """Load, recalibrate, absorb, export, quantize, evaluate, compare and gate, as the config says.

    `config` is a modeltool.toml, a pyproject.toml, or the folder of one; by default the current folder.
    With `dry_run`, the config is checked and the plan returned, and nothing is written.
    """
    with as_command() as warnings:
        recipe = read_recipe(read_config(config), output, device, cache)
        return _plan(recipe) if dry_run else _run(recipe, warnings)


def _run(recipe: Recipe, warnings: list[str]) -> RunReport:
    torch_device(recipe.device)
    require("onnxruntime:cpu")
    baseline = read_baseline(recipe.gates.baseline) if recipe.gates.baseline else None
    # Work beside the folder, so that a run that stops leaves nothing, and one that ends only has to rename.
    beside = next(parent for parent in recipe.folder.absolute().joinpath("_").parents if parent.exists())
    try:
        with scratch_folder(beside) as scratch:
            logger.info("Loading %s", recipe.config.model)
            job = open_job(recipe.config.model, recipe.settings, recipe.data, recipe.calib)
            require_float(job.model)
            stages = Stages(recipe, job, scratch)
            report, floating, final = _measure(recipe, job, stages)
            gates = check_gates(recipe.gates, report, recipe.required_backends, baseline)
            report = replace(report, gates=gates, passed=all(gate.passed for gate in gates), warnings=tuple(warnings))
            (scratch / "draft").mkdir()
            return publish(report, recipe, floating, final, _provenance(recipe, job, stages), scratch / "draft")
    except OSError as error:
        raise cannot_write(recipe.folder, error) from error


def _measure(recipe: Recipe, job: Job, stages: Stages) -> tuple[RunReport, OnnxModel, OnnxModel]:
    trained, key, recalibration = job.model, stages.source_key, None
    scores = {"checkpoint": stages.score("checkpoint", trained, key)}
    if recipe.config.is_enabled("recalibrate"):
        trained, recalibration, key = stages.recalibrate()
        scores["recalibrated"] = stages.score("recalibrated", trained, key)
    training = None
    if recipe.config.is_enabled("finetune") and not recipe.config.is_enabled("quantize"):
        trained, training, key = stages.finetune(trained, key)
        scores["finetuned"] = stages.score("finetuned", trained, key)
    source, floated = stages.export(trained, key)
    floating = final = source.model
    scores["float ONNX"] = stages.score("float", floating)
    made = samples = None
    if recipe.config.is_enabled("quantize"):
        samples = samples_for(job.calib, recipe.settings.quantize) if job.calib else None
        final, made = stages.quantize(source, samples)
        scores["quantized ONNX"] = stages.score("quantized", final)
    drift = recalibration.layers if recalibration else stages.observe_drift()
    before, after, evaluation = scores["checkpoint"], list(scores.values())[-1], None
    if before and after:
        paired = pair(before.evaluation, after.evaluation)
        evaluation = eval_report(final, after.report.backend, after.evaluation, paired, recipe.gates.max_drop)
        if (middle := scores.get("recalibrated")) and pair(before.evaluation, middle.evaluation).drop > 0:
            warn(f"Recalibration made {paired.metric} worse. Healthy statistics are best left alone.")
    logger.info("Comparing and timing")
    checks = Checks(recipe, job, Products(trained, floating, final, samples))
    compared = checks.of_float()
    quantized, quantized_compared = checks.of_quantized(made, evaluation) if made else (None, None)
    speed = quantized.speed if quantized else None
    assert floating.path and final.path
    figures = {
        "float ONNX": (size_of(floating.path), speed.reference_ms if speed else checks.latency(floating)),
        "quantized ONNX": (size_of(final.path), speed.latency_ms if speed else None),
    }
    of_source = job.model.weight_bytes, checks.latency(trained)  # last, since torch's threads spin on after their work
    flips = evaluation.baseline.flipped if evaluation and evaluation.baseline and recipe.thumbnails else ()
    shipped = shipped_in(quantized_compared or compared)
    report = RunReport(
        model=recipe.config.model,
        finished=datetime.now(UTC).isoformat(timespec="seconds"),
        folder=recipe.folder,
        output=final.path,
        metric=after.evaluation.headline if after else None,
        accuracy=after.evaluation.value if after else None,
        fidelity_db=worst_fidelity(shipped.outputs),
        **shipped.figures(),
        size_bytes=size_of(final.path),
        data_digest=stages.data_digest or stages.calib_digest,
        cpu=str(this_cpu()),
        stages=tuple(_stage(name, scored, *figures.get(name, of_source)) for name, scored in scores.items()),
        reused=tuple(stages.cache.reused),
        drift=drift,
        source=before.report if before else None,
        recalibrate=recalibration,
        finetune=made.training if made else training,
        absorb=floated.absorb,
        export=floated.export,
        quantize=quantized,
        eval=evaluation,
        compare=compared,
        quantized_compare=quantized_compared,
        pictures=Pictures(
            pictures.distributions(floating),
            pictures.thumbnails(job.data, flips) if job.data else {},
            final.inputs.classes or (),
            changed_samples(checks.expected, checks.shipped_outputs, checks.data, final.inputs.classes or ())
            if recipe.thumbnails and quantized
            else (),
        ),
    )
    return report, floating, final


def _stage(name: str, scored: Scored | None, size: int, latency: float | None) -> Stage:
    return Stage(
        name, scored.report.backend if scored else "", scored.evaluation.value if scored else None, size, latency
    )


def _provenance(recipe: Recipe, job: Job, stages: Stages) -> dict[str, Any]:
    path = job.model.path
    source = {"name": Path(recipe.config.model).name, "sha256": path and sha256(path)}
    if recipe.config.model.startswith("hf:") and path:  # the hub client keeps each revision in a folder of that name
        source |= {"name": recipe.config.model, "revision": (path if path.is_dir() else path.parent).name}
    return {
        "inputs": {
            "model": source,
            "config": sha256(recipe.config.file),
            "code": stages.code.digest(),
            "data": stages.data_digest,
            "calib": stages.calib_digest,
        },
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
    quantizing = f"{recipe.final_name}: target {options.target}, effort {options.effort}, on {calib}"
    steps = {
        "load": config.model,
        "recalibrate": f"on {calib}" if config.is_enabled("recalibrate") else "off",
        "absorb": "every BN layer that is safe to fold" if config.is_enabled("absorb") else "off",
        "export": recipe.float_name,
        "quantize": quantizing if config.is_enabled("quantize") else "off",
        **({"finetune": f"on {calib}"} if config.is_enabled("finetune") else {}),
        "evaluate": f"on {recipe.data}" if recipe.data else "off: there is no data",
        "compare": ", ".join(recipe.required_backends) or "torch and ONNX Runtime, on every device present",
        "cache": str(recipe.cache or "off"),
    }
    given = config.options("gates")
    gates = [f"{field.name} = {given[field.name]}" for field in fields(Gates) if field.name in given]
    return RunPlan(
        config=config.file,
        steps=steps,
        gates=("parity", "the floors", *gates),
        output=recipe.folder / recipe.final_name,
    )
