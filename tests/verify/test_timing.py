from functools import partial
from itertools import pairwise

from modeltool.verify import timing


def test_each_call_gets_the_place_after_the_first_and_keeps_its_own_times(monkeypatch):
    called = []

    def call(milliseconds):
        called.append(milliseconds)
        return milliseconds

    monkeypatch.setattr(timing, "_timed", lambda call: call())
    times = timing.every_run([partial(call, ms) for ms in (9, 1, 2, 3)], seconds=0, least_rounds=12, runs=1)
    assert times.tolist() == [[[9], [1], [2], [3]]] * 12
    assert {after for before, after in pairwise(called[4:]) if before == 9} == {1, 2, 3}
