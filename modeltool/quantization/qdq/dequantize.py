"""From a QDQ ONNX model back to a float one. The weights keep their rounding; activations lose theirs."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from modeltool.core.errors import InputError, some
from modeltool.load.data.dataset import Data
from modeltool.load.onnxfile.graph import (
    Builder,
    attribute,
    constant,
    copy_of,
    is_op,
    normalise,
    operand,
    redirect,
    tidy,
)
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.onnxfile.widen import widen
from modeltool.quantization.qdq import corrections, embeddings, recurrent
from modeltool.quantization.qdq.lowering import MOVES_ON_CODES
from modeltool.quantization.qdq.transformer_forms import restore_plain_forms
from modeltool.quantization.qdq.unnoted import remove_unnoted


def dequantize_graph(model: OnnxModel, data: Data | None = None) -> OnnxModel:
    """`data` serves only to measure the corrections of a file that does not list them."""
    ir_model = copy_of(model.ir_model)
    normalise(ir_model)
    if model.target and model.target.halves_the_rest:
        widen(ir_model)
    builder = Builder(ir_model.graph)
    restore_plain_forms(builder)
    tidy(ir_model)
    for node in list(ir_model.graph):
        if (array := _float_constant(node)) is not None:
            redirect(node.outputs[0], builder.constant(f"{node.outputs[0].name}_float", array), builder)
        elif node.op_type == recurrent.INTEGER_LSTM:
            recurrent.make_float(node, builder)
        elif (rows := embeddings.float_lookup(node, builder)) is not None:
            redirect(node.outputs[0], rows, builder)
        elif is_op(node, "Shape") and (maker := node.inputs[0].producer()) and is_op(maker, "QuantizeLinear"):  # type: ignore[union-attr]
            node.replace_input_with(0, maker.inputs[0])
        elif is_op(node, "DequantizeLinear") and (source := _unrounded(node.inputs[0], node, builder)) is not None:
            redirect(node.outputs[0], source, builder)
    corrections.remove_noted(ir_model, builder)
    tidy(ir_model)
    result = replace(model, ir_model=ir_model, path=None)
    if result.is_quantized:
        left = {op for op in (node.op_type for node in ir_model.graph.all_nodes()) if "Linear" in op or "Integer" in op}
        raise InputError(
            f"'{model.label}' computes on integers outside of Q/DQ pairs ({some(sorted(left))}), which cannot be "
            "undone. Start from the float model."
        )
    remove_unnoted(result, model, data)
    return result


def _grid(node: ir.Node) -> tuple[np.ndarray | None, np.ndarray]:
    zero_point = constant(operand(node, 2))
    return constant(node.inputs[1]), np.zeros(()) if zero_point is None else zero_point.astype(np.float64)


def _unrounded(codes: ir.Value | None, restoring: ir.Node, builder: Builder) -> ir.Value | None:
    """What the DequantizeLinear `restoring` would make of these codes, had they never been rounded."""
    maker = codes.producer() if codes else None
    if maker is None or (source := operand(maker, 0)) is None:
        return None
    (scale, zero_point), name = _grid(restoring), f"{source.name}_float"
    if is_op(maker, *MOVES_ON_CODES) and scale is not None and scale.size == 1:
        if (inner := _unrounded(source, restoring, builder)) is None:
            return None
        operands = [inner, *maker.inputs[1:]]
        if is_op(maker, "Pad"):
            code = 0 if (given := constant(operand(maker, 2))) is None else given
            operands[2:3] = [builder.constant(f"{name}.value", ((code - zero_point) * scale).astype(scale.dtype))]
        return builder.node(maker.op_type, operands, name, None, **maker.attributes)
    if not is_op(maker, "QuantizeLinear"):
        return None
    (own_scale, own_zero_point), value = _grid(maker), _with_its_rectifier(maker, source, builder)
    is_same = scale is not None and np.array_equal(scale, own_scale) and np.all(zero_point == own_zero_point)  # type: ignore[arg-type]
    if scale is None or own_scale is None or is_same:
        return value
    if scale.size > 1 or (own_scale.size > 1 and (attribute(maker, "axis", 1) != 1 or not source.shape)):
        return None

    def applied(op_type: str, value: ir.Value, numbers: np.ndarray) -> ir.Value:
        numbers = numbers.reshape(-1, *[1] * len((source.shape or ())[2:])) if numbers.size > 1 else numbers
        return builder.node(op_type, [value, builder.constant(f"{name}.numbers", numbers.astype(scale.dtype))], name)

    units = applied("Div", value, own_scale)
    if own_scale.size > 1:  # a picture, whose rounding also takes off the fractions that the zero points cannot hold
        units = builder.node("Round", [units], name)
    return applied("Mul", applied("Add", units, own_zero_point - zero_point), scale)


def _with_its_rectifier(quantizer: ir.Node, source: ir.Value, builder: Builder) -> ir.Value:
    scale, zero_point = constant(quantizer.inputs[1]), constant(operand(quantizer, 2))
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
