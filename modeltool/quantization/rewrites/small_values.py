"""Leaving in float the layers whose small outputs a later logarithm, root, division or normalisation magnifies.

A uniform grid gives every value the same absolute error, so it keeps nothing of values far below the largest.
"""

from collections.abc import Iterator

import onnx_ir as ir
import torch

from modeltool.backends.onnxruntime.operators import MOVES
from modeltool.load.onnxfile.graph import attribute, is_constant, is_op
from modeltool.load.onnxfile.patterns import scalar_operand
from modeltool.quantization.layers import Layer, is_layer
from modeltool.quantization.numerics.ranges import LEVELS
from modeltool.quantization.qdq.placement import Placement, place
from modeltool.quantization.rewrites.rewrite import Draft

_NORMS = ("InstanceNormalization", "GroupNormalization", "LayerNormalization")
_KEEP_SMALL = (*MOVES, "Concat", "Add", "Sub", "Mul", "Pow", "Sqrt", "Abs", "Neg", "Relu", "LeakyRelu", "Clip", "Max",
               "AveragePool", "ReduceSum", "ReduceL2", "Cast")  # fmt: skip
_MOST_NOISE = 10**-2.2  # 22 dB, from this one rounding


def find(draft: Draft) -> Iterator[tuple[ir.Node, list[str]]]:
    placement = place(draft.graph, draft.plan, draft.options)
    operands = {node: value for node in draft.graph if (value := _magnified(node))}
    makers = {node: names for node, value in operands.items() if (names := _rounding_layers(value, placement, draft))}
    noise = dict.fromkeys(makers, 0.0)
    for count, tensors in enumerate(draft.two_parts([operands[node] for node in makers])[1] if makers else (), 1):
        for node in makers:
            noise[node] += (_noise(node, tensors[operands[node].name or ""]) - noise[node]) / count
    yield from ((node, names) for node, names in makers.items() if noise[node] > _MOST_NOISE)


def _magnified(node: ir.Node) -> ir.Value | None:
    is_root = (scalar_operand(node, "Pow") or 1) < 1
    if is_root or is_op(node, "Log", "Sqrt", "Reciprocal", "Div", *_NORMS):
        return node.inputs[is_op(node, "Div")]
    return None


def _rounding_layers(value: ir.Value, placement: Placement, draft: Draft) -> list[str]:
    """The layers whose rounded output becomes this tensor with its small values still small."""
    found, waiting = [], [value]
    for node in (node for tensor in waiting if (node := tensor.producer())):
        if is_layer(node) and placement.integer.get(node):
            found.append(Layer(node).name)
        elif is_op(node, *_KEEP_SMALL) or draft.plan.has_fixed_weights(node):
            operands = node.inputs[:1] if is_op(node, *MOVES) else node.inputs
            waiting += [other for other in operands if other and not is_constant(other) and other not in waiting]
    return [name for name in found if name not in draft.pinned]


def _noise(node: ir.Node, x: torch.Tensor) -> float:
    """The error that rounding x causes behind the node, over the variance there."""
    if not x.is_floating_point() or x.numel() < 2 or not (step := (x.max() - x.min()) / LEVELS) > 0:
        return 0
    exact, rounded = _applied(node, x), _applied(node, ((x - x.min()) / step).round() * step + x.min())
    return float(((rounded - exact).square().mean() / exact.var()).nan_to_num(1).clamp(max=1))


def _applied(node: ir.Node, x: torch.Tensor) -> torch.Tensor:
    if not is_op(node, *_NORMS):
        power = 0.5 if is_op(node, "Sqrt") else scalar_operand(node, "Pow") or -1
        return x.log() if is_op(node, "Log") else x**power
    if is_op(node, "LayerNormalization"):
        rows = x.flatten(attribute(node, "axis", -1))
    else:
        rows = x.reshape(len(x), attribute(node, "num_groups", x.shape[1]), -1)
    return torch.nn.functional.layer_norm(rows, rows.shape[-1:], eps=attribute(node, "epsilon", 1e-5))


def apply(match: tuple[ir.Node, list[str]], draft: Draft) -> None:
    reason = f"a later {match[0].op_type} magnifies its small values, which rounding would lose"
    draft.plan = draft.plan.computing_in_float(match[1], reason)
