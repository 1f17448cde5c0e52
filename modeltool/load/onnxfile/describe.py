"""What an ONNX file holds."""

from collections import Counter
from dataclasses import dataclass

import onnx_ir as ir

from modeltool.core.spec import TensorSpec
from modeltool.load.onnxfile.graph import LAYER_TYPES, graph_inputs, has_integer_weight, is_op, layer_name, tensor_spec
from modeltool.options.filters import TensorInfo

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


def summarise(ir_model: ir.Model) -> OnnxSummary:
    nodes = list(ir_model.graph.all_nodes())
    floating = [node for node in nodes if is_op(node, *LAYER_TYPES)]
    integer = sum(node.op_type in _INTEGER_LAYERS for node in nodes)
    return OnnxSummary(
        inputs=graph_inputs(ir_model),
        outputs=tuple(tensor_spec(value) for value in ir_model.graph.outputs),
        opset=ir_model.opset_imports.get(""),
        producer=f"{ir_model.producer_name or ''} {ir_model.producer_version or ''}".strip(),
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
