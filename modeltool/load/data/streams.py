"""Data that can only be iterated. It is read once into a temporary file, which gives each sample a lasting number."""

import pickle
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from modeltool.core.errors import InputError
from modeltool.core.messages import warn
from modeltool.load.data.source import Source

MOST_SCANNED = 200_000  # where only some samples are wanted, so that an endless stream ends


def spooled(batches: Iterable[tuple[dict[str, np.ndarray], Any]], limit: int | None, seed: int) -> Source:
    """Store every sample, or a uniform choice of `limit` of them (reservoir sampling)."""
    sizes = {1}

    def samples() -> Iterator[tuple[dict[str, np.ndarray], Any]]:
        for inputs, labels in batches:
            sizes.add(size := len(next(iter(inputs.values()))))
            for row in range(size):
                yield {key: array[row] for key, array in inputs.items()}, None if labels is None else labels[row]

    file, lock, random = tempfile.TemporaryFile(), threading.Lock(), np.random.default_rng(seed)  # noqa: SIM115
    room, most = shutil.disk_usage(tempfile.gettempdir()).free // 2, limit and max(MOST_SCANNED, limit)
    slots: dict[int, tuple[int, int, Any]] = {}  # the sample's position in the stream and in the file, and its class
    for position, sample in enumerate(islice(samples(), most)):
        slot = position if limit is None or position < limit else int(random.integers(position + 1))
        if limit is None or slot < limit:
            slots[slot] = position, file.tell(), sample[1] if np.asarray(sample[1]).size == 1 else None
            pickle.dump(sample, file)
        if file.tell() > room:
            raise InputError("The stream would fill the temporary folder. Pass --limit N, or a Dataset with a length.")
        if position + 1 == most != limit:
            warn(f"The samples were chosen among the first {most:,} of the stream.")
    kept = sorted(slots.values())

    def read(at: int) -> Any:
        with lock:
            file.seek(kept[at][1])
            return pickle.load(file)

    weakref.finalize(read, file.close)
    labels = None if any(label is None for *_, label in kept) else np.ravel([label for *_, label in kept])
    target = (lambda at: read(at)[1]) if kept and read(0)[1] is not None else None
    size = max(sizes) if max(sizes) > 1 else None
    return Source(len(kept), lambda at: read(at)[0], lambda at: str(kept[at][0]), labels, target, batch_size=size)
