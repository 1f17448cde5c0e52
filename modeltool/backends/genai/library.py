"""Importing onnxruntime-genai, and naming the folder in its errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from modeltool.core.errors import InputError, brief, missing_extra
from modeltool.load.generative import GenaiModel


def library() -> Any:
    try:
        import onnxruntime_genai
    except ImportError:
        raise missing_extra("A generative model", "genai") from None
    onnxruntime_genai.disable_telemetry_events()
    return onnxruntime_genai


@contextmanager
def blamed_on(model: GenaiModel) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise InputError(f"onnxruntime-genai cannot run '{model.label}': {brief(error)}") from error
