"""What the default, the budgets and `--effort best` each ask of the search. Only the choose samples steer it."""

import functools
import math
from collections.abc import Collection
from dataclasses import replace

from modeltool.backends.costs import Upgrade
from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.core.search import Demands, Found, search
from modeltool.load.data.roles import Samples
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.onnxfile.write import file_bytes
from modeltool.quantization.efforts import EFFORTS
from modeltool.quantization.plan import BUDGET, REPAIR, Plan
from modeltool.quantization.policy import Choices
from modeltool.quantization.search.repair import Repair, of_upgrades
from modeltool.quantization.search.sensitivity import Sensitivity, measure_sensitivity
from modeltool.quantization.search.space import Precisions, Prices
from modeltool.quantization.search.trials import Trials

_FEWEST_BITS = 4  # fewer are stored in as many bytes
_STEP_BYTES = 512  # what this step adds to the manifest
_WORK = 5e11  # by the cost model: the most that the default spends on finding the noisy layers
_WORK_OF_A_TRIAL, _BYTES_OF_A_TRIAL, _MOST_SAMPLES = 3e11, 150 * 10**6, 256  # the bytes are of outputs
# The fidelity of the worst part. Above the first, too little changes to need more samples or more fidelity. A model at
# 8 bits that is under the second mostly owes that to a few layers, whether or not it keeps its limits.
_AMPLE_DB, _NOISY_DB = 20, 15
# Bargains are taken up to here. A plan that only just keeps the point changes so many close calls that a test set's own
# luck often takes it over the limit. But where a slow plan leaves integers altogether, no such margin is a bargain.
_QUIET_DB = 25
_BARGAIN = 3  # so many percent less noise, for one percent more time or size, is worth having unasked
_LEAST_SAVING_KEPT = 0.5  # of what --bits saves against 8 bits. With less, it is not the model that was asked for
_CELL = "the search cannot weigh the noise of its integer kernel"


