"""`modeltool export`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modeltool.checkpoint.assemble import TorchModel
from modeltool.commands.opening import open_job
from modeltool.commands.paths import is_onnx, output_path, require_output
from modeltool.commands.saving import save_model, size_of
from modeltool.commands.settings import parse_settings
from modeltool.core.errors import InputError
from modeltool.core.files import PathLike
from modeltool.core.report import Report, with_warnings
from modeltool.core.spec import TensorSpec
from modeltool.exporter.export import Exported, export_model
from modeltool.onnxfile.describe import summarise


@dataclass(frozen=True, kw_only=True)
class ExportReport(Report):
    output: Path
    size_bytes: int
    external_data: str | None
    exporter: str
    opset: int | None
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    preprocessing: str | None
    max_relative_error: float


@with_warnings
def export(model: Any, *, output: PathLike | None = None, data: Any = None, **options: Any) -> ExportReport:
    """Export to ONNX, and write the file only if it matches torch on new inputs and other batch sizes.

    `data` only serves to find the input shape, and to tell look-alike architectures apart.
    """
    settings = parse_settings(options, "data", "export")
    if is_onnx(model):
        raise InputError(f"'{model}' is an ONNX file already. To check it, run: modeltool compare")
    path = require_output(output_path(model, output, ".onnx", [data]))
    source = open_job(model, settings, data).model
    assert isinstance(source, TorchModel)
    return save_export(export_model(source, settings.export), path)


def save_export(exported: Exported, path: Path) -> ExportReport:
    external_data = save_model(exported.model, path)
    summary, preprocess = summarise(exported.model.proto), exported.model.inputs.preprocess
    return ExportReport(
        output=path,
        size_bytes=size_of(path),
        external_data=external_data,
        exporter=exported.exporter,
        opset=summary.opset,
        inputs=summary.inputs,
        outputs=summary.outputs,
        preprocessing=str(preprocess) if preprocess else None,
        max_relative_error=exported.max_relative_error,
    )
