"""`modeltool run`: the whole job, from a config to a gated model."""

import json
import tempfile
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

from modeltool.checkpoint.assemble import TorchModel
from modeltool.commands.absorb import AbsorbReport, absorb
from modeltool.commands.compare import DEFAULT_SAMPLES, CompareReport, judge
from modeltool.commands.evaluate import EvalReport, eval_report
from modeltool.commands.export import ExportReport, save_export
from modeltool.commands.opening import Job, Model, open_job, runner_for
from modeltool.commands.paths import stem
from modeltool.commands.quantize_check import GraphReport, as_taken_by
from modeltool.commands.quantize_graph import integer_weights, quantize_onnx
from modeltool.commands.quantize_options import check_graph_options
from modeltool.commands.recalibrate import RecalibrateReport, recalibrate_job
from modeltool.commands.saving import save_model, size_of
from modeltool.commands.settings import GROUPS, Settings, parse_settings
from modeltool.core.devices import torch_device
from modeltool.core.errors import InputError
from modeltool.core.files import PathLike, check_output, sha256, write_text
from modeltool.core.messages import collect_warnings, logger
from modeltool.core.options import pick
from modeltool.core.report import Report
from modeltool.core.version import VERSION
from modeltool.exporter.export import export_model
from modeltool.measure.evaluate import evaluate
from modeltool.measure.paired import pair
from modeltool.onnxfile.read import OnnxModel, read_onnx
from modeltool.pipeline.config import Config, Gates, read_config
from modeltool.pipeline.gates import Verdict, check_gates
from modeltool.runners.deployed import runner_as_deployed

RUN_MANIFEST_VERSION = 1
DEFAULT_FOLDER = "modeltool-out"


@dataclass(frozen=True, kw_only=True)
class RunReport(Report):
    passed: bool
    folder: Path
    output: Path  # under the deployable name only if every gate passed
    gates: tuple[Verdict, ...]
    source: EvalReport | None
    recalibrate: RecalibrateReport | None
    absorb: AbsorbReport | None
    export: ExportReport | None
    quantize: GraphReport | None
    eval: EvalReport | None
    compare: CompareReport


def run(config: PathLike | None = None, *, output: PathLike | None = None, device: str | None = None) -> RunReport:
    """Load, recalibrate, absorb, export, quantize, evaluate, compare and gate, as the config says.

    `config` is a modeltool.toml, a pyproject.toml, or the folder of one; by default the current folder.
    """
    settings = read_config(config)
    own = settings.options("run")
    folder = Path(output or own.get("output") or settings.file.parent / DEFAULT_FOLDER)
    device = device or own.get("device", "cpu")
    torch_device(device)
    for ending in (".onnx", ".int8.onnx"):
        check_output(folder / f"{stem(settings.model)}{ending}", [settings.model])
    # Work beside the folder, so that a run that stops leaves nothing, and one that ends only has to rename.
    beside = next(parent for parent in folder.absolute().joinpath("_").parents if parent.exists())
    with collect_warnings() as warnings, tempfile.TemporaryDirectory(prefix=".modeltool-", dir=beside) as scratch:
        report = _run_stages(settings, Path(scratch), device)
        report = replace(_publish(report, folder), warnings=tuple(warnings))
    write_text(folder / "report.json", json.dumps(report.to_dict(), indent=2) + "\n")
    write_text(folder / "manifest.json", json.dumps(_manifest(settings, report), indent=2, default=str) + "\n")
    return report


def _settings(config: Config, *stages: str) -> Settings:
    options = config.options("model", "data", "eval", "export", *stages)
    return parse_settings({k: v for k, v in options.items() if k not in ("data", "calib")}, *GROUPS)


