"""The measurements of a run that depend on this machine, and are therefore never cached."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from modeltool.backends.deployed import runner_as_deployed
from modeltool.backends.table import USUAL, open_runner, runs_checkpoints, why_absent
from modeltool.core.examples import Arrays
from modeltool.driver.recipe import Recipe
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.quantization.samples import Samples
from modeltool.stages.budgets import budgets_of, limits_of
from modeltool.stages.compare import with_layers
from modeltool.stages.quantize_onnx import Quantization
from modeltool.stages.reference_outputs import reference_outputs
from modeltool.stages.score import EvalReport
from modeltool.stages.source.job import Job, Model, runner_for
from modeltool.stages.verify_quantized import (
    TIMING_SECONDS,
    GraphReport,
    find_clipping,
    measure_speed,
    verify_quantized,
)
from modeltool.verify.judging.floors import warn_about_doubt
from modeltool.verify.parity import (
    Absent,
    CompareReport,
    Comparison,
    ParityLimits,
    compare_report,
    judge,
    usual_limits,
)
from modeltool.verify.timing import interleaved

_LATENCY_SECONDS, _GATED_TIMING_SECONDS = 0.1, 3


@dataclass(frozen=True)
class Products:
    """What the stages made."""

    trained: Model  # the checkpoint after any recalibration: the function that the files must compute
    floating: OnnxModel
    final: OnnxModel
    samples: Samples | None


class Checks:
    """Holds a run's files against the user's model: on `data`, or else on samples that nothing was fitted to."""

    def __init__(self, recipe: Recipe, job: Job, products: Products) -> None:
        self.job, self.shipped_outputs = job, list[Arrays]()
        self.recipe, self.products, required = recipe, products, recipe.required_backends
        self.data = job.data or (products.samples.held if products.samples else job.calib)
        self.expected = reference_outputs(products.trained, self.data, products.final, recipe.settings, self.data)
        named = dict.fromkeys([*(["onnxruntime:cpu"] if recipe.gates.backends else USUAL), *required])
        self.absent = {backend: reason for backend in named if (reason := why_absent(backend))}
        self.present = [backend for backend in named if backend not in self.absent and backend != "torch:cpu"]

    def of_float(self) -> CompareReport:
        gates, found = self.recipe.gates, []
        limits = ParityLimits(gates.max_parity_error or self.expected.tolerance)
        if self.products.final is self.products.floating:
            limits = replace(limits, min_agreement=gates.min_agreement, min_part_fidelity=gates.min_part_fidelity)
        for backend in self.present:
            model = self.products.trained if runs_checkpoints(backend) else self.products.floating
            if model.runtime == "torch" or not runs_checkpoints(backend):
                found.append(self.expected.judge(open_runner(model, backend), model.label, limits, side=0))
        return self._report(found)

    def of_quantized(self, made: Quantization, evaluation: EvalReport | None) -> tuple[GraphReport, CompareReport]:
        recipe, gates, options = self.recipe, self.recipe.gates, self.recipe.settings.quantize
        floating, final, samples = self.products.floating, self.products.final, self.products.samples
        usual = usual_limits(["quantized"], 0, self.expected.has_real_inputs)
        least = usual.min_fidelity if gates.min_fidelity is None else gates.min_fidelity
        limits = ParityLimits(None, least, gates.min_agreement, gates.min_part_fidelity)
        runner = runner_as_deployed(final, device=recipe.device)
        expected, self.shipped_outputs = self.expected, self.expected.outputs_of(runner)
        shipped = judge(expected.title, final.label, runner.backend, expected.reference, self.shipped_outputs, limits)
        warn_about_doubt(shipped, shipped.all_verdicts)
        report = verify_quantized(final, floating, made, samples, runner, expected, shipped)
        on_held = shipped
        if samples and limits_of(options) != ParityLimits():  # the search aimed at the calibration data
            if samples.held is not self.data:
                expected = reference_outputs(self.products.trained, samples.held, final, recipe.settings, self.data)
            on_held = expected.judge(runner, final.label, limits_of(options))
        budgets = budgets_of(options, on_held, evaluation, report.size_bytes)
        report = replace(
            report,
            budgets=budgets,
            passed=all(budget.passed for budget in budgets),
            evaluation=None if options.max_drop is None else evaluation,
            clipped=find_clipping(final, self.job.data, samples),
        )
        found = [with_layers(shipped, floating, final, self.expected.inputs[0])]
        for backend in recipe.required_backends:
            if backend in self.present and not runs_checkpoints(backend) and backend != "onnxruntime:cpu":
                found.append(self.expected.judge(open_runner(final, backend), final.label, limits))
        seconds = TIMING_SECONDS if gates.min_speedup is None else _GATED_TIMING_SECONDS
        speed = measure_speed(floating, final, self.expected.smallest_batch(floating), recipe.device, seconds)
        return replace(report, speed=speed), self._report(found)

    def latency(self, model: Model) -> float:
        """Milliseconds for one sample, or for the smallest batch that the float graph takes."""
        call = functools.partial(runner_for(model, "cpu"), self.expected.smallest_batch(self.products.floating)[0])
        return float(np.median(interleaved([call], _LATENCY_SECONDS, least_rounds=2)))

    def _report(self, found: list[Comparison]) -> CompareReport:
        return compare_report(found, self.expected.described, (Absent(*pair) for pair in self.absent.items()))
