"""The memory and the time that a verdict adds to the outputs themselves, at a usual size and at ten times that.

python benchmarks/verdict_memory.py
"""

import time
import tracemalloc
from collections.abc import Callable

import numpy as np
from common import print_machine, print_table

from modeltool.options.groups import ScoreOptions
from modeltool.verify.decisions.base import Seen
from modeltool.verify.decisions.facts import Facts
from modeltool.verify.judging.meaning import meaning_of
from modeltool.verify.judging.reference import Reference

Batches = list[dict[str, np.ndarray]]
_RANDOM = np.random.default_rng(0)


def _anchors(count: int) -> Batches:
    """A box and a score for each anchor, before any NMS, for 8 images."""
    corners = _RANDOM.uniform(0, 600, (8, 1, count, 2)).astype(np.float32)
    scores = _RANDOM.random((8, 1, count), np.float32) ** 40
    return [{"boxes": np.dstack([at, at + 40]), "scores": score} for at, score in zip(corners, scores, strict=True)]


def _yolo(count: int) -> Batches:
    rows = _RANDOM.random((8, 1, 84, count), np.float32)
    rows[:, :, :4], rows[:, :, 4:] = 20 + 300 * rows[:, :, :4], rows[:, :, 4:] ** 4000
    return [{"output": image} for image in rows]


def _tokens(count: int) -> Batches:
    """Texts of 64 chosen tokens from a vocabulary of 50,000."""
    return [{"tokens": _RANDOM.zipf(1.1, (32, 64)) % 50_000} for _ in range(count // 32)]


def _classes(count: int) -> Batches:
    """Chosen classes, of as many as there are samples."""
    return [{"label": _RANDOM.integers(0, count, 32)} for _ in range(count // 32)]


CASES: dict[str, tuple[Callable[[int], Batches], int]] = {
    "anchors, as boxes and scores": (_anchors, 8400),
    "anchors, as YOLOv8": (_yolo, 8400),
    "samples of 64 tokens": (_tokens, 256),
    "samples, and as many classes": (_classes, 1024),
}


def measured(batches: Batches) -> str:
    def judge() -> None:
        Reference(seen, meaning_of(seen, Facts(), ScoreOptions())).measure(other)

    image = np.broadcast_to(np.float32(0), (32, 3, 640, 640))
    seen = [Seen({"x": image[: len(next(iter(batch.values())))]}, batch) for batch in batches]
    other = [{n: a * np.float32(1.001) if a.dtype.kind == "f" else a for n, a in batch.items()} for batch in batches]
    start = time.process_time()
    judge()
    seconds = time.process_time() - start
    tracemalloc.start()  # it slows the work, so the time comes from the run before
    judge()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{peak / 1e6:.1f} MB, {seconds:.1f} s"


def main() -> None:
    print_machine()
    rows = (
        [f"{size:,} {name}", measured(make(size)), measured(make(10 * size))] for name, (make, size) in CASES.items()
    )
    print_table(["outputs", "at that size", "at ten times"], rows)


if __name__ == "__main__":
    main()
