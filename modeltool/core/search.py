"""The one search: the cheapest plan of a space that is within the limits. It knows nothing about what a plan is.

From the first plan it climbs a ladder. Each rung is the one before with the change that removes the most predicted
noise for its cost. Predictions are cheap and only set the order. The limits are measured, on as few rungs as possible.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

Plan = TypeVar("Plan")
Change = TypeVar("Change")

_LEAST_PRICE = 1e-4  # so that the changes that cost nothing are ranked by what they gain
_TINY = 1e-30  # a plan may have no noise at all


class Space(Protocol[Plan, Change]):
    """The plans to choose from: a first one, and changes that leave a plan at least as faithful."""

    @property
    def start(self) -> Plan: ...

    @property
    def changes(self) -> Sequence[Change]:
        """Of two that are worth the same, the earlier is taken. They must be hashable."""

    def changed(self, plan: Plan, change: Change) -> Plan | None:
        """The plan with the change, or None if the change does not apply to it."""

    def noise(self, plan: Plan) -> float:
        """The predicted power of the plan's error, in any unit."""

    def affected_by(self, change: Change) -> Iterable[Change]:
        """The changes that this one may make more worthwhile."""


@dataclass(frozen=True)
class Demands(Generic[Plan]):
    """The limits of a search. Without any, it gives the first plan."""

    # Measured. A more faithful plan is taken to be good enough too.
    is_enough: Callable[[Plan], bool] = lambda _: True
    # Measured. A costlier plan is taken not to fit either. This outranks `is_enough`.
    fits: Callable[[Plan], bool] = lambda _: True
    # Asked of every rung, so it must be quick. A change that it refuses is passed over.
    allows: Callable[[Plan], bool] = lambda _: True
    # Changes that are worth this much are taken even if the plan is good enough without them. A change's worth is the
    # fall in the logarithm of the noise over the rise in cost. So 0 takes all, and infinity those that save cost.
    least_worth: float | None = None
    ample_noise: float = -math.inf  # once the predicted noise is down to this, no change is taken unasked


@dataclass(frozen=True)
class Found(Generic[Plan]):
    plan: Plan
    is_enough: bool  # if not, it is the nearest plan


@dataclass(frozen=True)
class _Rung(Generic[Plan]):
    plan: Plan
    noise: float
    cost: float


def search(space: Space[Plan, Change], limits: Demands[Plan], cost: Callable[[Plan], float]) -> Found[Plan]:
    """The cheapest plan that is good enough and fits, or else the nearest. A `cost` of 0.0001 counts as none."""
    if limits.least_worth is None and limits.is_enough(space.start):
        return Found(space.start, True)
    ladder = _climb(space, limits.allows, cost)
    rungs = [next(ladder)]

    def reach(index: int) -> int:
        """Climb to this rung, and give its index. On a shorter ladder, give that of the last."""
        while len(rungs) <= index and (rung := next(ladder, None)) is not None:
            rungs.append(rung)
        return min(index, len(rungs) - 1)

    low = 0
    if limits.least_worth is not None:
        while rungs[-1].noise > limits.ample_noise and (rung := next(ladder, None)) is not None:
            rungs.append(rung)
        low = _most_worthwhile(rungs, limits.least_worth)
    # Most searches end on an early rung, so the steps start small and grow.
    high, step = low, 1
    while not (is_enough := limits.is_enough(rungs[high].plan)) and reach(high + step) > high:
        low, high, step = high + 1, reach(high + step), 3 * step
    if is_enough:
        high = bisect_left(rungs, True, low, high, key=lambda rung: limits.is_enough(rung.plan))
    if high == 0 or limits.fits(rungs[high].plan):
        return Found(rungs[high].plan, is_enough)
    too_large = bisect_left(rungs, True, 1, high, key=lambda rung: not limits.fits(rung.plan))
    nearest = rungs[too_large - 1].plan
    return Found(nearest, limits.is_enough(nearest))


def _climb(
    space: Space[Plan, Change], allows: Callable[[Plan], bool], cost: Callable[[Plan], float]
) -> Iterator[_Rung[Plan]]:
    """Yield the first plan, and then the plan after each best change."""

    def rung_after(change: Change) -> _Rung[Plan] | None:
        plan = space.changed(current.plan, change)
        return None if plan is None else _Rung(plan, space.noise(plan), cost(plan))

    def rank(after: _Rung[Plan] | None) -> tuple[bool, float]:
        """Savings come first, and then the most gain for the price. Anything under `useless` is never taken."""
        if after is None or after.noise > current.noise:
            return useless
        gain, price = current.noise - after.noise, after.cost - current.cost
        return (True, -price) if price < 0 else (False, gain / (price + _LEAST_PRICE))

    useless = (False, 0.0)
    current = _Rung(space.start, space.noise(space.start), cost(space.start))
    yield current
    ranks = {change: rank(rung_after(change)) for change in space.changes}
    while ranks:
        best = max(ranks, key=ranks.__getitem__)
        if ranks[best] <= useless:
            return
        after = rung_after(best)
        if rank(after) < ranks[best]:  # an earlier change took some of its gain, so another may now be better
            ranks[best] = rank(after)
            if ranks[best] <= useless or ranks[best] < max(ranks.values()):
                continue
        del ranks[best]
        if after is not None and allows(after.plan):
            current = after
            yield current
            ranks |= {change: rank(rung_after(change)) for change in space.affected_by(best) if change in ranks}


def _most_worthwhile(rungs: Sequence[_Rung[Plan]], least_worth: float) -> int:
    """The index of the rung to climb to. A poor change on the way is taken if those after it make up for it."""
    best = 0
    for index, rung in enumerate(rungs[1:], 1):
        price = rung.cost - rungs[best].cost
        gain = math.log((rungs[best].noise + _TINY) / (rung.noise + _TINY))
        if price < 0 or gain / (price + _LEAST_PRICE) >= least_worth:
            best = index
    return best
