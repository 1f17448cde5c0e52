"""Finding the cheapest plan that meets a budget. Only the search samples steer it."""

import functools
from bisect import bisect_left
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from modeltool.core.examples import Arrays
from modeltool.core.messages import logger, warn
from modeltool.data.dataset import Data
from modeltool.measure.difference import differences, worst_fidelity
from modeltool.onnxfile.write import file_bytes
from modeltool.quantization.calibrated import Calibrated
from modeltool.quantization.efforts import EFFORTS
from modeltool.quantization.plan import Plan
from modeltool.quantization.samples import finite_inputs
from modeltool.quantization.search.flips import fidelity_for_drop
from modeltool.quantization.search.ladder import climb
from modeltool.quantization.search.sensitivity import measure_sensitivity
from modeltool.runners.deployed import runner_as_deployed
from modeltool.runners.onnx_runner import OnnxRunner

_FEWEST_BITS = 4  # fewer are stored in as many bytes
_MANIFEST_BYTES = 512  # what this step adds to the record
_STANDARD_ERRORS = 2.0  # of the margin, which covers the luck of both the search's samples and the verdict's


class _Trials:
    """Plans, built and run on the search samples."""

    def __init__(self, calibrated: Calibrated, data: Data) -> None:
        self.calibrated, self.data = calibrated, data
        reference = OnnxRunner(calibrated.model)
        self.expected = [reference(inputs) for inputs in self._inputs()]

    def _inputs(self) -> list[Arrays]:
        return list(finite_inputs(self.data.in_batches_of(2)))

    def fidelity(self, plan: Plan) -> tuple[float, float]:
        """In dB, with its standard error from leaving out one batch at a time."""
        model = self.calibrated.build(plan)
        runner = runner_as_deployed(model, self.calibrated.options.deployment)
        pairs = list(zip(self.expected, map(runner, self._inputs()), strict=True))
        value = worst_fidelity(differences(pairs))
        others = [worst_fidelity(differences(pairs[:at] + pairs[at + 1 :])) for at in range(len(pairs))]
        logger.info("Trying a plan: %.1f dB, %.2f MB", value, file_bytes(model.ir_model) / 1e6)
        return value, float(np.std(others) * np.sqrt(len(pairs) - 1)) if len(pairs) > 1 else 0.0

    def megabytes(self, plan: Plan) -> float:
        model = self.calibrated.build(plan)
        return (file_bytes(model.ir_model) + len(model.manifest.to_json()) + _MANIFEST_BYTES) / 1e6


def within_spare_time(calibrated: Calibrated, data: Data, pinned: Collection[str]) -> Plan:
    """The most faithful plan whose estimated latency stays within the effort's allowance."""
    sensitivity, spare = measure_sensitivity(calibrated, data), EFFORTS[calibrated.options.effort].spare_time
    *_, best = climb(calibrated, sensitivity, calibrated.plan, pinned, ["unrounded"], spare)
    return replace(best.plan, searched_for="time")


def within_budget(calibrated: Calibrated, data: Data, pinned: Collection[str], scored: int | None) -> Plan:
    """The cheapest plan that meets the budget, or else the nearest. `scored` counts the samples of the verdict."""
    options, start, trials = calibrated.options, calibrated.plan, _Trials(calibrated, data)
    wanted = options.min_fidelity
    if options.max_drop is not None:
        wanted = max(_for_drop(trials, options.max_drop, scored), wanted or -np.inf)
    if options.bits is None and options.deployment.is_onnxruntime:
        free = [layer.name for layer in calibrated.place(start).layers if layer.name not in pinned]
        start = start.changed({name: replace(start.layers[name], bits=_FEWEST_BITS) for name in free})
    bits = {start.layers[layer.name].bits or 8 for layer in calibrated.place(start).layers if layer.name not in pinned}
    sensitivity = measure_sensitivity(calibrated, data, bits | {8})
    kinds = ["wider"] if wanted is None else ["wider", "unrounded", "float"]
    plans = [rung.plan for rung in climb(calibrated, sensitivity, start, pinned, kinds)]
    if options.max_size is not None:
        limit = options.max_size
        plans = plans[: max(1, bisect_left(plans, True, key=lambda plan: trials.megabytes(plan) > limit))]
    if len(plans) > 1 and not calibrated.place(plans[-1]).layers:
        plans.pop()  # a float model is no answer to a request for a quantized one

    @functools.cache
    def is_enough(at: int) -> bool:
        value, error = trials.fidelity(plans[at])
        return wanted is not None and value - _STANDARD_ERRORS * error >= wanted

    return replace(
        plans[-1 if wanted is None else bisect_left(range(len(plans) - 1), True, key=is_enough)], searched_for="budget"
    )


def _for_drop(trials: _Trials, max_drop: float, scored: int | None) -> float:
    """A small test set makes the measured drop noisy. Guarding against that may cost up to the usual plan."""
    value, error = trials.fidelity(trials.calibrated.plan)
    usual = value - (_STANDARD_ERRORS + 0.5) * error
    logits = [next(iter(outputs.values())) for outputs in trials.expected]
    needed = fidelity_for_drop(logits, max_drop, scored)
    if needed is None:
        warn("The first output has no class scores, so --max-drop only judges the result. See --min-fidelity.")
        return usual
    return max(needed[0], min(needed[1], usual))
