"""Finding the cheapest plan that meets a budget. Only the search samples steer it."""

from bisect import bisect_left
from collections.abc import Collection
from dataclasses import replace

from modeltool.load.data.dataset import Data
from modeltool.load.onnxfile.write import file_bytes
from modeltool.quantization.calibrated import Calibrated
from modeltool.quantization.efforts import EFFORTS
from modeltool.quantization.plan import Plan
from modeltool.quantization.search.goals import Trials, goals_for
from modeltool.quantization.search.ladder import climb
from modeltool.quantization.search.sensitivity import measure_sensitivity
from modeltool.verify.judging.meaning import Meaning

_FEWEST_BITS = 4  # fewer are stored in as many bytes
_STEP_BYTES = 512  # what this step adds to the manifest


def within_spare_time(calibrated: Calibrated, data: Data, meaning: Meaning, pinned: Collection[str]) -> Plan:
    """The most faithful plan whose estimated latency stays within the effort's allowance."""
    sensitivity, spare = measure_sensitivity(calibrated, data, meaning), EFFORTS[calibrated.options.effort].spare_time
    *_, best = climb(calibrated, sensitivity, calibrated.plan, pinned, ["unrounded"], spare)
    return replace(best.plan, searched_for="time")


def within_budget(
    calibrated: Calibrated, data: Data, meaning: Meaning, pinned: Collection[str], scored: int | None
) -> Plan:
    """The cheapest plan that meets the budget, or else the nearest. `scored` counts the samples of the verdict."""
    options, start, trials = calibrated.options, calibrated.plan, Trials(calibrated, data, meaning)
    goals = goals_for(trials, options, scored)
    if options.bits is None and options.deployment.is_onnxruntime:
        free = [layer.name for layer in calibrated.place(start).layers if layer.name not in pinned]
        start = start.changed({name: replace(start.layers[name], bits=_FEWEST_BITS) for name in free})
    bits = {start.layers[layer.name].bits or 8 for layer in calibrated.place(start).layers if layer.name not in pinned}
    sensitivity = measure_sensitivity(calibrated, data, meaning, bits | {8})
    kinds = ["wider", "unrounded", "float"] if goals else ["wider"]
    plans = [rung.plan for rung in climb(calibrated, sensitivity, start, pinned, kinds)]

    def is_too_large(plan: Plan) -> bool:
        model = calibrated.build(plan)
        record = replace(model.manifest, outputs=meaning.specs).to_json()
        return file_bytes(model.ir_model) + len(record) + _STEP_BYTES > 1e6 * (options.max_size or 0)

    def is_enough(plan: Plan) -> bool:
        trial = trials.run(plan)
        return all(goal(trial) for goal in goals)

    if options.max_size is not None:
        plans = plans[: max(1, bisect_left(plans, True, key=is_too_large))]
    if len(plans) > 1 and not calibrated.place(plans[-1]).layers:
        plans.pop()  # a float model is no answer to a request for a quantized one
    return replace(plans[bisect_left(plans[:-1], True, key=is_enough) if goals else -1], searched_for="budget")
