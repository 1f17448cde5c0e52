"""Models from the Hugging Face Hub, and folders in its layout."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from modeltool.core.errors import InputError, brief

# Configs, vocabularies, and the small weights of a sentence-transformers pipeline.
SETTINGS_FILES = (
    "*.json",
    "*.jinja",
    "vocab.txt",
    "merges.txt",
    "*.model",
    "*.codes",
    "[0-9]_*/*.safetensors",
    "[0-9]_*/*.bin",
)


def download(reference: str, only: Sequence[str] = ()) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    from modeltool.core.messages import show_progress

    if not show_progress.get():
        disable_progress_bars()
    name, _, revision = reference.removeprefix("hf:").partition("@")
    try:
        for patterns in [list(only)] if only else ([*SETTINGS_FILES, "model*.safetensors"], ["pytorch_model*.bin"]):
            folder = Path(snapshot_download(name, revision=revision or None, allow_patterns=patterns))
            if any(folder.glob("*.safetensors")):
                break
    except Exception as error:  # the hub client raises HTTP, file-system and validation errors alike
        raise InputError(
            f"Cannot fetch '{reference}' from Hugging Face ({brief(error, 120)}). Check the name "
            "(hf:owner/name) and the network; a private model needs HF_TOKEN."
        ) from error
    return folder


def _special_float(entry: dict[str, Any]) -> Any:
    """transformers writes an infinite number as {"__float__": "Infinity"}."""
    return float(entry["__float__"]) if entry.keys() == {"__float__"} else entry


def read_config(folder: Path, name: str = "config.json") -> dict[str, Any]:
    path = folder / name
    try:
        return dict(json.loads(path.read_bytes(), object_hook=_special_float)) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"'{path}' is not a JSON object ({brief(error)}). Download it again.") from error
