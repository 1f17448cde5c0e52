"""Writing Q/DQ nodes in the patterns that a runtime turns into integer kernels."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from modeltool.backends.onnxruntime.operators import MOVES
from modeltool.core.targets import Target
from modeltool.load.onnxfile.graph import LAYER_TYPES, Builder, bias_add, is_op, set_operand
from modeltool.load.onnxfile.patterns import gelu_nodes
from modeltool.options.groups import QuantizeOptions
from modeltool.quantization.efforts import INT2_OPSET
from modeltool.quantization.layers import Layer
from modeltool.quantization.numerics.ranges import LEVELS, ActivationGrid
from modeltool.quantization.qdq.dynamic import lowest_value, row_steps, scale_result
from modeltool.quantization.qdq.lowering import lower, spell_out_hard_gates
from modeltool.quantization.qdq.placement import Placement, has_float_products, has_int8_kernels
from modeltool.quantization.qdq.solve import Solution
from modeltool.quantization.qdq.weights import dequantized, float_weight

_INT32 = np.iinfo(np.int32)


def write_qdq(
    placement: Placement,
    grids: Mapping[ir.Value, ActivationGrid],
    zero_points: Mapping[ir.Node, int],
    solutions: Mapping[ir.Node, Solution],
    options: QuantizeOptions,
    builder: Builder,
) -> None:
    """Put integer weights into the graph, and round each tensor: on its grid, or by row around a zero point."""
    target = options.deployment
    for layer in placement.layers:
        solution = solutions[layer.node]
        if layer.node in placement.integer and target.integer_bias and not is_op(layer.node, "MatMul"):
            _integer_bias(layer, solution, grids[layer.input].scale, builder)
        else:
            float_bias(layer, solution, builder)
        if layer.node in placement.integer and target.is_onnxruntime:
            _keep_bias_apart(layer, builder)
        integers = _integers(layer, solution, target, builder)
        if layer.node in placement.on_integers:
            zeros = np.full(len(solution.scale), np.uint8(128) if solution.as_unsigned else np.int8(0))
            weight = dequantized(integers, solution.scale, zeros, _weight_name(layer), builder, layer.output_axis)
        else:
            layout = layer.output_axis, layer.stored.ndim
            weight = float_weight(integers, solution.scale, *layout, _weight_name(layer), target, builder)
            if target.trips_on_splits and _is_between_split_and_move(layer):  # a Concat of one hides the integers
                weight = builder.node("Concat", [weight], f"{_weight_name(layer)}_float", axis=0)
        set_operand(layer.node, 1, weight)
    constants: dict[ActivationGrid, list[ir.Value]] = {}

    def operands(value: ir.Value, grid: ActivationGrid) -> list[ir.Value]:
        if grid not in constants:
            dtype = np.dtype(f"{'' if target.signed else 'u'}int{grid.levels.bit_length()}")
            zero_point = np.array(grid.zero_point + np.iinfo(dtype).min, dtype)
            parts = {"scale": np.float32(grid.scale), "zero_point": zero_point}
            constants[grid] = [builder.constant(f"{value.name}.{role}", part) for role, part in parts.items()]
        return constants[grid]

    gelu = gelu_nodes(builder.graph)
    for value, grid in grids.items():
        uses = placement.rounded_uses(value)
        # OpenCV 5 fuses a Sigmoid with the quantizer straight after it, and then computes something else. Other
        # runtimes drop the Identity first.
        source = (
            builder.node("Identity", [value], f"{value.name}_kept") if is_op(value.producer(), "Sigmoid") else value
        )
        quantized = builder.node("QuantizeLinear", [source, *operands(value, grid)], f"{value.name}_q")
        if value.is_graph_output() and value in placement.made_by_integers and not has_float_products(options):
            round_output(value, quantized, constants[grid], builder)
        shared = None
        for use in uses:
            if is_op(use.node, "Shape") and target.is_onnxruntime:
                use.node.replace_input_with(0, quantized)
                continue
            is_loose = use.node not in placement.on_integers and target.is_onnxruntime
            if is_loose and shared is not None and not is_op(use.node, *LAYER_TYPES):
                use.node.replace_input_with(use.idx, shared)
                continue
            restored = builder.node("DequantizeLinear", [quantized, *constants[grid]], f"{value.name}_dq")
            restored.type, restored.shape = value.type, value.shape
            if is_op(use.node, *LAYER_TYPES, "AveragePool") and use.node not in placement.on_integers:
                if _is_rounded_next(use.node, grids):  # the runtime would put such a node on integers itself
                    restored = builder.node("Sum", [restored], f"{value.name}_float")
            elif is_loose and len(uses) > 1:
                # The runtime gives each reader its own DequantizeLinear, and then finds no GELU there. It removes an
                # Identity before it looks, but not a Sum of one tensor.
                spacer = "Sum" if not gelu.isdisjoint(use.node for use in uses) else "Identity"
                restored = shared = builder.node(spacer, [restored], f"{value.name}_float")
            use.node.replace_input_with(use.idx, restored)
    if has_int8_kernels(options):
        lower(placement, builder)
    if target.fuses_gates:
        spell_out_hard_gates(builder)
    scaled: dict[ir.Value, tuple[ir.Value, ir.Value]] = {}
    for layer in () if target.scales_rows else placement.dynamic:
        value, grid = layer.input, ActivationGrid(1.0, zero_points[layer.node], LEVELS)
        if value not in scaled:
            steps = row_steps(value, grid.zero_point, lowest_value(value), builder)
            inverse = builder.node("Reciprocal", [steps], f"{value.name}_inverse")  # a product is twice as fast as Div
            units = builder.node("Mul", [value, inverse], f"{value.name}_units")
            scaled[value] = steps, builder.node("QuantizeLinear", [units, *operands(value, grid)], f"{value.name}_q")
        steps, quantized = scaled[value]
        set_operand(layer.node, 0, builder.node("DequantizeLinear", [quantized, *constants[grid]], f"{value.name}_dq"))
        scale_result(layer, steps, builder)


def round_output(value: ir.Value, quantized: ir.Value, grid: list[ir.Value], builder: Builder) -> None:
    """Make the rounded tensor the graph's output, under the same name. The kernel before it gives only integers."""
    name = value.name
    restored = builder.node("DequantizeLinear", [quantized, *grid], f"{name}_dq")
    restored.type, restored.shape = value.type, value.shape
    value.name, restored.name = builder.name(f"{name}_unrounded"), name
    for at, output in enumerate(builder.graph.outputs):
        if output is value:
            builder.graph.outputs[at] = restored


