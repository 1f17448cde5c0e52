"""The batches that a student learns from: inputs and targets, checked and augmented."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from modeltool.backends.base import Runner
from modeltool.core.errors import InputError
from modeltool.core.examples import Arrays
from modeltool.load.data import dataset
from modeltool.options.groups import ScoreOptions
from modeltool.options.regime import FinetuneOptions
from modeltool.training.augmenting import augmented, possible
from modeltool.training.losses import Objective
from modeltool.training.shuffling import shuffled
from modeltool.training.targets import Labels, labels_for
from modeltool.verify.judging.reference import Reference
from modeltool.verify.tasks.base import Context

_FOR_LONG_TRAINING = {"rotate", "jitter"}  # they gain only after many epochs, and reach beyond calibrated ranges


@dataclass(frozen=True)
class Batch:
    inputs: Arrays
    targets: Sequence[np.ndarray]  # for each output that has labels
    ids: np.ndarray  # the samples' numbers in the source

    def __len__(self) -> int:
        return len(self.ids)

    def part(self, rows: slice) -> "Batch":
        inputs = {name: array[rows] for name, array in self.inputs.items()}
        return Batch(inputs, [targets[rows] for targets in self.targets], self.ids[rows])


@dataclass(frozen=True)
class Batches:
    """Makes batches of the data, and gives their loss."""

    objective: Objective
    augmentation: tuple[str, ...]
    context: Context
    # The teacher may know the held-back samples by heart. Training then seems not to help, unless they are changed.
    augments_held: bool = False

    def held(self, data: dataset.Data) -> Iterator[Batch]:
        """The batches that choose the best state. They are the same each time."""
        for number, read in enumerate(shuffled(data, 0) if self.augments_held else data.batches()):
            yield self.of(read)
            if self.augments_held and self.augmentation:
                yield self.of(read, [data.options.seed, number])

    def of(self, read: dataset.Batch, seed: list[int] | None = None) -> Batch:
        """The samples with their targets. Given a seed, they are augmented."""
        self._require_finite(read.inputs.values(), read.ids, "holds")
        targets = [labels.targets(read) for labels in self.objective.labels]
        if seed is None or not self.augmentation:
            return Batch(read.inputs, targets, read.ids)
        name, first = next(iter(read.inputs.items()))
        # One seed makes the same changes, so the targets of every head go with the inputs of the first.
        changed = [augmented(first, own, self.augmentation, seed) for own in tuple(targets) or (None,)]
        return Batch(read.inputs | {name: changed[0][0]}, [own for _, own in changed if own is not None], read.ids)

    def loss(self, outputs: list[torch.Tensor], batch: Batch) -> torch.Tensor:
        return self.objective(outputs, batch.inputs, batch.targets)

    def blame(self, batch: Batch) -> None:
        """Name the sample on which the original model itself fails, if there is one."""
        outputs = (np.where(np.isneginf(array), 0, array) for array in self.objective.teacher(batch.inputs).values())
        self._require_finite(outputs, batch.ids, "makes the model give")

    def _require_finite(self, arrays: Iterable[np.ndarray], ids: np.ndarray, verb: str) -> None:
        for array in (array for array in arrays if array.dtype.kind == "f" and len(array) == len(ids)):
            if (is_broken := ~np.isfinite(array).reshape(len(ids), -1).all(1)).any():
                name = self.context.data.name(int(ids[is_broken.argmax()]))
                raise InputError(f"Sample '{name}' of '{self.context.data.label}' {verb} NaN or infinity. Remove it.")


def batches_for(
    teacher: Runner,
    reference: Reference,
    data: dataset.Data,
    options: FinetuneOptions,
    scoring: ScoreOptions,
    unasked: str,
) -> Batches:
    """`unasked` is what to learn from where the options name no loss: 'distill' or 'labels'."""
    inputs, outputs, context = reference.batches[0].inputs, reference.batches[0].outputs, Context(data, scoring)
    if reference.varying or (reference.meaning.runs_singly and any(a.shape[:1] != (1,) for a in outputs.values())):
        raise InputError(
            "The model cannot be trained: it has an output without a row for each sample, as boxes after NMS are. "
            "Keep only its raw scores and boxes, with --outputs."
        )
    asked = options.losses.keys() - {"distill"}
    labels: Sequence[Labels] = ()
    if asked or (unasked == "labels" and not options.losses):
        labels = labels_for(teacher, reference, data, scoring, asked)
    losses: dict[str, float] = dict(options.losses.items())
    losses = losses or dict.fromkeys([head.loss for head in labels] or ["distill"], 1.0)
    names: Iterable[str] | None = options.augmentation
    if "none" in (names or ()) and len(set(names or ())) > 1:
        raise InputError("--augmentation none does not go with others. Leave one out.")
    if names is None:
        # A teacher answers for any picture. A mirror or a blend can make a class wrong, and a shift a coordinate.
        first = next(iter(inputs.values()))
        usual = {"crop"} if labels else set(possible(first, None)) - _FOR_LONG_TRAINING
        for head in labels:
            usual &= set() if head.loss == "mse" else set(possible(first, head.targets(data.first())))
        is_text = next(iter(inputs)) == "input_ids"  # other integers may be codes, each column with its own meaning
        names = usual if is_text or (len(inputs) == 1 and first.dtype.kind == "f") else ()
    return Batches(Objective(teacher, reference, losses, labels), tuple(sorted(set(names) - {"none"})), context)
