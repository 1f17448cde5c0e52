"""Spelling operators that have no fast kernel in the runtime with others that have one.

This runs once the Q/DQ nodes are in place, so each integer node reads a DequantizeLinear and feeds a QuantizeLinear.
Codes are always restored on the grid that they were rounded to: onnx2tf keeps one grid for a tensor, with no error.
"""

import numpy as np
import onnx_ir as ir

from modeltool.load.onnxfile.graph import (
    Builder,
    attribute,
    constant,
    is_constant,
    is_op,
    redirect,
    set_operand,
    sole_consumer,
)
from modeltool.load.onnxfile.patterns import (
    hard_terms,
    is_rectifier,
    norm_terms,
    pad_value,
    scalar_operand,
    source_of,
)
from modeltool.quantization.qdq.placement import Placement
from modeltool.quantization.qdq.weights import dequantized

# These may stand between a QuantizeLinear and its DequantizeLinear. Stored files may repeat a gate with Tile.
MOVES_ON_CODES = ("Pad", "Resize", "Tile", "Expand")
_LARGEST_BIAS = 2**30
_MANY_PIXELS = 400


def lower(placement: Placement, builder: Builder) -> None:
    for node in [node for node in builder.graph if node in placement.integer]:
        if (terms := norm_terms(node)) is not None:
            _norm_as_convolution(node, *terms, builder)
        elif is_op(node, "HardSigmoid"):
            _hard_sigmoid_as_add(node, builder)
        elif is_rectifier(node):  # one that is not fused: the quantizer after a sum with zero does its work
            set_operand(node, 0, _plus(source_of(node), 0, builder))
        elif (number := scalar_operand(node, "Add", "Mul")) is not None:
            set_operand(node, is_constant(node.inputs[1]), _on_a_grid(number, source_of(node), builder))
        elif is_op(node, "Pad") or (is_op(node, "Resize") and attribute(node, "mode") == "linear"):
            _move_codes(node, builder)
        elif is_op(node, "AveragePool"):
            _pool_as_convolution(node, builder)
        elif is_op(node, "Mul"):
            _repeat_gate(node, builder)


def spell_out_hard_gates(builder: Builder) -> None:
    """OpenVINO runs a HardSigmoid alone and in another layout, but fuses clip(x + 3, 0, 6) / 6 into its neighbours."""
    for node in [node for node in builder.graph if is_op(node, "HardSigmoid") and hard_terms(node)[0] > 0]:
        (slope, offset), name, value = hard_terms(node), f"{node.outputs[0].name}_hard", source_of(node)
        for op_type, numbers in (("Add", [offset / slope]), ("Clip", [0, 1 / slope]), ("Mul", [slope])):
            operands = [builder.constant(f"{name}.number", np.float32(number)) for number in numbers]
            value = builder.node(op_type, [value, *operands], name, node)
        redirect(node.outputs[0], value, builder)


def _grid(node: ir.Node | None) -> tuple[np.ndarray, np.ndarray]:
    """The scale and the zero point of a QuantizeLinear or DequantizeLinear."""
    assert node is not None
    return np.asarray(constant(node.inputs[1])), np.asarray(constant(node.inputs[2]))


def _on_a_grid(number: float, like: ir.Value, builder: Builder) -> ir.Value:
    """The number, exactly, as one step up or down on a grid of the same type as that of `like`."""
    dtype = _grid(like.producer())[1].dtype
    codes, zero = np.array(1 + np.sign(number), dtype), np.array(1, dtype)
    return dequantized(codes, np.array(abs(number) or 1), zero, f"{like.name}_number", builder)


def _plus(value: ir.Value, number: float, builder: Builder) -> ir.Value:
    return builder.node("Add", [value, _on_a_grid(number, value, builder)], f"{value.name}_sum")


def _hard_sigmoid_as_add(node: ir.Node, builder: Builder) -> None:
    """The output's grid does the clipping. A slope takes a pass of its own, so a rewrite removes it where it can."""
    value, name, (slope, offset) = source_of(node), f"{node.outputs[0].name}_hard", hard_terms(node)
    if slope != 1:
        scale, zero = _grid(value.producer())
        terms = {"scale": np.float32(scale * slope), "zero_point": zero}  # on which the product has the same codes
        grid = [builder.constant(f"{name}.{role}", number) for role, number in terms.items()]
        product = builder.node("Mul", [value, _on_a_grid(slope, value, builder)], f"{name}_sloped")
        codes = builder.node("QuantizeLinear", [product, *grid], f"{name}_q")
        value = builder.node("DequantizeLinear", [codes, *grid], f"{name}_dq")
    total = _plus(value, offset, builder)
    bounds = [builder.constant(f"{name}.bound", np.float32(bound)) for bound in (0, 1)]
    redirect(node.outputs[0], builder.node("Clip", [total, *bounds], name, node), builder)


