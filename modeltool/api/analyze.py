"""`modeltool analyze`."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Unpack

import numpy as np
import onnx_ir as ir

from modeltool.backends.deployed import runner_as_deployed
from modeltool.core.devices import torch_device
from modeltool.core.errors import InputError
from modeltool.core.model import narrowed
from modeltool.core.report import Report, with_warnings
from modeltool.driver.drive import run_stages
from modeltool.load.data.roles import split_by_role
from modeltool.load.onnxfile.graph import is_constant
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.options.groups import Filter
from modeltool.options.keywords import QuantizeKeywords
from modeltool.options.settings import parse_settings
from modeltool.options.sources import DataSource, ModelSource
from modeltool.quantization.calibrated import Calibrated
from modeltool.quantization.engine import QuantizeRequest, calibrated_for, samples_for
from modeltool.quantization.layers import Layer
from modeltool.quantization.options import check_graph_options
from modeltool.quantization.plan import FLOAT
from modeltool.quantization.qdq.placement import Placement
from modeltool.quantization.search.sensitivity import Sensitivity, measure_sensitivity
from modeltool.quantization.simplification.branches import with_taken_branches
from modeltool.stages.artifact import Artifact
from modeltool.stages.export import export, require_float
from modeltool.stages.fold import fold
from modeltool.stages.inspect_calibration import inspect_calibration, with_output_spec
from modeltool.stages.reference_outputs import reference_outputs
from modeltool.stages.source.job import open_job
from modeltool.verify.difference import decibels, worst_fidelity
from modeltool.verify.judging.limits import Limits
from modeltool.verify.judging.reference import Figures


@dataclass(frozen=True)
class LayerError:
    name: str
    operator: str
    precision: str
    share: float  # percent of the noise in the worst part of the outputs
    weights_db: float  # the fidelity if only these weights were rounded
    activations_db: float | None  # the same for the tensors that belong to the layer
    gain_db: float  # of the worst part, estimated, from leaving the layer in float
    weight_outliers: float  # the largest weight of a channel over its RMS, at worst
    activation_range: tuple[float, float] | None  # of the noisiest of its tensors
    activation_outliers: float | None  # that tensor's largest magnitude over its 99.9th percentile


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
    check_graph_options(settings.quantize, True)
    place = torch_device(device)
    job = open_job(model, settings, data if calib is None else None, calib)
    assert job.calib is not None
    require_float(job.model)
    source = run_stages(Artifact(job.model, job.model), [fold(Filter()), export(settings.export)])[0]
    graph = narrowed(source.model, OnnxModel)
    samples = samples_for(split_by_role(job.calib, None), settings.quantize)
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
        layers=tuple(sorted(_rows(calibrated, sensitivity), key=lambda row: -row.share)),
        **found.figures(),
    )


def _rows(calibrated: Calibrated, sensitivity: Sensitivity) -> list[LayerError]:
    plan, placement = calibrated.plan, calibrated.place(calibrated.plan)
    total = sensitivity.by_part(plan, placement)
    worst = int(total.argmax())
    weights = defaultdict[str, np.ndarray](lambda: sensitivity.nothing)
    tensors: dict[str, list[tuple[np.ndarray, ir.Value]]] = {}
    for (node, _), noise in sensitivity.weights.items():
        weights[Layer(node).name] = weights[Layer(node).name] + noise
    for value, noise in (*sensitivity.tensors.items(), *sensitivity.rows.items()):
        tensors.setdefault(_owner(value, placement), []).append((noise, value))
    rows = []
    for name, layer in {layer.name: layer for layer in placement.layers}.items():
        own, without = tensors.get(name, []), plan.changed({name: FLOAT})
        of_tensors = sum((noise for noise, _ in own), sensitivity.nothing)
        histogram = (
            calibrated.statistics.histograms[max(own, key=lambda pair: pair[0][worst])[1].name or ""] if own else None
        )
        matrix = layer.matrix().flatten(0, 1)
        ratios = matrix.abs().amax(1) / matrix.square().mean(1).sqrt()
        rows.append(
            LayerError(
                name=name,
                operator=layer.node.op_type,
                precision=str(plan.layers[name]),
                share=float(100 * (weights[name] + of_tensors)[worst] / total[worst]) if total[worst] else 0.0,
                weights_db=decibels(1, weights[name][0]),
                activations_db=decibels(1, of_tensors[0]) if own else None,
                gain_db=decibels(total[worst], sensitivity.by_part(without, calibrated.place(without)).max()),
                weight_outliers=float(np.nan_to_num(ratios.numpy()).max()),
                activation_range=(histogram.low, histogram.high) if histogram else None,
                activation_outliers=histogram.outlier_ratio() if histogram else None,
            )
        )
    return rows


def _owner(value: ir.Value, placement: Placement) -> str:
    """The layer that a tensor's noise is charged to: the integer layer that makes it, or else its next reader."""
    layers = {layer.node: layer.name for layer in placement.layers}
    maker = value.producer()
    while (
        maker is not None
        and maker not in layers
        and sum(not is_constant(value) for value in maker.inputs if value) == 1
    ):
        maker = next(value for value in maker.inputs if value and not is_constant(value)).producer()
    if maker in layers and value in placement.made_by_integers:
        return layers[maker]
    reached = [value]
    for tensor in reached:
        for use in tensor.uses():
            if use.node in layers:
                return layers[use.node]
            reached += [output for output in use.node.outputs if output not in reached]
    return placement.layers[-1].name
