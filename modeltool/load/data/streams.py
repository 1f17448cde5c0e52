"""Data that can only be iterated. It is read once into a temporary file, which gives each sample a lasting number."""

import pickle
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from modeltool.core.errors import InputError
from modeltool.core.messages import warn
from modeltool.load.data.arrays import Keys, label_fields
from modeltool.load.data.source import LabelColumns, Source, spread

MOST_SCANNED = 200_000  # where only some samples are wanted, so that an endless stream ends
GLIMPSED_WHOLE = 64  # samples that show what a part of a batch holds; each is read with its inputs

_Sample = tuple[dict[str, np.ndarray], dict[str, Any]]  # the inputs, and the other parts


@dataclass(frozen=True)
class RawBatch:
    """A batch as the user's data gives it. Each value has an entry for each sample."""

    inputs: Mapping[str, Any]
    others: Mapping[str, Any]  # among which are the labels
    keys: Keys


def spooled(batches: Iterable[RawBatch], limit: int | None, seed: int) -> Source:
    """Store every sample, or a uniform choice of `limit` of them (reservoir sampling)."""
    sizes, keys = {1}, Keys([], (), (), are_stated=False)

    def samples() -> Iterator[_Sample]:
        nonlocal keys
        for batch in batches:
            keys = batch.keys
            sizes.add(size := len(next(iter(batch.inputs.values()))))
            for row in range(size):
                inputs = {key: array[row] for key, array in batch.inputs.items()}
                yield inputs, {key: array[row] for key, array in batch.others.items()}

    file, lock, random = tempfile.TemporaryFile(), threading.Lock(), np.random.default_rng(seed)  # noqa: SIM115
    room, most = shutil.disk_usage(tempfile.gettempdir()).free // 2, limit and max(MOST_SCANNED, limit)
    # The sample's position in the stream and in the file, and those of its other parts that are single values.
    slots: dict[int, tuple[int, int, dict[str, Any]]] = {}
    for position, sample in enumerate(islice(samples(), most)):
        slot = position if limit is None or position < limit else int(random.integers(position + 1))
        if limit is None or slot < limit:
            slots[slot] = position, file.tell(), {key: value for key, value in sample[1].items() if value.size == 1}
            pickle.dump(sample, file)
        if file.tell() > room:
            raise InputError("The stream would fill the temporary folder. Pass --limit N, or a Dataset with a length.")
        if position + 1 == most != limit:
            warn(f"The samples were chosen among the first {most:,} of the stream.")
    kept = sorted(slots.values())

    def stored(at: int) -> _Sample:
        with lock:
            file.seek(kept[at][1])
            return pickle.load(file)

    def read(names: Sequence[str]) -> dict[str, Any]:
        if len(names) == 1 and all(names[0] in values for *_, values in kept):
            return label_fields(np.ravel([values[names[0]] for *_, values in kept]))
        return {"target": lambda at: joined([stored(at)[1][name] for name in names])}

    def glimpse(name: str) -> np.ndarray:
        return stacked_if_alike([stored(at)[1][name] for at in spread(len(kept), GLIMPSED_WHOLE)])

    weakref.finalize(stored, file.close)
    return Source(
        len(kept),
        lambda at: stored(at)[0],
        lambda at: str(kept[at][0]),
        columns=LabelColumns(keys.others, keys.labels, keys.are_stated, read, glimpse),
        batch_size=max(sizes) if max(sizes) > 1 else None,
    )


def joined(parts: Sequence[Any]) -> Any:
    """One sample's label from one part as it is, or from several as a row."""
    return parts[0] if len(parts) == 1 else np.concatenate([np.ravel(part) for part in parts])


def stacked_if_alike(values: Sequence[Any]) -> np.ndarray:
    return np.array(values if len({np.shape(value) for value in values}) == 1 else [])