def _run_stages(config: Config, scratch: Path, device: str) -> RunReport:
    settings, sources = _settings(config, "quantize"), config.options("data")
    gates = pick(Gates, {"max_drop": settings.quantize.max_drop} | config.options("gates"))
    check_graph_options(settings.quantize, True)
    logger.info("Loading %s", config.model)
    job = open_job(config.model, settings, sources.get("data"), sources.get("calib"))
    samples = job.data or job.calib
    if samples is None or (config.is_enabled("quantize") and job.calib is None):
        raise InputError(f"'{config.file}' names no calibration data. Add calib = \"...\" under [data].")
    if isinstance(job.model, OnnxModel) and job.model.is_quantized:
        raise InputError(f"'{config.model}' is quantized already. Name the float model.")
    loaded = runner_for(job.model, device)
    before = evaluate(loaded, job.data, settings.score) if job.data else None

    model: Model = job.model
    recalibration = absorption = exporting = quantization = None
    if config.is_enabled("recalibrate"):
        logger.info("Recalibrating BN")
        model, recalibration = recalibrate_job(job, _settings(config, "recalibrate"), device)
    trained = model
    if config.is_enabled("absorb"):
        logger.info("Absorbing BN")
        model, absorption = absorb(model, _settings(config, "absorb").filter)
    result = scratch / f"{stem(config.model)}.onnx"
    if isinstance(model, TorchModel):
        exporting = save_export(export_model(model, settings.export), result)
    else:
        save_model(model, result)
    final = floating = read_onnx(result)
    if config.is_enabled("quantize"):
        logger.info("Quantizing")
        given = integer_weights(model) if isinstance(model, TorchModel) else {}
        result = result.with_suffix(".int8.onnx")
        quantization = quantize_onnx(Job(floating, None, job.calib), floating, given, settings, result, device)
        final = read_onnx(result)

    logger.info("Evaluating and comparing")
    shipped, evaluation = runner_as_deployed(final), None
    if job.data and before:
        after = evaluate(shipped, as_taken_by(job.data, final), settings.score)
        evaluation = eval_report(
            replace(final, label=result.name), shipped.backend, after, pair(before, after), gates.max_drop
        )
    few = samples.at_most(DEFAULT_SAMPLES)
    reference = runner_for(trained, device)
    reference.precision = "float32"  # integer weights are the same floats in the export
    same = ((batch.inputs, batch.inputs) for batch in few.batches())
    found = [judge((f"source ({reference.backend})", "float ONNX"), (reference, runner_for(floating, "cpu")), same)]
    if quantization:
        both = ((a.inputs, b.inputs) for a, b in zip(few.batches(), as_taken_by(few, final).batches(), strict=True))
        found.append(
            judge((f"source ({reference.backend})", "int8 ONNX"), (reference, shipped), both, None, gates.min_fidelity)
        )
    comparison = CompareReport(passed=all(one.passed for one in found), inputs=few.label, comparisons=tuple(found))
    verdicts = check_gates(gates, size_of(result), evaluation, quantization, comparison)
    return RunReport(
        passed=all(verdict.passed for verdict in verdicts),
        folder=scratch,
        output=result,
        gates=verdicts,
        source=eval_report(job.model, loaded.backend, before) if before else None,
        recalibrate=recalibration,
        absorb=absorption,
        export=exporting,
        quantize=quantization,
        eval=evaluation,
        compare=comparison,
    )


def _publish(report: RunReport, folder: Path) -> RunReport:
    """A model that failed is named *.rejected.onnx, and one from an earlier run steps aside as *.previous.onnx."""
    folder.mkdir(parents=True, exist_ok=True)
    deployable = folder / report.output.name
    rejected = deployable.with_suffix(".rejected.onnx")
    rejected.unlink(missing_ok=True)
    if not report.passed and deployable.exists():
        deployable.replace(deployable.with_suffix(".previous.onnx"))
    output = deployable if report.passed else rejected
    places = {path: output if path == report.output else folder / path.name for path in report.folder.iterdir()}
    for path in sorted(places, key=lambda path: path == report.output):
        path.replace(places[path])
    export = report.export and replace(report.export, output=places[report.export.output])
    quantization = report.quantize and replace(report.quantize, output=output)
    return replace(report, folder=folder, output=output, export=export, quantize=quantization)


def _manifest(config: Config, report: RunReport) -> dict[str, object]:
    libraries = ("torch", "onnx", "onnxruntime", "onnxruntime-gpu")
    versions = {name: found.version for name in libraries for found in metadata.distributions(name=name)}
    source = Path(config.model)
    return {
        "version": RUN_MANIFEST_VERSION,
        "passed": report.passed,
        "source": {"name": source.name, "sha256": sha256(source)} if source.exists() else {"name": config.model},
        "model": {"name": report.output.name, "sha256": sha256(report.output)},
        "versions": {"modeltool": VERSION, **versions},
        "settings": config.sections,
    }
