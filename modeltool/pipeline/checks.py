"""The measurements of a run that depend on this machine, and are therefore never cached."""

import functools
from dataclasses import dataclass

import numpy as np

from modeltool.checkpoint.assemble import TorchModel
from modeltool.core.examples import Arrays
from modeltool.measure.parity import QUANTIZED_FIDELITY_DB, Absent, CompareReport, Comparison, ParityLimits
from modeltool.measure.timing import SpeedUp, interleaved
from modeltool.models.job import Job, Model, runner_for
from modeltool.onnxfile.model import OnnxModel
from modeltool.pipeline.recipe import Recipe
from modeltool.quantization.engine import samples_for
from modeltool.runners.backends import USUAL, open_runner, runs_checkpoints, why_absent
from modeltool.runners.base import Runner
from modeltool.runners.deployed import runner_as_deployed
from modeltool.steps.compare import expect, with_layers
from modeltool.steps.verify_quantized import as_taken_by, measure_speed

_LATENCY_SECONDS, _SPEED_UP_SECONDS, _GATED_SPEED_UP_SECONDS = 0.1, 0.5, 3


@dataclass(frozen=True)
class Checks:
    compare: CompareReport
    quantized: CompareReport | None
    source_ms: float
    float_ms: float
    speed: SpeedUp | None


def check_on_this_machine(recipe: Recipe, job: Job, trained: Model, floating: OnnxModel, final: OnnxModel) -> Checks:
    """`trained` is the checkpoint after any recalibration: the function that the files must compute."""
    data, gates, is_checkpoint = job.data or job.calib, recipe.gates, isinstance(trained, TorchModel)
    if job.data is None and job.calib is not None and final is not floating:
        data = samples_for(job.calib, recipe.settings.quantize).held  # the fitted samples would flatter it
    reference = runner_for(trained, "cpu")
    expected = expect(
        reference,
        Job(trained, data, None),
        Job(final, data and as_taken_by(data, final), None),
        recipe.settings.data.seed,
    )
    named = (
        [*USUAL, *recipe.required_backends] if not gates.backends else ["onnxruntime:cpu", *recipe.required_backends]
    )
    absent = {one: reason for one in dict.fromkeys(named) if (reason := why_absent(one))}
    present = [one for one in dict.fromkeys(named) if one not in absent and one != "torch:cpu"]
    limits, floats, runners = ParityLimits(gates.max_parity_error or expected.tolerance), [], {}
    for backend in (one for one in present if is_checkpoint or not runs_checkpoints(one)):
        model = trained if runs_checkpoints(backend) else floating
        runners[backend] = open_runner(model, backend)
        floats.append(expected.judge(runners[backend], model.label, limits, side=0))
    quantized = []
    if final is not floating:
        limits = ParityLimits(min_fidelity=QUANTIZED_FIDELITY_DB if gates.min_fidelity is None else gates.min_fidelity)
        shipped = expected.judge(runner_as_deployed(final), final.label, limits)
        quantized = [with_layers(shipped, floating, final, expected.inputs[0])]
        others = [
            one
            for one in recipe.required_backends
            if one in present and not runs_checkpoints(one) and one != "onnxruntime:cpu"
        ]
        quantized += [expected.judge(open_runner(final, one), final.label, limits) for one in others]

    def report(found: list[Comparison]) -> CompareReport:
        gone = tuple(Absent(*pair) for pair in absent.items())
        return CompareReport(
            passed=all(one.passed for one in found), inputs=expected.described, comparisons=tuple(found), absent=gone
        )

    size = getattr(runners["onnxruntime:cpu"], "fixed_batch", None) or 1
    sample = {name: np.resize(array, (size, *array.shape[1:])) for name, array in expected.inputs[0][0].items()}
    seconds = _SPEED_UP_SECONDS if gates.min_speedup is None else _GATED_SPEED_UP_SECONDS
    return Checks(
        compare=report(floats),
        quantized=report(quantized) if quantized else None,
        float_ms=_latency(runners["onnxruntime:cpu"], sample),
        speed=None if final is floating else measure_speed(floating, final, data, recipe.device, seconds),
        source_ms=_latency(reference, sample),  # last, since torch's threads spin on after their work
    )


def _latency(runner: Runner, inputs: Arrays) -> float:
    return float(np.median(interleaved([functools.partial(runner, inputs)], _LATENCY_SECONDS, least_rounds=2)))
