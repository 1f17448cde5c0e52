"""Which operators ONNX Runtime runs on integers between a DequantizeLinear and a QuantizeLinear."""

import math

import onnx_ir as ir

from modeltool.load.onnxfile.graph import attribute, constant, is_constant, is_op, operand, sole_consumer
from modeltool.load.onnxfile.patterns import (
    activation_end,
    hard_terms,
    is_rectifier,
    norm_terms,
    pad_value,
    scalar_operand,
)

# These only pick or rearrange values, so their output stays on their input's grid.
MOVES = ("MaxPool", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Split", "Pad", "Resize",
         "DepthToSpace", "SpaceToDepth", "Tile", "Gather")  # fmt: skip
_ARITHMETIC = ("Add", "Mul", "Concat", "AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Relu", "Clip")


def fused_end(node: ir.Node, fuses_gates: bool = False) -> ir.Value:
    """The output of the node, or of the activation that its kernel computes too."""
    value, after = node.outputs[0], sole_consumer(node.outputs[0])
    if fuses_gates and is_op(node, "Conv") and (end := activation_end(value)):
        return end
    is_fused = after is not None and is_rectifier(after) and not is_op(node, *MOVES, "Relu", "Clip", "Concat")
    return after.outputs[0] if after is not None and is_fused else value


def _can_be_lowered(node: ir.Node) -> bool:
    """Whether the node can be spelled with operators that have a kernel."""
    if is_op(node, "HardSigmoid"):
        return hard_terms(node)[0] > 0
    if norm_terms(node) is not None:
        return len(node.outputs[0].shape or ()) > 2
    return math.isfinite(scalar_operand(node, "Add", "Mul") or math.nan)


def has_kernel(node: ir.Node, lowers: bool) -> bool:
    """Whether a node other than a layer runs on integers, as it is or, with `lowers`, spelled otherwise."""
    if lowers and _can_be_lowered(node):
        return True
    operands = node.inputs if is_op(node, "Add", "Mul", "Concat") else node.inputs[:1]
    if not is_op(node, *MOVES, *_ARITHMETIC) or any(map(is_constant, operands)):
        return False
    if is_op(node, "Pad"):
        value = operand(node, 2)
        has_code = is_constant(value) and math.isfinite(pad_value(node))
        return value is None or constant(value) == 0 or (lowers and has_code)
    if is_op(node, "Resize"):
        return attribute(node, "mode", "nearest") != "cubic"
    if is_op(node, "Clip"):
        return is_rectifier(node)
    if is_op(node, "AveragePool"):  # the integer kernel would count what a window has beyond the padding
        overhangs = attribute(node, "ceil_mode") and attribute(node, "count_include_pad")
        return not overhangs and max(attribute(node, "dilations", (1,))) == 1
    return not (is_op(node, "MaxPool") and len(node.outputs) > 1)
