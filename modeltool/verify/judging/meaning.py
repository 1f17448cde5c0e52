"""Running a reference model, and working out from its outputs what they mean."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from modeltool.backends.base import Runner
from modeltool.core.examples import Arrays
from modeltool.core.output_spec import OutputSpec
from modeltool.load.data.dataset import Data
from modeltool.options.groups import ScoreOptions
from modeltool.verify.decisions.base import Clues, Seen
from modeltool.verify.decisions.facts import Facts
from modeltool.verify.decisions.recognise import Reading, main_first, recognise

_PROBED, _LABELLED = 3, 64
_ABOVE_CHANCE = 0.2


@dataclass(frozen=True)
class Meaning:
    readings: tuple[Reading, ...]  # the main output's first
    varying: frozenset[str]  # the outputs whose length depends on the data
    has_real_inputs: bool
    runs_singly: bool  # some output holds no row for each sample, so a batch is one sample

    @property
    def specs(self) -> tuple[OutputSpec, ...]:
        return tuple(spec for spec, _ in self.readings)

    def batches(self, inputs: Iterable[Arrays]) -> Iterator[Arrays]:
        return (sample for batch in inputs for sample in (singly(batch) if self.runs_singly else [batch]))


def singly(batch: Arrays) -> list[Arrays]:
    count = Seen(batch, {}).count
    return [{n: a[at : at + 1] if a.shape[:1] == (count,) else a for n, a in batch.items()} for at in range(count)]


def first_of(batch: Arrays, most: int) -> Arrays:
    count = Seen(batch, {}).count
    return {name: array[:most] if array.shape[:1] == (count,) else array for name, array in batch.items()}


def must_run_singly(runner: Runner, batch: Arrays, facts: Facts) -> bool:
    count = Seen(batch, {}).count
    if facts.may_vary or count == 1:
        return bool(facts.may_vary)
    return any(np.shape(array)[:1] != (min(count, _PROBED),) for array in runner(first_of(batch, _PROBED)).values())


def observe(runner: Runner, inputs: Iterable[Arrays], facts: Facts) -> list[Seen]:
    batches = list(inputs)
    if must_run_singly(runner, batches[0], facts):
        batches = [sample for batch in batches for sample in singly(batch)]
    return [Seen(batch, runner(batch)) for batch in batches]


def meaning_of(
    batches: Sequence[Seen],
    facts: Facts,
    options: ScoreOptions,
    *,
    has_real_inputs: bool = True,
    labelled_task: str | None = None,
) -> Meaning:
    """Recognise each output of the reference."""
    names = [name for name in batches[0].outputs if all(name in seen.outputs for seen in batches)]
    facts = facts.named(names)
    found = frozenset(name for name in names if _varies(batches, name, name in facts.may_vary))
    clues = Clues(batches, names, facts.architecture, facts.makers, found, facts.class_count, has_real_inputs)
    with np.errstate(all="ignore"):
        readings = recognise(clues, options, facts.recorded, labelled_task) if names else []
    return Meaning(tuple(readings), found, has_real_inputs, all(seen.count == 1 for seen in batches))


def _varies(batches: Sequence[Seen], name: str, may_vary: bool) -> bool:
    shapes: dict[tuple[tuple[int, ...], ...], tuple[int, ...]] = {}
    for seen in batches:
        shape, of_inputs = seen.outputs[name].shape, tuple(array.shape for array in seen.inputs.values())
        if shapes.setdefault(of_inputs, shape) != shape or 0 in shape or (may_vary and shape[:1] != (seen.count,)):
            return True
    return False


def task_that_labels_fit(runner: Runner, data: Data, options: ScoreOptions) -> str | None:
    """Tell class scores from plain numbers by the labels, if the main output clearly predicts those."""
    outputs, labels = [], []
    if data.first().targets is None:
        return None
    for batch in data.at_most(_LABELLED).batches():
        if batch.targets is None or len({np.shape(target) for target in batch.targets}) > 1:
            return None
        found = runner(batch.inputs)
        outputs.append(found[main_first(list(found), options.output_key)[0]])
        labels.append(np.asarray(batch.targets))
    if any(len({array.shape[1:] for array in side}) > 1 for side in (outputs, labels)) or not outputs[0].ndim:
        return None
    said, truth = np.concatenate(outputs), np.concatenate(labels)
    if len(said) != len(truth) or truth.dtype.kind not in "biuf" or said.dtype.kind != "f":
        return None
    if said.size == truth.size and truth.std() > 0 and said.std() > 0:
        if np.corrcoef(said.ravel(), truth.ravel())[0, 1] < 2 * _ABOVE_CHANCE:
            return None
        if not np.isin(truth, (0, 1)).all():
            return "regression"
        is_one_hot = said.ndim == 2 and (truth.reshape(len(truth), -1).sum(1) == 1).all()
        return (
            "segmentation" if said.ndim > 3 else "classification" if is_one_hot or said[0].size == 1 else "multilabel"
        )
    if said.ndim not in (2, 4) or said[:, 0].size != truth.size:
        return None
    chosen, truth = said.argmax(1).ravel(), truth.ravel()
    recalls = [(chosen[truth == label] == label).mean() for label in np.unique(truth)[:1000]]
    fits = len(recalls) > 1 and np.mean(recalls) > 1 / len(recalls) + _ABOVE_CHANCE
    return None if not fits else "classification" if said.ndim == 2 else "segmentation"
