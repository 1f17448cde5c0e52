"""Opening a generative model with its text or sound."""

import gc

import torch

from modeltool.backends.genai.runner import GenaiGenerator
from modeltool.backends.torch.generator import TorchGenerator
from modeltool.core.errors import InputError
from modeltool.core.model import Model, narrowed
from modeltool.core.spec import FREE, InputSpec, TensorSpec
from modeltool.formats.genai import GENAI
from modeltool.load.data.dataset import Data
from modeltool.load.data.open import open_calibration, open_data, without_overlap
from modeltool.load.data.passages import PASSAGE_TOKENS, WHISPER_RATE, open_text
from modeltool.load.generative import GenaiModel, Generative, PretrainedModel, tokenizer_of
from modeltool.options.settings import Settings
from modeltool.options.sources import DataSource
from modeltool.stages.source.job import Job
from modeltool.verify.generation.constants import Generator

SOUND = InputSpec((TensorSpec("waveform", (1, FREE)),), sample_rate=WHISPER_RATE)
_CALIBRATION_PASSAGES, _CALIBRATION_CLIPS, _JUDGED_PASSAGES = 128, 48, 32


def generative_job(
    model: Generative,
    settings: Settings,
    data: DataSource | None,
    calib: DataSource | None,
    most: int | None = _JUDGED_PASSAGES,
) -> Job:
    """`most` passages of `data` are used, unless the options set a limit."""
    GENAI.prepare(model, settings)
    options = settings.data
    scored: Data | None
    if model.takes_sound:
        calibration = open_calibration(calib, data, SOUND, options)
        calibration = calibration and calibration.at_most(options.calib_limit or _CALIBRATION_CLIPS)
        scored = None if data is None else open_data(data, SOUND, options)
        for given in filter(None, (calibration, scored)):
            if not getattr(given.source, "has_sound", False):
                raise InputError(f"'{model.label}' takes sound, and '{given.label}' holds no sound files.")
        scored = scored and scored.at_most(options.limit or most or scored.size)
    else:
        tokenizer, length = tokenizer_of(model), min(PASSAGE_TOKENS, model.context_length - 1)
        calibration, scored = (
            None if given is None else open_text(given, tokenizer, length, count, options)
            for given, count in ((calib, options.calib_limit or _CALIBRATION_PASSAGES), (data, options.limit or most))
        )
    if calibration and scored and not options.holdout:
        calibration, scored = without_overlap(calibration, scored)
    return Job(model, scored, calibration)


def best_device(given: str | None) -> str:
    return given or ("cuda" if torch.cuda.is_available() else "cpu")


def generator_for(model: Model, device: str) -> Generator:
    """The device is for a transformers model. A folder runs on the CPU."""
    gc.collect()  # a transformers model that is done with lies in reference cycles
    if isinstance(model, GenaiModel):
        return GenaiGenerator(model)
    return TorchGenerator(narrowed(model, PretrainedModel), device)
