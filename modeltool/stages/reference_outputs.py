"""Running a reference model once, to hold any number of others against it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from modeltool.backends.base import Runner
from modeltool.backends.graph_runner import fixed_batch
from modeltool.core.errors import InputError
from modeltool.core.examples import Arrays, seeded_inputs
from modeltool.core.messages import progress, warn
from modeltool.core.model import Model
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.load.checkpoint.example import example_arrays, usable_batch
from modeltool.load.data.dataset import Data
from modeltool.options.settings import Settings
from modeltool.stages.source.job import Job, as_taken_by, runner_for
from modeltool.verify.decisions.base import Seen
from modeltool.verify.decisions.facts import facts_of
from modeltool.verify.difference import worst_error
from modeltool.verify.judging.limits import Limits
from modeltool.verify.judging.meaning import first_of, meaning_of, must_run_singly, singly
from modeltool.verify.judging.measurements import Measurements
from modeltool.verify.judging.reference import Reference
from modeltool.verify.judging.uses import Trial, failed_uses
from modeltool.verify.labelled_tasks import labelled_tasks
from modeltool.verify.parity import Comparison, comparison_of, float32_tolerance, measure
from modeltool.verify.recording import SEEDED

DEFAULT_SAMPLES = 256
_SEEDED_BATCHES = (1, 3, 4)
_MOST_BYTES = 2**30


@dataclass(frozen=True)
class ReferenceOutputs:
    """The reference's inputs and outputs. Inputs are kept, since a loader may shuffle or augment anew each time."""

    title: str
    precision: str
    tolerance: float  # for float32
    data: Data | None  # None for seeded inputs
    inputs: list[tuple[Arrays, Arrays]]  # each batch as the first and as the second model takes it
    numbers: list[int]  # of the samples in their source
    reference: Reference
    runner: Runner  # of the reference

    @property
    def samples_text(self) -> str:
        return f"{len(self.numbers)} samples of {self.data.label}" if self.data else SEEDED

    @property
    def described(self) -> str:
        return f"{self.samples_text}; {self.data.preprocessing()}" if self.data else SEEDED

    @property
    def has_real_inputs(self) -> bool:
        return self.reference.meaning.has_real_inputs

    def outputs_of(self, runner: Runner, side: int = 1) -> list[Arrays]:
        return [runner(pair[side]) for pair in progress(self.inputs, runner.backend)]

    def measure(
        self, runner: Runner, tolerance: float | None = None, side: int = 1, outputs: list[Arrays] | None = None
    ) -> Measurements:
        """The runner's `outputs` against the reference's, and how it does at other batch sizes and as a stream."""
        outputs = outputs or self.outputs_of(runner, side)
        found = measure(self.reference, outputs, tolerance)
        if found.is_broken or (tolerance is not None and worst_error(found.differences) > tolerance):
            return found
        inputs = [(pair[0], pair[side]) for pair in self.inputs]
        trial = Trial((self.runner, runner), inputs, self.reference, outputs, found.figures)
        return replace(found, checks=tuple(failed_uses(trial, tolerance)))

    def compare(
        self, runner: Runner, name: str, limits: Limits, tolerance: float | None = None, side: int = 1
    ) -> Comparison:
        return comparison_of(self.title, name, runner.backend, self.measure(runner, tolerance, side), limits)

    def smallest_batch(self, graph: Model) -> list[Arrays]:
        """One sample, or as many as the graph's fixed batch holds, as each of the two models takes them."""
        count = fixed_batch(graph.input_specs) or 1
        return [{n: np.resize(a, (count, *a.shape[1:])) for n, a in side.items()} for side in self.inputs[0]]


def reference_outputs(
    model: Model, data: Data | None, result: Model, settings: Settings, labelled: Data | None
) -> ReferenceOutputs:
    """What the user's model gives on the data, to judge the `result` that was made from it."""
    second = Job(result, data and as_taken_by(data, result), None)
    return run_reference(runner_for(model, "cpu"), Job(model, data, None), second, settings, labelled)


def run_reference(
    runner: Runner, first: Job, second: Job, settings: Settings, labelled: Data | None, most: int = DEFAULT_SAMPLES
) -> ReferenceOutputs:
    """Run the reference on the first job's data. The labels of `labelled` may help to tell what its outputs mean."""
    facts, pairs = facts_of(first.model, second.model), _input_pairs(first, second, settings.data.seed, most)
    pairs = itertools.chain([start := next(pairs)], pairs)
    if must_run_singly(runner, start[0], facts):
        pairs = (sample for a, b, ids in pairs for sample in zip(singly(a), singly(b), ids[:, None], strict=True))
    inputs, numbers, batches, size = [], [], [], 0
    for ours, theirs, ids in progress(pairs, "Running the reference"):
        inputs.append((ours, theirs))
        numbers += ids.tolist()
        batches.append(Seen(ours, runner(ours)))
        size += sum(getattr(array, "nbytes", 0) for arrays in (ours, batches[-1].outputs) for array in arrays.values())
        if size > _MOST_BYTES:
            break
    if not any(np.any(array) for seen in batches for array in seen.outputs.values()):
        warn("The reference gives only zeros or nothing on these inputs, so agreeing with it proves little.")
    meaning = meaning_of(batches, facts, settings.score, has_real_inputs=first.data is not None)
    is_open = any(not spec.is_certain for spec in meaning.specs) and not meaning.varying
    if is_open and (tasks := labelled_tasks(runner, [labelled], settings.score)):
        meaning = meaning_of(batches, facts, settings.score, labelled=tasks)
    title, tolerance = (
        f"{first.model.label} ({runner.backend})",
        float32_tolerance(runner, first_of(inputs[0][0], 4)),
    )
    return ReferenceOutputs(
        title, runner.precision, tolerance, first.data, inputs, numbers, Reference(batches, meaning), runner
    )


def _input_pairs(first: Job, second: Job, seed: int, most: int) -> Iterator[tuple[Arrays, Arrays, np.ndarray]]:
    """Each batch as the first and as the second model takes it, with its samples' numbers."""
    kinds = {job.model.inputs.tensors[0].dtype == "uint8" for job in (first, second) if job.model.inputs.tensors}
    if first.data is not None and second.data is not None:
        data, twin = (samples.at_most(first.data.options.limit or most) for samples in (first.data, second.data))
        if len(kinds) <= 1:
            return ((batch.inputs, batch.inputs, batch.ids) for batch in data.batches())
        return ((a.inputs, b.inputs, a.ids) for a, b in zip(data.batches(), twin.batches(), strict=True))
    if len(kinds) > 1:
        raise InputError("One model takes uint8 pixels and the other floats. Pass --data, so each gets its own.")
    model = first.model if first.model.inputs.tensors else first.model.with_inputs(second.model.inputs)
    if isinstance(model, TorchModel):
        is_free = usable_batch(model, 2) is not None
        seeded = [example_arrays(model, size if is_free else None, seed + size) for size in _SEEDED_BATCHES]
    else:
        seeded = [seeded_inputs(model.inputs.tensors, size, seed + size) for size in _SEEDED_BATCHES]
    return ((inputs, inputs, np.arange(Seen(inputs, {}).count)) for inputs in seeded)
