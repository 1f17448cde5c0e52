"""Reading an ONNX file."""

from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir

from modeltool.core.errors import InputError, brief
from modeltool.core.files import note_inputs
from modeltool.core.formats import cut_off
from modeltool.core.manifest import MANIFEST_KEY, parse_manifest
from modeltool.load.onnxfile import zipmap
from modeltool.load.onnxfile.graph import graph_inputs, stored_tensors
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.onnxfile.ultralytics import read_metadata


def read_onnx(path: Path) -> OnnxModel:
    try:
        proto = onnx.load(path, "protobuf", load_external_data=False)
        zipmap.detach(proto)
        ir_model = ir.from_proto(proto)
        ir.external_data.set_base_dir(ir_model.graph, path.parent)
    except Exception as error:  # protobuf and onnx-ir have no common base for a failed parse
        raise InputError(f"{cut_off(path)} ({brief(error, 120)})") from error
    if not ir_model.graph.outputs or not ir_model.opset_imports:
        raise InputError(f"'{path}' is cut off, or its graph has no outputs. Export or copy it again.")
    for tensor in _external_tensors(ir_model):
        _check_data_file(tensor, path)
    note_inputs(external_files(ir_model))
    text = ir_model.metadata_props.get(MANIFEST_KEY)
    manifest = parse_manifest(text, path) if text else read_metadata(ir_model.metadata_props, str(path))
    # The record has the sizes that were exported, where the graph leaves them free.
    recorded = {spec.name: spec for spec in manifest.inputs.tensors}
    tensors = tuple(
        replace(recorded.get(spec.name, spec), batch_axis=spec.batch_axis) for spec in graph_inputs(ir_model)
    )
    return OnnxModel(ir_model, replace(manifest, inputs=replace(manifest.inputs, tensors=tensors)), str(path), path)


def _external_tensors(ir_model: ir.Model) -> list[ir.ExternalTensor]:
    return [tensor for tensor in stored_tensors(ir_model).values() if isinstance(tensor, ir.ExternalTensor)]


def external_files(ir_model: ir.Model) -> set[Path]:
    return {Path(tensor.path) for tensor in _external_tensors(ir_model)}


def _check_data_file(tensor: ir.ExternalTensor, path: Path) -> None:
    file = path.parent / tensor.location
    # A hub cache links the model and its data into one other folder.
    if not any(file.resolve().is_relative_to(home) for home in (path.parent.resolve(), path.resolve().parent)):
        raise InputError(
            f"'{path}' keeps its weights in '{tensor.location}', outside its own folder, where a model file may not "
            "point. Save it again with its data file beside it."
        )
    if not file.is_file():
        raise InputError(f"'{path}' keeps its weights in '{file.name}', which is missing. Copy it too.")
    if file.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        raise cut_off(file)
