"""Comparing two models, or one with itself, across backends."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

from modeltool.backends.litert.runner import LiteRtRunner
from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.backends.table import native_backend, open_runner, runs, runs_checkpoints
from modeltool.core.errors import InputError
from modeltool.core.examples import Arrays
from modeltool.core.messages import warn
from modeltool.core.model import Model
from modeltool.exporter.export import export_model
from modeltool.formats.base import Basis
from modeltool.formats.table import (
    basis_of,
    for_backend,
    format_at,
)
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.load.data.dataset import Data
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.options.settings import Settings
from modeltool.options.sources import DataSource, ModelSource
from modeltool.stages.answers import compare_answers
from modeltool.stages.candidates import Candidates, choose_backends
from modeltool.stages.measure import Remembering, in_verdict_order, is_scored, with_scores
from modeltool.stages.reference_outputs import DEFAULT_SAMPLES, run_reference
from modeltool.stages.source.job import open_job, open_second
from modeltool.verify.decisions.facts import Facts, facts_of
from modeltool.verify.evaluate import Evaluation, evaluate
from modeltool.verify.layers import layer_differences, taps
from modeltool.verify.parity import CompareReport, Comparison, LayerDifference
from modeltool.verify.recording import SEEDED, Recording

_SAVED_SAMPLES, _LAYER_SAMPLES = 32, 4
_DIVERGED_DB = 12.0  # for a layer, where no limit says otherwise


def compare_models(
    model: ModelSource,
    other: ModelSource | None,
    data: DataSource | None,
    settings: Settings,
    candidates: Candidates,
    layers: bool,
    records: bool,
) -> tuple[CompareReport, Recording]:
    """Hold `other`, or the model's own export, to the model on every backend."""
    formats = [_format_of(source) for source in (model, other) if source is not None]
    backends, absent = choose_backends(candidates.options, formats + ["onnx"] * (formats == ["checkpoint"]))
    if layers and "tflite" in formats:
        raise InputError("LiteRT shows no inner tensors. Leave out --layers; modeltool analyze ranks the layers.")
    first = open_job(model, settings, data, partner=other, only_runs=True)
    second = first if other is None else open_second(other, settings, first.model, data)
    home, is_alone = native_backend(first.model), other is None and first.model.runtime != "torch"
    plain: Any = LiteRtRunner if formats[0] == "tflite" else OnnxRunner
    plain_runner = plain(first.model, optimise=False) if is_alone else open_runner(first.model, home)
    reference = Remembering(plain_runner)
    if is_alone:
        reference.backend += ", unoptimised"
    expected = run_reference(
        reference, first, second, settings, first.data, _SAVED_SAMPLES if records else DEFAULT_SAMPLES
    )
    source = second.model
    exported = functools.cache(
        lambda: export_model(source, settings.export).model if isinstance(source, TorchModel) else source
    )
    facts = facts_of(first.model, second.model)
    original_score = functools.cache(lambda: _score(reference, first.data, settings, facts))
    found, has_run = [], False
    for backend in backends:
        side = next((at for at in (1, 0) if runs(backend, (first, second)[at].model)), None)
        if side is None and (runs_checkpoints(backend) or formats[-1] == "tflite"):
            raise InputError(f"'{second.model.label}' does not run on {backend}. Change --backends.")
        candidate = for_backend(exported(), backend) if side is None else (first, second)[side].model
        if candidate is first.model and backend == home and not is_alone:
            continue
        runner, at = Remembering(candidates.runner(candidate, backend)), int(side != 0)
        has_run = has_run or side != 0
        # An integer checkpoint's weights are the same floats in torch and in its export.
        is_same = first.model.runtime == "torch" and (other is None or side == 0)
        precisions = ["float32"] if is_same else [expected.precision, runner.precision]
        tolerance = candidates.tolerance(precisions, backend, expected.tolerance)
        is_pruned = candidate.manifest.prunings != first.model.manifest.prunings
        if is_pruned:  # it may be float, and yet only comes near
            tolerance = candidates.options.tolerance
        measured = expected.measure(runner, tolerance, at)
        if is_pruned:
            measured = measured.of_a_pruned_model()
        if not measured.is_broken and (tolerance is None or candidates.limits.needs_labels):
            before = original_score()
            after = before and _score(runner, (first, second)[at].data, settings, facts)
            measured = with_scores(measured, before, after) if before and after else measured
        result = candidates.comparison(expected.title, candidate.label, runner.backend, measured)
        sample = expected.inputs[0][0], expected.inputs[0][at]
        found.append(with_layers(result, first.model, candidate, sample) if layers else result)
        if layers and not found[-1].layers:
            warn("The two models have no layer names in common, so their layers cannot be compared.")
    if isinstance(inner := second.model, OnnxModel) and inner.whole:
        found.append(compare_answers(first.model, inner, first.data, candidates.limits))
    if other is not None and not has_run:
        raise InputError(f"'{second.model.label}' runs on none of {', '.join(backends)}. Change --backends.")
    if not found and not records:
        raise InputError(f"{home} is the reference, so there is nothing to compare it with. Add a backend or a model.")
    batches = [(seen.inputs, seen.outputs) for seen in expected.reference.batches]
    name = f"{Path(first.model.label).name} ({home})"
    origin = f"{len(expected.numbers)} samples" if expected.data else SEEDED  # without the data's path
    recording = Recording(name, expected.precision, expected.tolerance, origin, batches)
    return candidates.report(found, expected.described, absent), recording


def _format_of(source: ModelSource) -> str:
    """The `model_format` of what the source opens as."""
    kind = format_at(source)
    if basis_of(source) is Basis.MODULE:
        return TorchModel.model_format
    return kind.name if kind.convert else OnnxModel.model_format


def _score(runner: Remembering, data: Data | None, settings: Settings, facts: Facts) -> Evaluation | None:
    """A model's score, if the data has labels that fit it."""
    if data is None or not is_scored(data, settings.score):
        return None
    runner.keeps = False
    try:
        return evaluate(runner, in_verdict_order(data), settings.score, facts=facts)
    except InputError as error:
        warn(f"The labels of '{data.label}' cannot judge the models, so their decisions do. {error}")
        return None


def with_layers(result: Comparison, reference: Model, candidate: Model, inputs: tuple[Arrays, Arrays]) -> Comparison:
    if not isinstance(reference, TorchModel | OnnxModel) or not isinstance(candidate, TorchModel | OnnxModel):
        return result  # no other runtime shows its inner tensors
    ours, theirs = ({name: array[:_LAYER_SAMPLES] for name, array in value.items()} for value in inputs)
    backend = result.backend.partition(",")[0]
    rows = layer_differences(taps(reference, native_backend(reference), ours), taps(candidate, backend, theirs))
    first = next((row.name for row in rows if _has_diverged(row, result)), None)
    return replace(result, layers=rows, first_divergence=first)


def _has_diverged(layer: LayerDifference, result: Comparison) -> bool:
    if result.tolerance is None and result.min_fidelity is None:
        return not layer.fidelity_db >= _DIVERGED_DB
    if result.tolerance is not None and not layer.max_relative_error <= result.tolerance:
        return True
    return result.min_fidelity is not None and not layer.fidelity_db >= result.min_fidelity
