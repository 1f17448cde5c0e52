"""Exporting a torch model to a verified ONNX graph."""

from dataclasses import dataclass
from pathlib import Path

from modeltool.core.report import Report
from modeltool.core.spec import TensorSpec
from modeltool.exporter.export import Exported
from modeltool.models.saving import save_model, size_of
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


def save_export(exported: Exported, path: Path) -> ExportReport:
    external_data = save_model(exported.model, path)
    summary, preprocess = summarise(exported.model.ir_model), exported.model.inputs.preprocess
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
