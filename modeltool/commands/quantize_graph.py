"""Making a QDQ ONNX model, and measuring the written file in the real runtime."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from modeltool.checkpoint.assemble import TorchModel
from modeltool.checkpoint.packed import Packed
from modeltool.commands.absorb import absorb
from modeltool.commands.evaluate import EvalReport, eval_report
from modeltool.commands.opening import Job
from modeltool.commands.saving import size_of
from modeltool.commands.settings import Settings
from modeltool.core.cpu import this_cpu
from modeltool.core.devices import torch_device
from modeltool.core.errors import InputError, VerificationError
from modeltool.core.files import staged
from modeltool.core.messages import warn
from modeltool.core.options import Filter, QuantizeOptions
from modeltool.core.report import Report
from modeltool.data.dataset import Data
from modeltool.exporter.export import export_model
from modeltool.measure.difference import Difference, describe_worst, differences, worst_fidelity
from modeltool.measure.evaluate import evaluate
from modeltool.measure.paired import pair
from modeltool.measure.timing import SpeedUp, interleaved, speed_up
from modeltool.onnxfile.read import OnnxModel, read_onnx
from modeltool.onnxfile.write import weight_bytes, write_onnx
from modeltool.quantization.static import FloatLayer, quantize_graph
from modeltool.quantization.uint8_input import require_image_input, with_uint8_input
from modeltool.runners.onnx_runner import OnnxRunner, kernels, needs_emulation

_HELD_BACK_SHARE, _MOST_HELD_BACK, _FEWEST_TO_SPLIT = 0.08, 32, 4
_POOR_FIDELITY_DB = 12
_TIMING_SECONDS = 0.5
_INTEGER_KERNELS = ("QLinearConv", "QGemm", "QLinearMatMul", "MatMulIntegerToFloat")


@dataclass(frozen=True, kw_only=True)
class GraphReport(Report):
    output: Path | None
    format: str = "onnx"
    passed: bool
    bits: int
    effort: str
    target: str
    preprocessing: str
    calibration_samples: int | None
    held_back_samples: int
    fidelity_db: float  # of the worst output
    outputs: tuple[Difference, ...]
    source_bytes: int
    size_bytes: int
    speed: SpeedUp
    cpu: str
    kernels: dict[str, int]
    integer_layers: tuple[str, ...]
    float_layers: tuple[FloatLayer, ...]
    evaluation: EvalReport | None


class _Rejected(Exception):
    """Leaves the staging block without giving the file its name."""


def check_graph_options(options: QuantizeOptions) -> None:
    if options.bits != 8:
        raise InputError(
            f"Calibration takes --bits 8. For {options.bits}-bit weights, make an integer checkpoint first "
            "(--format pth), then quantize that with --calib: its weights keep their grid."
        )
    if options.asymmetric or options.group_size or options.granularity not in (None, "channel"):
        raise InputError("Integer kernels need symmetric weights by channel. For other grids, pass --format pth.")


def integer_weights(model: TorchModel) -> dict[str, torch.Tensor]:
    tensors = model.checkpoint.tensors.items()
    return {name.removesuffix(".weight"): one.integers() for name, one in tensors if isinstance(one, Packed)}


def quantize_job(job: Job, settings: Settings, path: Path, device: str) -> GraphReport:
    model = job.model
    if isinstance(model, OnnxModel) and model.is_quantized:
        raise InputError(f"'{model.label}' is quantized already. Start from the float model.")
    if isinstance(model, OnnxModel):
        return quantize_onnx(replace(job, model=absorb(model, Filter())[0]), model, {}, settings, path, device)
    folded, _ = absorb(model, Filter())
    assert isinstance(folded, TorchModel)
    exported = export_model(folded, settings.export).model
    return quantize_onnx(replace(job, model=exported), exported, integer_weights(folded), settings, path, device)


def quantize_onnx(
    job: Job, reference: OnnxModel, given: dict[str, torch.Tensor], settings: Settings, path: Path, device: str
) -> GraphReport:
    """`job.model` is quantized, and `reference` is the float model that the result is measured against."""
    assert isinstance(job.model, OnnxModel)
    options = settings.quantize
    if job.calib is None:
        raise InputError("There is no data to calibrate on. Pass --calib, or --holdout N with --data.")
    if options.uint8_input:
        require_image_input(job.model)
        if not job.calib.is_preprocessed():
            raise InputError("--uint8-input needs images or uint8 arrays to calibrate on, not floats.")
    fit, held = _split(job.calib)
    done = quantize_graph(job.model, fit, options, settings.filter, given, torch_device(device))
    result = with_uint8_input(done.model) if options.uint8_input else done.model
    facts = {"bits": 8, "effort": options.effort, "target": options.target, "seed": settings.data.seed}
    manifest = result.manifest.after("quantize", reference.origin, **facts)
    try:
        with staged(path) as scratch:
            write_onnx(result.proto, manifest, scratch)
            written = replace(read_onnx(scratch), label=str(path))
            original, runner = OnnxRunner(reference), OnnxRunner(written)
            exact = runner_as_deployed(written) if needs_emulation(written) else runner
            found = _on_held_back(original, exact, held, written)
            evaluation = None
            if job.data is not None:
                before = evaluate(original, job.data, settings.score)
                after = evaluate(exact, as_taken_by(job.data, written), settings.score)
                evaluation = eval_report(written, runner.backend, after, pair(before, after), options.max_drop)
            report = GraphReport(
                output=path,
                passed=evaluation is None or evaluation.passed,
                bits=8,
                effort=options.effort,
                target=options.target,
                preprocessing=job.calib.preprocessing(),
                calibration_samples=fit.size,
                held_back_samples=0 if held is fit else held.size or held.limit or 0,
                fidelity_db=worst_fidelity(found),
                outputs=found,
                source_bytes=weight_bytes(reference.proto),
                size_bytes=size_of(scratch),
                speed=_speed(original, runner, held, written),
                cpu=str(this_cpu()),
                kernels=kernels(written),
                integer_layers=done.integer_layers,
                float_layers=done.float_layers,
                evaluation=evaluation,
            )
            _warn_about(report)
            if not report.passed:
                raise _Rejected
    except _Rejected:
        return replace(report, output=None)
    return report


def _split(calib: Data) -> tuple[Data, Data]:
    """Samples to fit on, and others to measure the result on."""
    if calib.indices is None:
        count = len(calib.first(_MOST_HELD_BACK).ids)
        if sum(len(batch.ids) for batch in calib.at_most(2 * count).batches()) == 2 * count:
            return replace(calib, skip=count), calib.at_most(count)
    elif len(calib.indices) >= _FEWEST_TO_SPLIT:
        held = calib.at_most(int(np.clip(len(calib.indices) * _HELD_BACK_SHARE, 1, _MOST_HELD_BACK)))
        return replace(calib, indices=np.setdiff1d(calib.indices, held.indices)), held  # type: ignore[arg-type]
    warn("There are too few calibration samples to hold any back, so the fidelity is measured on the fitted ones.")
    return calib, calib


def as_taken_by(data: Data, model: OnnxModel) -> Data:
    is_raw = model.inputs.tensors[0].dtype == "uint8"
    return replace(data, spec=replace(data.spec, tensors=model.inputs.tensors)) if is_raw else data


def runner_as_deployed(model: OnnxModel) -> OnnxRunner:
    """On a CPU that would saturate, the runtime converts the weights to uint8, which gives VNNI's results."""
    if not needs_emulation(model):
        return OnnxRunner(model)
    warn("This CPU has no VNNI, so the accuracy figures come from an exact emulation of it.")
    return OnnxRunner(model, settings={"session.x64quantprecision": "1"})


