"""A Hugging Face model's own tokenizer, feature extractor or image processor. No code from its files runs."""

import functools
import json
from pathlib import Path
from typing import Any

from modeltool.core.errors import InputError, brief, missing_extra
from modeltool.core.files import existing
from modeltool.core.spec import InputSpec
from modeltool.load.offline import offline_transformers

_FIX = "Pass --tokenizer hf:owner/name, or its folder."


@functools.lru_cache(maxsize=4)
def image_processor(recorded: str) -> Any:
    """Build an image processor again from the settings that a model records."""
    with offline_transformers() as library:
        try:
            kind = getattr(library, (settings := json.loads(recorded))["image_processor_type"])
            if not issubclass(kind, library.ImageProcessingMixin):
                raise TypeError(f"{kind.__name__} is no image processor")
            return kind.from_dict(settings)
        except Exception as error:  # the settings come from a file, and the library checks few of them
            raise InputError(f"Cannot build the model's image processor ({brief(error)}). See --preprocess.") from error


def tokenizer(spec: InputSpec) -> Any:
    if not spec.has_processor:
        raise InputError(f"The model does not record its tokenizer. {_FIX}")
    found = _load("AutoTokenizer", "tokenizer", spec.tokenizer, spec.tokenizer_folder)
    if len(found) <= len(found.all_special_tokens):  # transformers builds an empty one from the config alone
        raise InputError(f"'{spec.tokenizer_folder or spec.tokenizer}' holds no vocabulary. {_FIX}")
    return found


def feature_extractor(spec: InputSpec) -> Any:
    found = _load("AutoFeatureExtractor", "feature extractor", spec.tokenizer, spec.tokenizer_folder)
    if not hasattr(found, "sampling_rate"):
        raise InputError(f"The feature extractor of '{spec.tokenizer_folder or spec.tokenizer}' takes no sound.")
    return found


def saved_image_processor(folder: Path) -> Any:
    return _load("AutoImageProcessor", "image processor", None, str(folder))


def _load(loader: str, what: str, hub_name: str | None, folder: str | None) -> Any:
    try:
        import transformers
    except ImportError:
        raise missing_extra(f"A model's own {what}", "transformers") from None
    name, _, revision = (hub_name or "").removeprefix("hf:").partition("@")
    source = existing(folder, f"The {what}").absolute() if folder else name
    try:
        changed = (
            max(file.stat().st_mtime_ns for file in (source, *source.glob("*.*"))) if isinstance(source, Path) else 0
        )
        return _loaded(getattr(transformers, loader), source, revision or None, changed)
    except Exception as error:  # the hub client raises HTTP, file-system and validation errors alike
        raise InputError(
            f"Cannot load the {what} of '{folder or name}' ({brief(error, 160)}). See --tokenizer."
        ) from error


@functools.lru_cache(maxsize=4)
def _loaded(loader: Any, source: Path | str, revision: str | None, changed: int) -> Any:
    return loader.from_pretrained(source, revision=revision, trust_remote_code=False)