def _is_rounded_next(node: ir.Node, grids: Mapping[ir.Value, ActivationGrid]) -> bool:
    """Whether the node's output reaches a quantizer through nothing but moves, rectifiers and a bias."""
    readers = [after for after in node.successors() if is_op(after, *MOVES, "Relu", "Clip", "Add")]
    passing = [reader for reader in readers if not is_op(reader, "Add") or bias_add(node)]
    return any(value in grids for value in node.outputs) or any(_is_rounded_next(reader, grids) for reader in passing)


def _is_between_split_and_move(layer: Layer) -> bool:
    is_pointwise = layer.is_conv and layer.stored.shape[2:] == (1, 1)
    is_moved = any(is_op(after, "Reshape", "Transpose") for after in layer.node.successors())
    return is_pointwise and is_moved and is_op(layer.input.producer(), "Split")


def _weight_name(layer: Layer) -> str:
    return getattr(layer.node.inputs[1], "name", None) or "weight"


def _integers(layer: Layer, solution: Solution, target: Target, builder: Builder) -> ir.Value:
    name, integers = f"{_weight_name(layer)}.integers", solution.integers
    if solution.bits <= 4 and target.is_onnxruntime:  # the runtime folds the Cast, and keeps its int8 kernels
        is_int2 = solution.bits == 2 and builder.graph.opset_imports[""] >= INT2_OPSET
        packed = builder.constant(name, integers.astype(ir.DataType["INT2" if is_int2 else "INT4"].numpy()))
        return builder.node("Cast", [packed], f"{name}_int8", to=int(ir.DataType.INT8))
    unsigned = (integers.astype(np.int16) + 128).astype(np.uint8)
    return builder.constant(name, unsigned if solution.as_unsigned else integers)


def _integer_bias(layer: Layer, solution: Solution, input_scale: float, builder: Builder) -> None:
    if solution.bias is not None:
        name, scale = _weight_name(layer), np.float32(input_scale) * solution.scale
        bias = (solution.bias.astype(np.float64) / scale).round().clip(_INT32.min, _INT32.max).astype(np.int32)
        set_operand(layer.node, 2, dequantized(bias, scale, None, f"{name}.bias", builder))


def _keep_bias_apart(layer: Layer, builder: Builder) -> None:
    """Where every size is fixed, the runtime joins a MatMul and a 1-D bias into a Gemm, which it runs in float."""
    if is_op(layer.node, "MatMul") and (slot := layer.bias_slot) is not None:
        shape = slot[0].outputs[0].shape
        if shape is not None and len(shape) > 2 and shape.is_static():
            set_operand(*slot, builder.constant(f"{_weight_name(layer)}.bias", layer.bias_or_zeros()[None, None]))


def float_bias(layer: Layer, solution: Solution, builder: Builder) -> None:
    if solution.bias is not None and layer.bias_slot is not None:
        set_operand(*layer.bias_slot, builder.constant(f"{_weight_name(layer)}.bias", solution.bias.astype(np.float32)))