class Planner:
    """Searches the plans of one calibration."""

    def __init__(self, trials: Trials, samples: Samples, choices: Choices, prices: Prices) -> None:
        self._trials, self._samples, self._prices, self._open_modes = trials, samples, prices, choices.open_modes
        self._calibrated = trials.calibrated
        self._options, self._first = self._calibrated.options, self._calibrated.plan
        # A layer that was put in float for speed may still get float weights.
        self._pinned = choices.pinned.difference(self._first.tuning.in_float if self._first.tuning else ())
        self._free = [name for name in prices.weights if name not in self._pinned]

    def for_the_promise(self, built: OnnxModel) -> tuple[Plan, Repair | None]:
        """The fastest plan that is expected to keep the default limits. If none can, the first, which is `built`."""
        first = self._first
        if self._is_sound(built, _AMPLE_DB):
            return first, None
        self._borrow_samples()
        if self._is_sound(built, _NOISY_DB if self._options.weight_bits == 8 else -math.inf):
            return first, None
        ample_db = _QUIET_DB if self._prices.costs.least_speed_up is None else _AMPLE_DB
        demands = Demands(
            self._trials.is_enough,
            allows=self._is_as_narrow_as_asked,
            least_worth=_BARGAIN,
            ample_noise=10 ** (-ample_db / 10),
        )
        found = self._search(self._without_integer_cells(first), demands)
        # Below 8 bits, a plan that lacks the margin would trade the size that was asked for against a doubtful pass.
        is_near = self._options.weight_bits == 8 and not self._trials.of(found.plan).misses
        plan = found.plan if found.is_enough or is_near else first
        if plan.layers == first.layers:
            return first, None
        return replace(plan, searched_for=REPAIR), of_upgrades(first, plan, self._trials, self._prices)

    def for_a_budget(self) -> Plan:
        """The cheapest plan that keeps the user's limits on quality, or the most faithful one that fits a size."""
        start, limits = self._first, self._trials.limits
        if not limits.has_own_quality:
            self._borrow_samples()
        if self._options.bits is None and self._options.deployment.is_onnxruntime and self._can_judge_few_bits():
            start = start.changed({name: replace(start.layers[name], bits=_FEWEST_BITS) for name in self._free})
        demands = Demands(self._trials.is_enough, self._fits)
        if replace(self._options, max_size=None).has_budget:
            plan = self._search(start, demands).plan
        else:
            plan = self._search(start, Demands(fits=self._fits, least_worth=0), [Upgrade.WIDER_WEIGHTS]).plan
            if limits.floors and (found := self._search(plan, demands)).is_enough:
                plan = found.plan
        return replace(plan, searched_for=BUDGET)

    def within_spare_time(self, start: Plan) -> Plan:
        """The most faithful plan that takes at most the effort's share of time more."""
        most = (1 + EFFORTS[self._options.effort].spare_time) * self._prices.time(start)
        demands = Demands[Plan](allows=lambda plan: self._prices.time(plan) <= most, least_worth=0)
        plan = self._search(start, demands, [Upgrade.FLOAT_ACTIVATIONS, Upgrade.WIDE_ACTIVATIONS]).plan
        return replace(plan, searched_for=start.searched_for or "time")

    def _is_sound(self, built: OnnxModel, least_db: float) -> bool:
        part = self._trials.of(self._first, built).figures.part_fidelity_db
        return self._trials.is_enough(self._first) and (part is None or part >= least_db)

    def _borrow_samples(self) -> None:
        by_time, by_size = _WORK_OF_A_TRIAL / self._prices.first_time, _BYTES_OF_A_TRIAL / self._trials.output_bytes()
        count = int(min(_MOST_SAMPLES, by_time, by_size))
        if lent := self._samples.lent_to_choose(count):
            self._trials = replace(self._trials, lent=lent)

    def _search(self, start: Plan, demands: Demands[Plan], only: Collection[Upgrade] | None = None) -> Found[Plan]:
        upgrades = [upgrade for upgrade in self._prices.costs.upgrades if only is None or upgrade in only]
        space = Precisions(start, upgrades, self._free, self._open_modes, self._prices, lambda: self._sensitivity)
        if not any(space.changed(start, step) for step in space.changes):  # then it would measure for nothing
            return Found(start, demands.is_enough(start))
        return search(space, demands, self._prices.time_and_size)

    def _can_judge_few_bits(self) -> bool:
        """Samples on which a detector finds nothing say nothing about its drop."""
        return self._options.max_drop is None or bool(self._trials.of(self._first).figures.losses)

    def _is_as_narrow_as_asked(self, plan: Plan) -> bool:
        def saved_bits(plan: Plan) -> int:
            return sum(self._prices.weights[name] * (8 - (plan.layers[name].bits or 32)) for name in self._free)

        asked = saved_bits(self._first)
        return asked == 0 or saved_bits(plan) >= _LEAST_SAVING_KEPT * asked

    def _without_integer_cells(self, plan: Plan) -> Plan:
        others = plan.layers.keys() - self._prices.weights.keys() - self._pinned
        return plan.computing_in_float([name for name in others if plan.layers[name].on_integers], _CELL)

    def _with_finest_activations(self) -> Plan:
        if Upgrade.WIDE_ACTIVATIONS in self._prices.costs.upgrades:
            return self._first.changed({name: replace(self._first.layers[name], is_wide=True) for name in self._free})
        return self._without_integer_cells(self._first).computing_in_float(self._free)

    def _fits(self, plan: Plan) -> bool:
        if self._options.max_size is None:
            return True
        model = self._calibrated.build(plan)
        record = replace(model.manifest, outputs=self._trials.meaning.specs).to_json()
        return file_bytes(model.ir_model) + len(record) + _STEP_BYTES <= 1e6 * self._options.max_size

    @functools.cached_property
    def _sensitivity(self) -> Sensitivity:
        """The default saves time: it bounds the work, and weighs each layer's weights only if they are at fault."""
        options, trials, weights_only, most_runs = self._options, self._trials, None, None
        if not options.has_budget and not EFFORTS[options.effort].spare_time:
            most_runs = math.ceil(_WORK / self._prices.first_time)
            unrounded = self._with_finest_activations()
            if options.weight_bits == 8 and trials.is_enough(unrounded):
                weights_only = OnnxRunner(self._calibrated.build(unrounded))
        starts_narrow = options.has_budget and options.bits is None and options.deployment.is_onnxruntime
        return measure_sensitivity(
            self._calibrated,
            trials.data,
            trials.meaning,
            other_bits=(_FEWEST_BITS, 8) if starts_narrow else (8,),
            may_be_dynamic=self._open_modes,
            weights_only=weights_only,
            most_runs=most_runs,
        )
