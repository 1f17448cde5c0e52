"""Comparing two models, or one with itself, across backends."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from modeltool.checkpoint.assemble import TorchModel
from modeltool.checkpoint.example import example_arrays, usable_batch
from modeltool.core.errors import InputError
from modeltool.core.examples import Arrays, seeded_inputs
from modeltool.core.messages import progress, warn
from modeltool.core.settings import Settings
from modeltool.exporter.export import export_model
from modeltool.measure.layers import layer_differences, taps
from modeltool.measure.parity import CompareReport, Comparison, ParityLimits, float32_tolerance, judge
from modeltool.measure.recording import Recording, write_recording
from modeltool.models.job import Job, Model, open_job, open_second
from modeltool.models.paths import is_onnx
from modeltool.onnxfile.model import OnnxModel
from modeltool.runners.backends import native_backend, open_runner, runs_checkpoints
from modeltool.runners.base import Runner
from modeltool.runners.onnx_runner import OnnxRunner
from modeltool.steps.contest import Contest, choose_backends

DEFAULT_SAMPLES, _SAVED_SAMPLES = 256, 32
_SEEDED_BATCHES = (1, 3, 4)
_MOST_BYTES = 2**30
_LAYER_SAMPLES = 4


@dataclass(frozen=True)
class Expectation:
    """What the reference gave. The inputs are read once, since a loader may shuffle or augment anew each time."""

    title: str
    precision: str
    tolerance: float  # for float32
    described: str
    inputs: list[tuple[Arrays, Arrays]]  # each batch as the first and as the second model takes it
    outputs: list[Arrays]

    def judge(self, runner: Runner, name: str, limits: ParityLimits, side: int = 1) -> Comparison:
        found = (runner(pair[side]) for pair in progress(self.inputs, runner.backend))
        return judge(self.title, name, runner.backend, zip(self.outputs, found, strict=True), limits)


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


def compare_models(
    model: Any, other: Any, data: Any, settings: Settings, contest: Contest, layers: bool, save: Path | None
) -> CompareReport:
    kinds = {is_onnx(one) for one in (model, other) if one is not None}
    backends, absent = choose_backends(contest.options, torch=False in kinds, onnx=True in kinds or other is None)
    first = open_job(model, settings, data)
    second = first if other is None else open_second(other, settings, first.model, data)
    home, is_alone = native_backend(first.model), other is None and isinstance(first.model, OnnxModel)
    reference = OnnxRunner(first.model, optimise=False) if is_alone else open_runner(first.model, home)  # type: ignore[arg-type]
    reference.backend += ", unoptimised" * is_alone
    expected = expect(reference, first, second, settings.data.seed, _SAVED_SAMPLES if save else DEFAULT_SAMPLES)
    exported = functools.cache(lambda: export_model(second.model, settings.export).model)  # type: ignore[arg-type]
    found = []
    for backend in backends:
        side = next((at for at in (1, 0) if _runs((first, second)[at].model, backend)), None)
        if side is None and runs_checkpoints(backend):
            raise InputError(f"An ONNX file does not run on {backend}. Change --backends.")
        candidate = exported() if side is None else (first, second)[side].model
        if candidate is first.model and backend == home and not is_alone:
            continue
        runner, at = open_runner(candidate, backend, tf32=contest.options.tf32), int(side != 0)
        # An integer checkpoint's weights are the same floats in torch and in its export.
        is_same = isinstance(first.model, TorchModel) and (other is None or side == 0)
        precisions = ["float32"] if is_same else [expected.precision, runner.precision]
        result = expected.judge(runner, candidate.label, contest.limits(precisions, backend, expected.tolerance), at)
        sample = expected.inputs[0][0], expected.inputs[0][at]
        found.append(with_layers(result, first.model, candidate, sample) if layers else result)
    if other is not None and all(isinstance(second.model, OnnxModel) and runs_checkpoints(one) for one in backends):
        raise InputError(f"'{second.model.label}' runs on none of {', '.join(backends)}. Change --backends.")
    if not found and save is None:
        raise InputError(f"{home} is the reference, so there is nothing to compare it with. Add a backend or a model.")
    if save is not None:
        batches = list(zip((ours for ours, _ in expected.inputs), expected.outputs, strict=True))
        name = f"{Path(first.model.label).name} ({home})"
        origin = expected.described.partition(" of ")[0]  # without the data's path
        write_recording(Recording(name, expected.precision, expected.tolerance, origin, batches), save)
    return replace(contest.report(found, expected.described, absent), saved=str(save) if save else None)


def _runs(model: Model, backend: str) -> bool:
    return runs_checkpoints(backend) == isinstance(model, TorchModel)


def with_layers(result: Comparison, reference: Model, candidate: Model, inputs: tuple[Arrays, Arrays]) -> Comparison:
    ours, theirs = ({name: array[:_LAYER_SAMPLES] for name, array in one.items()} for one in inputs)
    backend = result.backend.partition(",")[0]
    rows = layer_differences(taps(reference, native_backend(reference), ours), taps(candidate, backend, theirs))
    if not rows:
        warn("The two models have no layer names in common, so their layers cannot be compared.")
    limits = ParityLimits(result.tolerance, result.min_fidelity)
    first = next((row.name for row in rows if limits.needs(row.max_relative_error, row.fidelity_db)), None)
    return replace(result, layers=rows, first_divergence=first)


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
