"""Scoring a model that generates text, and comparing it with its original."""

from dataclasses import dataclass, replace

from modeltool.core.errors import InputError
from modeltool.formats.genai import GENAI
from modeltool.formats.table import (
    any_generates,
)
from modeltool.load.data.dataset import Data
from modeltool.load.data.passages import passages_of
from modeltool.load.generative import Generative, open_generative, writes_text
from modeltool.options.settings import Settings
from modeltool.options.sources import DataSource, ModelSource
from modeltool.stages.score import EvalReport
from modeltool.stages.source.generative import best_device, generative_job, generator_for
from modeltool.verify.generation.compare import Generation, compare_generation, score_generation
from modeltool.verify.generation.constants import Generator
from modeltool.verify.generation.measurements import measurements_of
from modeltool.verify.judging.decide import decide
from modeltool.verify.judging.limits import limits_of
from modeltool.verify.parity import CompareReport
from modeltool.verify.verdict import Verdict


@dataclass(frozen=True, kw_only=True)
class GenerativeCompareReport(Generation, CompareReport):
    """A folder for onnxruntime-genai against its original."""

    reference: str
    source: str
    budgets: tuple[Verdict, ...]  # and the floors


def answers_in_text(source: ModelSource) -> bool:
    return any_generates(source) or writes_text(source)


def open_generator(source: ModelSource, settings: Settings, device: str) -> Generator:
    """A generator for `predict`, where --max-tokens is the length of the answer and says nothing of the data."""
    model = open_generative(source)
    GENAI.prepare(model, replace(settings, data=replace(settings.data, max_tokens=None)))
    if model.is_exported and device != "cpu":
        raise InputError(f"'{model.label}' runs only on the CPU here. Leave out --device {device}.")
    return generator_for(model, device)


def _pair(reference: ModelSource, other: ModelSource) -> tuple[Generative, Generative]:
    first, second = open_generative(reference), open_generative(other)
    if first.takes_sound != second.takes_sound:
        raise InputError(f"Only one of '{reference}' and '{other}' takes sound, so they cannot be compared.")
    return first, second


def compare_generators(
    model: ModelSource, other: ModelSource | None, data: DataSource | None, settings: Settings
) -> GenerativeCompareReport:
    if other is None:
        raise InputError(f"Name the original too, as in: modeltool compare hf:owner/name {model}")
    reference, folder = _pair(*((model, other) if any_generates(other) else (other, model)))
    if set(settings.compare.backends) - {"genai:cpu"}:
        raise InputError(f"'{folder.label}' runs only on genai:cpu. Leave out --backends.")
    if data is None and folder.takes_sound:
        raise InputError("Whisper is compared on sound. Pass --data: a folder of clips, or a table with their text.")
    from pydoc_data.topics import topics

    scored = generative_job(reference, settings, list(topics.values()) if data is None else data, None).data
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


def evaluate_generator(
    source: ModelSource,
    data: DataSource,
    baseline: ModelSource | None,
    max_drop: float | None,
    settings: Settings,
    device: str,
) -> EvalReport:
    reference, model = (None, open_generative(source)) if baseline is None else _pair(baseline, source)
    scored = generative_job(reference or model, settings, data, None, most=None).data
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
