"""Operators that an NPU lacks, spelled with those that it has. The graph has fixed shapes, and opset 21 or later."""

import math
from collections.abc import Callable, Collection, Sequence

import numpy as np
import onnx_ir as ir

from modeltool.load.onnxfile.graph import (
    LAYER_KEY,
    Builder,
    attribute,
    constant,
    is_constant,
    is_op,
    operand,
    redirect,
    tidy,
)
from modeltool.load.onnxfile.patterns import clip_bounds, constant_operand, scalar_operand
from modeltool.quantization.layers import Layer, is_layer
from modeltool.quantization.simplification.writer import Writer, join_gelus, replace_value

Form = Callable[[Writer], ir.Value | None]  # None where the node has settings that the form does not cover

_GELU_IS_FLAT_FROM = 4
_NEGLIGIBLE = 1e-6  # a lower bound that only keeps a divisor from zero


def respell(ir_model: ir.Model, operators: Collection[str]) -> None:
    """Edit the graph in place, for a device with these `operators`."""
    builder = Builder(ir_model.graph)
    join_gelus(builder)
    lacking = {name: form for name, form in _IF_LACKING.items() if name not in operators}
    for forms in (_ALWAYS, lacking):
        tidy(ir_model)
        for node in [node for node in ir_model.graph if is_op(node, *forms)]:
            shapes = [_static_shape(value) for value in node.inputs]
            if shapes[0] is not None and (value := forms[node.op_type](Writer(node, builder, shapes))) is not None:
                replace_value(node.outputs[0], value, builder)
    tidy(ir_model)


def _static_shape(value: ir.Value | None) -> tuple[int, ...] | None:
    if value is None or value.shape is None or not value.shape.is_static():
        return None
    return tuple(value.shape.numpy())


def _reduced_axes(node: ir.Node, rank: int) -> list[int] | None:
    """None if they are computed, or if the node reduces nothing."""
    if operand(node, 1) is None:
        return None if attribute(node, "noop_with_empty_axes") else list(range(rank))
    axes = constant(node.inputs[1])
    return None if axes is None or not axes.size else sorted((axes.ravel() % rank).tolist())


def _matmul(op: Writer) -> ir.Value | None:
    """As a Gemm, whose kernel adds the bias before it rounds."""
    if not is_layer(op.node):
        return None
    layer, (*outer, width) = Layer(op.node), op.shapes[0]
    rows = op("Reshape", layer.input, [math.prod(outer), width])
    product = op("Gemm", rows, np.ascontiguousarray(layer.stored.T), layer.bias_or_zeros(), transB=1)
    product.producer().metadata_props.update({**op.node.metadata_props, LAYER_KEY: layer.name})  # type: ignore[union-attr]
    if layer.bias_slot is not None:
        redirect(layer.bias_slot[0].outputs[0], op.node.outputs[0], op.builder)
    return op("Reshape", product, [*outer, layer.stored.shape[1]])


def _divide(op: Writer) -> ir.Value | None:
    x, divisor = op.node.inputs[0], constant_operand(op.node, "Div")
    if divisor is not None:
        return op("Mul", x, 1 / divisor) if divisor.all() else None
    # A division by the tensor's own length, which torch keeps above zero and then repeats.
    length = op.node.inputs[1].producer()  # type: ignore[union-attr]
    while length is not None and is_op(length, "Expand", "Clip") and _keeps_lengths(length):
        length = length.inputs[0].producer()  # type: ignore[union-attr]
    if length is None or not is_op(length, "ReduceL2") or length.inputs[0] is not x:
        return None
    axes = _reduced_axes(length, len(op.shapes[0]))
    if axes is None or len(axes) > 1 or not attribute(length, "keepdims", 1):
        return None
    return op("LpNormalization", x, axis=axes[0], p=2)


def _keeps_lengths(node: ir.Node) -> bool:
    if is_op(node, "Expand"):
        return True
    low = constant(operand(node, 1))
    return low is not None and low.item() <= _NEGLIGIBLE and operand(node, 2) is None


