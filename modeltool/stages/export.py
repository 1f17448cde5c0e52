"""Exporting a torch model to a verified ONNX graph."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from modeltool.core.errors import InputError
from modeltool.core.report import Report
from modeltool.core.spec import TensorSpec
from modeltool.exporter.export import export_model
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.load.checkpoint.packed import Packed
from modeltool.load.onnxfile.describe import summarise
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.options.groups import ExportOptions, Filter
from modeltool.stages.fold import AbsorbReport, fold_batch_norms
from modeltool.stages.source.job import Model
from modeltool.stages.source.saving import data_file, size_of


@dataclass(frozen=True, kw_only=True)
class ExportReport(Report):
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

    def saved_as(self, path: Path) -> "ExportReport":
        data = data_file(path)
        return replace(self, output=path, size_bytes=size_of(path), external_data=data.name if data else None)


@dataclass(frozen=True)
class FloatGraph:
    """What the quantizer starts from."""

    model: OnnxModel
    stored_integers: dict[str, torch.Tensor] = field(default_factory=dict)  # of an integer checkpoint, by layer


@dataclass(frozen=True)
class FloatReport:
    absorb: AbsorbReport | None
    export: ExportReport | None


def export_onnx(model: TorchModel, options: ExportOptions) -> tuple[OnnxModel, ExportReport]:
    exported = export_model(model, options)
    summary, preprocess = summarise(exported.model.ir_model), exported.model.inputs.preprocess
    return exported.model, ExportReport(
        exporter=exported.exporter,
        opset=summary.opset,
        inputs=summary.inputs,
        outputs=summary.outputs,
        preprocessing=str(preprocess) if preprocess else None,
        max_relative_error=exported.max_relative_error,
    )


def to_float_graph(model: Model, fold: Filter | None, options: ExportOptions) -> tuple[FloatGraph, FloatReport]:
    """Fold the BN layers that pass the filter `fold`, if there is one, and export what is not ONNX yet."""
    require_float(model)
    folded, absorbed = (model, None) if fold is None else fold_batch_norms(model, fold)
    if isinstance(folded, OnnxModel):
        return FloatGraph(folded), FloatReport(absorbed, None)
    exported, report = export_onnx(folded, options)
    packed = {name: tensor for name, tensor in folded.checkpoint.tensors.items() if isinstance(tensor, Packed)}
    integers = {name.removesuffix(".weight"): stored.integers() for name, stored in packed.items()}
    return FloatGraph(exported, integers), FloatReport(absorbed, report)


def require_float(model: Model) -> None:
    if isinstance(model, OnnxModel) and model.is_quantized:
        raise InputError(f"'{model.label}' is quantized already. Start from the float model.")
