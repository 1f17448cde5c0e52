"""Importing onnxruntime-genai, and naming the folder in its errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from modeltool.core.errors import DeviceError, InputError, brief, missing_extra
from modeltool.load.generative import GenaiModel

_OLDEST = (0, 18)


def library() -> Any:
    try:
        import onnxruntime_genai
    except ImportError:
        raise missing_extra("A generative model", "genai") from None
    version = onnxruntime_genai.__version__
    if tuple(map(int, version.split(".")[:2])) < _OLDEST:  # it comes with ONNX Runtime, which may be older
        raise DeviceError(
            f"A generative model needs onnxruntime-genai {_OLDEST[0]}.{_OLDEST[1]}, and this is {version}. Run: "
            "pip install --upgrade onnxruntime-genai (with the extra 'cuda': onnxruntime-genai-cuda)"
        )
    onnxruntime_genai.disable_telemetry_events()
    return onnxruntime_genai


@contextmanager
def blamed_on(model: GenaiModel) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise InputError(f"onnxruntime-genai cannot run '{model.label}': {brief(error)}") from error
