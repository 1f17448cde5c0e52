"""Comparing two models, or one with itself, across backends."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

from modeltool.backends.base import Runner
from modeltool.backends.litert.runner import LiteRtRunner
from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.backends.table import native_backend, open_runner, runs, runs_checkpoints
from modeltool.core.errors import InputError
from modeltool.core.examples import Arrays
from modeltool.core.messages import warn
from modeltool.core.model import Model
from modeltool.exporter.export import export_model
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.paths import is_onnx, is_tflite
from modeltool.options.settings import Settings
from modeltool.stages.answers import compare_answers
from modeltool.stages.candidates import Candidates, choose_backends
from modeltool.stages.litert import for_backend
from modeltool.stages.reference_outputs import DEFAULT_SAMPLES, run_reference
from modeltool.stages.source.job import Job, open_job, open_second
from modeltool.verify.decisions.facts import facts_of
from modeltool.verify.evaluate import evaluate
from modeltool.verify.judging.floors import floors_and_limits
from modeltool.verify.layers import layer_differences, taps
from modeltool.verify.paired import pair
from modeltool.verify.parity import CompareReport, Comparison, ParityLimits
from modeltool.verify.recording import Recording
from modeltool.verify.verdict import Verdict

_SAVED_SAMPLES, _LAYER_SAMPLES = 32, 4
_DIVERGED_DB = 12.0  # for a layer, where no limit says otherwise


def compare_models(
    model: Any, other: Any, data: Any, settings: Settings, candidates: Candidates, layers: bool, records: bool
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
    reference = plain(first.model, optimise=False) if is_alone else open_runner(first.model, home)
    reference.backend += ", unoptimised" * is_alone
    expected = run_reference(
        reference, first, second, settings, first.data, _SAVED_SAMPLES if records else DEFAULT_SAMPLES
    )
    source: Any = second.model
    exported = functools.cache(
        lambda: export_model(source, settings.export).model if source.runtime == "torch" else source
    )
    found, has_run = [], False
    for backend in backends:
        side = next((at for at in (1, 0) if runs(backend, (first, second)[at].model)), None)
        if side is None and (runs_checkpoints(backend) or formats[-1] == "tflite"):
            raise InputError(f"'{second.model.label}' does not run on {backend}. Change --backends.")
        candidate = for_backend(exported(), backend) if side is None else (first, second)[side].model
        if candidate is first.model and backend == home and not is_alone:
            continue
        runner, at = candidates.runner(candidate, backend), int(side != 0)
        has_run = has_run or side != 0
        # An integer checkpoint's weights are the same floats in torch and in its export.
        is_same = first.model.runtime == "torch" and (other is None or side == 0)
        precisions = ["float32"] if is_same else [expected.precision, runner.precision]
        limits = candidates.limits(precisions, backend, expected.tolerance, expected.has_real_inputs)
        result = expected.judge(runner, candidate.label, limits, at)
        if not result.passed and limits == ParityLimits() and not any(output.fault for output in result.outputs):
            result = _judged_by_labels(result, (first, second), (reference, runner), at, settings)
        sample = expected.inputs[0][0], expected.inputs[0][at]
        found.append(with_layers(result, first.model, candidate, sample) if layers else result)
        if layers and not found[-1].layers:
            warn("The two models have no layer names in common, so their layers cannot be compared.")
    if isinstance(inner := second.model, OnnxModel) and inner.whole:
        found.append(compare_answers(first.model, inner, first.data, candidates.options.min_agreement))
    if other is not None and not has_run:
        raise InputError(f"'{second.model.label}' runs on none of {', '.join(backends)}. Change --backends.")
    if not found and not records:
        raise InputError(f"{home} is the reference, so there is nothing to compare it with. Add a backend or a model.")
    batches = [(seen.inputs, seen.outputs) for seen in expected.reference.batches]
    name = f"{Path(first.model.label).name} ({home})"
    origin = expected.described.partition(" of ")[0]  # without the data's path
    recording = Recording(name, expected.precision, expected.tolerance, origin, batches)
    return candidates.report(found, expected.described, absent), recording


def _format_of(source: Any) -> str:
    return "tflite" if is_tflite(source) else "onnx" if is_onnx(source) else "checkpoint"


def _judged_by_labels(
    found: Comparison, jobs: tuple[Job, Job], runners: tuple[Runner, Runner], side: int, settings: Settings
) -> Comparison:
    """Pass a model that falls through the floors only because it is better on the labels than the reference."""
    (ours, theirs), facts = (jobs[0].data, jobs[side].data), facts_of(jobs[0].model, jobs[1].model)
    if ours is None or theirs is None or any(verdict.value is None for verdict in found.verdicts):
        return found
    try:
        paired = pair(*map(functools.partial(evaluate, options=settings.score, facts=facts), runners, (ours, theirs)))
    except InputError:  # there are no labels, or they fit no task
        return found
    if not paired.is_better:
        return found
    after = paired.baseline + paired.difference
    note = f"it differs because it is better on the labels: {paired.metric} {paired.baseline:.4g} → {after:.4g}"
    # The labels speak only for the output that they score.
    main = found.output_spec[0].outputs
    others = replace(
        found,
        agreements=tuple(agreement for agreement in found.agreements if agreement.outputs != main),
        parts=tuple(part for part in found.parts if part.outputs != main),
    )
    if not all(verdict.passed for verdict in floors_and_limits(others, None, None)):
        return found
    return replace(found, passed=True, would_pass_with=None, verdicts=(Verdict("labels", True, paired.drop, 0, note),))


def with_layers(result: Comparison, reference: Model, candidate: Model, inputs: tuple[Arrays, Arrays]) -> Comparison:
    if not isinstance(reference, TorchModel | OnnxModel) or not isinstance(candidate, TorchModel | OnnxModel):
        return result  # no other runtime shows its inner tensors
    ours, theirs = ({name: array[:_LAYER_SAMPLES] for name, array in value.items()} for value in inputs)
    backend = result.backend.partition(",")[0]
    rows = layer_differences(taps(reference, native_backend(reference), ours), taps(candidate, backend, theirs))
    limits = ParityLimits(result.tolerance, result.min_fidelity)
    limits = ParityLimits(min_fidelity=_DIVERGED_DB) if limits == ParityLimits() else limits
    first = next((row.name for row in rows if limits.needs(row.max_relative_error, row.fidelity_db)), None)
    return replace(result, layers=rows, first_divergence=first)
