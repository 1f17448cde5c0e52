"""A transformer's finished Q/DQ graph, in the forms that ONNX Runtime runs in the fewest passes on x86.

The function stays the same, and all operators are standard ones.
"""

import numpy as np
import onnx_ir as ir

from modeltool.backends.costs import ShapeOf
from modeltool.load.onnxfile.graph import LAYER_KEY, Builder, constant, is_op, layer_name, operand, sole_consumer
from modeltool.load.onnxfile.patterns import constant_operand
from modeltool.options.groups import QuantizeOptions
from modeltool.quantization.qdq.placement import Placement, has_int8_kernels
from modeltool.quantization.qdq.token_order import put_tokens_first, restore_token_order
from modeltool.quantization.qdq.weights import dequantized

_HAS_ALLOWZERO = 14


def takes_transformer_forms(placement: Placement, options: QuantizeOptions) -> bool:
    """A network of mostly convolutions would gain little, and `--static` is for runtimes that know only Q/DQ."""
    kinds = [layer.node.op_type for layer in placement.layers if layer.node in placement.on_integers]
    is_for_x86 = has_int8_kernels(options) and options.deployment.processor == "cpu"
    return is_for_x86 and options.dynamic is not False and kinds.count("MatMul") > len(kinds) / 2


def write_transformer_forms(builder: Builder, shape: ShapeOf) -> None:
    put_tokens_first(builder, shape)
    nodes = list(builder.graph)
    _fuse_biases([node for node in nodes if _is_biased_product(node)], builder)
    for node in filter(_rounds_scaled_rows, nodes):
        _round_by_row(node, builder)
    # The runtime would fuse an Add with its norm, into a kernel that takes twice as long as the two.
    for norm in (node for node in nodes if is_op(node, "LayerNormalization") and _is_made_by(node, 0, "Add")):
        add = _maker(norm, 0)
        if constant_operand(add, "Add") is None and not _is_made_by(add, 0, "DequantizeLinear"):
            add.op_type = "Sum"


def restore_plain_forms(builder: Builder) -> None:
    """Give the layers their Q/DQ form back."""
    restore_token_order(builder)
    for node in list(builder.graph):
        if is_op(node, "MatMulInteger"):
            _restore_product(node, builder)
        elif is_op(node, "Reshape") and _is_made_by(node, 0, "QuantizeLinear"):
            _restore_rounding(node, builder)


def _fuse_biases(products: list[ir.Node], builder: Builder) -> None:
    """The runtime fuses a MatMul between DequantizeLinears, but adds its bias in a pass of its own.

    Its kernel takes the bias in only from Cast(MatMulInteger) · (a · b) + bias. If both scales were constants, it would
    fold them first and miss that form. So `a` is a 1 that it does not fold, and `b` holds both scales.
    """
    # It would give each reader of a DequantizeLinear a copy, but shares a Sum.
    one = builder.node("Sum", [dequantized(np.array(1, np.uint8), np.array(1), None, "one", builder)], "one")
    for node in products:
        data, weight, name, add = _maker(node, 0), _maker(node, 1), layer_name(node), node.successors()[0]
        sums = builder.node("MatMulInteger", [data.inputs[0], weight.inputs[0], data.inputs[2]], f"{name}_sums")
        floats = builder.node("Cast", [sums], f"{name}_float", to=int(ir.DataType.FLOAT))
        steps = builder.constant(f"{name}.steps", _scale(data) * _scale(weight))
        _become(node, "Mul", floats, builder.node("Mul", [one, steps], f"{name}_steps"))
        _maker(_maker(node, 0), 0).metadata_props[LAYER_KEY] = name
        bias = next(value for value in add.inputs if value is not node.outputs[0])
        _become(add, "Add", node.outputs[0], bias)  # older runtimes look for the bias in the second place only


