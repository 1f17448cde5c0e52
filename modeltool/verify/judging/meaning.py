"""Running a reference model, and working out from its outputs what they mean."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from modeltool.backends.base import Runner
from modeltool.core.examples import Arrays
from modeltool.core.output_spec import OutputSpec
from modeltool.options.groups import ScoreOptions
from modeltool.verify.decisions.base import Clues, Seen
from modeltool.verify.decisions.facts import Facts
from modeltool.verify.decisions.recognise import Reading, recognise

_PROBED = 3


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
    labelled: Mapping[str, str] | None = None,
) -> Meaning:
    """Recognise each output of the reference. `labelled` has the task that labels show, by output."""
    names = [name for name in batches[0].outputs if all(name in seen.outputs for seen in batches)]
    facts = facts.named(names)
    found = frozenset(name for name in names if _varies(batches, name, name in facts.may_vary))
    clues = Clues(batches, names, facts.architecture, facts.makers, found, facts.class_count, has_real_inputs)
    with np.errstate(all="ignore"):
        readings = recognise(clues, options, facts, labelled or {}) if names else []
    return Meaning(tuple(readings), found, has_real_inputs, all(seen.count == 1 for seen in batches))


def _varies(batches: Sequence[Seen], name: str, may_vary: bool) -> bool:
    shapes: dict[tuple[tuple[int, ...], ...], tuple[int, ...]] = {}
    for seen in batches:
        shape, of_inputs = seen.outputs[name].shape, tuple(array.shape for array in seen.inputs.values())
        if shapes.setdefault(of_inputs, shape) != shape or 0 in shape or (may_vary and shape[:1] != (seen.count,)):
            return True
    return False
