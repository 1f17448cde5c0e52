"""An ONNX model with its manifest."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from modeltool.core.errors import InputError, brief
from modeltool.core.files import sha256
from modeltool.core.formats import cut_off
from modeltool.core.manifest import MANIFEST_KEY, Manifest, parse_manifest
from modeltool.core.spec import FREE, InputSpec, TensorSpec
from modeltool.onnxfile.graph import LAYER_TYPES, has_integer_weight

LAYER_KEY = "modeltool.layer"
_INTEGER_OPERATORS = ("QuantizeLinear", "DequantizeLinear", "QLinear", "QGemm", "Integer", "MatMulNBits")


@dataclass(frozen=True, eq=False)
class OnnxModel:
    proto: ir.Model
    manifest: Manifest
    label: str
    path: Path | None = None  # set while `proto` is exactly what this file holds

    @property
    def inputs(self) -> InputSpec:
        return self.manifest.inputs

    def with_inputs(self, inputs: InputSpec) -> "OnnxModel":
        return replace(self, manifest=replace(self.manifest, inputs=inputs))

    @functools.cached_property
    def origin(self) -> str | None:
        return sha256(self.path) if self.path else None

    @property
    def is_quantized(self) -> bool:
        nodes = list(self.proto.graph.all_nodes())
        has_operators = any(part in node.op_type for node in nodes for part in _INTEGER_OPERATORS)
        return has_operators or any(node.op_type in LAYER_TYPES and has_integer_weight(node) for node in nodes)


def read_onnx(path: Path) -> OnnxModel:
    try:
        proto = ir.load(path, format="protobuf")
    except Exception as error:  # protobuf and onnx-ir have no common base for a failed parse
        raise InputError(f"{cut_off(path)} ({brief(error, 120)})") from error
    if not proto.graph.outputs or not proto.opset_imports:
        raise InputError(f"'{path}' is cut off, or its graph has no outputs. Export or copy it again.")
    for file in external_files(proto):
        if not file.is_file():
            raise InputError(f"'{path}' keeps its weights in '{file.name}', which is missing. Copy it too.")
    text = proto.metadata_props.get(MANIFEST_KEY)
    manifest = parse_manifest(text, path) if text else Manifest()
    # The record has the sizes that were exported, where the graph leaves them free.
    recorded = {spec.name: spec for spec in manifest.inputs.tensors}
    tensors = tuple(recorded.get(spec.name, spec) for spec in graph_inputs(proto))
    return OnnxModel(proto, replace(manifest, inputs=replace(manifest.inputs, tensors=tensors)), str(path), path)


def external_files(proto: ir.Model) -> set[Path]:
    tensors = [value.const_value for value in proto.graph.initializers.values()]
    return {Path(tensor.path) for tensor in tensors if isinstance(tensor, ir.ExternalTensor)}


def graph_inputs(proto: ir.Model) -> tuple[TensorSpec, ...]:
    specs = []
    for value in proto.graph.inputs:
        if value.is_initializer():
            continue
        if not isinstance(value.type, ir.TensorType):
            raise InputError(f"The input '{value.name}' is not a tensor. Export the model with tensor inputs.")
        specs.append(tensor_spec(value))
    return tuple(specs)


def tensor_spec(value: ir.Value) -> TensorSpec:
    shape = tuple(size if isinstance(size, int) and size > 0 else FREE for size in value.shape or ())
    return TensorSpec(value.name or "", shape, np.dtype(value.dtype.numpy()).name if value.dtype else "float32")


def layer_name(node: ir.Node) -> str:
    """The module that the node came from, or in a foreign file the node's own name."""
    return node.metadata_props.get(LAYER_KEY) or node.name or node.outputs[0].name or node.op_type
