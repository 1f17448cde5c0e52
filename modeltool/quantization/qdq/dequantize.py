"""From a QDQ ONNX model back to a float one. The weights keep their rounding; activations lose theirs."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from modeltool.core.errors import InputError, some
from modeltool.onnxfile.graph import Builder, attribute, constant, copy_of, is_op, normalise, operand, redirect, tidy
from modeltool.onnxfile.model import OnnxModel
from modeltool.quantization.qdq import embeddings


def dequantize_graph(model: OnnxModel) -> OnnxModel:
    ir_model = copy_of(model.ir_model)
    normalise(ir_model)
    builder = Builder(ir_model.graph)
    for node in list(ir_model.graph):
        if (array := _float_constant(node)) is not None:
            redirect(node.outputs[0], builder.constant(f"{node.outputs[0].name}_float", array), builder)
        elif (rows := embeddings.float_lookup(node, builder)) is not None:
            redirect(node.outputs[0], rows, builder)
        elif is_op(node, "DequantizeLinear") and (source := _before_quantizing(node, builder)) is not None:
            redirect(node.outputs[0], source, builder)
    tidy(ir_model)
    result = replace(model, ir_model=ir_model, path=None)
    if result.is_quantized:
        left = {op for op in (node.op_type for node in ir_model.graph.all_nodes()) if "Linear" in op or "Integer" in op}
        raise InputError(
            f"'{model.label}' computes on integers outside of Q/DQ pairs ({some(sorted(left))}), which cannot be "
            "undone. Start from the float model."
        )
    return result


def _before_quantizing(node: ir.Node, builder: Builder) -> ir.Value | None:
    quantizer = node.inputs[0].producer() if node.inputs[0] else None
    if quantizer is None or not is_op(quantizer, "QuantizeLinear") or quantizer.inputs[0] is None:
        return None
    source, scale, zero_point = (quantizer.inputs[0], constant(quantizer.inputs[1]), constant(operand(quantizer, 2)))
    producer = source.producer()
    if scale is None or zero_point is None or scale.size > 1 or is_op(producer, "Relu", "Clip"):
        return source
    # Other quantizers delete a ReLU or Clip and let a range that starts at zero do its work.
    limits = np.iinfo(zero_point.dtype)
    if zero_point.item() != limits.min or not is_op(producer, "Conv", "ConvTranspose", "Gemm", "MatMul", "Add"):
        return source
    ends = np.array([0, (limits.max - limits.min) * scale.item()], scale.dtype)
    bounds = [builder.constant(f"{source.name}.bound", end) for end in ends]
    return builder.node("Clip", [source, *bounds], f"{source.name}_clipped")


def _float_constant(node: ir.Node) -> np.ndarray | None:
    arrays = [constant(value) for value in node.inputs if value is not None]
    if not arrays or any(array is None for array in arrays):
        return None
    first, *rest = (np.asarray(array) for array in arrays)
    if is_op(node, "Cast") and attribute(node, "to") in (ir.DataType.FLOAT, ir.DataType.INT8):
        return first.astype(ir.DataType(attribute(node, "to")).numpy())
    if is_op(node, "Mul"):
        return first * rest[0]
    if not is_op(node, "DequantizeLinear") or attribute(node, "block_size", 0):
        return None
    shape = [-1 if axis == attribute(node, "axis", 1) % first.ndim else 1 for axis in range(first.ndim)]
    scale, *zero_point = (array.reshape(shape) for array in rest)
    return ((first.astype(np.float64) - sum(z.astype(np.float64) for z in zero_point)) * scale).astype(scale.dtype)