def _norm_as_convolution(node: ir.Node, scale: np.ndarray, shift: np.ndarray, builder: Builder) -> None:
    """A depthwise convolution with one tap. Each channel has a scale of its own, so its weight is exact."""
    source, name, rank = source_of(node), f"{node.outputs[0].name}_depthwise", len(node.outputs[0].shape or ())
    step = _grid(source.producer())[0]
    units = np.maximum(np.abs(scale) / 127, np.abs(shift) / (step * _LARGEST_BIAS))
    units = np.where(units > 1e-20, units, 1).astype(np.float32)
    codes = (scale / units).round().astype(np.int8).reshape(-1, *[1] * (rank - 1))
    weight = dequantized(codes, units, np.zeros(len(units), np.int8), f"{name}.weight", builder)
    sums = (shift / (step * units)).round().astype(np.int32)
    bias = dequantized(sums, step * units, np.zeros(len(units), np.int32), f"{name}.bias", builder)
    redirect(node.outputs[0], builder.node("Conv", [source, weight, bias], name, group=len(units)), builder)


def _pool_as_convolution(node: ir.Node, builder: Builder) -> None:
    """A depthwise convolution of ones, where every window has one divisor. The runtime's own kernel is far slower."""
    source, name, window = source_of(node), f"{node.outputs[0].name}_depthwise", attribute(node, "kernel_shape")
    channels, pads = source.shape[1] if source.shape else None, attribute(node, "pads")
    has_short_windows = attribute(node, "ceil_mode") or (any(pads or ()) and not attribute(node, "count_include_pad"))
    if not isinstance(channels, int) or has_short_windows or attribute(node, "auto_pad", "NOTSET") != "NOTSET":
        return
    codes, share = np.ones((channels, 1, *window), np.int8), np.array(1 / np.prod(window))
    weight = dequantized(codes, share, np.array(0, np.int8), f"{name}.weight", builder)
    geometry = {"group": channels, "pads": pads, "strides": attribute(node, "strides")}
    redirect(node.outputs[0], builder.node("Conv", [source, weight], name, **geometry), builder)


def _move_codes(node: ir.Node, builder: Builder) -> None:
    """Run the node on the bytes themselves. The runtime has the kernel, but does not choose it between DQ and Q."""
    restoring, rounding = source_of(node).producer(), sole_consumer(node.outputs[0])
    if restoring is None or rounding is None or _grid(restoring) != _grid(rounding):
        return
    (scale, zero), name = _grid(rounding), f"{node.outputs[0].name}_codes"
    moved = builder.node(node.op_type, [restoring.inputs[0], *node.inputs[1:]], name, None, **node.attributes)
    if is_op(node, "Pad"):
        limits = np.iinfo(zero.dtype)
        code = np.clip(round(pad_value(node) / scale.item()) + zero.item(), limits.min, limits.max)
        set_operand(moved.producer(), 2, builder.constant(f"{name}.value", np.array(code, zero.dtype)))  # type: ignore[arg-type]
    redirect(rounding.outputs[0], moved, builder)


def _repeat_gate(node: ir.Node, builder: Builder) -> None:
    """Repeat a squeeze-and-excite gate along one row. The kernel would otherwise start anew for every pixel."""
    restorers = [value.producer() if value else None for value in node.inputs]
    shapes = [value.shape if value else None for value in node.inputs]
    for position, (gate, other) in enumerate((shapes, shapes[::-1])):
        sizes = [size for size in (other or ())[2:] if isinstance(size, int)]
        if gate and len(sizes) == 2 and gate[2:] == (1, 1) and np.prod(sizes) >= _MANY_PIXELS:
            restoring, name = restorers[position], f"{node.outputs[0].name}_gate_row"
            assert restoring is not None
            row = builder.constant(f"{name}.shape", np.array([1, 1, 1, sizes[1]], np.int64))
            # Not Tile, which OpenCV 4 misreads here without an error.
            set_operand(restoring, 0, builder.node("Expand", [source_of(restoring), row], name))
            restoring.outputs[0].shape = None  # onnxruntime-web refuses a file that declares the old one
