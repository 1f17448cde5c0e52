"""The widths of the groups as a space to search: how many units each keeps, for a given time."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import gcd

import numpy as np

from modeltool.core.search import Demands, search
from modeltool.pruning.prices import Prices, Widths
from modeltool.quantization.channels.groups import Group

# So many units of a group, in the order in which they should go, and the loss of each.
Ranking = Callable[[Group, int], tuple[np.ndarray, np.ndarray]]

_NARROW = (8, 4)  # channels; the only widths below the kernels' own
_MOST_LOST = 0.25  # of a group in one round, since the saliency only holds for small changes
_MOST_OF_THE_POSSIBLE, _NOT_WORTH_A_ROUND = 0.7, 1.015
_LEVELS_TO_GO = 3  # a branch may go whole once it is this near to its narrowest


def levels_of(group: Group, vector_width: int) -> list[int]:
    """The numbers of units that a group may keep, from the fewest up: those that fill the kernels' vectors."""
    count, step = len(group.units), vector_width // gcd(vector_width, group.unit_width)
    narrow = {width // group.unit_width for width in _NARROW if width % group.unit_width == 0}
    return sorted({*range(step, count, step), *(level for level in narrow if level < count), count})


def narrowest(groups: Sequence[Group], vector_width: int) -> Widths:
    return tuple(levels_of(group, vector_width)[0] for group in groups)


@dataclass(frozen=True)
class _Widenings:
    """It starts with each group as narrow as one round allows. A change widens one group to some level."""

    levels: list[list[int]]
    losses: list[np.ndarray]  # of each group, by the number of units that it loses

    @property
    def start(self) -> Widths:
        return tuple(levels[0] for levels in self.levels)

    @property
    def changes(self) -> list[tuple[int, int]]:
        return [(at, level) for at, levels in enumerate(self.levels) for level in levels[1:]]

    def changed(self, plan: Widths, change: tuple[int, int]) -> Widths | None:
        at, level = change
        return (*plan[:at], level, *plan[at + 1 :]) if level > plan[at] else None

    def noise(self, plan: Widths) -> float:
        return float(sum(self.losses[at][self.levels[at][-1] - width] for at, width in enumerate(plan)))

    def affected_by(self, change: tuple[int, int]) -> Iterable[tuple[int, int]]:
        return [(change[0], level) for level in self.levels[change[0]][1:]]


def units_to_remove(
    groups: Sequence[Group],
    least_needed: Ranking,
    prices: Prices,
    most_time: float,
    vector_width: int,
    least_time: float,
) -> np.ndarray:
    """The units whose loss matters least, so that the graph takes at most this time, or as little as one round may.

    A branch stays if the graph would take under `least_time` without it, as a U-Net would without its deeper levels.
    """
    levels, ranked, losses = [], [], []
    for at, group in enumerate(groups):
        every = levels_of(group, vector_width)
        can_go = prices.can_go[at] and prices.time((*prices.whole[:at], 0, *prices.whole[at + 1 :])) >= least_time
        allowed = sum(level >= (1 - _MOST_LOST) * every[-1] for level in every)
        levels.append([0, *every] if can_go and len(every) <= _LEVELS_TO_GO else every[-max(2, allowed) :])
        units, each = least_needed(group, len(group.units) - levels[-1][0])
        ranked.append(units)
        losses.append(np.concatenate([[0], np.cumsum(each + 1e-30)]))
    space = _Widenings(levels, losses)
    # If a round took all that it can, every group would lose its quarter, whatever the saliency says.
    least = prices.time(space.start)
    limit = prices.time() - _MOST_OF_THE_POSSIBLE * (prices.time() - least)
    if limit < _NOT_WORTH_A_ROUND * most_time:
        limit = max(most_time, least)
    demands = Demands[Widths](allows=lambda widths: prices.time(widths) <= limit, least_worth=0)
    widths = search(space, demands, lambda widths: prices.time(widths) / limit).plan
    return np.concatenate(
        [units[: whole - width] for units, whole, width in zip(ranked, prices.whole, widths, strict=True)]
    )
