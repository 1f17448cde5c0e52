"""`modeltool analyze`."""

from dataclasses import dataclass
from typing import Unpack

from modeltool.backends.deployed import runner_as_deployed
from modeltool.core.devices import torch_device
from modeltool.core.errors import InputError
from modeltool.core.report import Report, with_warnings
from modeltool.driver.drive import run_stages
from modeltool.formats.base import Basis
from modeltool.formats.table import (
    PLAIN,
    request_for,
)
from modeltool.load.data.roles import split_by_role
from modeltool.options.keywords import QuantizeKeywords
from modeltool.options.settings import parse_settings
from modeltool.options.sources import DataSource, ModelSource
from modeltool.quantization.engine import QuantizeRequest, calibrated_for, samples_for
from modeltool.quantization.search.sensitivity import measure_sensitivity
from modeltool.quantization.simplification.branches import with_taken_branches
from modeltool.stages.artifact import Artifact
from modeltool.stages.examine.analysis import LayerError, layer_errors
from modeltool.stages.export import require_float
from modeltool.stages.inspect_calibration import inspect_calibration, with_output_spec
from modeltool.stages.pipeline import Pipeline, quantized_format
from modeltool.stages.reference_outputs import reference_outputs
from modeltool.stages.source.job import open_job
from modeltool.verify.difference import decibels, worst_fidelity
from modeltool.verify.judging.limits import Limits
from modeltool.verify.judging.reference import Figures


@dataclass(frozen=True, kw_only=True)
class AnalyzeReport(Figures, Report):
    """How much of the quantization noise each layer causes."""

    source: str
    preprocessing: str
    fidelity_db: float  # measured, with everything rounded
    predicted_db: float  # from the sum of the parts
    weights_db: float
    activations_db: float
    layers: tuple[LayerError, ...]  # the worst first


@with_warnings
def analyze(
    model: ModelSource,
    calib: DataSource | None = None,
    *,
    data: DataSource | None = None,
    device: str = "cpu",
    **options: Unpack[QuantizeKeywords],
) -> AnalyzeReport:
    """Rank the layers by the output error that quantizing each causes. It takes the options of `quantize`.

    `data` only serves as the source of `holdout` or `calib_split`.
    """
    settings = parse_settings(options, QuantizeKeywords)
    if calib is None and not (settings.data.holdout or settings.data.calib_split):
        raise InputError("There is no data to analyze on. Pass --calib; it needs no labels.")
    if not settings.quantize.deployment.is_integer:
        raise InputError("analyze is for integer targets. quantize --target fp16 names the layers that would overflow.")
    kind = quantized_format(request_for(model, settings, calib=calib), [Basis.GRAPH])
    place = torch_device(device)
    job = open_job(model, settings, data if calib is None else None, calib, into=kind, scores=False)
    assert job.calib is not None
    require_float(job.model)
    source = run_stages(
        Artifact(job.model, job.model), Pipeline(settings, PLAIN[Basis.GRAPH], quantizes=False).stages(job)
    )[0]
    graph = source.graph
    samples = samples_for(split_by_role(job.calib, None, can_spare=True), settings.quantize)
    meaning = inspect_calibration(graph, samples.calibrate, settings.score, None)
    expected = reference_outputs(job.model, samples.judge, with_output_spec(graph, meaning), settings, samples.judge)
    request = QuantizeRequest(settings.quantize, settings.filter, source.stored_integers, place)
    calibrated, _ = calibrated_for(with_taken_branches(graph, samples.calibrate.first().inputs), samples, request)
    sensitivity = measure_sensitivity(calibrated, samples.judge, meaning)
    runner = runner_as_deployed(calibrated.build(calibrated.plan), settings.quantize.deployment)
    found = expected.compare(runner, job.model.label, Limits())
    weights = sum(noise[0] for noise in sensitivity.weights.values())
    activations = sum(noise[0] for noise in (*sensitivity.tensors.values(), *sensitivity.rows.values()))
    return AnalyzeReport(
        source=job.model.label,
        preprocessing=job.calib.preprocessing(),
        fidelity_db=worst_fidelity(found.outputs),
        predicted_db=decibels(1, weights + activations),
        weights_db=decibels(1, weights),
        activations_db=decibels(1, activations),
        layers=tuple(sorted(layer_errors(calibrated, sensitivity), key=lambda row: -row.share)),
        **found.figures(),
    )
