"""Running a reference model once, to hold any number of others against it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from modeltool.checkpoint.assemble import TorchModel
from modeltool.checkpoint.example import example_arrays, usable_batch
from modeltool.core.errors import InputError
from modeltool.core.examples import Arrays, seeded_inputs
from modeltool.core.messages import progress, warn
from modeltool.data.dataset import Data
from modeltool.measure.parity import Comparison, ParityLimits, float32_tolerance, judge
from modeltool.models.job import Job, Model, as_taken_by, runner_for
from modeltool.onnxfile.model import OnnxModel
from modeltool.runners.base import Runner

DEFAULT_SAMPLES = 256
_SEEDED_BATCHES = (1, 3, 4)
_MOST_BYTES = 2**30


@dataclass(frozen=True)
class Expectation:
    """The reference's inputs and outputs. Inputs are kept, since a loader may shuffle or augment anew each time."""

    title: str
    precision: str
    tolerance: float  # for float32
    described: str
    inputs: list[tuple[Arrays, Arrays]]  # each batch as the first and as the second model takes it
    outputs: list[Arrays]

    def judge(self, runner: Runner, name: str, limits: ParityLimits, side: int = 1) -> Comparison:
        found = (runner(pair[side]) for pair in progress(self.inputs, runner.backend))
        return judge(self.title, name, runner.backend, zip(self.outputs, found, strict=True), limits)

    def first_samples(self, count: int) -> list[Arrays]:
        """One batch of this size, as each of the two models takes it."""
        return [{n: np.resize(a, (count, *a.shape[1:])) for n, a in side.items()} for side in self.inputs[0]]


def expect_of(model: Model, data: Data | None, result: OnnxModel, seed: int) -> Expectation:
    """What the user's model gives on the data, to judge the `result` that was made from it."""
    reference = runner_for(model, "cpu")
    return expect(reference, Job(model, data, None), Job(result, data and as_taken_by(data, result), None), seed)


def expect(reference: Runner, first: Job, second: Job, seed: int, most: int = DEFAULT_SAMPLES) -> Expectation:
    inputs, outputs, size, count = [], [], 0, 0
    for pair in progress(_input_pairs(first, second, seed, most), "Running the reference"):
        inputs.append(pair)
        outputs.append(reference(pair[0]))
        count += len(next(iter(pair[0].values())))
        size += sum(getattr(array, "nbytes", 0) for arrays in (pair[0], outputs[-1]) for array in arrays.values())
        if size > _MOST_BYTES:
            break
    if not any(np.any(array) for found in outputs for array in found.values()):
        warn("The reference gives only zeros or nothing on these inputs, so agreeing with it proves little.")
    described = "seeded random values"
    if first.data is not None:
        described = f"{count} samples of {first.data.label}; {first.data.preprocessing()}"
    title, tolerance = f"{first.model.label} ({reference.backend})", float32_tolerance(reference, inputs[0][0])
    return Expectation(title, reference.precision, tolerance, described, inputs, outputs)


def _input_pairs(first: Job, second: Job, seed: int, most: int) -> Iterator[tuple[Arrays, Arrays]]:
    kinds = {job.model.inputs.tensors[0].dtype == "uint8" for job in (first, second) if job.model.inputs.tensors}
    if first.data is not None and second.data is not None:
        data, twin = (one.at_most(first.data.options.limit or most) for one in (first.data, second.data))
        if len(kinds) <= 1:
            return ((batch.inputs, batch.inputs) for batch in data.batches())
        return ((a.inputs, b.inputs) for a, b in zip(data.batches(), twin.batches(), strict=True))
    if len(kinds) > 1:
        raise InputError("One model takes uint8 pixels and the other floats. Pass --data, so each gets its own.")
    model = first.model if first.model.inputs.tensors else first.model.with_inputs(second.model.inputs)
    if isinstance(model, TorchModel):
        is_free = usable_batch(model, 2) is not None
        seeded = [example_arrays(model, size if is_free else None, seed + size) for size in _SEEDED_BATCHES]
    else:
        seeded = [seeded_inputs(model.inputs.tensors, size, seed + size) for size in _SEEDED_BATCHES]
    return ((one, one) for one in seeded)
