"""Repairing a model that its first plan ruins, at the least cost in time. Only the choose samples steer it."""

from bisect import bisect_left
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from math import inf, log10

import numpy as np

from modeltool.core.errors import some
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.quantization.calibrated import Calibrated
from modeltool.quantization.plan import DYNAMIC, FLOAT, REPAIR, STATIC, Plan
from modeltool.quantization.qdq.cost import estimated_time
from modeltool.quantization.search.goals import Trial, Trials
from modeltool.quantization.search.ladder import climb
from modeltool.quantization.search.sensitivity import measure_sensitivity
from modeltool.verify.judging.floors import PART_FLOOR_DB

# The floors must hold with the errors this many times as large: for a model to need no repair, since other samples
# will judge it; and for a repair to stop early, since a floor is far below what users want.
_SAFE, _AMPLE = 1.2, 4.0
_LUCK = 3  # over the number of samples, it adds to the margin: on two, a part's fidelity is off by 8 dB either way
_NEAR = "came near a floor"
_MOST_METRIC_LOSS = 3.0  # percent of what the float model scores above chance
_WORK, _FEWEST_SAMPLES, _FEWEST_TENSORS = 5e11, 2, 10  # for finding them; the work is by the cost model
_NOISY_DB = 15  # of the worst part: well above its floor, and still worth a look for a few layers at fault
_REASON = "on integers it ruins the outputs"


@dataclass(frozen=True)
class Repair:
    """A change to the first plan, for the report."""

    action: str  # what was wrong, and what was done
    cost: str


@dataclass(frozen=True)
class Urgency:
    spare_time: float  # the share of the time that the few layers in float may add
    least_gain_db: float  # in the worst part


_RUINED, _NEAR_A_FLOOR, _NOISY = Urgency(0.3, -inf), Urgency(0.3, 2), Urgency(0.15, 5)


def repair(first: OnnxModel, plan: Plan, trials: Trials, pinned: Collection[str]) -> tuple[Plan, Repair] | None:
    """A better plan than the one that built `first`. None if that is sound, or if no plan is."""
    before, safe = trials.measure(first), max(_SAFE, 1 + _LUCK / trials.data.size)
    if fault := _fault(trials, before, safe) or _noisy_part(before, safe):
        urgency = _RUINED if _fault(trials, before, safe / _SAFE) else _NEAR_A_FLOOR
    elif (part := before.figures.part_fidelity_db or inf) < _NOISY_DB and trials.calibrated.options.weight_bits == 8:
        fault, urgency = "was noisy", _urgency_above_floor(part)
    else:
        return None
    found = None
    for better in (other for other in _ladder(plan, trials, pinned, urgency) if other.layers != plan.layers):
        after = trials.run(better)
        gained = (after.figures.part_fidelity_db or 0) - (before.figures.part_fidelity_db or 0)
        if (urgency is _RUINED or gained > urgency.least_gain_db) and _fault(trials, after, 1) is None:
            cost = f"{_quality(after)}, for {_price(trials.calibrated, plan, better)}"
            action = f"the first plan {fault} ({_quality(before)}), so {_changes(plan, better)}"
            found = replace(better, searched_for=REPAIR), Repair(action, cost)
            if trials.holds_floors(after, safe):  # one that only just holds would fail every other verdict
                break
    return found


def _urgency_above_floor(part_db: float) -> Urgency:
    """It falls evenly from the floor up. With a step there, a slightly better first plan gives a far worse file."""
    span = PART_FLOOR_DB, _NOISY_DB
    return Urgency(
        spare_time=float(np.interp(part_db, span, (_NEAR_A_FLOOR.spare_time, _NOISY.spare_time))),
        least_gain_db=float(np.interp(part_db, span, (_NEAR_A_FLOOR.least_gain_db, _NOISY.least_gain_db))),
    )


def _fault(trials: Trials, trial: Trial, gain: float) -> str | None:
    if not trials.holds_floors(trial, gain):
        return _NEAR if gain > 1 and trials.holds_floors(trial, 1) else "fell through a floor"
    lost = trials.metric_loss(trial)
    if lost is not None and lost.is_clear and lost.percent > _MOST_METRIC_LOSS:
        return f"took {lost.metric} from {lost.before:.4g} to {lost.after:.4g}"
    return None


