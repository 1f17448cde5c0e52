"""Writing an ONNX model with its manifest."""

from pathlib import Path

import onnx_ir as ir

from modeltool.core.manifest import DESCRIPTION_KEY, Manifest
from modeltool.core.version import VERSION
from modeltool.load.onnxfile import zipmap
from modeltool.load.onnxfile.graph import stored_tensors
from modeltool.load.onnxfile.ultralytics import for_ultralytics

# Protobuf cannot hold 2 GiB; this leaves room for the graph itself.
SINGLE_FILE_BYTES = 2**31 - 2**25


def weight_bytes(ir_model: ir.Model) -> int:
    return sum(tensor.nbytes for tensor in stored_tensors(ir_model).values())


def write_ir(ir_model: ir.Model, path: Path, data_suffix: str = ".data") -> str | None:
    """Write the graph, and return the name of its external data file if the weights need one."""
    if weight_bytes(ir_model) > SINGLE_FILE_BYTES:
        ir.save(ir_model, path, format="protobuf", external_data=path.name + data_suffix)
        return path.name + data_suffix
    ir.save(ir.external_data.load_to_model(ir_model), path, format="protobuf")
    return None


def write_onnx(ir_model: ir.Model, manifest: Manifest, path: Path, data_suffix: str = ".data") -> str | None:
    ir_model.metadata_props.pop(DESCRIPTION_KEY, None)
    ir_model.metadata_props.update(manifest.metadata())
    ir_model.producer_name, ir_model.producer_version = "modeltool", VERSION
    # Copies of a graph share their tensors, and one that makes an initializer of a Constant names it for them all.
    for node in ir_model.graph.all_nodes():
        if node.op_type == "Constant" and "value" in node.attributes:
            node.attributes["value"].as_tensor().name = None
    data_file = write_ir(ir_model if manifest.inner else for_ultralytics(ir_model, manifest), path, data_suffix)
    if zipmap.ZIPMAP_KEY in ir_model.metadata_props:
        zipmap.reattach(path)
    return data_file


def file_bytes(ir_model: ir.Model) -> int:
    size = weight_bytes(ir_model)
    return size if size > SINGLE_FILE_BYTES else ir.to_proto(ir.external_data.load_to_model(ir_model)).ByteSize()
