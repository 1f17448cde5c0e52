"""Importing transformers for work on a model's own files."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from modeltool.core.errors import missing_extra


@contextmanager
def offline_transformers() -> Iterator[Any]:
    """transformers, silenced, and unable to fetch anything, whatever a config says."""
    try:
        import transformers
    except ImportError:
        raise missing_extra("A transformers model", "transformers") from None
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        with patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
            yield transformers
    finally:
        transformers.logging.set_verbosity(level)
