"""`modeltool run`: the whole job, from a config to a gated model."""

import contextlib
from collections.abc import Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Literal, Unpack, overload

from modeltool.api.run import baseline as baselines
from modeltool.api.run.files import publish_run
from modeltool.api.run.gates import check_gates
from modeltool.api.run.report import run_report
from modeltool.backends.table import require
from modeltool.core.cpu import this_cpu
from modeltool.core.devices import torch_device
from modeltool.core.errors import ModeltoolError
from modeltool.core.files import PathLike, sha256
from modeltool.core.messages import logger, warnings_worded_by
from modeltool.core.model import Model
from modeltool.core.report import as_command
from modeltool.driver import keys
from modeltool.driver.advice import in_config_words
from modeltool.driver.cache import StageCache
from modeltool.driver.config import Config, Gates, read_config
from modeltool.driver.drive import Command, Outcome, drive, start
from modeltool.driver.recipe import Recipe, folder_of, read_recipe
from modeltool.driver.run_folder import RunFolder, occupied
from modeltool.load.data.dataset import Data
from modeltool.load.data.source import Source
from modeltool.options.keywords import RunKeywords
from modeltool.options.settings import parse_settings
from modeltool.reports.run_report import RunPlan, RunReport
from modeltool.reports.unfinished import unfinished_reports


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
            with _speaking_of_keys(read_config(config)) as read:
                return _plan(read_recipe(read, folder.path, cache, end_to_end=end_to_end, **options))
        with occupied(folder, unfinished_reports), _speaking_of_keys(read_config(config)) as read:
            return _run(read_recipe(read, folder.path, cache, end_to_end=end_to_end, **options), folder, warnings)


@contextlib.contextmanager
def _speaking_of_keys(config: Config) -> Iterator[Config]:
    """Have warnings and errors name the config's keys, where they would name flags."""
    try:
        with warnings_worded_by(lambda text: in_config_words(text, config)):
            yield config
    except ModeltoolError as error:
        error.args = tuple(in_config_words(str(line), config) for line in error.args)
        raise


def _with_keys(report: RunReport, config: Config) -> RunReport:
    """The same for the advice in a report."""

    def reworded(text: str | None) -> str | None:
        return text and in_config_words(text, config)

    gates = tuple(replace(gate, note=reworded(gate.note), advice=reworded(gate.advice)) for gate in report.gates)
    report = replace(report, gates=gates, doubt=reworded(report.doubt))
    if report.quantize is None:
        return report
    layers = [replace(layer, reason=in_config_words(layer.reason, config)) for layer in report.quantize.float_layers]
    made_for = in_config_words(report.quantize.made_for, config)
    return replace(report, quantize=replace(report.quantize, float_layers=tuple(layers), made_for=made_for))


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
        report = replace(report, gates=gates, passed=passed, doubt=doubt, warnings=tuple(warnings))
        return _with_keys(report, recipe.config)

    pipeline = recipe.pipeline()
    job = pipeline.open(recipe.config.model, recipe.data, recipe.calib)
    stages = pipeline.stages(job)
    if job.data and _has_a_metric_for_each_class(job.data):
        settings = replace(settings, score=replace(settings.score, per_class=True))
        recipe = replace(recipe, settings=settings)
    near = recipe.config.file.parent.resolve()
    code = keys.user_code(job.model, settings, (recipe.data, recipe.calib), near)
    cache = StageCache(recipe.cache, job, settings, code, near, device)
    command = Command(
        stages, settings, recipe.format, recipe.final_name, recipe.limits(), device, cache=cache, always_runs=True
    )
    with drive(start(job, stages), command) as outcome:
        logger.info("Comparing and timing")
        report, scores = run_report(recipe, job, outcome, cache)
        if shipped and baseline is None:
            final = outcome.artifact.model
            baseline = baselines.measured_baseline(shipped, scores.get("result"), final, settings, report.data_digest)
        report = gated(baselines.with_retrain(report, baseline, scores), outcome)
        facts = _provenance(recipe, job.model, code=code.digest(), data=cache.data_digest, calib=cache.calib_digest)
        report = publish_run(report, outcome, recipe, folder, facts)
    for state_file in filter(None, (recipe.pruning_state_file, recipe.state_file)):
        state_file.unlink(missing_ok=True)
    return report


def _has_a_metric_for_each_class(data: Data) -> bool:
    """Boxes and masks have no hit for each sample, so a later run can only compare their classes' metrics."""
    source = data.source
    return isinstance(source, Source) and not source.has_pictures and (source.coco or source.target) is not None


def _provenance(recipe: Recipe, model: Model, **digests: str | None) -> dict[str, Any]:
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
        **({"prune": f"on {calib}"} if config.is_enabled("prune") else {}),
        "quantize": quantizing if config.is_enabled("quantize") else "off",
        **({"finetune": f"on {calib}"} if config.is_enabled("finetune") else {}),
        "evaluate": f"on {recipe.data}" if recipe.data else "off: there is no data",
        "compare": ", ".join(recipe.required_backends) or "the usual backends, on every device present",
        "cache": str(recipe.cache or "off"),
    }
    if recipe.format.generates:
        steps = {name: steps[name] for name in ("load", "quantize", "evaluate")} | {
            "compare": "with the original, token by token"
        }
    given = config.options("gates")
    gates = [f"{field.name} = {given[field.name]}" for field in fields(Gates) if field.name in given]
    return RunPlan(
        config=config.file,
        steps=steps,
        gates=("parity", "the floors", *gates),
        output=recipe.final_name,
    )
