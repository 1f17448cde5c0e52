"""The plans that one calibration can build, as a space to search: each layer's precision, and what it costs."""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace

from modeltool.backends.costs import Upgrade
from modeltool.backends.deployed import costs_of
from modeltool.quantization.calibrated import Calibrated
from modeltool.quantization.plan import DYNAMIC, FLOAT, STATIC, WEIGHTS_ONLY, Plan, Precision
from modeltool.quantization.qdq.cost import estimated_time, float_time
from modeltool.quantization.qdq.placement import Placement
from modeltool.quantization.search.sensitivity import Sensitivity

_REASON = "the search found that it buys the most fidelity in float"
# A tensor stays float only if the layers on both sides do, so runs of neighbours go to float together.
_LONGEST_RUN = 4
_SHORTEST_PRICED = 5e7  # about half a millisecond. Below that, calls take most of the time, and the rates do not hold
_MANY_LAYERS = 40  # integers take more calls, so with so many layers they are at best as fast as the rates say


@dataclass(frozen=True)
class Step:
    upgrade: Upgrade
    layers: tuple[str, ...]


class Prices:
    """The estimated time and size of plans."""

    def __init__(self, calibrated: Calibrated) -> None:
        self._calibrated, self._last = calibrated, dict[tuple[object, ...], Placement]()
        self.costs = costs_of(calibrated.options.deployment)
        self.weights = Counter[str]()  # by layer, in the graph's order
        for layer in self.place(calibrated.plan).layers:
            self.weights[layer.name] += layer.stored.size
        self.float_time = float_time(calibrated.model.graph, calibrated.shape, self.costs)
        may_gain_in_float = self.costs.least_speed_up is not None and len(self.weights) >= _MANY_LAYERS
        if self.float_time < _SHORTEST_PRICED and not may_gain_in_float:
            # The cheapest plan is then that with the most products on integers.
            self.costs = replace(
                self.costs, conversion=0, reordering=0, operator=0, sigmoid=0, row=0, least_speed_up=None
            )
        self.first_time = max(1, self.time(calibrated.plan))

    def place(self, plan: Plan) -> Placement:
        """A search asks for a plan's noise and then for its cost, so the last placement is kept."""
        modes = tuple((precision.mode, precision.bits is None, precision.is_wide) for precision in plan.layers.values())
        if modes not in self._last:
            self._last = {modes: self._calibrated.place(plan)}
        return self._last[modes]

    def time(self, plan: Plan) -> float:
        return estimated_time(self._calibrated.model.graph, self.place(plan), self._calibrated.shape, self.costs)

    def speed_up(self, plan: Plan) -> float:
        return self.float_time / max(1, self.time(plan))

    def weight_bytes(self, plan: Plan) -> float:
        return sum(count * self._bytes_a_weight(plan.layers[name]) for name, count in self.weights.items())

    def _bytes_a_weight(self, precision: Precision) -> float:
        if precision.bits is None:
            return 4
        return 0.5 if precision.bits <= 4 and self._calibrated.options.deployment.is_onnxruntime else 1

    def time_and_size(self, plan: Plan) -> float:
        """One percent of the first plan's time counts as much as one percent of the size at 8 bits."""
        return self.time(plan) / self.first_time + self.weight_bytes(plan) / max(1, self.weights.total())


@dataclass(frozen=True)
class Precisions:
    start: Plan
    upgrades: Collection[Upgrade]
    free: list[str] = field(repr=False)  # the layers that may change, in the graph's order
    open_modes: Collection[str]  # those that may take run-time ranges
    prices: Prices
    sensitivity: Callable[[], Sensitivity]  # it takes long to measure, and most models never need it

    @functools.cached_property
    def changes(self) -> list[Step]:
        steps = []
        for upgrade in self.upgrades:
            if upgrade in (Upgrade.FLOAT_ACTIVATIONS, Upgrade.WIDE_ACTIVATIONS):
                groups = self._runs()
            elif upgrade is Upgrade.RUN_TIME_RANGES:
                groups = self._readers_of_one_tensor()
            else:
                groups = [(name,) for name in self.free]
            steps += [Step(upgrade, group) for group in groups]
        return steps

    def _runs(self) -> list[tuple[str, ...]]:
        """Runs of neighbours, and last all the layers, for a tensor that distant ones share."""
        lengths = [length for length in range(1, _LONGEST_RUN + 1) if length < len(self.free)]
        runs = [self.free[at : at + length] for length in lengths for at in range(len(self.free) - length + 1)]
        return [*map(tuple, runs), tuple(self.free)]

    def _readers_of_one_tensor(self) -> list[tuple[str, ...]]:
        readers: dict[object, list[str]] = {}
        for layer in self.prices.place(self.start).layers:
            if layer.name in self.open_modes:
                readers.setdefault(layer.input, []).append(layer.name)
        return list(dict.fromkeys(map(tuple, readers.values())))

    def changed(self, plan: Plan, change: Step) -> Plan | None:
        upgraded = {name: _upgraded(plan.layers[name], change.upgrade) for name in change.layers}
        upgraded = {name: precision for name, precision in upgraded.items() if precision != plan.layers[name]}
        leaves_integers = change.upgrade in (Upgrade.FLOAT_ACTIVATIONS, Upgrade.FLOAT_WEIGHTS)
        result = plan.changed(upgraded, _REASON if leaves_integers else None)
        is_quantized = any(precision.bits for precision in result.layers.values())
        return result if upgraded and is_quantized else None

    def noise(self, plan: Plan) -> float:
        return self.sensitivity().of_plan(plan, self.prices.place(plan))

    def affected_by(self, change: Step) -> Iterable[Step]:
        if change.upgrade is Upgrade.WIDER_WEIGHTS:
            return [step for step in self.changes if step.layers == change.layers]
        places = [self.free.index(name) for name in change.layers]
        near = set(self.free[max(0, min(places) - 2) : max(places) + 3])
        return [step for step in self.changes if not near.isdisjoint(step.layers)]


def _upgraded(precision: Precision, upgrade: Upgrade) -> Precision:
    """The precision after the upgrade, which is the same where that does not apply."""
    if upgrade is Upgrade.WIDER_WEIGHTS and precision.bits is not None:
        return replace(precision, bits=8)
    if upgrade is Upgrade.RUN_TIME_RANGES and precision.mode == STATIC:
        return replace(precision, mode=DYNAMIC)
    if upgrade is Upgrade.WIDE_ACTIVATIONS:
        return replace(precision, is_wide=True)
    if upgrade is Upgrade.FLOAT_ACTIVATIONS:
        return replace(precision, mode=WEIGHTS_ONLY)
    if upgrade is Upgrade.FLOAT_WEIGHTS and precision.bits == 8:
        return FLOAT
    return precision
