"""A folder for onnxruntime-genai, which generates text from a prompt or from sound."""

from pathlib import Path

from modeltool.backends.genai.builder import require_buildable
from modeltool.core.errors import InputError
from modeltool.core.files import note_inputs
from modeltool.core.model import Model
from modeltool.formats.base import Basis, Format, Request
from modeltool.load.generative import (
    GENAI_CONFIG,
    GenaiModel,
    Generative,
    read_genai,
    transformers_config,
    writes_text,
)
from modeltool.options.declare import flag_of
from modeltool.options.settings import Settings

_TEXT_OPTIONS = {"limit", "calib_limit", "input_key", "encoding", "seed", "batch_size", "workers"}
_SOUND_OPTIONS = {"split", "calib_split", "holdout", "labels", "label_key", "skip_unreadable"}
_LIMITS = {"max_kl", "max_drop", "max_size", "floors", "gates"}
_OTHER_OPTIONS = {"bits", "format", "device", "output", "thumbnails", "backends"}


def _is_wanted(request: Request) -> bool:
    """With neither data nor a name for the result, a language model becomes an integer checkpoint as any other."""
    if request.starts_from is Basis.DECODER or request.named == GenaiModel.model_format:
        return True
    if request.named is not None or not (request.has_calib or request.has_output):
        return False
    return writes_text(request.source)


def _check(request: Request) -> None:
    if request.settings.export.end_to_end:
        raise InputError("--end-to-end is for models that take a picture, and this one generates text.")
    if request.starts_from is Basis.DECODER:  # it is only judged
        return
    require_buildable(request.source, transformers_config(request.source))
    if (bits := request.settings.quantize.bits) not in (None, 4, 8):
        raise InputError(f"A model in onnxruntime-genai has 4 or 8 bits, not {bits}. Change --bits.")
    if not request.has_calib:
        raise InputError(
            "A folder for onnxruntime-genai needs --calib: text, or for Whisper sound. Or pass --format pth."
        )


def _prepare(model: Model, settings: Settings) -> Model:
    """The model has its own tokenizer and its own outputs, so most options have nothing to act on."""
    assert isinstance(model, Generative)
    allowed = _TEXT_OPTIONS | _LIMITS | _OTHER_OPTIONS | (_SOUND_OPTIONS if model.takes_sound else set())
    for group, usual in zip(vars(settings).values(), vars(Settings()).values(), strict=True):
        for name in sorted(vars(group).keys() - allowed):
            if getattr(group, name) != getattr(usual, name):
                raise InputError(f"{flag_of(name)} does not apply to a model that generates text. Leave it out.")
    return model


def _read(path: Path, label: str) -> GenaiModel:
    note_inputs(path.iterdir())
    return read_genai(path, label)


GENAI = Format(
    name=GenaiModel.model_format,
    title="a folder for onnxruntime-genai",
    short_title="folder",
    basis=Basis.DECODER,
    files=(GENAI_CONFIG, "tokenizer.json"),
    is_final=True,
    is_wanted=_is_wanted,
    check=_check,
    prepare=_prepare,
    holds=lambda path: (path / GENAI_CONFIG).is_file(),
    read=_read,
    size=lambda path: read_genai(path).size_bytes,
)
