"""`modeltool predict`."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

from modeltool.core.errors import InputError, ModeltoolError, brief
from modeltool.core.files import PathLike, check_output, existing, read_text, staged
from modeltool.core.messages import progress, warn
from modeltool.core.report import Report, with_warnings
from modeltool.core.spec import InputSpec
from modeltool.driver.ownership import require_ours
from modeltool.load.data import images
from modeltool.load.data.audio import takes_sound
from modeltool.load.data.dataset import UNREADABLE, Data
from modeltool.load.data.open import check_preprocessing, open_data
from modeltool.load.data.passages import clips_of
from modeltool.load.data.readers.folders import files_below
from modeltool.load.data.source import is_image_name, is_sound_name, sample_files
from modeltool.options.keywords import PredictKeywords
from modeltool.options.settings import Settings, parse_settings
from modeltool.options.sources import DataSource, ModelSource
from modeltool.reports.drawing import save_drawing
from modeltool.stages.examine.generation import answers_in_text, open_generator
from modeltool.stages.examine.predictions import Prediction, Predictor
from modeltool.stages.source.generative import SOUND
from modeltool.stages.source.job import open_job
from modeltool.verify.generation.constants import Generator

_NEW_TOKENS = 256
_PICTURES_TO_OPEN_WITH = 32  # they tell look-alike architectures apart, and give a free model its size


@dataclass(frozen=True, kw_only=True)
class PredictReport(Report):
    """What a model makes of each input. An input that could not be read has only its `error`."""

    source: str
    backend: str
    passed: bool  # every input was answered
    predictions: tuple[Prediction, ...]

    @property
    def exit_code(self) -> int:
        return 0 if self.passed else InputError.exit_code

    def to_dict(self) -> dict[str, Any]:
        document = super().to_dict()
        entries = [_without_nulls(entry) for entry in document["predictions"]]
        for entry in entries:
            if "heads" in entry:
                entry["heads"] = {name: _without_nulls(head) for name, head in entry["heads"].items()}
        return document | {"predictions": entries}


def _without_nulls(entry: dict[str, Any]) -> dict[str, Any]:
    return {key: item for key, item in entry.items() if item is not None}


@with_warnings
def predict(
    model: ModelSource,
    *inputs: DataSource,
    output: PathLike | None = None,
    device: str = "cpu",
    **options: Unpack[PredictKeywords],
) -> PredictReport:
    """Run a model on pictures, sounds, texts, folders of these, or any data that `evaluate` takes.

    For a model that takes text, a string that names no file is the text itself. With `output`, each picture is drawn
    into that folder with its answer. A broken input is named in its prediction, and the others are still answered.
    """
    settings = parse_settings(options, PredictKeywords)
    given = [item for entry in inputs for item in (entry if _is_list_of_names(entry) else [entry])]  # type: ignore[union-attr]
    if not given:
        raise InputError("There is nothing to predict on. Name a picture, a sound, a text or a folder after the model.")
    if answers_in_text(model):
        if output is not None:
            raise InputError(f"'{model}' answers in text, so there is nothing to draw. Leave out -o.")
        generator = open_generator(model, settings, device)
        answers = tuple(_generated(generator, given, settings))
        passed = not any(answer.error for answer in answers)
        return PredictReport(source=str(model), backend=generator.backend, passed=passed, predictions=answers)
    readable = list(_readable_pictures(given))
    job = open_job(model, settings, sample_files(readable) if readable else None, only_runs=True)
    predictor, predictions, drawn = Predictor(job.model, settings.score, device), [], set[str]()
    with tempfile.TemporaryDirectory(prefix="modeltool-") as scratch:
        samples = [sample for item in given for sample in _samples(item, job.model.inputs, settings, Path(scratch))]
        predictor.learn_outputs([data for _, data in samples if isinstance(data, Data)])
        for name, data in progress(samples, "Predicting"):
            try:
                if isinstance(data, InputError):
                    raise data
                prediction = predictor(name, data)
                if output is not None and prediction.picture is not None:
                    prediction = replace(prediction, drawing=_draw(prediction, Path(output), drawn))
            except ModeltoolError as error:
                cause = str(error).removesuffix(" Remove it, or pass --skip-unreadable.")
                prediction = Prediction(name, error=cause if name in cause else f"'{name}': {cause}")
                warn(prediction.error or "")
            predictions.append(prediction.without_pictures())
    passed = not any(prediction.error for prediction in predictions)
    return PredictReport(
        source=job.model.label, backend=predictor.backend, passed=passed, predictions=tuple(predictions)
    )


def _generated(generator: Generator, given: list[Any], settings: Settings) -> Iterator[Prediction]:
    """The answer to each prompt, which may be in a file; or the text of each sound, heard 30 s at a time."""
    options, takes_sound = settings.data, generator.model.takes_sound
    sounds = (sample for item in given for sample in _samples(item, SOUND, settings, Path()))
    for name, sample in progress(list(sounds) if takes_sound else [(str(item), None) for item in given], "Predicting"):
        try:
            if isinstance(sample, InputError):
                raise sample
            if sample is None:
                prompt = read_text(Path(name), encoding=options.encoding) if os.path.isfile(name) else name
                yield Prediction(name, text=generator.answer(prompt, options.max_tokens or _NEW_TOKENS))
            else:
                clips = clips_of(sample.first().inputs["waveform"][0])
                yield Prediction(name, text=" ".join(generator.decode(generator.hear(clip)).strip() for clip in clips))
        except InputError as error:
            warn(str(error))
            yield Prediction(name, error=str(error))


def _is_list_of_names(entry: object) -> bool:
    return isinstance(entry, list | tuple) and all(isinstance(item, str | os.PathLike) for item in entry)


def _readable_pictures(given: Iterable[Any]) -> Iterator[Path]:
    paths = (Path(item) for item in given if isinstance(item, str | os.PathLike) and os.path.exists(item))
    files = [file for path in paths for file in (files_below(path, is_image_name) if path.is_dir() else [path])]
    for file in [file for file in files if is_image_name(file.name)][:_PICTURES_TO_OPEN_WITH]:
        try:
            images.decode(file.read_bytes())
        except UNREADABLE:
            continue
        yield file


def _samples(item: Any, spec: InputSpec, settings: Settings, scratch: Path) -> Iterator[tuple[str, Data | InputError]]:
    """Each sample of an input by its name, as data of its own, or else the error that opening the input gave."""
    is_named, name = isinstance(item, str | os.PathLike), os.fspath(item) if isinstance(item, os.PathLike) else item
    try:
        if is_named and spec.takes_tokens and isinstance(item, str) and not os.path.exists(item):
            (file := Path(tempfile.mkdtemp(dir=scratch), "text.jsonl")).write_text(json.dumps({"text": item}))
            if not item.strip():
                raise InputError(f"The text '{item}' is empty.")
            yield item, open_data(file, spec, settings.data)
            return
        path = existing(item, "The input") if is_named else None
        if path and path.is_dir():
            item = sample_files(files_below(path, is_sound_name if takes_sound(spec) else is_image_name))
            if not item.size:
                raise InputError(f"'{name}' holds no {'sounds' if takes_sound(spec) else 'pictures'}.")
        check_preprocessing(data := open_data(item, spec, settings.data))
    except (InputError, *UNREADABLE) as error:
        label = name if is_named else f"the {type(item).__name__}"
        yield label, error if isinstance(error, InputError) else InputError(f"Cannot read '{label}': {brief(error)}.")
        return
    for at, number in enumerate(data.indices.tolist()):
        own = data.name(number)
        yield f"{name}:{own}" if is_named and own.isdigit() else own, replace(data, indices=data.indices[at : at + 1])


def _draw(prediction: Prediction, folder: Path, taken: set[str]) -> Path:
    stem = Path(prediction.input).stem
    name = next(
        name for name in (stem, *(f"{stem}-{at}" for at in range(2, len(taken) + 3))) if name.lower() not in taken
    )
    taken.add(name.lower())
    with staged(path := require_ours(check_output(folder / f"{name}.png"))) as scratch:
        save_drawing(prediction, scratch)
    return path
