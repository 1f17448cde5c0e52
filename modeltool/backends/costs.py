"""What a runtime's kernels cost, from shapes alone, so that the same inputs give the same plan on a busy machine.

The unit is the time of one integer multiply-accumulate (MAC). Each runtime states its own row of `Costs`.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from math import prod

import onnx_ir as ir

from modeltool.load.onnxfile.graph import attribute, is_op

ShapeOf = Callable[[ir.Value], tuple[int, ...]]

_FEW_ROWS = 2


class Upgrade(enum.Enum):
    """A way to make a layer more faithful."""

    WIDER_WEIGHTS = "its weights get 8 bits"
    RUN_TIME_RANGES = "each row of its input gets a range of its own"
    WIDE_ACTIVATIONS = "it takes and gives integers of 16 bits"
    FLOAT_ACTIVATIONS = "it computes in float, from integer weights"
    FLOAT_WEIGHTS = "it stays as it is in the float model"


# What any runtime with float kernels offers.
UP_TO_FLOAT = (Upgrade.WIDER_WEIGHTS, Upgrade.FLOAT_ACTIVATIONS, Upgrade.FLOAT_WEIGHTS)


@dataclass(frozen=True, kw_only=True)
class FloatRates:
    """What each kind of work in a float graph takes at batch 1, against a convolution's MAC. Pruning spends these."""

    # Fitted on x86 by benchmarks/float_rates.py. They predict the gain of a narrower graph to within about a tenth.
    conv_mac: float = 1
    dense_mac: float = 1.3
    depthwise_mac: float = 1.5
    weight: float = 19  # for each weight, which a batch of one reads from memory for few products
    conv_element: float = 15  # for each element that a convolution reads or writes
    dense_element: float = 46
    patch_element: float = 10  # a convolution reads each patch, however few outputs it has
    element: float = 35  # of another operator
    slow_element: float = 56  # of one that takes exponentials or normalises
    row: float = 8_500  # of a Softmax or a LayerNorm
    layer: float = 710_000  # for each call, which hands work to the threads
    node: float = 560_000  # for each call of another operator


@dataclass(frozen=True, kw_only=True)
class Costs:
    """The rates with a default also steer the rewrites. If one changes, a stored plan gives another model."""

    upgrades: tuple[Upgrade, ...]
    float_mac: float
    conversion: float  # for each element that enters or leaves integers
    reordering: float = 0  # for each such element too, where a model's float and integer layers differ in layout
    operator: float = 0  # for each element of an integer operator between layers, beyond what it takes in float
    sigmoid: float = 0  # the same for a Sigmoid, on top of that
    wide: float = 2  # how many times as long an operator takes on activations of 16 bits
    # Float kernels are more faithful, so a plan that is estimated under this speed over float leaves integers. None
    # where the rates are not those of the hardware that the model will run on.
    least_speed_up: float | None = None

    float_rates: FloatRates = FloatRates()

    float_mac_from_memory: float = 14  # a weight that serves only a few rows waits on memory
    writing: float = 51  # for each element of a layer's output
    elementwise: float = 17  # for each element of a float operator
    row: float = 12_000  # for each row of a float operator that broadcasts or reduces, since it starts anew
    vector_width: int = 16  # a depthwise kernel is fast on multiples of so many channels

    def layer_time(self, node: ir.Node, shape_of: ShapeOf, on_integers: bool) -> float:
        if not (count := macs(node, shape_of)) or node.inputs[1] is None:
            return 0
        weight = shape_of(node.inputs[1])
        rows, outputs = count / prod(weight), weight[0 if is_op(node, "Conv") or attribute(node, "transB", 0) else 1]
        float_rate = self.float_mac if rows > _FEW_ROWS else self.float_mac_from_memory
        return (1 if on_integers else float_rate) * count + self.writing * rows * outputs

    def operator_time(self, node: ir.Node, shape_of: ShapeOf) -> float:
        """What an operator other than a layer takes more on integers. In float, many fuse into the layer before."""
        if is_op(node, "Reshape", "Flatten", "Squeeze", "Unsqueeze"):
            return 0
        elements = max(prod(shape_of(value)) for value in (*node.inputs, node.outputs[0]) if value)
        return elements * (self.operator + self.sigmoid if is_op(node, "Sigmoid") else self.operator)

    def row_pass_time(self, width: int) -> float:
        return self.row + self.elementwise * width

    def row_scaling_time(self, inputs: int, outputs: int) -> float:
        """Scaling a row at run time finds two extremes and scales the input, and then scales and shifts the output."""
        return 3 * self.row_pass_time(inputs) + 2 * self.row_pass_time(outputs)

    def channel_pass_time(self, shape: tuple[int, ...]) -> float:
        """A scale and a shift for each channel, on integers. It runs as a depthwise convolution."""
        return self.elementwise * prod(shape) * (3 if shape[1] % self.vector_width else 1)


# Arm and Qualcomm state half the rate at 16 bits. The other rates are not fitted to a device, and only rank upgrades.
NPU_COSTS = Costs(upgrades=(Upgrade.WIDER_WEIGHTS, Upgrade.WIDE_ACTIVATIONS), float_mac=2, conversion=30, operator=30)


def macs(node: ir.Node, shape_of: ShapeOf) -> float:
    """The multiply-accumulates of a Conv, ConvTranspose, Gemm or MatMul. 0 if a shape is unknown."""
    data, weight = (shape_of(value) if value else () for value in node.inputs[:2])
    if not data or not weight:
        return 0
    if is_op(node, "Gemm", "MatMul"):
        return prod(data) * weight[0 if attribute(node, "transB", 0) else -1]
    strides = prod(attribute(node, "strides", [1])) if is_op(node, "Conv") else 1
    return data[0] * prod(data[2:]) * prod(weight) / strides
