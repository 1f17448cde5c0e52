"""`modeltool compare`. Checking an ONNX file against a recording imports no torch."""

from dataclasses import replace
from pathlib import Path
from typing import Unpack

from modeltool.backends.table import runs
from modeltool.core.errors import InputError
from modeltool.core.files import PathLike, check_output
from modeltool.core.report import with_warnings
from modeltool.formats.table import (
    any_generates,
)
from modeltool.options.keywords import CompareKeywords
from modeltool.options.settings import Settings, parse_settings
from modeltool.options.sources import DataSource, ModelSource
from modeltool.stages.candidates import Candidates, choose_backends
from modeltool.stages.source.opening import open_model
from modeltool.verify.decisions.base import Seen
from modeltool.verify.decisions.facts import facts_of
from modeltool.verify.judging.limits import limits_of
from modeltool.verify.judging.meaning import meaning_of
from modeltool.verify.judging.reference import Reference
from modeltool.verify.parity import CompareReport, measure
from modeltool.verify.recording import SEEDED, read_recording, write_recording


@with_warnings
def compare(
    model: ModelSource,
    other: ModelSource | None = None,
    *,
    data: DataSource | None = None,
    layers: bool = False,
    save: PathLike | None = None,
    against: PathLike | None = None,
    **options: Unpack[CompareKeywords],
) -> CompareReport:
    """Compare outputs, on `data` or on seeded inputs. The reference is `model` on the CPU.

    With no `other`, a checkpoint is compared with its own ONNX export, and an ONNX file with itself, without and
    with the runtime's optimisations. `save` records the reference, and `against` takes a recording in its place.
    """
    settings = parse_settings(options, CompareKeywords)
    candidates = Candidates(settings.compare, limits_of(settings).on_outputs())
    if any_generates(model, other):
        from modeltool.stages.examine.generation import compare_generators

        if layers or save or against:
            raise InputError("--layers, --save and --against do not apply to a model that generates text.")
        return compare_generators(model, other, data, settings)
    if settings.compare.max_kl:
        raise InputError("--max-kl is for a folder that generates text. Leave it out.")
    if against is not None:
        if other is not None or layers or save:
            raise InputError("--against checks one model against a recording. Leave out OTHER, --layers and --save.")
        return _against(model, against, settings, candidates)
    from modeltool.stages.compare import compare_models

    path = None if save is None else check_output(Path(save), [model, other, data])
    report, recording = compare_models(model, other, data, settings, candidates, layers, records=path is not None)
    if path is not None:
        write_recording(recording, path)
    return replace(report, saved=str(path) if path else None)


def _against(source: ModelSource, path: PathLike, settings: Settings, candidates: Candidates) -> CompareReport:
    recording, model = read_recording(path), open_model(source, settings)
    candidates = replace(candidates, limits=replace(candidates.limits, never_scores=True))
    backends, absent = choose_backends(candidates.options, [model.model_format])
    if wrong := [backend for backend in backends if not runs(backend, model)]:
        raise InputError(f"'{model.label}' does not run on {wrong[0]}. Export it first, or change --backends.")
    batches, is_real = [Seen(*batch) for batch in recording.batches], recording.described != SEEDED
    reference = Reference(batches, meaning_of(batches, facts_of(model), settings.score, has_real_inputs=is_real))
    found = []
    for backend in backends:
        runner = candidates.runner(model, backend)
        outputs = [runner(seen.inputs) for seen in batches]
        tolerance = candidates.tolerance([recording.precision, runner.precision], backend, recording.tolerance)
        measured = measure(reference, outputs, tolerance)
        found.append(candidates.comparison(f"{recording.source}, as recorded", model.label, backend, measured))
    return candidates.report(found, recording.described, absent)
