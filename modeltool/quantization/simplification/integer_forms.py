"""The few operators that an NPU runs on integers. Others are respelled with these, or refused before calibration."""

from collections.abc import Callable, Collection
from dataclasses import replace
from math import prod

import numpy as np
import onnx_ir as ir

from modeltool.backends.graph_runner import fixed_batch
from modeltool.backends.onnxruntime.operators import MOVES
from modeltool.core.errors import InputError, some
from modeltool.core.spec import FREE
from modeltool.load.onnxfile.graph import (
    LAYER_KEY,
    LAYER_TYPES,
    Builder,
    attribute,
    copy_of,
    is_constant,
    is_op,
    layer_name,
    redirect,
    tidy,
)
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.onnxfile.patterns import constant_operand, norm_terms, scalar_operand, source_of
from modeltool.quantization.layers import Layer, is_layer, obstacle
from modeltool.quantization.qdq.placement import activations, is_product

# The rewrites spell these with the runtime's own operators.
_RESPELLED_LATER = ("HardSwish", "HardSigmoid", "PRelu", "BatchNormalization")


def at_fixed_shapes(model: OnnxModel) -> OnnxModel:
    """A copy for one sample, or for as many as a fixed batch holds. An NPU's compiler plans for one shape."""
    ir_model, batch, specs = copy_of(model.ir_model), fixed_batch(model.input_specs) or 1, []
    for value, spec in zip(ir_model.graph.inputs, model.inputs.tensors or model.input_specs, strict=True):
        if FREE in spec.sample_shape:
            raise InputError(
                f"An NPU takes fixed shapes, and '{model.label}' takes {spec}. Choose the sizes with --input-shape, "
                "or for images with --resize."
            )
        shape = tuple(batch if axis == spec.batch_axis else size for axis, size in enumerate(spec.shape))
        value.shape = ir.Shape(shape)
        specs.append(replace(spec, shape=shape))
    for node in ir_model.graph:
        for value in node.outputs:
            value.shape = None
    return replace(model, ir_model=ir_model, path=None).with_inputs(replace(model.inputs, tensors=tuple(specs)))


def _static_shape(value: ir.Value | None) -> tuple[int, ...] | None:
    if value is None or value.shape is None or not value.shape.is_static():
        return None
    return tuple(value.shape.numpy())


def _reshaped(value: ir.Value, shape: tuple[int, ...], builder: Builder) -> ir.Value:
    sizes = builder.constant(f"{value.name}.shape", np.array(shape, np.int64))
    return builder.node("Reshape", [value, sizes], f"{value.name}_reshaped")


def _matmul(node: ir.Node, builder: Builder) -> ir.Value | None:
    """As a Gemm, whose kernel adds the bias before it rounds."""
    if not is_layer(node) or (shape := _static_shape(node.inputs[0])) is None:
        return None
    layer, name = Layer(node), str(node.outputs[0].name)
    node.metadata_props[LAYER_KEY] = layer.name
    rows = _reshaped(layer.input, (prod(shape[:-1]), shape[-1]), builder)
    weight = builder.constant(f"{name}.weight", np.ascontiguousarray(layer.stored.T))
    bias = builder.constant(f"{name}.bias", layer.bias_or_zeros())
    product = builder.node("Gemm", [rows, weight, bias], f"{name}_rows", node, transB=1)
    if layer.bias_slot is not None:
        redirect(layer.bias_slot[0].outputs[0], node.outputs[0], builder)
    return _reshaped(product, (*shape[:-1], layer.stored.shape[1]), builder)


def _with_constant(op_type: str, node: ir.Node, numbers: np.ndarray, builder: Builder) -> ir.Value:
    name = f"{node.outputs[0].name}_{op_type.lower()}"
    operand = builder.constant(f"{name}.numbers", numbers.astype(np.float32))
    return builder.node(op_type, [source_of(node), operand], name, node)


def _divide(node: ir.Node, builder: Builder) -> ir.Value | None:
    divisor = constant_operand(node, "Div")
    return None if divisor is None or not divisor.all() else _with_constant("Mul", node, 1 / divisor, builder)


def _square(node: ir.Node, builder: Builder) -> ir.Value | None:
    if scalar_operand(node, "Pow") != 2:
        return None
    return builder.node("Mul", [node.inputs[0], node.inputs[0]], f"{node.outputs[0].name}_square", node)


def _global_maximum(node: ir.Node, builder: Builder) -> ir.Value | None:
    if (shape := _static_shape(node.inputs[0])) is None:
        return None
    return builder.node("MaxPool", node.inputs, f"{node.outputs[0].name}_pooled", node, kernel_shape=list(shape[2:]))


def _whole_average(node: ir.Node, builder: Builder) -> ir.Value | None:
    """A mean has a grid of its own, and no limit on its window or its stride."""
    shape = _static_shape(node.inputs[0])
    if shape is None or shape[2:] != tuple(attribute(node, "kernel_shape")) or any(attribute(node, "pads", ())):
        return None
    if attribute(node, "auto_pad", "").startswith("SAME"):
        return None
    return builder.node("GlobalAveragePool", node.inputs, f"{node.outputs[0].name}_pooled", node)


_FORMS: dict[str, Callable[[ir.Node, Builder], ir.Value | None]] = {
    "MatMul": _matmul,
    "Div": _divide,
    "Neg": lambda node, builder: _with_constant("Mul", node, np.array(-1), builder),
    "Pow": _square,
    "GlobalMaxPool": _global_maximum,
    "AveragePool": _whole_average,
}


def bring_into_integer_forms(ir_model: ir.Model, operators: Collection[str], label: str) -> None:
    """Respell a simplified graph of fixed shapes in place. Refuses one that needs more than these `operators`."""
    builder = Builder(ir_model.graph)
    for node in list(ir_model.graph):
        if is_op(node, *_FORMS) and (value := _FORMS[node.op_type](node, builder)) is not None:
            value.type, value.shape = node.outputs[0].type, node.outputs[0].shape
            redirect(node.outputs[0], value, builder)
    tidy(ir_model)
    refused: dict[str, str] = {}
    for node in ir_model.graph:
        if (reason := _why_not(node, operators)) is not None:
            refused.setdefault(node.op_type, f"{node.op_type} (node '{node.name or layer_name(node)}'{reason})")
    if refused:
        raise InputError(
            f"'{label}' cannot run on integers alone, since this target has no integer form of "
            f"{some(refused.values())}. Leave that part out of the model, as with --outputs, or choose a --target "
            "that also computes in float, such as litert or arm."
        )


def _why_not(node: ir.Node, operators: Collection[str]) -> str | None:
    """None if the node has an integer form. Otherwise any reason beyond its type, as the end of a sentence."""
    if not is_op(node, *operators, *_RESPELLED_LATER):
        return ""
    if is_op(node, *LAYER_TYPES):
        return None if is_layer(node) or is_product(node) else f", as {obstacle(node)}"
    computed = [value for value in node.inputs if value and not is_constant(value)]
    if computed != activations(node):
        return ", as its indices or settings are computed"
    if any(value.dtype not in (None, ir.DataType.FLOAT) for value in computed):
        return ", as it does not work on floats"
    if is_op(node, "BatchNormalization") and norm_terms(node) is None:
        return ", as its statistics are not fixed"
    if is_op(node, *MOVES) and attribute(node, "mode") == "cubic":
        return ", as it is cubic"
    return None
