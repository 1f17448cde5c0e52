"""Opening an ONNX file, and reading any file's manifest. torch is imported only for a checkpoint."""

from typing import Any

from modeltool.core.errors import InputError
from modeltool.core.files import existing
from modeltool.core.manifest import Manifest
from modeltool.core.options import ModelOptions
from modeltool.core.settings import Settings
from modeltool.core.spec import FREE
from modeltool.data.settings import resolve_inputs
from modeltool.models.paths import is_file, is_onnx
from modeltool.onnxfile.graph import graph_inputs
from modeltool.onnxfile.model import OnnxModel
from modeltool.onnxfile.read import read_onnx


def open_onnx(source: Any, settings: Settings) -> OnnxModel:
    model = read_onnx(existing(source, "The model"))
    specs = graph_inputs(model.ir_model)
    is_fixed = bool(specs) and FREE not in specs[0].shape[1:]
    is_raw = bool(specs) and specs[0].dtype == "uint8"  # a shape from the config is that of the float model
    shapes = () if is_raw else settings.model.input_shape
    return model.with_inputs(resolve_inputs(model.inputs, shapes, settings.data, is_fixed))


def own_manifest(source: Any) -> Manifest | None:
    """The manifest of a file that modeltool wrote. Faults of the file are left for the command to report."""
    if not is_file(source) or existing(source, "The model").is_dir():
        return None
    try:
        if is_onnx(source):
            manifest = read_onnx(existing(source, "The model")).manifest
        else:
            from modeltool.checkpoint.open import open_checkpoint

            manifest = open_checkpoint(source, ModelOptions()).manifest
    except InputError:
        return None
    return manifest if manifest.steps else None
