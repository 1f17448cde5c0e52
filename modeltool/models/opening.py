"""Opening a model without data. torch is imported only for a checkpoint."""

from typing import TYPE_CHECKING, Any

from modeltool.core.settings import Settings
from modeltool.models.onnx import open_onnx
from modeltool.models.paths import is_onnx, is_program

if TYPE_CHECKING:
    from modeltool.models.job import Model


def open_model(source: Any, settings: Settings) -> "Model":
    if is_onnx(source) and not is_program(source):
        return open_onnx(source, settings)
    from modeltool.models.job import open_job

    return open_job(source, settings).model
