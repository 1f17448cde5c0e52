"""A Hugging Face model's own tokenizer or feature extractor. No code from its files runs."""

from typing import Any

from modeltool.core.errors import InputError, brief, missing_extra
from modeltool.core.files import existing
from modeltool.core.spec import InputSpec

_FIX = "Pass --tokenizer hf:owner/name, or its folder."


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


def _load(loader: str, what: str, hub_name: str | None, folder: str | None) -> Any:
    try:
        import transformers
    except ImportError:
        raise missing_extra(f"A model's own {what}", "transformers") from None
    name, _, revision = (hub_name or "").removeprefix("hf:").partition("@")
    source = existing(folder, f"The {what}") if folder else name
    try:
        return getattr(transformers, loader).from_pretrained(source, revision=revision or None, trust_remote_code=False)
    except Exception as error:  # the hub client raises HTTP, file-system and validation errors alike
        raise InputError(f"Cannot load the {what} of '{source}' ({brief(error, 160)}). See --tokenizer.") from error
