"""Opening a model without data. torch is imported only for a checkpoint."""

from typing import Any

from modeltool.core.model import Model
from modeltool.load.onnx import open_onnx, open_tflite
from modeltool.load.paths import is_onnx, is_program, is_tflite
from modeltool.options.settings import Settings


def open_model(source: Any, settings: Settings) -> Model:
    if is_onnx(source) and not is_program(source):
        return open_onnx(source, settings)
    if is_tflite(source):
        return open_tflite(source, settings)
    from modeltool.stages.source.job import open_job

    return open_job(source, settings).model
