"""What an ONNX file holds."""

from collections import Counter
from dataclasses import dataclass

import onnx_ir as ir

from modeltool.core.filters import TensorInfo
from modeltool.core.spec import TensorSpec
from modeltool.onnxfile.graph import LAYER_TYPES, has_integer_weight, is_op
from modeltool.onnxfile.read import graph_inputs, layer_name, tensor_spec

_INTEGER_LAYERS = ("QLinearConv", "QLinearMatMul", "QGemm", "ConvInteger", "MatMulInteger", "MatMulNBits")


@dataclass(frozen=True)
class OnnxSummary:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    opset: int | None
    producer: str
    operators: dict[str, int]
    layers: int
    quantized_layers: int


def summarise(proto: ir.Model) -> OnnxSummary:
    nodes = list(proto.graph.all_nodes())
    floating = [node for node in nodes if is_op(node, *LAYER_TYPES)]
    integer = sum(node.op_type in _INTEGER_LAYERS for node in nodes)
    return OnnxSummary(
        inputs=graph_inputs(proto),
        outputs=tuple(tensor_spec(value) for value in proto.graph.outputs),
        opset=proto.opset_imports.get(""),
        producer=f"{proto.producer_name or ''} {proto.producer_version or ''}".strip(),
        operators=dict(Counter(node.op_type for node in nodes).most_common()),
        layers=len(floating) + integer,
        quantized_layers=sum(map(has_integer_weight, floating)) + integer,
    )


def node_tensors(node: ir.Node) -> list[tuple[TensorInfo, ir.Value]]:
    """A node's initializers, under the names and types that they would have in torch."""
    is_bn = is_op(node, "BatchNormalization")
    if not is_bn and not is_op(node, *LAYER_TYPES):
        return []
    found = []
    for role, value in zip(("weight", "bias", "running_mean", "running_var"), node.inputs[1:], strict=False):
        if value is not None and value.const_value is not None:
            shape, kind = tuple(value.const_value.shape.numpy()), node.op_type
            rank = len(node.inputs[1].shape or ()) if node.inputs[1] else 0
            types = (
                ["BatchNorm1d", "BatchNorm2d", "BatchNorm3d"]
                if is_bn
                else [f"{kind}{rank - 2}d" if rank > 2 else "Linear"]
            )
            dtype, is_buffer = value.const_value.dtype.numpy().name, role.startswith("running")
            found.append(
                (TensorInfo(f"{layer_name(node)}.{role}", shape, dtype, (*types, kind), is_buffer, is_bn), value)
            )
    return found
