"""The search, on a space that is no quantizer: parts that each add some noise, and can be mended at a price."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import pytest

from modeltool.core.search import Demands, search


@dataclass(frozen=True)
class Parts:
    """A plan is the set of the parts that are mended."""

    noises: tuple
    prices: tuple
    start: frozenset = frozenset()

    @property
    def changes(self):
        return range(len(self.noises))

    def changed(self, plan, change):
        return None if change in plan else plan | {change}

    def noise(self, plan):
        return 0.01 + sum(noise for at, noise in enumerate(self.noises) if at not in plan)

    def affected_by(self, change):
        return ()

    def cost(self, plan):
        return 1 + sum(self.prices[at] for at in plan)


def random_parts(seed, count):
    random = np.random.default_rng(seed)
    return Parts(tuple(random.lognormal(0, 2, count)), tuple(random.uniform(0.01, 0.2, count)))


@pytest.mark.parametrize("seed", range(20))
def test_no_plan_is_both_cheaper_and_more_faithful_and_none_of_its_changes_is_idle(seed):
    parts = random_parts(seed, 8)
    most = parts.noise(parts.start) * 10 ** (-seed / 10 - 0.1)
    found = search(parts, Demands(lambda plan: parts.noise(plan) <= most), parts.cost)
    assert found.is_enough and parts.noise(found.plan) <= most
    last = min(found.plan, key=lambda at: parts.noises[at] / parts.prices[at])
    assert parts.noise(found.plan - {last}) > most
    for size in range(9):
        for other in map(frozenset, itertools.combinations(range(8), size)):
            assert parts.cost(other) > parts.cost(found.plan) - 1e-3 or parts.noise(other) > parts.noise(found.plan)


def test_a_first_plan_that_is_enough_needs_no_prediction():
    parts = Parts(None, None)
    assert search(parts, Demands(), parts.cost).plan == parts.start


@pytest.mark.parametrize("needed", [1, 7, 150, 300])
def test_few_plans_are_measured(needed):
    parts, asked = random_parts(0, 300), set()

    def is_enough(plan):
        asked.add(plan)
        return len(plan) >= needed

    assert len(search(parts, Demands(is_enough), parts.cost).plan) == needed
    assert len(asked) <= 2 + 2 * math.log2(needed)


def test_limits_that_cannot_be_met_give_the_nearest_plan():
    parts = random_parts(0, 6)
    found = search(parts, Demands(lambda plan: False), parts.cost)
    assert not found.is_enough and len(found.plan) == 6


@pytest.mark.parametrize("room", range(7))
def test_fitting_outranks_being_enough(room):
    parts = random_parts(1, 6)
    found = search(parts, Demands(lambda plan: len(plan) >= 4, lambda plan: len(plan) <= room), parts.cost)
    assert (len(found.plan), found.is_enough) == (min(4, room), room >= 4)


def test_a_change_that_is_not_allowed_is_passed_over():
    parts = Parts((100, 1, 1), (0.5, 0.1, 0.1))
    demands = Demands(allows=lambda plan: parts.cost(plan) < 1.3, least_worth=0)
    assert search(parts, demands, parts.cost).plan == {1, 2}


@pytest.mark.parametrize(("worth", "plan"), [(None, set()), (math.inf, {2}), (4, {0, 2}), (0, {0, 1, 2})])
def test_changes_that_are_worth_enough_are_taken_unasked(worth, plan):
    """The first halves the noise for a tenth of the cost, the second costs far more, and the third saves cost."""
    parts = Parts((1, 1, 0, 0), (0.1, 2, -0.1, 0.1))
    assert search(parts, Demands(least_worth=worth), parts.cost).plan == plan


def test_no_change_is_taken_unasked_once_the_noise_is_low():
    parts = Parts((1, 0.1, 0.01), (0.01,) * 3)
    assert search(parts, Demands(least_worth=1, ample_noise=0.05), parts.cost).plan == {0, 1}


def test_a_poor_change_is_taken_if_the_next_makes_up_for_it():
    """Halving the noise is worth 3.4, and then removing the rest 22."""
    parts = Parts((1, 1), (0.2, 0.21))
    assert search(parts, Demands(least_worth=4), parts.cost).plan == {0, 1}


def test_a_change_whose_gain_another_took_is_ranked_anew():
    class Overlapping(Parts):
        def noise(self, plan):
            return super().noise(plan | {0, 1} if plan & {0, 1} else plan)

    parts = Overlapping((5, 5, 1), (0.1, 0.2, 0.3))
    assert search(parts, Demands(least_worth=0), parts.cost).plan == {0, 2}
