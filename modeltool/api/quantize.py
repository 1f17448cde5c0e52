"""`modeltool quantize`: to an integer checkpoint, or with calibration data to QDQ ONNX."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Unpack, overload

from modeltool.api.generative import drive_generative, folder_report
from modeltool.core.devices import torch_device
from modeltool.core.errors import InputError
from modeltool.core.files import PathLike, check_output
from modeltool.core.model import narrowed
from modeltool.core.report import with_warnings
from modeltool.core.targets import USUAL_TARGET
from modeltool.driver.drive import Command, Outcome, drive, start
from modeltool.driver.publish import companion, marked, output_folder, output_path, require_output
from modeltool.load.checkpoint.assemble import TorchModel, Weights
from modeltool.load.checkpoint.open import labelled_module
from modeltool.load.generative import GENAI_CONFIG, becomes_folder, is_genai
from modeltool.load.paths import format_of, is_file, is_named, is_onnx, stem
from modeltool.options.groups import Filter, QuantizeOptions
from modeltool.options.keywords import QuantizeKeywords
from modeltool.options.settings import Settings, parse_settings
from modeltool.options.sources import DataSource, ModelSource
from modeltool.quantization.options import (
    check_graph_options,
    ending,
    precision_tag,
    with_plan_settings,
    with_target_of,
)
from modeltool.stages.artifact import Artifact, Stage
from modeltool.stages.end_to_end import end_to_end
from modeltool.stages.export import export, require_float
from modeltool.stages.fold import fold
from modeltool.stages.hub import FLOAT_FILE, QUANTIZED_FILE, as_hub_folder, hub_source
from modeltool.stages.litert import write_litert
from modeltool.stages.package import package
from modeltool.stages.quantize_checkpoint import WeightsReport, check_checkpoint_options, quantize_weights
from modeltool.stages.quantize_generative import FolderReport
from modeltool.stages.quantize_onnx import quantize as quantize_stage
from modeltool.stages.source.job import open_job
from modeltool.stages.source.structure import open_structure
from modeltool.stages.verify_quantized import (
    TIMING_SECONDS,
    GraphReport,
    find_clipping,
    measure_speed,
    verify_quantized,
)
from modeltool.verify.judging.limits import limits_of

_MOST_BYTES_TO_RUN = 2**29  # without data, a larger checkpoint is judged by its weights, which takes little memory


@overload
def quantize(
    model: ModelSource,
    calib: DataSource,
    *,
    format: Literal["genai"],
    data: DataSource | None = None,
    output: PathLike | None = None,
    device: str | None = None,
    **options: Unpack[QuantizeKeywords],
) -> FolderReport: ...
@overload
def quantize(
    model: ModelSource,
    calib: DataSource | None = None,
    *,
    format: Literal["pth"],
    data: DataSource | None = None,
    output: PathLike | None = None,
    device: str | None = None,
    **options: Unpack[QuantizeKeywords],
) -> WeightsReport: ...
@overload
def quantize(
    model: ModelSource,
    calib: DataSource | None = None,
    *,
    format: Literal["onnx", "hub"],
    data: DataSource | None = None,
    output: PathLike | None = None,
    device: str | None = None,
    **options: Unpack[QuantizeKeywords],
) -> GraphReport: ...
@overload
def quantize(
    model: ModelSource,
    calib: DataSource,
    *,
    format: None = None,
    data: DataSource | None = None,
    output: PathLike | None = None,
    device: str | None = None,
    **options: Unpack[QuantizeKeywords],
) -> GraphReport: ...
@overload
def quantize(
    model: ModelSource,
    calib: DataSource | None = None,
    *,
    format: str | None = None,
    data: DataSource | None = None,
    output: PathLike | None = None,
    device: str | None = None,
    **options: Unpack[QuantizeKeywords],
) -> WeightsReport | GraphReport | FolderReport: ...
@with_warnings
def quantize(
    model: ModelSource,
    calib: DataSource | None = None,
    *,
    format: str | None = None,
    data: DataSource | None = None,
    output: PathLike | None = None,
    device: str | None = None,
    **options: Unpack[QuantizeKeywords],
) -> WeightsReport | GraphReport | FolderReport:
    """Quantize a model's weights, and with `calib` its activations too.

    Without `calib`, the result is an integer checkpoint, which needs no data and no architecture. With it, the
    result is an ONNX model that runs on integer kernels. It is judged on `data`, if that is given. A result
    that misses a floor or a budget is named STEM.rejected.SUFFIX, and the report's `passed` is False.

    A transformers model that generates text becomes a folder for onnxruntime-genai, unless `output` ends in .onnx.
    Its `device` is by default a GPU, where there is one; that of any other model is the CPU.
    """
    settings = parse_settings(
        with_plan_settings(with_target_of(output, {**options, "format": format})), QuantizeKeywords
    )
    chosen = settings.quantize
    torch_device(device or "cpu")
    has_calib = calib is not None or bool(settings.data.holdout or settings.data.calib_split)
    if is_genai(model):
        raise InputError(f"'{model}' is a folder for onnxruntime-genai already. Quantize its transformers model.")
    if becomes_folder(model, chosen.format or format_of(output) or (None if has_calib or output else "pth")):
        if settings.export.end_to_end:
            raise InputError("--end-to-end is for models that take a picture, and this one generates text.")
        path: Path | None = output_folder(output or _folder_beside(model, chosen), [GENAI_CONFIG, "tokenizer.json"])
        with drive_generative(
            model, calib, data, settings, require_output(path), limits_of(settings), device
        ) as outcome:
            report = folder_report(outcome)
            return outcome.with_speed(report.speed).publish(report)
    device = device or "cpu"
    needs_graph = chosen.weights_only or chosen.dynamic or chosen.plan or chosen.target != USUAL_TARGET
    needs_graph = needs_graph or settings.export.end_to_end
    kind = chosen.format or format_of(output) or ("onnx" if has_calib or needs_graph or is_onnx(model) else "pth")
    if chosen.max_drop is not None and data is None and not has_calib:
        raise InputError("--max-drop needs data to measure the drop on. Pass --calib or --data.")
    inputs = [model, calib, data, chosen.plan]
    if kind in ("pth", "hub") and chosen.deployment.model_format == "tflite":
        raise InputError(f"--target {chosen.target} writes a LiteRT file. Leave out --format, and end -o in .tflite.")
    if kind == "hub":
        path = output_folder(output or _folder_beside(model, chosen), ["config.json", FLOAT_FILE, QUANTIZED_FILE])
    else:
        path = output_path(model, output, f".{precision_tag(chosen)}.pth" if kind == "pth" else ending(chosen), inputs)
    if kind == "pth":
        return _to_checkpoint(model, data, settings, path, device)
    path = claim_graph_outputs(chosen, has_calib, path)
    stages, job = graph_stages(settings, device), open_job(model, settings, data, calib)
    require_float(job.model)
    if kind == "hub":
        stages = as_hub_folder(stages, hub_source(job.model, settings))
    with drive(start(job, stages), Command(stages, settings, path, limits_of(settings), device)) as outcome:
        return publish_graph(outcome, chosen, device)


def _folder_beside(model: Any, chosen: QuantizeOptions) -> Path:
    return (Path(model).expanduser().parent if is_file(model) else Path()) / f"{stem(model)}.{precision_tag(chosen)}"


def _to_checkpoint(
    source: ModelSource, data: DataSource | None, settings: Settings, path: Path | None, device: str
) -> WeightsReport:
    if is_onnx(source):
        raise InputError(f"'{source}' is an ONNX file, so the result must be one too. Leave out --format pth.")
    if settings.export.end_to_end:
        raise InputError("--end-to-end gives an ONNX file. Leave out --format pth, and pass --calib.")
    check_checkpoint_options(settings.quantize, data is not None)
    structure = open_structure(source, settings)
    is_runnable = structure.is_certain and structure.checkpoint.nbytes < _MOST_BYTES_TO_RUN
    job = open_job(source, settings, data) if is_runnable or data is not None or not is_named(source) else None
    original = job.model if job else Weights(structure.checkpoint)
    limits = limits_of(settings).without_speed()
    command = Command([quantize_weights(structure, settings, device)], settings, path, limits, device)
    with drive(Artifact(original, original, data=job.data if job else None), command) as outcome:
        report = replace(
            outcome.report("quantize"), **outcome.judgement.figures(), evaluation=outcome.judgement.evaluation
        )
        report = replace(report, model=job and labelled_module(narrowed(outcome.artifact.model, TorchModel)))
        return outcome.publish(replace(report, size_bytes=outcome.size_bytes()) if path else report)


def graph_stages(settings: Settings, device: str, *training: Stage) -> list[Stage]:
    return [
        fold(Filter()),
        export(settings.export),
        quantize_stage(settings, device, bool(training)),
        *training,
        package(settings),
        *[write_litert()] * (settings.quantize.deployment.model_format == "tflite"),
        *end_to_end(settings),
    ]


def claim_graph_outputs(chosen: QuantizeOptions, has_calib: bool, output: Path | None) -> Path:
    """Check the options and every file that may be written, before any work."""
    check_graph_options(chosen, has_calib)
    path = require_output(output)
    if chosen.save_plan:
        check_output(Path(chosen.save_plan))
    elif chosen.searches:
        companion(path, ".plan.json")
        companion(path, ".rejected.plan.json")
    return path


def graph_report(outcome: Outcome, device: str, seconds: float = TIMING_SECONDS) -> GraphReport:
    """What the quantizer did, the verdict's figures, and the kernels and the speed of the file."""
    artifact, judgement, floating = outcome.artifact, outcome.judgement, outcome.steps["export"].model
    runner, expected, found, written = judgement.runner, judgement.expected, judgement.comparison, artifact.model
    assert runner and expected and found
    made = replace(outcome.report("quantize"), training=outcome.report("train"))
    return replace(
        verify_quantized(written, floating, made, artifact.samples, runner, expected, found),
        judged_on=judgement.judged_on,
        size_bytes=outcome.size_bytes(),
        evaluation=judgement.evaluation,
        clipped=find_clipping(outcome.steps["package"].model, artifact.data, artifact.samples),
        speed=measure_speed(floating, written, expected.smallest_batch(floating), device, seconds),
    )


def publish_graph(outcome: Outcome, chosen: QuantizeOptions, device: str) -> GraphReport:
    report = graph_report(outcome, device)
    outcome = outcome.with_speed(report.speed, report.integer_share)
    plan, name = outcome.artifact.plan, outcome.name()
    if plan and name and (chosen.save_plan or chosen.searches or report.repairs):
        path = Path(chosen.save_plan) if chosen.save_plan else marked(name.with_suffix(".json"), "plan")
        report = replace(report, plan=outcome.draft.add_text(path, plan))
    return outcome.publish(report)
