"""An ONNX file."""

from dataclasses import replace
from pathlib import Path

from modeltool.core.formats import sniff
from modeltool.core.model import Model, narrowed
from modeltool.formats.base import Basis, Format
from modeltool.load.onnx import onnx_with_options
from modeltool.load.onnxfile.external import external_files
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.onnxfile.read import read_onnx


def _read(path: Path, label: str) -> OnnxModel:
    return replace(read_onnx(path), label=label)


def _is_ours(model: Model) -> bool:
    """Another tool that edits our file keeps its metadata, and signs as the producer."""
    return narrowed(model, OnnxModel).ir_model.producer_name == "modeltool"


ONNX = Format(
    name="onnx",
    title="an ONNX file",
    short_title="ONNX",
    basis=Basis.GRAPH,
    suffixes=(".onnx",),
    is_described=True,
    is_wanted=lambda request: True,
    holds=lambda path: sniff(path) == "onnx",
    read=_read,
    with_options=lambda model, settings: onnx_with_options(narrowed(model, OnnxModel), settings),
    size=lambda path: read_onnx(path).size_bytes,
    data_files=lambda path: external_files(read_onnx(path).ir_model),
    is_ours=_is_ours,
)
