"""What quantize, compare and eval do with a generative model."""

import contextlib
import gc
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from modeltool.backends.genai.builder import require_buildable
from modeltool.backends.genai.runner import GenaiGenerator
from modeltool.core.errors import InputError
from modeltool.core.files import scratch_folder
from modeltool.core.model import narrowed
from modeltool.driver.drive import Command, Outcome, drive, start
from modeltool.load.data.dataset import Data
from modeltool.load.data.passages import passages_of
from modeltool.load.generative import GenaiModel, is_genai, open_generative, transformers_config
from modeltool.options.declare import flag_of
from modeltool.options.settings import Settings
from modeltool.stages.quantize_generative import FolderReport, build_folder, round_folder
from modeltool.stages.score import EvalReport
from modeltool.stages.source.generative import best_device, generative_job, generator_for
from modeltool.verify.generation.compare import Generation, compare_generation, score_generation
from modeltool.verify.generation.measurements import measurements_of
from modeltool.verify.generation.speed import token_times
from modeltool.verify.judging.decide import decide
from modeltool.verify.judging.limits import Limits, limits_of
from modeltool.verify.parity import CompareReport
from modeltool.verify.timing import speed_up
from modeltool.verify.verdict import Verdict

_MOST_BYTES_TO_TIME = 2**30  # a larger float32 model would be the peak of memory, only for a ratio
_TEXT_OPTIONS = {"limit", "calib_limit", "input_key", "encoding", "seed", "batch_size", "workers"}
_SOUND_OPTIONS = {"split", "calib_split", "holdout", "labels", "label_key", "skip_unreadable"}
_OTHER_OPTIONS = {
    "bits",
    "format",
    "max_kl",
    "max_drop",
    "max_size",
    "floors",
    "gates",
    "device",
    "output",
    "thumbnails",
    "backends",
}


@dataclass(frozen=True, kw_only=True)
class GenerativeCompareReport(Generation, CompareReport):
    """A folder for onnxruntime-genai against its original."""

    reference: str
    source: str
    budgets: tuple[Verdict, ...]  # and the floors


def refuse_other_options(settings: Settings, takes_sound: bool) -> None:
    allowed = _TEXT_OPTIONS | _OTHER_OPTIONS | (_SOUND_OPTIONS if takes_sound else set())
    for group, usual in zip(vars(settings).values(), vars(Settings()).values(), strict=True):
        for name in sorted(vars(group).keys() - allowed):
            if getattr(group, name) != getattr(usual, name):
                raise InputError(f"{flag_of(name)} does not apply to a model in onnxruntime-genai. Leave it out.")


@contextlib.contextmanager
def drive_generative(
    source: Any, calib: Any, data: Any, settings: Settings, output: Path, limits: Limits, device: str | None
) -> Iterator[Outcome]:
    """Quantize a transformers model. A folder that is made already is only judged."""
    options, device = replace(settings.quantize, max_kl=limits.max_kl), best_device(device)
    config, is_made = transformers_config(source), is_genai(source)
    if not is_made:
        require_buildable(source, config)
        if options.bits not in (None, 4, 8):
            raise InputError(f"A model in onnxruntime-genai has 4 or 8 bits, not {options.bits}. Change --bits.")
        if calib is None and not (settings.data.holdout or settings.data.calib_split):
            raise InputError(
                "A folder for onnxruntime-genai needs --calib: text, or for Whisper sound. Or pass --format pth."
            )
    model = open_generative(source)
    refuse_other_options(settings, model.takes_sound)
    job = generative_job(model, settings.data, data, calib)
    with scratch_folder(next(parent for parent in output.absolute().parents if parent.exists())) as scratch:
        stages = [] if is_made else [build_folder(scratch), round_folder(options, device, scratch)]
        artifact = start(job, stages)
        if artifact.data is None and not (artifact.samples and (is_made or artifact.samples.held_back)):
            raise InputError(
                "Nothing is left to judge on. Give --calib a few pages of text or 4 clips, or pass --data."
            )
        with drive(artifact, Command(stages, settings, output, limits, device)) as outcome:
            yield outcome


