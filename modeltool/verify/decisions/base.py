"""The shape that every decoder has, and what it gets to see."""

import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from modeltool.core.examples import Arrays
from modeltool.core.output_spec import OutputSpec
from modeltool.verify.judging.agreement import Rule, Tally


@dataclass(frozen=True)
class Seen:
    """A batch, and what a model made of it."""

    inputs: Arrays
    outputs: Arrays

    @property
    def count(self) -> int:
        return next((len(array) for array in self.inputs.values() if array.ndim), 1)

    def rows(self, name: str) -> np.ndarray:
        """An output with the samples on its first axis. One that lacks that axis is only ever run on one sample."""
        array = np.asarray(self.outputs[name])
        if array.shape[:1] == (self.count,):
            return array
        return array.swapaxes(0, 1) if array.ndim == 3 and array.shape[1] == self.count else array[None]

    def padding(self, array: np.ndarray) -> np.ndarray | None:
        """Which samples × positions of the array are only there to fill the batch."""
        mask = self.inputs.get("attention_mask")
        return mask == 0 if mask is not None and mask.ndim == 2 and array.shape[:2] == mask.shape else None

    @property
    def image_size(self) -> tuple[int, int] | None:
        """Height and width, if the first input is an image."""
        shape = next(iter(self.inputs.values())).shape
        if len(shape) != 4:
            return None
        return (shape[1], shape[2]) if shape[3] <= 4 < shape[1] else (shape[2], shape[3])


@dataclass(frozen=True)
class Clues:
    """What is known of a model when the meaning of its outputs is sought."""

    batches: Sequence[Seen]
    names: Sequence[str]  # the outputs that nothing has claimed yet
    architecture: str = ""  # in lower case
    makers: dict[str, str] = field(default_factory=dict)  # for each output, the last operator that changes values
    varying: frozenset[str] = frozenset()  # the outputs whose length depends on the data
    class_count: int | None = None  # of the names that the model records
    has_real_inputs: bool = True  # what a model makes of noise says little

    def first(self, name: str) -> np.ndarray:
        return self.batches[0].rows(name)

    def columns(self, name: str, axis: int = -1, most: int = 2**21) -> np.ndarray:
        """About `most` of an output's values, as rows of the numbers along `axis`. Padding is left out."""
        width, found = self.first(name).shape[axis], []
        for seen in (batch for batch in self.batches if batch.rows(name).shape[axis] == width):
            array = np.moveaxis(seen.rows(name), axis, -1)
            padding = seen.padding(array) if array.ndim == 3 else None
            rows = (array if padding is None else array[~padding]).reshape(-1, width)
            found.append(rows[:: (rows.size * len(self.batches) // most) | 1])
        return np.concatenate(found).astype(np.float32)


class Fit(enum.IntEnum):
    POSSIBLE = 1  # the shapes allow it, so it is taken if the user or the labels ask for it
    LIKELY = 2
    CERTAIN = 3


@dataclass(frozen=True)
class Guess:
    fit: Fit
    outputs: tuple[str, ...]
    evidence: str
    details: dict[str, Any] = field(default_factory=dict)  # further fields of the OutputSpec


@dataclass(frozen=True)
class Section:
    """Values of one meaning. `take` gives them as samples × positions… × channels."""

    name: str
    take: Callable[[Seen], np.ndarray]
    is_decided: bool = True  # the decisions rest on it, so they can vouch for it
    splits: bool = False  # its channels may differ in meaning
    scores: str | None = None  # 'logits' or 'probabilities', if its channels are classes
    is_only_channels: bool = False  # another section has its values, so it only shows a channel that is broken
    is_coordinates: bool = False  # of boxes, whose error counts only against the size of the picture

    @property
    def is_probability(self) -> bool:
        return self.scores == "probabilities"


@dataclass(frozen=True)
class Decoder:
    name: str
    kind: str
    tasks: tuple[str, ...]  # the values of --task that it serves
    recognise: Callable[[Clues, str], Guess | None]  # given the name of one of the outputs that it would read
    sections: Callable[[OutputSpec], Iterable[Section]]
    # These three are None where the output holds no decisions. `decode` gives an item for each sample.
    decode: Callable[[Seen, OutputSpec], Iterable[Any]] | None = None
    match: Callable[[Sequence[Any], Sequence[Any], OutputSpec], Iterable[Tally]] | None = None
    rule: Rule | None = None
    scores_overlap: bool = False  # whether a box's score is trained to be its overlap with the right one


def whole_output(spec: OutputSpec) -> list[Section]:
    """Each output as one section, with `spec.axis` as its channels."""

    def section(name: str) -> Section:
        return Section(name, lambda seen: channels_last(seen.rows(name), spec.axis), scores=spec.scores)

    return [section(name) for name in spec.outputs]


def channels_last(array: np.ndarray, axis: int) -> np.ndarray:
    return array[:, None] if array.ndim == 1 else np.moveaxis(array, axis, -1)