def _noisy_part(trial: Trial, gain: float) -> str | None:
    """Surviving decisions let the verdict overlook a noisy part, but a few samples show few of the decisions."""
    return _NEAR if (trial.figures.part_fidelity_db or inf) < PART_FLOOR_DB + 20 * log10(gain / _SAFE) else None


def _ladder(plan: Plan, trials: Trials, pinned: Collection[str], urgency: Urgency) -> Iterator[Plan]:
    """The cheapest first: a few layers in float, then run-time ranges, then weights only, then some float weights."""
    calibrated, options, is_ruined = trials.calibrated, trials.calibrated.options, urgency is _RUINED
    free = [name for name, precision in plan.layers.items() if precision.on_integers and name not in pinned]
    weights_only = plan.computing_in_float(free, _REASON)
    weights_suffice = _fault(trials, trials.run(weights_only), 1) is None
    if not weights_suffice and (options.weight_bits < 8 or not is_ruined):  # the user chose the cause
        return
    runs = int(_WORK / (1 + _time(calibrated, plan)))
    data = trials.data.at_most(max(_FEWEST_SAMPLES, runs // len(plan.layers)))
    most = max(_FEWEST_TENSORS, 2 * runs // data.size)
    sensitivity = measure_sensitivity(calibrated, data, trials.reference.meaning, (), not weights_suffice, most)

    def is_ample(plan: Plan) -> bool:
        return not (_noisy_part(trial := trials.run(plan), _AMPLE) or _fault(trials, trial, _AMPLE))

    def first_ample(start: Plan, kinds: list[str], spare_time: float) -> Plan:
        plans = [rung.plan for rung in climb(calibrated, sensitivity, start, pinned, kinds, spare_time, _REASON)]
        plans = [plan for plan in plans if set(plan.layers.values()) != {FLOAT}]
        return plans[bisect_left(plans[:-1], True, key=is_ample)]

    kinds = ["unrounded"] if weights_suffice else ["unrounded", "float"]
    yield (few := first_ample(plan, kinds, urgency.spare_time))
    if not is_ruined:  # it is worth a few layers, and not all of its speed
        return
    if options.dynamic is None and options.activation_bits == 8 and options.deployment.has_dynamic_layers:
        dense = [layer.name for layer in calibrated.place(few).layers if layer.is_dense and layer.name in free]
        static = {name: few.layers[name] for name in dense if few.layers[name].mode == STATIC}
        if static:
            yield few.changed({name: replace(precision, mode=DYNAMIC) for name, precision in static.items()})
        if dense:  # only Linear layers can take run-time ranges
            others = few.computing_in_float(set(free) - set(dense), _REASON)
            yield others.changed({name: replace(precision, mode=DYNAMIC) for name, precision in static.items()})
    yield weights_only if weights_suffice else first_ample(weights_only, ["float"], urgency.spare_time)


def _time(calibrated: Calibrated, plan: Plan) -> float:
    return estimated_time(list(calibrated.model.graph), calibrated.place(plan), calibrated.shape)


def _quality(trial: Trial) -> str:
    part, agreement = trial.figures.part_fidelity_db, trial.figures.agreement
    figures = ((part, "{:.1f} dB in the worst part"), (agreement, "{:.1f} % agreement"))
    return " and ".join(text.format(value) for value, text in figures if value is not None) or "unusable outputs"


def _changes(before: Plan, after: Plan) -> str:
    changed: dict[str, list[str]] = {}
    for name, precision in after.layers.items():
        if precision != before.layers[name]:
            changed.setdefault(str(precision), []).append(name)
    return "; ".join(f"{some(names, 3)} became {precision}" for precision, names in changed.items())


def _price(calibrated: Calibrated, before: Plan, after: Plan) -> str:
    more = _time(calibrated, after) / max(1, _time(calibrated, before)) - 1
    floats = sum(layer.stored.size for layer in calibrated.place(before).layers if not after.layers[layer.name].bits)
    return f"an estimated {100 * more:+.0f} % in time" + f" and {3e-6 * floats:+.2g} MB" * (floats > 0)
