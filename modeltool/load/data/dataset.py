"""A chosen part of a source, as a stream of batches that are ready for the model."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import numpy as np
from PIL import Image

from modeltool.core.cpu import this_cpu
from modeltool.core.errors import InputError, brief
from modeltool.core.ranks import ALONE, Ranks
from modeltool.core.spec import InputSpec, Preprocess
from modeltool.load.data import images
from modeltool.load.data.images import Framing
from modeltool.load.data.loaders import Loader
from modeltool.load.data.prepare import is_image, prepare
from modeltool.load.data.selection import held_out, in_proportion
from modeltool.load.data.source import Source
from modeltool.load.data.streams import RawBatch, joined
from modeltool.options.groups import DataOptions

DEFAULT_BATCH_SIZE = 32
UNREADABLE = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)

_Sample = tuple[int, dict[str, np.ndarray], Framing | None, list[Any]]  # its number, inputs, framing and targets


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, np.ndarray]
    ids: np.ndarray  # the samples' numbers in the source
    targets: Sequence[Any] | None
    framings: Sequence[Framing | None]
    head_targets: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # for each of the data's `heads`

    def of_head(self, name: str) -> "Batch":
        return replace(self, targets=self.head_targets[name])


@dataclass(frozen=True, eq=False)
class Head:
    """The labels for one of a model's several outputs."""

    source: Source | Loader  # the data's, with these labels
    position: int  # of the output, for a model that gives its outputs other names
    has_the_classes: bool  # whether the model's list of class names is about this output