def folder_report(outcome: Outcome) -> FolderReport:
    model, found, speed = narrowed(outcome.artifact.model, GenaiModel), outcome.judgement.generation, None
    assert found
    if "export" in outcome.steps and outcome.steps["export"].model.size_bytes < _MOST_BYTES_TO_TIME:
        gc.collect()  # the transformers model
        times = token_times([GenaiGenerator(outcome.steps["export"].model), GenaiGenerator(model)], 0)
        speed = speed_up(*np.median(times[..., 1:], axis=2).T)
    made, source = outcome.report("quantize") or FolderReport(), outcome.artifact.original.label
    return replace(made, **found.generation(), source=source, size_bytes=model.size_bytes, speed=speed)


def _pair(reference: Any, other: Any) -> tuple[Any, Any]:
    first, second = open_generative(reference), open_generative(other)
    if first.takes_sound != second.takes_sound:
        raise InputError(f"Only one of '{reference}' and '{other}' takes sound, so they cannot be compared.")
    return first, second


def compare_folder(model: Any, other: Any, data: Any, settings: Settings) -> GenerativeCompareReport:
    if other is None:
        raise InputError(f"Name the original too, as in: modeltool compare hf:owner/name {model}")
    reference, folder = _pair(*((model, other) if is_genai(other) else (other, model)))
    refuse_other_options(settings, folder.takes_sound)
    if set(settings.compare.backends) - {"genai:cpu"}:
        raise InputError(f"'{folder.label}' runs only on genai:cpu. Leave out --backends.")
    if data is None and folder.takes_sound:
        raise InputError("Whisper is compared on sound. Pass --data: a folder of clips, or a table with their text.")
    from pydoc_data.topics import topics

    scored = generative_job(reference, settings.data, list(topics.values()) if data is None else data, None).data
    assert scored
    generators = (generator_for(side, best_device(settings.compare.device)) for side in (reference, folder))
    found = compare_generation(next(generators), next(generators), passages_of(scored))
    decision = decide(measurements_of(found), limits_of(settings).on_outputs())
    return GenerativeCompareReport(
        **found.generation(),
        passed=decision.passed,
        doubt=decision.doubt,
        inputs=f"{scored.size} passages of {'the Python manual' if data is None else scored.label}",
        comparisons=(),
        reference=reference.label,
        source=folder.label,
        budgets=tuple(replace(verdict, advice=None) for verdict in decision.verdicts),  # it is advice for quantize
    )


def evaluate_folder(
    source: Any, data: Any, baseline: Any, max_drop: float | None, settings: Settings, device: str
) -> EvalReport:
    reference, model = (None, open_generative(source)) if baseline is None else _pair(baseline, source)
    refuse_other_options(settings, model.takes_sound)
    scored = generative_job(reference or model, settings.data, data, None, most=None).data
    assert scored
    generator, passages = generator_for(model, device), passages_of(scored)
    if reference is None or (model.takes_sound and passages[0].transcript is None):
        return generation_scores(score_generation(generator, passages), model.label, generator.backend, scored)
    found = compare_generation(generator_for(reference, device), generator, passages)
    report = generation_scores(found, model.label, generator.backend, scored)
    return replace(report, passed=max_drop is None or (found.drop or 0) <= max_drop)


def generation_scores(found: Generation, label: str, backend: str, data: Data) -> EvalReport:
    paired = {
        name: getattr(found, name) for name in ("kl_divergence", "top_token_agreement") if found.reference_metrics
    }
    return EvalReport(
        source=label,
        data=data.label,
        backend=backend,
        preprocessing=data.preprocessing(),
        task="generation",
        samples=data.size - len(data.skipped),
        skipped=tuple(sorted(data.skipped)),
        metrics=found.metrics | {f"baseline_{name}": value for name, value in found.reference_metrics.items()} | paired,
        goal="min",
    )