def _power(op: Writer) -> ir.Value | None:
    x, exponent = op.node.inputs[0], scalar_operand(op.node, "Pow")
    if exponent == 2:
        return op("Mul", x, x)
    return op("Mul", op("Mul", x, x), x) if exponent == 3 else None


def _absolute(op: Writer) -> ir.Value:
    x = op.node.inputs[0]
    return op("Add", x, op("Relu", op("Mul", x, -2)))


def _clip(op: Writer) -> ir.Value | None:
    """Between bounds that leave out zero, as a shifted rectifier. Every grid holds zero, so none could clip there."""
    x, (low, high) = op.node.inputs[0], clip_bounds(op.node)
    if (low <= _NEGLIGIBLE and high >= 0) or not all(
        bound is None or is_constant(bound) for bound in op.node.inputs[1:]
    ):
        return None
    near = low if low > 0 else high
    ends = [bound - near if math.isfinite(bound) else None for bound in (low, high)]
    return op("Add", op("Clip", op("Add", x, -near), *ends), near)


def _larger(op: Writer) -> ir.Value | None:
    if len(op.node.inputs) != 2:
        return None
    first, second = op.node.inputs
    return op("Add", second, op("Relu", op("Sub", first, second)))


def _smaller(op: Writer) -> ir.Value | None:
    if len(op.node.inputs) != 2:
        return None
    first, second = op.node.inputs
    return op("Sub", first, op("Relu", op("Sub", first, second)))


def _sum(op: Writer) -> ir.Value | None:
    if (axes := _reduced_axes(op.node, len(op.shapes[0]))) is None:
        return None
    mean = op("ReduceMean", op.node.inputs[0], axes, keepdims=op.setting("keepdims", 1))
    return op("Mul", mean, math.prod(op.shapes[0][axis] for axis in axes))


def _maximum(op: Writer) -> ir.Value | None:
    """As a MaxPool. Unless it is over a feature map's own axes, those become the width of a map with one channel."""
    x, shape, result = op.node.inputs[0], op.shapes[0], _static_shape(op.node.outputs[0])
    is_pool = is_op(op.node, "GlobalMaxPool")
    axes = list(range(2, len(shape))) if is_pool else _reduced_axes(op.node, len(shape))
    if axes is None or result is None:
        return None
    if len(shape) in (3, 4) and axes[0] >= 2:
        window = [size if axis in axes else 1 for axis, size in enumerate(shape)][2:]
    else:
        window = [1, math.prod(shape[axis] for axis in axes)]
        turned = op("Transpose", x, perm=[*(axis for axis in range(len(shape)) if axis not in axes), *axes])
        x = op("Reshape", turned, [1, 1, math.prod(result), window[1]])
    return op("Reshape", op("MaxPool", x, kernel_shape=window), list(result))


def _gather(op: Writer) -> ir.Value | None:
    """With a list of indices in place of a table. Qualcomm's runtime aborts on a Transpose after the other kind."""
    x, indices, result = op.node.inputs[0], constant(op.node.inputs[1]), _static_shape(op.node.outputs[0])
    if indices is None or indices.ndim < 2 or result is None:
        return None
    axis, flat = op.setting("axis", 0), indices.ravel().tolist()
    if flat != list(range(op.shapes[0][axis])):
        x = op("Gather", x, flat, axis=axis)
    return op("Reshape", x, list(result))


def _gather_by_coordinates(op: Writer) -> ir.Value | None:
    """As a Gather from the leading axes, joined into one."""
    coordinates, shape, result = constant(op.node.inputs[1]), op.shapes[0], _static_shape(op.node.outputs[0])
    if coordinates is None or result is None or op.setting("batch_dims"):
        return None
    count = coordinates.shape[-1]
    places = np.ravel_multi_index(tuple(coordinates.reshape(-1, count).T), shape[:count], mode="wrap")
    rows = op("Reshape", op.node.inputs[0], [math.prod(shape[:count]), *shape[count:]])
    return op("Reshape", op("Gather", rows, places.tolist(), axis=0), list(result))


