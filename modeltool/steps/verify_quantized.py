"""Measuring a quantized ONNX file in the real runtime, on samples that played no part in making it."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from modeltool.core.cpu import this_cpu
from modeltool.core.errors import VerificationError
from modeltool.core.examples import Arrays, seeded_inputs
from modeltool.core.messages import warn
from modeltool.core.options import QuantizeOptions
from modeltool.core.report import Report
from modeltool.core.settings import Settings
from modeltool.data.dataset import Data
from modeltool.measure.difference import Difference, describe_worst, differences, worst_fidelity
from modeltool.measure.evaluate import evaluate
from modeltool.measure.paired import pair
from modeltool.measure.parity import QUANTIZED_FIDELITY_DB
from modeltool.measure.timing import SpeedUp, interleaved, speed_up
from modeltool.measure.verdict import Verdict, judged
from modeltool.models.saving import size_of
from modeltool.onnxfile.model import OnnxModel
from modeltool.onnxfile.write import weight_bytes
from modeltool.quantization.engine import FloatLayer, Quantized
from modeltool.quantization.samples import Samples
from modeltool.runners.base import Runner
from modeltool.runners.deployed import runner_as_deployed, runners_to_time
from modeltool.runners.onnx_runner import OnnxRunner, kernels
from modeltool.runners.openvino_runner import OpenVinoRunner
from modeltool.steps.score import EvalReport, eval_report

_TIMING_SECONDS = 0.5
_INTEGER_KERNELS = ("QLinearConv", "QGemm", "QLinearMatMul", "MatMulIntegerToFloat", "Convolution u8", "Convolution i8",
                    "FullyConnected u8", "FullyConnected i8", "MatMul u8", "MatMul i8")  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class GraphReport(Report):
    output: Path | None  # named *.rejected.onnx if it missed a budget
    format: str = "onnx"
    passed: bool
    bits: int
    effort: str
    target: str
    preprocessing: str | None
    calibration_samples: int | None
    held_back_samples: int
    backend: str
    fidelity_db: float  # of the worst output
    outputs: tuple[Difference, ...]
    source_bytes: int
    size_bytes: int
    speed: SpeedUp | None  # None where this machine is not the target
    cpu: str
    kernels: dict[str, int]
    precisions: dict[str, int]  # how many layers have each
    smoothed_tensors: int
    integer_share: float | None  # percent of the multiply-accumulates
    integer_layers: tuple[str, ...]
    float_layers: tuple[FloatLayer, ...]
    budgets: tuple[Verdict, ...]
    plan: Path | None = None
    evaluation: EvalReport | None


def check_result(
    done: Quantized,
    reference: OnnxModel,
    original: Runner,
    samples: Samples | None,
    data: Data | None,
    settings: Settings,
    device: str,
    timed: bool,
) -> GraphReport:
    """`done.model` is the written file, and `original` runs the `reference`."""
    written, options, held = done.model, settings.quantize, samples.held if samples else None
    assert written.path is not None
    runner = runner_as_deployed(written)
    if done.stand_in is not None:
        runner(next(paired_inputs(held, written))[1])  # the file itself must load and run, too
        runner = OnnxRunner(written, device) if device != "cpu" else OnnxRunner(done.stand_in, optimise=False)
        runner.backend += ", float16 rounding simulated" * (device == "cpu")
    found = differences((original(ours), runner(theirs)) for ours, theirs in paired_inputs(held, written))
    if any(one.fault and not one.shapes_differ for one in found):
        raise VerificationError(f"The quantized model is broken: {describe_worst(found)}. Check the calibration data.")
    evaluation = None
    if data is not None:
        before, after = (
            evaluate(original, data, settings.score),
            evaluate(runner, as_taken_by(data, written), settings.score),
        )
        evaluation = eval_report(written, runner.backend, after, pair(before, after), options.max_drop)
    running = (
        runner.kernels()
        if isinstance(runner, OpenVinoRunner)
        else kernels(written)
        if _has_kernels_here(options)
        else {}
    )
    budgets = _budgets(options, worst_fidelity(found), size_of(written.path), evaluation)
    is_fully_run = not running or sum(running.get(name, 0) for name in _INTEGER_KERNELS) >= len(done.integer_layers)
    report = GraphReport(
        output=None,
        passed=all(one.passed for one in budgets),
        bits=written.manifest.steps[-1].settings["bits"],
        effort=options.effort,
        target=options.target,
        preprocessing=held.preprocessing() if held else None,
        calibration_samples=samples.fit.size if samples else 0,
        held_back_samples=0
        if samples is None or samples.held is samples.fit
        else samples.held.size or samples.held.limit or 0,
        backend=runner.backend,
        fidelity_db=worst_fidelity(found),
        outputs=found,
        source_bytes=weight_bytes(reference.ir_model),
        size_bytes=size_of(written.path),
        speed=measure_speed(reference, written, held, device, open_runners=(original, runner)) if timed else None,
        cpu=str(this_cpu()),
        kernels=running,
        precisions=dict(Counter(map(str, done.plan.layers.values())).most_common()) if done.plan else {},
        smoothed_tensors=done.smoothed,
        integer_share=done.integer_share if is_fully_run else None,
        integer_layers=done.integer_layers,
        float_layers=done.float_layers,
        budgets=budgets,
        evaluation=evaluation,
    )
    _warn_about(report, is_fully_run)
    return report


def _has_kernels_here(options: QuantizeOptions) -> bool:
    return options.deployment.is_integer and options.deployment.is_onnxruntime


def _budgets(
    options: QuantizeOptions, fidelity: float, size: int, evaluation: EvalReport | None
) -> tuple[Verdict, ...]:
    drop = evaluation.baseline.drop if evaluation and evaluation.baseline else None
    values = {"max_drop": drop, "min_fidelity": fidelity, "max_size": size / 1e6}
    limits = {name: limit for name in values if (limit := getattr(options, name)) is not None}
    return tuple(judged(name, values[name], limit, "it needs labelled data") for name, limit in limits.items())


def as_taken_by(data: Data, model: OnnxModel) -> Data:
    is_raw = model.inputs.tensors[0].dtype == "uint8"
    return replace(data, spec=replace(data.spec, tensors=model.inputs.tensors)) if is_raw else data


def paired_inputs(data: Data | None, written: OnnxModel, size: int = 4) -> Iterator[tuple[Arrays, Arrays]]:
    """Each batch as the float model takes it, and as the written one does."""
    if data is None:
        inputs = seeded_inputs(written.inputs.tensors, size, 1)
        return iter([(inputs, inputs)])
    data = data.in_batches_of(size)
    own = as_taken_by(data, written)
    pairs = ((b, b) for b in data.batches()) if own is data else zip(data.batches(), own.batches(), strict=True)
    return ((ours.inputs, theirs.inputs) for ours, theirs in pairs)


def measure_speed(
    reference: OnnxModel,
    written: OnnxModel,
    data: Data | None,
    device: str,
    seconds: float = _TIMING_SECONDS,
    open_runners: tuple[Runner, Runner] | None = None,
) -> SpeedUp | None:
    if (runners := runners_to_time(reference, written, device, open_runners)) is None:
        return None
    size = runners[0].fixed_batch or 1
    inputs = next(paired_inputs(data and data.at_most(size), written, size))
    calls = [functools.partial(runner, one) for runner, one in zip(runners, inputs, strict=True)]
    speed = speed_up(*interleaved(calls, seconds).T)
    if speed.ratio < 1:
        warn(
            f"The quantized model is no faster than the float one here ({speed.latency_ms:.2f} ms against "
            f"{speed.reference_ms:.2f} ms). It is only smaller."
        )
    return speed


def _warn_about(report: GraphReport, is_fully_run: bool) -> None:
    if any(one.fault for one in report.outputs):
        warn(f"The fidelity could not be measured: {describe_worst(report.outputs)}. Score the model with --data.")
    elif report.fidelity_db < QUANTIZED_FIDELITY_DB:
        warn(
            f"The fidelity is only {report.fidelity_db:.1f} dB. Score the model with --data before you ship it. "
            "modeltool analyze shows the layers at fault, and --min-fidelity searches for a better plan."
        )
    if not is_fully_run:
        running = sum(report.kernels.get(name, 0) for name in _INTEGER_KERNELS)
        warn(f"The runtime has integer kernels for only {running} of the {len(report.integer_layers)} integer layers.")
