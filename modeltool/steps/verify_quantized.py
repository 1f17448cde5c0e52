"""Measuring a quantized ONNX file as it will be deployed, on samples that played no part in making it."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

from modeltool.core.cpu import this_cpu
from modeltool.core.messages import warn
from modeltool.core.options import QuantizeOptions
from modeltool.core.report import Report
from modeltool.measure.difference import Difference, describe_worst, worst_fidelity
from modeltool.measure.parity import QUANTIZED_FIDELITY_DB, Comparison
from modeltool.measure.timing import SpeedUp, interleaved, speed_up
from modeltool.measure.verdict import Verdict, at_least, at_most
from modeltool.models.saving import size_of
from modeltool.onnxfile.model import OnnxModel
from modeltool.quantization.samples import Samples
from modeltool.runners.base import Runner
from modeltool.runners.deployed import runners_to_time
from modeltool.runners.onnx_runner import kernels
from modeltool.runners.openvino_runner import OpenVinoRunner
from modeltool.steps.expect import Expectation
from modeltool.steps.quantize_onnx import Quantization
from modeltool.steps.score import EvalReport

TIMING_SECONDS = 0.5
_INTEGER_KERNELS = ("QLinearConv", "QGemm", "QLinearMatMul", "MatMulIntegerToFloat", "Convolution u8", "Convolution i8",
                    "FullyConnected u8", "FullyConnected i8", "MatMul u8", "MatMul i8")  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class GraphReport(Quantization, Report):
    """What `quantize` made of a model, and how the ONNX file measures against it."""

    output: Path | None = None  # named *.rejected.onnx if it missed a budget
    format: str = "onnx"
    passed: bool = True
    preprocessing: str | None
    held_back_samples: int
    backend: str
    fidelity_db: float  # of the worst output
    outputs: tuple[Difference, ...]
    source_bytes: int
    size_bytes: int
    speed: SpeedUp | None = None  # None where this machine is not the target
    cpu: str
    kernels: dict[str, int]
    budgets: tuple[Verdict, ...] = ()
    plan: Path | None = None
    evaluation: EvalReport | None = None


def verify_quantized(
    written: OnnxModel,
    floating: OnnxModel,
    made: Quantization,
    samples: Samples | None,
    runner: Runner,
    found: Comparison,
) -> GraphReport:
    """Report on a file that `runner` runs, given how it compared with the user's model."""
    assert written.path is not None and written.target is not None
    running = runner.kernels() if isinstance(runner, OpenVinoRunner) else {}
    if written.target.is_integer and written.target.is_onnxruntime:
        running = kernels(written)
    on_integers = sum(running.get(name, 0) for name in _INTEGER_KERNELS)
    if running and on_integers < len(made.integer_layers):
        warn(
            f"The runtime has integer kernels for only {on_integers} of the {len(made.integer_layers)} integer layers."
        )
        made = replace(made, integer_share=None)
    fidelity = worst_fidelity(found.outputs)
    if any(one.fault for one in found.outputs):
        warn(f"The fidelity could not be measured: {describe_worst(found.outputs)}. Score the model with --data.")
    elif fidelity < QUANTIZED_FIDELITY_DB:
        warn(
            f"The fidelity is only {fidelity:.1f} dB. Score the model with --data before you ship it. "
            "modeltool analyze shows the layers at fault, and --min-fidelity searches for a better plan."
        )
    return GraphReport(
        **vars(made),
        preprocessing=samples.held.preprocessing() if samples else None,
        held_back_samples=samples.held_back if samples else 0,
        backend=runner.backend,
        fidelity_db=fidelity,
        outputs=found.outputs,
        source_bytes=floating.weight_bytes,
        size_bytes=size_of(written.path),
        cpu=str(this_cpu()),
        kernels=running,
    )


def with_budgets(
    report: GraphReport, options: QuantizeOptions, on_held: Comparison, evaluation: EvalReport | None
) -> GraphReport:
    """Hold the file to each budget. The search aimed at the calibration data, so fidelity is that on `on_held`."""
    drop = evaluation.baseline.drop if evaluation and evaluation.baseline else None
    budgets = (
        *at_most("max_drop", drop, options.max_drop, "it needs labelled data"),
        *at_least("min_fidelity", worst_fidelity(on_held.outputs), options.min_fidelity),
        *at_most("max_size", report.size_bytes / 1e6, options.max_size),
    )
    return replace(report, budgets=budgets, passed=all(one.passed for one in budgets), evaluation=evaluation)


def measure_speed(
    floating: OnnxModel, written: OnnxModel, expected: Expectation, device: str, seconds: float = TIMING_SECONDS
) -> SpeedUp | None:
    if (runners := runners_to_time(floating, written, device)) is None:
        return None
    inputs = expected.first_samples(runners[0].fixed_batch or 1)
    calls = [functools.partial(runner, one) for runner, one in zip(runners, inputs, strict=True)]
    speed = speed_up(*interleaved(calls, seconds).T)
    if speed.ratio < 1:
        warn(
            f"The quantized model is no faster than the float one here ({speed.latency_ms:.2f} ms against "
            f"{speed.reference_ms:.2f} ms). It is only smaller."
        )
    return speed
