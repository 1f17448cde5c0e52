"""Writing the Q/DQ nodes of a graph that runs on integers alone: around every node, and on every constant."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from modeltool.backends.costs import ShapeOf
from modeltool.core.targets import Target
from modeltool.load.onnxfile.graph import Builder, constant, is_constant, is_op, operand, set_operand
from modeltool.load.onnxfile.patterns import is_rectifier, norm_terms, upper_bound
from modeltool.quantization.numerics.ranges import LEVELS, WIDE_LEVELS, ActivationGrid
from modeltool.quantization.qdq.emit import round_output
from modeltool.quantization.qdq.placement import Placement
from modeltool.quantization.qdq.solve import LARGEST_BIAS, Solution
from modeltool.quantization.qdq.weights import dequantized

Grids = Mapping[str, ActivationGrid]
_INT32 = np.iinfo(np.int32)


def write_whole(
    placement: Placement,
    grids: tuple[Grids, Grids],
    solutions: Mapping[ir.Node, Solution],
    shape_of: ShapeOf,
    target: Target,
    builder: Builder,
) -> None:
    """`grids` has those of 8 bits and those of 16, by the tensors' names."""
    narrow, wide = ({value: own[str(value.name)] for value in placement.grids} for own in grids)
    uses = {value: placement.rounded_uses(value) for value in placement.grids}

    def input_step(node: ir.Node) -> float:
        assert node.inputs[0] is not None
        return (wide if node in placement.wide_nodes else narrow)[node.inputs[0]].scale

    for layer in placement.layers:
        _set_weights(layer.node, solutions[layer.node], layer.output_axis, input_step(layer.node), builder)
    for node in placement.integer:
        if norm_terms(node) is not None:
            _as_depthwise(node, len(shape_of(node.inputs[0])), input_step(node), builder)  # type: ignore[arg-type]
        elif is_op(node, "Add", "Sub", "Mul", "Concat"):
            _round_constants(node, WIDE_LEVELS if node in placement.wide_nodes else LEVELS, target, builder)
        elif is_op(node, "LayerNormalization", "InstanceNormalization"):
            _round_gain_and_shift(node, input_step(node), target, builder)
    for value in placement.grids:
        is_wide = value in placement.wide_tensors
        own, other = (wide[value], narrow[value]) if is_wide else (narrow[value], wide[value])
        source = value if target.has_integer_ends else _without_rectifier(value, own, placement, target, builder)
        codes, converted = _quantized(source, own, target, builder), None
        for node, position in uses[value]:
            given = codes
            if node in placement.integer and (node in placement.wide_nodes) != is_wide:
                given = converted = converted or _quantized(_restored(codes, builder), other, target, builder)
            if value in placement.capped and is_op(node, "Concat") and not target.has_integer_ends:
                given = _held_to_its_grid(given, builder)
            node.replace_input_with(position, _restored(given, builder))
        if value.is_graph_output():
            round_output(value, codes, _grid_operands(codes), builder)


def _code_type(levels: int, target: Target) -> np.dtype:
    return np.dtype(f"{'int' if target.signed else 'uint'}{levels.bit_length()}")


def _quantized(value: ir.Value, grid: ActivationGrid, target: Target, builder: Builder) -> ir.Value:
    dtype = _code_type(grid.levels, target)
    scale = builder.constant(f"{value.name}.scale", np.float32(grid.scale))
    zero_point = builder.constant(f"{value.name}.zero_point", np.array(grid.zero_point + np.iinfo(dtype).min, dtype))
    return builder.node("QuantizeLinear", [value, scale, zero_point], f"{value.name}_q")


def _grid_operands(codes: ir.Value) -> list[ir.Value]:
    node = codes.producer()
    assert node is not None
    return [operand for operand in node.inputs[1:] if operand]


def _restored(codes: ir.Value, builder: Builder) -> ir.Value:
    return builder.node("DequantizeLinear", [codes, *_grid_operands(codes)], f"{codes.name}_dq")


