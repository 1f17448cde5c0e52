"""Latency, from interleaved runs, so that a drifting machine slows all contenders alike."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

_RUNS_A_TURN = 3  # and as many to warm up
_LONG_MS = 200


@dataclass(frozen=True)
class SpeedUp:
    """Medians in milliseconds. The spread is the middle half of the rounds' ratios."""

    reference_ms: float
    latency_ms: float
    ratio: float
    spread: tuple[float, float]
    gpu: str | None = None  # on which both ran, if not on the CPU


def interleaved(calls: Sequence[Callable[[], object]], seconds: float, least_rounds: int = 5) -> np.ndarray:
    """Time the calls in turns. Gives median milliseconds, as rounds × calls."""
    is_long = min(map(_timed, calls)) > _LONG_MS  # cold caches then make no difference, and every run is dear
    return np.median(every_run(calls, seconds, least_rounds, 1 if is_long else _RUNS_A_TURN), axis=2)


def every_run(
    calls: Sequence[Callable[[], object]], seconds: float, least_rounds: int = 5, runs: int = _RUNS_A_TURN
) -> np.ndarray:
    """Time the calls in turns: milliseconds, as rounds × calls × runs. A turn's first run finds cold caches."""
    for call in calls:
        for _ in range(runs):
            call()
    rounds: list[list[list[float]]] = []
    order = np.random.default_rng(0)
    deadline = time.perf_counter() + seconds
    while len(rounds) < least_rounds or time.perf_counter() < deadline:
        # The call after a larger model finds the coldest caches, which costs it about 2 %, so each gets that place.
        turns = [0, *1 + order.permutation(len(calls) - 1)]
        times = {at: [_timed(calls[at]) for _ in range(runs)] for at in turns}
        rounds.append([times[at] for at in range(len(calls))])
    return np.array(rounds)


def _timed(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return 1000 * (time.perf_counter() - start)


def speed_up(reference: np.ndarray, other: np.ndarray) -> SpeedUp:
    low, middle, high = map(float, np.percentile(reference / other, [25, 50, 75]))
    return SpeedUp(float(np.median(reference)), float(np.median(other)), middle, (low, high))