def _whole_average(op: Writer) -> ir.Value | None:
    """A mean has a grid of its own, and no limit on its window or its stride."""
    is_padded = any(op.setting("pads", ())) or op.setting("auto_pad", "").startswith("SAME")
    if is_padded or op.shapes[0][2:] != tuple(op.setting("kernel_shape")):
        return None
    return op("GlobalAveragePool", op.node.inputs[0])


def _gelu(op: Writer) -> ir.Value:
    """The usual form with a tanh, which is within 0.0005 of the exact one: x · σ(√(8/π) · (x + 0.044715 x³))."""
    x, slope = op.node.inputs[0], math.sqrt(8 / math.pi)
    near = op("Clip", x, -_GELU_IS_FLAT_FROM, _GELU_IS_FLAT_FROM)  # so that the cube needs no wide grid
    cubic = op("Mul", near, op("Add", op("Mul", near, near), 1 / 0.044715))
    return op("Mul", x, op("Sigmoid", op("Mul", cubic, slope * 0.044715)))


def _over_its_root_mean_square(
    op: Writer, x: ir.Value | None, axes: Sequence[int], epsilon: float | ir.Value
) -> ir.Value:
    mean_square = op("ReduceMean", op("Mul", x, x), list(axes))
    return op("Mul", x, op("Pow", op("Add", mean_square, epsilon), -0.5))


def _standardised(op: Writer, axes: Sequence[int], terms_shape: Sequence[int]) -> ir.Value | None:
    """With the node's gain and shift, which take this shape.

    The variances of a transformer's tokens differ more than the kernel's table of roots can follow. So each row is
    first scaled by a rough q, from its mean size. Any q gives the same result: c / √(v + ε) = q c / √(q² v + q² ε).
    """
    x, gain, shift = op.inputs(3)
    if constant(gain) is None or (shift is not None and constant(shift) is None):
        return None
    centred = op("Sub", x, op("ReduceMean", x, list(axes)))
    epsilon = op.setting("epsilon", 1e-5)
    size = op("Add", op("ReduceMean", op("Relu", centred), list(axes)), max(math.sqrt(epsilon), _NEGLIGIBLE))
    root = op("Pow", size, -0.5)
    rough = op("Mul", root, root)
    scaled_epsilon = op("Mul", op("Mul", rough, rough), epsilon)
    result = _over_its_root_mean_square(op, op("Mul", centred, rough), axes, scaled_epsilon)
    for op_type, numbers, neutral in (("Mul", constant(gain), 1), ("Add", constant(shift), 0)):
        if numbers is not None and (numbers != neutral).any():
            result = op(op_type, result, numbers.reshape(terms_shape))
    return result


def _layer_norm(op: Writer) -> ir.Value | None:
    rank = len(op.shapes[0])
    return _standardised(op, range(op.setting("axis", -1) % rank, rank), op.shapes[1])


def _instance_norm(op: Writer) -> ir.Value | None:
    rank = len(op.shapes[0])
    return _standardised(op, range(2, rank), (-1, *[1] * (rank - 2)))


def _unit_length(op: Writer) -> ir.Value | None:
    axis = op.setting("axis", -1)
    if op.setting("p", 2) != 2:
        return None
    scaled = _over_its_root_mean_square(op, op.node.inputs[0], [axis], _NEGLIGIBLE**2)
    return op("Mul", scaled, op.shapes[0][axis] ** -0.5)


_ALWAYS: dict[str, Form] = {
    "MatMul": _matmul,
    "Div": _divide,
    "Neg": lambda op: op("Mul", op.node.inputs[0], -1),
    "Pow": _power,
    "Clip": _clip,
    "Abs": _absolute,
    "Max": _larger,
    "Min": _smaller,
    "Gather": _gather,
    "GatherND": _gather_by_coordinates,
    "ReduceSum": _sum,
    "ReduceMax": _maximum,
    "GlobalMaxPool": _maximum,
    "AveragePool": _whole_average,
}
_IF_LACKING: dict[str, Form] = {
    "Gelu": _gelu,
    "LayerNormalization": _layer_norm,
    "InstanceNormalization": _instance_norm,
    "LpNormalization": _unit_length,
}
