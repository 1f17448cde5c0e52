"""An ONNX model with its manifest."""

import functools
import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Self

import onnx_ir as ir

from modeltool.core.examples import Arrays
from modeltool.core.files import sha256, staged
from modeltool.core.manifest import Manifest
from modeltool.core.model import digest
from modeltool.core.spec import InputSpec, TensorSpec
from modeltool.core.targets import TARGETS, Target
from modeltool.load.onnxfile.describe import node_tensors
from modeltool.load.onnxfile.external import external_files
from modeltool.load.onnxfile.graph import LAYER_TYPES, RECURRENT_TYPES, graph_inputs, has_integer_weight
from modeltool.load.onnxfile.write import weight_bytes, write_onnx
from modeltool.options.filters import TensorInfo

_INTEGER_OPERATORS = (
    "QuantizeLinear",
    "DequantizeLinear",
    "QLinear",
    "QGemm",
    "Integer",
    "MatMulNBits",
    "DynamicQuantize",
)


@dataclass(frozen=True, eq=False)
class OnnxModel:
    ir_model: ir.Model
    manifest: Manifest
    label: str
    path: Path | None = None  # set while `ir_model` is exactly what this file holds
    samples: tuple[Arrays, ...] = ()
    whole: "OnnxModel | None" = None  # the end-to-end file that this graph was cut from

    runtime: ClassVar[str] = "onnxruntime"
    model_format: ClassVar[str] = "onnx"
    is_exported: ClassVar[bool] = True
    generates: ClassVar[bool] = False

    @property
    def graph(self) -> ir.Graph:
        return self.ir_model.graph

    @property
    def inputs(self) -> InputSpec:
        return self.manifest.inputs

    def with_inputs(self, inputs: InputSpec) -> Self:
        return replace(self, manifest=replace(self.manifest, inputs=inputs))

    def with_samples(self, samples: tuple[Arrays, ...]) -> Self:
        return replace(self, samples=samples)

    @functools.cached_property
    def origin(self) -> str | None:
        return sha256(self.path) if self.path else None

    @property
    def is_quantized(self) -> bool:
        nodes = list(self.graph.all_nodes())
        has_operators = any(part in node.op_type for node in nodes for part in _INTEGER_OPERATORS)
        layers = (node for node in nodes if node.op_type in LAYER_TYPES + RECURRENT_TYPES)
        return has_operators or any(map(has_integer_weight, layers))

    @property
    def precision(self) -> str:
        is_half = any(value.dtype == ir.DataType.FLOAT16 for value in self.graph.initializers.values())
        return "quantized" if self.is_quantized else "float16" if is_half else "float32"

    @property
    def input_specs(self) -> tuple[TensorSpec, ...]:
        """The inputs as the graph declares them."""
        return graph_inputs(self.ir_model)

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(value.name or "" for value in self.graph.outputs)

    @property
    def target(self) -> Target | None:
        return TARGETS.get(str(self.manifest.target))

    @property
    def weight_bytes(self) -> int:
        return weight_bytes(self.ir_model)

    @property
    def size_bytes(self) -> int:
        if self.whole is not None:
            return self.whole.size_bytes
        if self.path is None:
            return self.weight_bytes
        return sum(file.stat().st_size for file in (self.path, *external_files(self.ir_model)))

    def digest(self) -> str:
        graph = self.origin or hashlib.sha256(ir.to_proto(self.ir_model).SerializeToString()).hexdigest()
        return digest(graph, [sha256(file) for file in sorted(external_files(self.ir_model))], self.manifest)

    def tensor_infos(self) -> list[TensorInfo]:
        return [info for node in self.graph for info, _ in node_tensors(node)]

    def save(self, output: Path) -> None:
        with staged(output) as scratch:
            write_onnx(self.ir_model, self.manifest, scratch)
