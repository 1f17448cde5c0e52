"""Exporting a torch model to a verified ONNX graph."""

from dataclasses import dataclass, replace
from pathlib import Path

from modeltool.core.errors import InputError, VerificationError
from modeltool.core.model import Model, narrowed
from modeltool.core.spec import TensorSpec
from modeltool.exporter.export import Exported, export_model
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.load.checkpoint.packed import Packed
from modeltool.load.onnxfile.describe import summarise
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.tflite import LiteRtModel
from modeltool.options.groups import ExportOptions
from modeltool.stages.artifact import Artifact, Judged, Stage
from modeltool.stages.source.saving import data_file
from modeltool.verify.recording import SEEDED


@dataclass(frozen=True, kw_only=True)
class ExportReport(Judged):
    """What `export` wrote, and how closely it matches torch."""

    output: Path = Path()
    size_bytes: int = 0
    external_data: str | None = None
    exporter: str
    opset: int | None
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    preprocessing: str | None
    max_relative_error: float

    def saved_as(self, model: Model) -> "ExportReport":
        data = model.path and data_file(model.path)
        return replace(self, size_bytes=model.size_bytes, external_data=data.name if data else None)


def _at_any_batch(model: TorchModel, options: ExportOptions) -> Exported:
    """For a file whose batch is fixed in the end. A free one is tried first, since it calibrates faster."""
    try:
        return export_model(model, options)
    except (InputError, VerificationError):
        return export_model(model, replace(options, static_batch=True))


def export(options: ExportOptions, needs_free_batch: bool = True) -> Stage:
    """Export a checkpoint. A graph passes as it is."""

    def run(artifact: Artifact) -> tuple[Artifact, ExportReport | None]:
        if not isinstance(model := artifact.model, TorchModel):
            return artifact, None
        exported = export_model(model, options) if needs_free_batch else _at_any_batch(model, options)
        summary, preprocess = summarise(exported.model.ir_model), exported.model.inputs.preprocess
        packed = {name: stored for name, stored in model.checkpoint.tensors.items() if isinstance(stored, Packed)}
        integers = {name.removesuffix(".weight"): stored.integers() for name, stored in packed.items()}
        return replace(artifact, model=exported.model, stored_integers=integers), ExportReport(
            judged_on=None if model.samples else SEEDED,
            exporter=exported.exporter,
            opset=summary.opset,
            inputs=summary.inputs,
            outputs=summary.outputs,
            preprocessing=str(preprocess) if preprocess else None,
            max_relative_error=exported.max_relative_error,
        )

    return Stage("export", run, ExportReport, (options, needs_free_batch), gives_floating=True)


def export_report(written: Model, exported: ExportReport | None, error: float | None) -> ExportReport:
    """The report on a file. `error` is the verdict's, where the file is not the very graph that the export checked."""
    if isinstance(written, LiteRtModel):
        inputs, outputs = (tuple(port.stored for port in side) for side in written.ports)
        opset = None
    else:
        summary = summarise(narrowed(written, OnnxModel).ir_model)
        inputs, outputs, opset = summary.inputs, summary.outputs, summary.opset
    if error is None:
        error = exported.max_relative_error if exported else 0
    report = ExportReport(
        judged_on=exported.judged_on if exported else None,
        exporter=exported.exporter if exported else "the ONNX file",
        opset=opset,
        inputs=inputs,
        outputs=outputs,
        preprocessing=str(written.inputs.preprocess) if written.inputs.preprocess else None,
        max_relative_error=error,
    )
    return report.saved_as(written)


def require_float(model: Model) -> None:
    if isinstance(model, OnnxModel) and model.is_quantized:
        raise InputError(f"'{model.label}' is quantized already. Start from the float model.")
