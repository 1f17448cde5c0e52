"""`modeltool quantize`."""

from typing import Literal, Unpack, overload

from modeltool.api.results import claim_plan, decoder_report, publish_graph, weights_report
from modeltool.core.devices import torch_device
from modeltool.core.errors import InputError
from modeltool.core.files import PathLike
from modeltool.core.report import with_warnings
from modeltool.driver.drive import Command, drive, start
from modeltool.driver.publish import claim_output, require_output
from modeltool.formats.base import Basis
from modeltool.formats.table import (
    request_for,
    require_changeable,
    with_target_of,
)
from modeltool.options.keywords import QuantizeKeywords
from modeltool.options.settings import parse_settings
from modeltool.options.sources import DataSource, ModelSource
from modeltool.quantization.options import precision_tag, with_plan_settings
from modeltool.stages.pipeline import Pipeline, quantized_format
from modeltool.stages.quantize_checkpoint import WeightsReport
from modeltool.stages.quantize_generative import FolderReport
from modeltool.stages.source.generative import best_device
from modeltool.stages.verify_quantized import (
    GraphReport,
)
from modeltool.verify.judging.limits import limits_of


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
    given = with_plan_settings(with_target_of(output, {**options, "format": format}))
    settings = parse_settings(given, QuantizeKeywords)
    chosen, request = settings.quantize, request_for(model, settings, output, calib, data)
    torch_device(device or "cpu")
    require_changeable(model)
    kind = quantized_format(request)
    if chosen.max_drop is not None and not (request.has_data or request.has_calib):
        raise InputError("--max-drop needs data to measure the drop on. Pass --calib or --data.")
    path = claim_output(kind, model, output, f".{precision_tag(chosen)}{kind.suffix}", [calib, data, chosen.plan])
    if kind.basis is Basis.GRAPH:
        claim_plan(chosen, require_output(path))
    device = best_device(device) if kind.generates else device or "cpu"
    pipeline = Pipeline(settings, kind, device)
    job = pipeline.open(model, data, calib)
    stages = pipeline.stages(job)
    limits = limits_of(settings).without_speed() if kind.basis is Basis.MODULE else limits_of(settings)
    with drive(start(job, stages), Command(stages, settings, kind, path, limits, device)) as outcome:
        if kind.basis is Basis.MODULE:
            return outcome.publish(weights_report(outcome))
        if kind.basis is Basis.GRAPH:
            return publish_graph(outcome, chosen, device)
        report = decoder_report(outcome)
        return outcome.with_speed(report.speed).publish(report)