def _on_held_back(original: OnnxRunner, runner: OnnxRunner, held: Data, written: OnnxModel) -> tuple[Difference, ...]:
    held = held.in_batches_of(4)
    own = as_taken_by(held, written)
    pairs = ((b, b) for b in held.batches()) if own is held else zip(held.batches(), own.batches(), strict=True)
    found = differences((original(ours.inputs), runner(theirs.inputs)) for ours, theirs in pairs)
    if any(one.fault and "shapes differ" not in one.fault for one in found):
        raise VerificationError(f"The quantized model is broken: {describe_worst(found)}. Check the calibration data.")
    return found


def _speed(original: OnnxRunner, runner: OnnxRunner, held: Data, written: OnnxModel) -> SpeedUp:
    size = original.fixed_batch or 1
    inputs = held.first(size).inputs, as_taken_by(held, written).first(size).inputs
    calls = [functools.partial(original, inputs[0]), functools.partial(runner, inputs[1])]
    return speed_up(*interleaved(calls, _TIMING_SECONDS).T)


def _warn_about(report: GraphReport) -> None:
    if report.speed.ratio < 1:
        warn(
            f"The int8 model is slower than the float one on this CPU ({report.speed.latency_ms:.2f} ms against "
            f"{report.speed.reference_ms:.2f} ms). It is only smaller."
        )
    if any(one.fault for one in report.outputs):
        warn(f"The fidelity could not be measured: {describe_worst(report.outputs)}. Score the model with --data.")
    elif report.fidelity_db < _POOR_FIDELITY_DB:
        warn(
            f"The fidelity is only {report.fidelity_db:.1f} dB. Score the model with --data before you ship it, "
            "and try --effort best, or --exclude for sensitive layers."
        )
    running = sum(report.kernels.get(name, 0) for name in _INTEGER_KERNELS)
    if running < len(report.integer_layers):
        warn(f"ONNX Runtime runs only {running} of the {len(report.integer_layers)} integer layers on integer kernels.")
