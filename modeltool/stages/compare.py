"""Comparing two models, or one with itself, across backends."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.backends.table import native_backend, open_runner, runs_checkpoints
from modeltool.core.errors import InputError
from modeltool.core.examples import Arrays
from modeltool.core.messages import warn
from modeltool.exporter.export import export_model
from modeltool.load.paths import is_onnx
from modeltool.options.settings import Settings
from modeltool.stages.candidates import Candidates, choose_backends
from modeltool.stages.reference_outputs import DEFAULT_SAMPLES, run_reference
from modeltool.stages.source.job import Model, open_job, open_second
from modeltool.verify.layers import layer_differences, taps
from modeltool.verify.parity import CompareReport, Comparison, ParityLimits
from modeltool.verify.recording import Recording

_SAVED_SAMPLES, _LAYER_SAMPLES = 32, 4
_DIVERGED_DB = 12.0  # for a layer, where no limit says otherwise


def compare_models(
    model: Any, other: Any, data: Any, settings: Settings, candidates: Candidates, layers: bool, records: bool
) -> tuple[CompareReport, Recording]:
    """Hold `other`, or the model's own export, to the model on every backend."""
    kinds = {is_onnx(source) for source in (model, other) if source is not None}
    backends, absent = choose_backends(candidates.options, torch=False in kinds, onnx=True in kinds or other is None)
    first = open_job(model, settings, data, partner=other)
    second = first if other is None else open_second(other, settings, first.model, data)
    home, is_alone = native_backend(first.model), other is None and first.model.runtime != "torch"
    reference = OnnxRunner(first.model, optimise=False) if is_alone else open_runner(first.model, home)  # type: ignore[arg-type]
    reference.backend += ", unoptimised" * is_alone
    expected = run_reference(
        reference, first, second, settings, first.data, _SAVED_SAMPLES if records else DEFAULT_SAMPLES
    )
    exported = functools.cache(lambda: export_model(second.model, settings.export).model)  # type: ignore[arg-type]
    found = []
    for backend in backends:
        side = next((at for at in (1, 0) if _runs((first, second)[at].model, backend)), None)
        if side is None and runs_checkpoints(backend):
            raise InputError(f"An ONNX file does not run on {backend}. Change --backends.")
        candidate = exported() if side is None else (first, second)[side].model
        if candidate is first.model and backend == home and not is_alone:
            continue
        runner, at = candidates.runner(candidate, backend), int(side != 0)
        # An integer checkpoint's weights are the same floats in torch and in its export.
        is_same = first.model.runtime == "torch" and (other is None or side == 0)
        precisions = ["float32"] if is_same else [expected.precision, runner.precision]
        limits = candidates.limits(precisions, backend, expected.tolerance, expected.has_real_inputs)
        result = expected.judge(runner, candidate.label, limits, at)
        sample = expected.inputs[0][0], expected.inputs[0][at]
        found.append(with_layers(result, first.model, candidate, sample) if layers else result)
        if layers and not found[-1].layers:
            warn("The two models have no layer names in common, so their layers cannot be compared.")
    if other is not None and all(
        runs_checkpoints(backend) and not _runs(second.model, backend) for backend in backends
    ):
        raise InputError(f"'{second.model.label}' runs on none of {', '.join(backends)}. Change --backends.")
    if not found and not records:
        raise InputError(f"{home} is the reference, so there is nothing to compare it with. Add a backend or a model.")
    batches = [(seen.inputs, seen.outputs) for seen in expected.reference.batches]
    name = f"{Path(first.model.label).name} ({home})"
    origin = expected.described.partition(" of ")[0]  # without the data's path
    recording = Recording(name, expected.precision, expected.tolerance, origin, batches)
    return candidates.report(found, expected.described, absent), recording


def _runs(model: Model, backend: str) -> bool:
    return runs_checkpoints(backend) == (model.runtime == "torch")


def with_layers(result: Comparison, reference: Model, candidate: Model, inputs: tuple[Arrays, Arrays]) -> Comparison:
    ours, theirs = ({name: array[:_LAYER_SAMPLES] for name, array in value.items()} for value in inputs)
    backend = result.backend.partition(",")[0]
    rows = layer_differences(taps(reference, native_backend(reference), ours), taps(candidate, backend, theirs))
    limits = ParityLimits(result.tolerance, result.min_fidelity)
    limits = ParityLimits(min_fidelity=_DIVERGED_DB) if limits == ParityLimits() else limits
    first = next((row.name for row in rows if limits.needs(row.max_relative_error, row.fidelity_db)), None)
    return replace(result, layers=rows, first_divergence=first)
