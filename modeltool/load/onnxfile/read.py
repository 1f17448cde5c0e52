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
from modeltool.load.onnxfile.external import check_data_file, external_files, external_tensors, map_briefly
from modeltool.load.onnxfile.graph import graph_inputs
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.onnxfile.ultralytics import read_metadata


def parse_onnx(path: Path) -> ir.Model:
    """The graph, unchecked, and without the map types that onnx-ir cannot hold."""
    proto = onnx.load(path, "protobuf", load_external_data=False)
    zipmap.detach(proto)
    ir_model = ir.from_proto(proto)
    ir.external_data.set_base_dir(ir_model.graph, path.parent)
    return ir_model


def read_onnx(path: Path) -> OnnxModel:
    try:
        ir_model = parse_onnx(path)
    except Exception as error:  # protobuf and onnx-ir have no common base for a failed parse
        raise InputError(f"{cut_off(path)} ({brief(error, 120)})") from error
    if not ir_model.graph.outputs or not ir_model.opset_imports:
        raise InputError(f"'{path}' is cut off, or its graph has no outputs. Export or copy it again.")
    for tensor in external_tensors(ir_model):
        check_data_file(tensor, path)
    note_inputs(external_files(map_briefly(ir_model)))
    text = ir_model.metadata_props.get(MANIFEST_KEY)
    manifest = parse_manifest(text, path) if text else read_metadata(ir_model.metadata_props, str(path))
    # The record has the sizes that were exported, where the graph leaves them free.
    recorded = {spec.name: spec for spec in manifest.inputs.tensors}
    tensors = tuple(
        replace(recorded.get(spec.name, spec), batch_axis=spec.batch_axis) for spec in graph_inputs(ir_model)
    )
    return OnnxModel(ir_model, replace(manifest, inputs=replace(manifest.inputs, tensors=tensors)), str(path), path)