def _restore_product(product: ir.Node, builder: Builder) -> None:
    cast = sole_consumer(product.outputs[0])
    node = sole_consumer(cast.outputs[0]) if cast and is_op(cast, "Cast") else None
    codes, weight, zero_point = (operand(product, position) for position in range(3))
    is_ours = node and _is_made_by(node, 1, "Mul") and _is_made_by(_maker(node, 1), 0, "Sum")
    if cast and node and codes and weight and is_ours and _is_made_by(product, 0, "QuantizeLinear"):
        scale, name = _scale(_maker(product, 0)), layer_name(node)
        data = dequantized(codes, scale, constant(zero_point), name, builder)
        matrix = dequantized(weight, _scale(_maker(node, 1)) / scale, None, f"{name}.weight", builder, axis=1)
        _become(node, "MatMul", data, matrix)
        builder.graph.remove([cast, product], safe=True)


def _round_by_row(rounding: ir.Node, builder: Builder) -> None:
    """QuantizeLinear(x · Reciprocal(steps)) in one pass, with a scale for each row of a matrix."""
    scaling, name = _maker(rounding, 0), f"{rounding.outputs[0].name}_rows"
    x, steps = scaling.inputs[0], _maker(scaling, 1).inputs[0]
    scales = builder.node(
        "Reshape", [steps, builder.constant(f"{name}.flat", np.array([-1], np.int64))], f"{name}_step"
    )
    zeros = builder.node(
        "Expand", [rounding.inputs[2], builder.node("Shape", [scales], f"{name}_count")], f"{name}_zero"
    )
    codes = builder.node("QuantizeLinear", [builder.node("Flatten", [x], name, axis=-1), scales, zeros], name, axis=0)
    _become(rounding, "Reshape", codes, builder.node("Shape", [x], f"{name}_shape"))
    if builder.graph.opset_imports[""] >= _HAS_ALLOWZERO:
        rounding.attributes["allowzero"] = ir.AttrInt64("allowzero", 1)


def _restore_rounding(reshape: ir.Node, builder: Builder) -> None:
    rounding, name = _maker(reshape, 0), f"{reshape.outputs[0].name}_units"
    if all(_is_made_by(rounding, at, op_type) for at, op_type in enumerate(("Flatten", "Reshape", "Expand"))):
        x, steps, zero_point = (_maker(rounding, position).inputs[0] for position in range(3))
        one = builder.constant(f"{name}.scale", np.float32(1))
        _become(reshape, "QuantizeLinear", builder.node("Div", [x, steps], name), one, zero_point)


def _is_biased_product(node: ir.Node) -> bool:
    """A MatMul of rounded activations and signed integer weights, with a float output that only gets a bias."""
    if not is_op(node, "MatMul") or not all(_is_made_by(node, position, "DequantizeLinear") for position in (0, 1)):
        return False
    data, zeros = _maker(node, 0), constant(operand(_maker(node, 1), 2))
    bias = constant_operand(sole_consumer(node.outputs[0]), "Add")
    if bias is None or zeros is None or zeros.dtype != np.int8 or not _is_made_by(data, 0, "QuantizeLinear"):
        return False
    return bias.shape[-1:] == zeros.shape == (bias.size,) and np.array_equal(_scale(data), _scale(_maker(data, 0)))


def _rounds_scaled_rows(node: ir.Node) -> bool:
    """As the input of a dynamic layer is rounded: on steps of 1, after each row is divided by its own step."""
    is_scaled = is_op(node, "QuantizeLinear") and _is_made_by(node, 0, "Mul")
    return is_scaled and _is_made_by(_maker(node, 0), 1, "Reciprocal") and np.array_equal(_scale(node), 1)


def _is_made_by(node: ir.Node, position: int, op_type: str) -> bool:
    value = operand(node, position)
    return value is not None and is_op(value.producer(), op_type)


def _maker(node: ir.Node, position: int) -> ir.Node:
    value = node.inputs[position]
    maker = value.producer() if value else None
    assert maker is not None
    return maker


def _scale(node: ir.Node) -> np.ndarray:
    return np.asarray(constant(node.inputs[1]))


def _become(node: ir.Node, op_type: str, *inputs: ir.Value | None) -> None:
    """In place, so that the layer keeps its name, its notes and its output."""
    node.op_type = op_type
    node.attributes.clear()
    node.resize_inputs(len(inputs))
    for position, value in enumerate(inputs):
        node.replace_input_with(position, value)
