"""The order in which training reads its samples, one epoch at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from modeltool.load.data.dataset import Batch, Data

_POOLED = 2048  # texts that are sorted by their length together
_LONGER = 1.15  # the longest text of a batch, over the shortest
_MOST_TOKENS = 2048  # of a batch, which bounds its memory

_Text = tuple[Batch, int]  # a row of a batch


def shuffled(data: Data, epoch: int) -> Iterator[Batch]:
    """Every sample once, in an order that follows from the seed and the epoch.

    Texts are read without padding, so a random order would give batches of one. Those of about one length go together.
    """
    seed = data.options.seed + epoch
    batches = replace(data, options=replace(data.options, seed=seed)).batches(shuffle=True)
    if not data.spec.takes_tokens:
        yield from batches
        return
    random, pool = np.random.default_rng(seed), list[_Text]()
    for batch in batches:
        if len(batch.ids) == data.batch_size or not _can_be_shortened(batch):
            yield batch
            continue
        pool += [(batch, row) for row in range(len(batch.ids))]
        if len(pool) >= _POOLED:
            yield from _by_length(pool, data.batch_size, random)
            pool = []
    yield from _by_length(pool, data.batch_size, random)


def _can_be_shortened(batch: Batch) -> bool:
    """Whether every input has an entry for each token, and no label has."""
    shapes = {array.shape for array in batch.inputs.values()}
    labels = [column[0] for column in (batch.targets, *batch.head_targets.values()) if column is not None]
    return len(shapes) == 1 and len(shapes.pop()) == 2 and not any(np.shape(one) == (_length(batch),) for one in labels)


def _length(batch: Batch) -> int:
    return next(iter(batch.inputs.values())).shape[1]


def _by_length(pool: Iterable[_Text], size: int, random: np.random.Generator) -> Iterator[Batch]:
    groups: list[list[_Text]] = []
    for text in sorted(pool, key=lambda text: _length(text[0])):
        if groups and _has_room(groups[-1], _length(text[0]), size):
            groups[-1].append(text)
        else:
            groups.append([text])
    return (_joined(groups[at]) for at in random.permutation(len(groups)))


def _has_room(group: list[_Text], length: int, size: int) -> bool:
    shortest = _length(group[0][0])
    return len(group) < min(size, _MOST_TOKENS // shortest) and length <= _LONGER * shortest


def _joined(texts: list[_Text]) -> Batch:
    """Truncate the texts to the first, which is the shortest. Each keeps its last token, which marks its end."""
    first = texts[0][0]
    kept = [*range(_length(first) - 1), -1]
    return Batch(
        inputs={name: np.stack([batch.inputs[name][row, kept] for batch, row in texts]) for name in first.inputs},
        ids=np.array([batch.ids[row] for batch, row in texts]),
        targets=None if first.targets is None else [batch.targets[row] for batch, row in texts if batch.targets],
        framings=[None] * len(texts),
        head_targets={name: [batch.head_targets[name][row] for batch, row in texts] for name in first.head_targets},
    )