@dataclass(frozen=True, eq=False)
class Data:
    label: str
    source: Source | Loader
    indices: np.ndarray  # the numbers of the source's samples that this data holds, ascending
    spec: InputSpec
    options: DataOptions
    function: Callable[..., Any] | None = None
    skipped: set[str] = field(default_factory=set)
    largest_batch: int = 2**31
    # The outputs that have labels. `source` has those of the first. If it is empty, labels are for the main output.
    heads: Mapping[str, Head] = field(default_factory=dict)
    # Where the model's normalisation is not known: each that it may have. The samples take turns, in place of `spec`'s.
    normalisations: tuple[Preprocess, ...] = ()

    @property
    def size(self) -> int:
        return len(self.indices)

    @property
    def batch_size(self) -> int:
        return min(self.options.batch_size or self.source.batch_size or DEFAULT_BATCH_SIZE, self.largest_batch)

    @property
    def batch_count(self) -> int:
        return -(-self.size // self.batch_size)

    def name(self, number: int) -> str:
        return self.source.name(number) if isinstance(self.source, Source) else str(number)

    def of_head(self, name: str) -> "Data":
        """The data with the labels for this output alone."""
        return replace(self, source=self.heads[name].source, heads={name: self.heads[name]})

    @property
    def labelled_sources(self) -> list[Source | Loader]:
        return [head.source for head in self.heads.values()] or [self.source]

    def at_most(self, count: int) -> "Data":
        """A seeded choice of samples, with the classes in proportion."""
        return replace(self, indices=in_proportion(self.indices, self.source.labels, count, self.options.seed))

    def split(self, count: int) -> tuple["Data", "Data"]:
        """The rest, and `count` samples that are held out from it: seeded, disjoint and in proportion."""
        part = held_out(self.indices, self.source.labels, count, self.options.seed)
        return replace(self, indices=np.setdiff1d(self.indices, part)), replace(self, indices=part)

    def under(self, preprocess: Preprocess | None) -> "Data":
        """The data with all of its pictures prepared in this way."""
        return replace(self, spec=replace(self.spec, preprocess=preprocess), normalisations=())

    def _spec_for(self, number: int) -> InputSpec:
        if not (count := len(self.normalisations)):
            return self.spec
        turn = number + number // count  # classes may take turns too, and each must meet every normalisation
        return replace(self.spec, preprocess=self.normalisations[turn % count])

    def in_batches_of(self, size: int) -> "Data":
        return replace(self, options=replace(self.options, batch_size=size))

    def sample_bytes(self) -> int:
        return max(1, sum(array.nbytes for array in self.first().inputs.values()))

    def first(self, count: int = 1) -> Batch:
        """A few samples from across the data."""
        few = self.at_most(count + 8 * self.options.skip_unreadable)
        return next(iter(replace(few, skipped=set()).in_batches_of(count).batches()))

    def batches(self, *, shuffle: bool = False, augment: bool = False, ranks: Ranks = ALONE) -> Iterator[Batch]:
        order = np.random.default_rng(self.options.seed).permutation(self.indices) if shuffle else self.indices
        plan = [order[at : at + self.batch_size].tolist() for at in range(0, len(order), self.batch_size)]
        plan = plan[ranks.index :: ranks.count]
        if isinstance(self.source, Source):
            parts = _ahead(self._read, plan, self.options.workers)
        else:
            parts = map(self._prepared, plan, self.source.batches(plan))
        count = 0
        for batch in (batch for part in parts for batch in part):
            count += 1
            yield self._augmented(batch) if augment else batch
        if not count and ranks.count == 1:
            raise InputError(f"'{self.label}' gave no readable samples.")

    def _read(self, numbers: list[int]) -> list[Batch]:
        assert isinstance(self.source, Source)
        samples = []
        for number in numbers:
            try:
                targets = [_target(source, number) for source in self.labelled_sources if isinstance(source, Source)]
                prepared = prepare(self.source.inputs(number), self._spec_for(number), self.function)
                samples.append((number, *prepared, targets))
            except UNREADABLE as error:
                if not self.options.skip_unreadable:
                    cause = "it is not an image" if isinstance(error, Image.UnidentifiedImageError) else brief(error)
                    raise InputError(
                        f"Cannot read '{self.name(number)}': {cause}. Remove it, or pass --skip-unreadable."
                    ) from error
                self.skipped.add(self.name(number))
        return _stacked(samples, self.spec, list(self.heads))

    def _prepared(self, numbers: list[int], batch: RawBatch) -> list[Batch]:
        samples, label_keys = [], [source.label_keys for source in self.labelled_sources if isinstance(source, Loader)]
        for row, number in enumerate(numbers):
            raw = {key: array[row] for key, array in batch.inputs.items()}
            prepared = prepare(raw, self._spec_for(number), self.function)
            targets = [joined([batch.others[key][row] for key in keys]) if keys else None for keys in label_keys]
            samples.append((number, *prepared, targets))
        return _stacked(samples, self.spec, list(self.heads))

    def _augmented(self, batch: Batch) -> Batch:
        name, array = next(iter(batch.inputs.items()))
        if array.ndim != 4:
            raise InputError("--augment crops and flips images, and this data holds none. Leave it out.")
        randoms = [np.random.default_rng([self.options.seed, number]) for number in batch.ids]
        changed = np.stack([images.augment(*pair) for pair in zip(array, randoms, strict=True)])
        return replace(batch, inputs=batch.inputs | {name: changed})

    def is_preprocessed(self) -> bool:
        if self.function is not None:
            return True
        if isinstance(self.source, Source):
            if self.source.preparation:
                return False
            with suppress(*UNREADABLE):  # reading the data reports or skips it
                value = next(iter(self.source.inputs(int(self.indices[0])).values()))
                return is_image(value, next(iter(self.spec.tensors or self.spec.guessed), None))
        return self.first().framings[0] is not None

    def preprocessing(self) -> str:
        if isinstance(self.source, Source) and self.source.preparation:
            return self.source.preparation + (f", {self.spec.preprocess}" if self.function else "")
        if not self.is_preprocessed():
            return "none: arrays go to the model as they are"
        if self.normalisations:
            return f"{self.normalisations[0]}, and {len(self.normalisations) - 1} other normalisation(s) in turn"
        is_raw = bool(self.spec.tensors) and self.spec.tensors[0].dtype == "uint8"
        return f"{self.spec.preprocess or '0..1 (from no setting)'}{', inside the model' if is_raw else ''}"

    def fingerprints(self) -> Iterator[tuple[int, int]]:
        """Each sample's number and a digest of its content, to find the same sample in another data set."""

        def digest(row: Iterable[Any]) -> int:
            content = b"".join(part if isinstance(part, bytes) else part.tobytes() for part in row)
            return int.from_bytes(hashlib.sha256(content).digest()[:7])

        if isinstance(self.source, Source):
            for number in self.indices.tolist():
                with suppress(*UNREADABLE):
                    yield number, digest(self.source.inputs(number).values())
            return
        for batch in self.under(self.spec.preprocess).batches():
            yield from zip(batch.ids.tolist(), map(digest, zip(*batch.inputs.values(), strict=True)), strict=True)


def _target(source: Source, number: int) -> Any:
    if source.labels is not None:
        return source.labels[number]
    target = source.target(number) if source.target else None
    return images.decode_mask(target) if isinstance(target, bytes) else target


def _stacked(samples: list[_Sample], spec: InputSpec, heads: list[str]) -> list[Batch]:
    """Stack samples into batches: one for each run that agrees in its sizes, and in any input that a batch shares."""
    shared = {tensor.name for tensor in spec.tensors if tensor.batch_axis is None}

    def kind(sample: _Sample) -> list[Any]:
        return [array.tobytes() if name in shared else array.shape for name, array in sample[1].items()]

    batches = []
    for _, run in groupby(samples, kind):
        numbers, inputs, framings, targets = zip(*run, strict=True)
        stacked = {name: np.stack([value[name] for value in inputs]) for name in inputs[0]}
        columns = [list(column) for column in zip(*targets, strict=True)]
        first = None if columns[0][0] is None else columns[0]
        batches.append(Batch(stacked, np.array(numbers), first, framings, dict(zip(heads, columns, strict=False))))
    return batches


def _ahead(
    read: Callable[[list[int]], list[Batch]], plan: list[list[int]], workers: int | None
) -> Iterator[list[Batch]]:
    """Decode a few batches ahead, in threads: Pillow and numpy release the interpreter lock."""
    workers = min(8, this_cpu().cores) if workers is None else workers
    if workers == 0:
        yield from map(read, plan)
        return
    pool = ThreadPoolExecutor(workers)
    try:
        pending = deque(pool.submit(read, numbers) for numbers in plan[:workers])
        for position in range(len(plan)):
            ready = pending.popleft().result()
            pending.extend(pool.submit(read, numbers) for numbers in plan[position + workers : position + workers + 1])
            yield ready
    finally:
        pool.shutdown(cancel_futures=True)
