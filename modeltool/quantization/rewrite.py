"""Writing Q/DQ nodes in the patterns that ONNX Runtime turns into integer kernels."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from modeltool.onnxfile.graph import Builder, is_op, set_operand, tidy
from modeltool.quantization.layers import LAYER_TYPES, Layer
from modeltool.quantization.placement import Placement, activations
from modeltool.quantization.ranges import ActivationGrid
from modeltool.quantization.solve import Solution

_INT32 = np.iinfo(np.int32)


def rewrite(
    proto: ir.Model,
    placement: Placement,
    grids: Mapping[ir.Value, ActivationGrid],
    solutions: Mapping[ir.Node, Solution],
) -> None:
    """`grids` holds the grid of every quantized tensor."""
    builder = Builder(proto.graph)
    for layer in placement.layers:
        if layer.node in placement.integer:
            _integer_weights(layer, solutions[layer.node], grids[layer.input].scale, builder)
        else:
            _stored_weights(layer, solutions[layer.node], builder)
    made_by_integers = {value for node, end in placement.integer.items() for value in (end, *node.outputs[1:])}
    constants: dict[ActivationGrid, list[ir.Value]] = {}
    for value, grid in grids.items():
        name = value.name or ""
        if grid not in constants:
            scale = builder.constant(f"{name}.scale", np.float32(grid.scale))
            constants[grid] = [scale, builder.constant(f"{name}.zero_point", np.uint8(grid.zero_point))]
        # After a float node, only the integer readers pay for the rounding.
        uses = [
            use
            for use in value.uses()
            if value in made_by_integers or (use.node in placement.integer and value in activations(use.node))
        ]
        quantized = builder.node("QuantizeLinear", [value, *constants[grid]], f"{name}_q")
        for use in uses:
            restored = builder.node("DequantizeLinear", [quantized, *constants[grid]], f"{name}_dq")
            if is_op(use.node, *LAYER_TYPES) and use.node not in placement.integer:
                # Straight after a DequantizeLinear, the runtime would quantize this layer itself, coarsely.
                restored = builder.node("Sum", [restored], f"{name}_float")
            use.node.replace_input_with(use.idx, restored)
    tidy(proto)


def _weight_name(layer: Layer) -> str:
    return getattr(layer.node.inputs[1], "name", None) or "weight"


def _integer_weights(layer: Layer, solution: Solution, input_scale: float, builder: Builder) -> None:
    name, integers = _weight_name(layer), solution.integers
    zero_point: np.ndarray = np.zeros(len(solution.scale), np.int8)
    if solution.as_unsigned:
        integers, zero_point = ((integers.astype(np.int16) + 128).astype(np.uint8), zero_point.view(np.uint8) + 128)
    parts = {"integers": integers, "scale": solution.scale, "zero_point": zero_point}
    inputs = [builder.constant(f"{name}.{role}", array) for role, array in parts.items()]
    weight = builder.node("DequantizeLinear", inputs, f"{name}_dq", axis=layer.output_axis)
    if is_op(layer.node, "MatMul"):
        _float_bias(layer, solution, builder)
    elif solution.bias is not None:
        scale = np.float32(input_scale) * solution.scale
        bias = (solution.bias.astype(np.float64) / scale).round().clip(_INT32.min, _INT32.max).astype(np.int32)
        inputs = [builder.constant(f"{name}.bias", bias), builder.constant(f"{name}.bias_scale", scale)]
        set_operand(layer.node, 2, builder.node("DequantizeLinear", inputs, f"{name}.bias_dq", axis=0))
    set_operand(layer.node, 1, weight)


def _stored_weights(layer: Layer, solution: Solution, builder: Builder) -> None:
    """The runtime folds Cast and Mul when it loads the file. A DequantizeLinear would run on every call."""
    name, shape = _weight_name(layer), [1] * solution.integers.ndim
    shape[layer.output_axis] = -1
    integers = builder.constant(f"{name}.integers", solution.integers)
    floats = builder.node("Cast", [integers], f"{name}_cast", to=int(ir.DataType.FLOAT))
    weight = builder.node(
        "Mul", [floats, builder.constant(f"{name}.scale", solution.scale.reshape(shape))], f"{name}_dq"
    )
    _float_bias(layer, solution, builder)
    set_operand(layer.node, 1, weight)


def _float_bias(layer: Layer, solution: Solution, builder: Builder) -> None:
    if solution.bias is not None and layer.bias_slot is not None:
        bias = builder.constant(f"{_weight_name(layer)}.bias", solution.bias.astype(np.float32))
        set_operand(*layer.bias_slot, bias)
