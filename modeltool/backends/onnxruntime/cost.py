"""What ONNX Runtime's CPU kernels cost, from shapes alone, so that the same inputs give the same plan.

The unit is the time of one integer multiply-accumulate (MAC). The rates were fitted to CNNs on x86.
"""

from collections.abc import Callable
from math import prod

import onnx_ir as ir

from modeltool.load.onnxfile.graph import attribute, is_op

ShapeOf = Callable[[ir.Value], tuple[int, ...]]

# The direct convolution kernels need depthwise channels in multiples of 16. Others need inputs in multiples of 4,
# and at least 16 outputs in multiples of 8.
DIRECT_WIDTH, INPUT_MULTIPLE, OUTPUT_MULTIPLE = 16, 4, 8
PASS = 17  # for each element of an elementwise operator
CONVERSION = 3 * PASS  # for each element that enters or leaves integers, with its change of layout
_WRITING = 3 * PASS  # for each element of a layer's output
_ROW = 12_000
_FLOAT_MAC = 2.3  # 1.8 with AVX2, and about 3 where integers have VNNI
_FLOAT_MAC_FROM_MEMORY, _FEW_ROWS = 14, 2  # a weight that serves only a few rows waits on memory


def macs(node: ir.Node, shape_of: ShapeOf) -> float:
    """The multiply-accumulates of a Conv, ConvTranspose, Gemm or MatMul. 0 if a shape is unknown."""
    data, weight = (shape_of(value) if value else () for value in node.inputs[:2])
    if not data or not weight:
        return 0
    if is_op(node, "Gemm", "MatMul"):
        return prod(data) * weight[0 if attribute(node, "transB", 0) else -1]
    strides = prod(attribute(node, "strides", [1])) if is_op(node, "Conv") else 1
    return data[0] * prod(data[2:]) * prod(weight) / strides


def layer_time(node: ir.Node, shape_of: ShapeOf, on_integers: bool) -> float:
    if not (count := macs(node, shape_of)) or node.inputs[1] is None:
        return 0
    weight = shape_of(node.inputs[1])
    rows, outputs = count / prod(weight), weight[0 if is_op(node, "Conv") or attribute(node, "transB", 0) else 1]
    rate = 1 if on_integers else _FLOAT_MAC if rows > _FEW_ROWS else _FLOAT_MAC_FROM_MEMORY
    return rate * count + _WRITING * rows * outputs


def row_pass_time(width: int) -> float:
    """One row of a float operator that broadcasts or reduces. It runs on one thread, and starts anew for each row."""
    return _ROW + PASS * width


def row_scaling_time(inputs: int, outputs: int) -> float:
    """Scaling a row at run time finds two extremes and scales the input, and then scales and shifts the output."""
    return 3 * row_pass_time(inputs) + 2 * row_pass_time(outputs)


def channel_pass_time(shape: tuple[int, ...]) -> float:
    """A scale and a shift for each channel, on integers. It runs as a depthwise convolution."""
    return PASS * prod(shape) * (3 if shape[1] % DIRECT_WIDTH else 1)


def is_direct(weight: tuple[int, ...], groups: int) -> bool:
    """Whether a convolution with a weight of this shape gets a direct kernel."""
    if groups > 1:
        return weight[0] % DIRECT_WIDTH == 0
    return weight[1] % INPUT_MULTIPLE == 0 and weight[0] >= DIRECT_WIDTH and weight[0] % OUTPUT_MULTIPLE == 0
