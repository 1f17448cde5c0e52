"""`modeltool compare`. Checking an ONNX file against a recording imports no torch."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from modeltool.core.errors import InputError
from modeltool.core.files import PathLike, check_output
from modeltool.core.keywords import CompareKeywords, DataSource, ModelSource
from modeltool.core.options import CompareOptions, option_names, pick
from modeltool.core.report import with_warnings
from modeltool.core.settings import Settings, parse_settings
from modeltool.measure.decisions.base import Seen
from modeltool.measure.decisions.facts import facts_of
from modeltool.measure.judging.meaning import meaning_of
from modeltool.measure.judging.yardstick import Yardstick
from modeltool.measure.parity import CompareReport, judge
from modeltool.measure.recording import SEEDED, read_recording, write_recording
from modeltool.models.opening import open_model
from modeltool.runners.backends import runs_checkpoints
from modeltool.steps.contest import Contest, choose_backends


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
    own = option_names(CompareOptions)
    contest = Contest(pick(CompareOptions, options))
    settings = parse_settings(
        {name: value for name, value in options.items() if name not in own}, "data", "export", "score"
    )
    if against is not None:
        if other is not None or layers or save:
            raise InputError("--against checks one model against a recording. Leave out OTHER, --layers and --save.")
        return _against(model, against, settings, contest)
    from modeltool.steps.compare import compare_models

    path = None if save is None else check_output(Path(save), [model, other, data])
    report, recording = compare_models(model, other, data, settings, contest, layers, records=path is not None)
    if path is not None:
        write_recording(recording, path)
    return replace(report, saved=str(path) if path else None)


def _against(source: Any, path: PathLike, settings: Settings, contest: Contest) -> CompareReport:
    recording, model = read_recording(path), open_model(source, settings)
    is_checkpoint = model.runtime == "torch"
    backends, absent = choose_backends(contest.options, torch=is_checkpoint, onnx=not is_checkpoint)
    if wrong := [one for one in backends if runs_checkpoints(one) != is_checkpoint]:
        raise InputError(f"'{model.label}' does not run on {wrong[0]}. Export it first, or change --backends.")
    batches, is_real = [Seen(*batch) for batch in recording.batches], recording.described != SEEDED
    yardstick = Yardstick(batches, meaning_of(batches, facts_of(model), settings.score, has_real_inputs=is_real))
    found = []
    for backend in backends:
        runner = contest.runner(model, backend)
        outputs = [runner(seen.inputs) for seen in batches]
        limits = contest.limits([recording.precision, runner.precision], backend, recording.tolerance, is_real)
        found.append(judge(f"{recording.source}, as recorded", model.label, backend, yardstick, outputs, limits))
    return contest.report(found, recording.described, absent)