def _held_to_its_grid(codes: ir.Value, builder: Builder) -> ir.Value:
    """The same codes. Without this Min, Qualcomm's runtime gives the layer a Concat's wider grid, and never clips."""
    grid, name = _grid_operands(codes), f"{codes.name}_held"
    dtype = np.asarray(constant(grid[1])).dtype
    top = builder.constant(f"{name}.top", np.array(np.iinfo(dtype).max, dtype))
    bound = builder.node("DequantizeLinear", [top, *grid], f"{name}.top_dq")
    held = builder.node("Min", [_restored(codes, builder), bound], name)
    return builder.node("QuantizeLinear", [held, *grid], f"{name}_q")


def _without_rectifier(
    value: ir.Value, grid: ActivationGrid, placement: Placement, target: Target, builder: Builder
) -> ir.Value:
    """What to round in place of a fused rectifier's output, for a runtime that wants Q/DQ around each single node."""
    node = value.producer()
    if node is None or node in placement.integer or not is_rectifier(node) or node.inputs[0] is None:
        return value
    low, high = grid.ends
    if low == 0 and high <= upper_bound(node):  # the grid's ends do its work
        return node.inputs[0]
    node.replace_input_with(0, _restored(_quantized(node.inputs[0], grid, target, builder), builder))
    return value


def _set_weights(node: ir.Node, solution: Solution, axis: int, input_step: float, builder: Builder) -> None:
    name, zeros = str(node.outputs[0].name), np.zeros(len(solution.scale), np.int8)
    set_operand(node, 1, dequantized(solution.integers, solution.scale, zeros, f"{name}.weight", builder, axis))
    if solution.bias is not None:
        steps = np.float32(input_step) * solution.scale.astype(np.float32)
        set_operand(node, 2, _as_bias(solution.bias, steps, name, builder))


def _as_bias(values: np.ndarray, steps: np.ndarray | np.float32, name: str, builder: Builder) -> ir.Value:
    codes = (values.astype(np.float64) / steps).round().clip(_INT32.min, _INT32.max).astype(np.int32)
    return dequantized(codes, np.asarray(steps), None, f"{name}.bias", builder)


def _as_depthwise(node: ir.Node, rank: int, input_step: float, builder: Builder) -> None:
    """Turn a BN into a convolution of one tap. Each channel has a scale of its own, so its one weight is exact."""
    terms = norm_terms(node)
    assert terms is not None
    scale, shift = terms
    steps = np.maximum(np.abs(scale) / 127, np.abs(shift) / (input_step * LARGEST_BIAS)).clip(min=1e-20)
    integers = (scale / steps).round().astype(np.int8).reshape(-1, *[1] * (rank - 1))
    node.op_type = "Conv"
    node.resize_inputs(3)
    node.attributes.clear()
    node.attributes.add(ir.AttrInt64("group", len(scale)))
    _set_weights(node, Solution(integers, steps, shift), 0, input_step, builder)


def _on_own_grid(value: ir.Value, levels: int, target: Target, builder: Builder) -> tuple[ir.Value, np.float32]:
    """A constant and its step. The grid is symmetric and ends at the largest magnitude, so a single number is exact."""
    array, dtype = np.asarray(constant(value)), _code_type(levels, target)
    zero_point = np.iinfo(dtype).min + (levels + 1) // 2
    step = np.float32(np.abs(array).max(initial=0) / (levels // 2) or 1)
    codes = np.asarray((array / step).round() + zero_point, dtype)
    return dequantized(codes, np.array(step), np.array(zero_point, dtype), f"{value.name}.codes", builder), step


def _round_constants(node: ir.Node, levels: int, target: Target, builder: Builder) -> None:
    for position, value in enumerate(node.inputs):
        if value is not None and is_constant(value):
            node.replace_input_with(position, _on_own_grid(value, levels, target, builder)[0])


def _round_gain_and_shift(node: ir.Node, input_step: float, target: Target, builder: Builder) -> None:
    """Those of a normalisation, which the kernel takes as it takes a layer's weights and bias."""
    assert node.inputs[1] is not None
    gain, gain_step = _on_own_grid(node.inputs[1], LEVELS, target, builder)
    node.replace_input_with(1, gain)
    if (shift := constant(operand(node, 2))) is not None:
        node.replace_input_with(2, _as_bias(shift, np.float32(input_step) * gain_step, str(node.name), builder))
