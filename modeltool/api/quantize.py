"""`modeltool quantize`: to an integer checkpoint, or with calibration data to QDQ ONNX."""

from dataclasses import replace
from pathlib import Path
from typing import Literal, Unpack, overload

from modeltool.backends.deployed import runner_as_deployed
from modeltool.core.devices import torch_device
from modeltool.core.errors import InputError, VerificationError
from modeltool.core.files import PathLike, beside, check_output, write_text
from modeltool.core.report import with_warnings
from modeltool.core.targets import USUAL_TARGET
from modeltool.load.checkpoint.assemble import save
from modeltool.load.paths import format_of, is_onnx, output_path, require_output
from modeltool.options.groups import Filter, QuantizeOptions
from modeltool.options.keywords import QuantizeKeywords
from modeltool.options.settings import Settings, parse_settings
from modeltool.options.sources import DataSource, ModelSource
from modeltool.quantization.engine import samples_for
from modeltool.quantization.options import check_graph_options, precision_tag, with_plan_settings
from modeltool.stages.budgets import budgets_and_floors, limits_of
from modeltool.stages.export import to_float_graph
from modeltool.stages.quantize_checkpoint import WeightsReport, quantize_checkpoint
from modeltool.stages.quantize_onnx import quantize_onnx
from modeltool.stages.reference_outputs import reference_outputs
from modeltool.stages.score import score_against
from modeltool.stages.source.job import Job, open_job
from modeltool.stages.source.saving import as_written, size_of
from modeltool.stages.verify_quantized import GraphReport, find_clipping, measure_speed, verify_quantized
from modeltool.training.loop import TrainingContext
from modeltool.verify.difference import describe_worst


@overload
def quantize(
    model: ModelSource,
    calib: DataSource | None = None,
    *,
    format: Literal["pth"],
    data: DataSource | None = None,
    output: PathLike | None = None,
    device: str = "cpu",
    **options: Unpack[QuantizeKeywords],
) -> WeightsReport: ...
@overload
def quantize(
    model: ModelSource,
    calib: DataSource | None = None,
    *,
    format: Literal["onnx"],
    data: DataSource | None = None,
    output: PathLike | None = None,
    device: str = "cpu",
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
    device: str = "cpu",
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
    device: str = "cpu",
    **options: Unpack[QuantizeKeywords],
) -> WeightsReport | GraphReport: ...
@with_warnings
def quantize(
    model: ModelSource,
    calib: DataSource | None = None,
    *,
    format: str | None = None,
    data: DataSource | None = None,
    output: PathLike | None = None,
    device: str = "cpu",
    **options: Unpack[QuantizeKeywords],
) -> WeightsReport | GraphReport:
    """Quantize a model's weights, and with `calib` its activations too.

    Without `calib`, the result is an integer checkpoint, which needs no data and no architecture. With it, the
    result is an ONNX model that runs on integer kernels. With `data`, the result is scored against the source.
    A result that misses a budget never gets the output's name, and the report's `passed` is False.
    """
    settings = parse_settings(with_plan_settings({**options, "format": format}), QuantizeKeywords)
    chosen = settings.quantize
    torch_device(device)
    has_calib = calib is not None or bool(settings.data.holdout or settings.data.calib_split)
    needs_graph = chosen.weights_only or chosen.dynamic or chosen.plan or chosen.target != USUAL_TARGET
    kind = chosen.format or format_of(output) or ("onnx" if has_calib or needs_graph or is_onnx(model) else "pth")
    if chosen.max_drop is not None and data is None:
        raise InputError("--max-drop needs labelled data to measure the drop on. Pass --data.")
    inputs = [model, calib, data, chosen.plan]
    path = output_path(model, output, f".{precision_tag(chosen)}.{kind}", inputs)
    if kind == "pth":
        if is_onnx(model):
            raise InputError(f"'{model}' is an ONNX file, so the result must be one too. Leave out --format pth.")
        if not chosen.deployment.is_integer:
            raise InputError("--target fp16 gives an ONNX file. Leave out --format pth.")
        checkpoint, report = quantize_checkpoint(model, data, settings, device)
        if path is None or not report.passed:
            return report
        save(checkpoint, path)
        return replace(report, output=path, size_bytes=size_of(path))
    path = checked_for_onnx(chosen, has_calib, path)
    return to_onnx(open_job(model, settings, data, calib), settings, path, device)


def checked_for_onnx(chosen: QuantizeOptions, has_calib: bool, output: Path | None) -> Path:
    """Check the options and every file that may be written, before any work."""
    check_graph_options(chosen, has_calib)
    path = require_output(output)
    for output_name in (path, check_output(beside(path, ".rejected.onnx"))):
        if chosen.searches and not chosen.save_plan:
            check_output(beside(output_name, ".plan.json"))
    if chosen.save_plan:
        check_output(Path(chosen.save_plan))
    return path


def to_onnx(job: Job, settings: Settings, path: Path, device: str, room: TrainingContext | None = None) -> GraphReport:
    """Quantize, train if there is a `room`, judge, and save."""
    options = settings.quantize
    source, _ = to_float_graph(job.model, Filter(), settings.export)
    samples = samples_for(job.calib, options) if job.calib else None
    result, made, plan = quantize_onnx(source, samples, settings, device, job.data, room)
    with as_written(result, path) as written:
        runner = runner_as_deployed(written, device=device)
        expected = reference_outputs(
            job.model, samples.held if samples else None, written, settings, job.data or job.calib
        )
        found = expected.judge(runner, written.label, limits_of(options))
        if any(output.fault for output in found.outputs):
            cause = describe_worst(found.outputs)
            raise VerificationError(f"The quantized model is broken: {cause}. Check the calibration data.")
        evaluation = score_against(job, written, runner, settings, device)
        report = verify_quantized(written, source.model, made, samples, runner, expected, found)
        budgets = budgets_and_floors(options, found, evaluation, report.size_bytes)
        report = replace(
            report, budgets=budgets, passed=all(budget.passed for budget in budgets), evaluation=evaluation
        )
        report = replace(report, clipped=find_clipping(written, job.data, samples))
        inputs = expected.smallest_batch(source.model)
        del runner, expected  # they hold much memory, and timing opens two more sessions
        speed = measure_speed(source.model, written, inputs, device)
    output = path if report.passed else beside(path, ".rejected.onnx")
    if room and not room.ranks.writes:
        return replace(report, output=output, speed=speed)
    result.save(output)
    plan_file = None
    if plan and (options.save_plan or options.searches):
        write_text(plan_file := Path(options.save_plan or beside(output, ".plan.json")), plan)
    return replace(report, output=output, plan=plan_file, speed=speed)
