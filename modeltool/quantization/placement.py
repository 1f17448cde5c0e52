"""Deciding which nodes run on integers, and which tensors share a grid."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modeltool.onnxfile.graph import attribute, constant, is_constant, is_op, operand, sole_consumer
from modeltool.quantization.layers import LAYER_TYPES, Layer, obstacle

# These only pick or rearrange values, so their output stays on their input's grid.
MOVES = ("MaxPool", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Split", "Pad", "Resize",
         "DepthToSpace", "SpaceToDepth")  # fmt: skip
_ARITHMETIC = ("Add", "Mul", "Concat", "AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Relu", "Clip")


@dataclass(frozen=True)
class Placement:
    layers: list[Layer]  # all whose weights become integers
    integer: dict[ir.Node, ir.Value | None]  # nodes on integer kernels, each with the end of its fused activation
    reasons: dict[ir.Node, str]  # why a layer computes in float
    grids: dict[ir.Value, ir.Value]  # each quantized tensor, and the one whose values choose its grid


def activations(node: ir.Node) -> list[ir.Value]:
    """The inputs that must be on a grid for the node to run on integers."""
    return [value for value in (node.inputs if is_op(node, "Add", "Mul", "Concat") else node.inputs[:1]) if value]


def is_rectifier(node: ir.Node | None) -> bool:
    """A ReLU, or a Clip from 0: the range of the quantizer after it does its work."""
    if node is not None and is_op(node, "Clip"):
        low, high = operand(node, 1), operand(node, 2)
        return constant(low) == 0 and (high is None or is_constant(high))
    return is_op(node, "Relu")


def _fused_end(node: ir.Node) -> ir.Value:
    after = sole_consumer(node.outputs[0])
    is_fused = after is not None and is_rectifier(after) and not is_op(node, *MOVES, "Relu", "Clip")
    return after.outputs[0] if after is not None and is_fused else node.outputs[0]


def _has_kernel(node: ir.Node) -> bool:
    if not is_op(node, *MOVES, *_ARITHMETIC) or any(map(is_constant, activations(node))):
        return False
    if is_op(node, "Pad"):
        value = operand(node, 2)
        return value is None or constant(value) == 0
    if is_op(node, "Resize"):
        return attribute(node, "mode", "nearest") != "cubic"
    if is_op(node, "Clip"):
        return is_rectifier(node)
    is_dilated = any(step != 1 for step in attribute(node, "dilations", ()))
    return not (is_op(node, "MaxPool") and len(node.outputs) > 1) and not (is_op(node, "AveragePool") and is_dilated)


def place(graph: ir.Graph, float_layers: Mapping[ir.Node, str], untouched: Mapping[ir.Node, str]) -> Placement:
    """`float_layers` get integer weights but compute in float; `untouched` ones keep their weights too."""
    reasons = dict(untouched)
    for node in graph.all_nodes():
        if is_op(node, *LAYER_TYPES) and (reason := obstacle(node) if node.graph is graph else "it is in a subgraph"):
            reasons.setdefault(node, reason)
    layers = [Layer(node) for node in graph if is_op(node, *LAYER_TYPES) and node not in reasons]
    heads = _reaching_outputs(graph)
    for node in (layer.node for layer in layers):
        if is_op(node, "ConvTranspose"):
            reasons[node] = "ONNX Runtime has no integer kernel for it"
        elif is_op(node, "Conv") and node.outputs[0] in heads:
            reasons[node] = "it gives the model's output, which stays float"
        elif node in float_layers:
            reasons[node] = float_layers[node]

    # Forward: what could run on integers, since all its inputs are on a grid anyway.
    integer = {layer.node: _fused_end(layer.node) for layer in layers if layer.node not in reasons}
    on_grid = {node.inputs[0] for node in integer} | {end for node, end in integer.items() if is_op(node, "Conv")}
    possible = []
    for node in graph:
        fused = node.outputs[0] in on_grid and is_rectifier(node) and node.inputs[0] not in on_grid
        if not fused and _has_kernel(node) and all(value in on_grid for value in activations(node)):
            possible.append(node)
            on_grid.update([_fused_end(node), *node.outputs[1:]])
    # Backward: of those, only what leads to an integer layer. Anywhere else, rounding would buy nothing.
    wanted = {node.inputs[0] for node in integer}
    for node in reversed(possible):
        ends = [_fused_end(node), *node.outputs[1:]]
        if not wanted.isdisjoint(ends) and not any(end.is_graph_output() or end in heads for end in ends):
            integer[node] = ends[0]
            wanted.update(activations(node))
    # Gemm and MatMul have kernels with a float output.
    ends_of = {
        n: None if is_op(n, "Gemm", "MatMul") and (end not in wanted or end in heads) else end
        for n, end in integer.items()
    }
    tensors = [
        value for node in graph if node in integer for value in (*activations(node), ends_of[node], *node.outputs[1:])
    ]
    return Placement(layers, ends_of, reasons, {value: _grid_owner(value, ends_of) for value in tensors if value})


def _reaching_outputs(graph: ir.Graph) -> set[ir.Value]:
    """The tensors whose rounding error would reach an output with no layer or pooling to average it."""
    found = set(graph.outputs)
    for node in reversed(graph):
        if not found.isdisjoint(node.outputs) and not is_op(node, *LAYER_TYPES, "GlobalAveragePool", "Shape"):
            found.update(value for value in node.inputs if value)
    return found


def _grid_owner(value: ir.Value, integer: Mapping[ir.Node, ir.Value | None]) -> ir.Value:
    """Only the values that survive a chain of moves and joins need a place on its grid."""
    while (producer := value.producer()) in integer and is_op(producer, *MOVES):
        value = activations(producer)[0]  # type: ignore[arg-type]
    while (after := sole_consumer(value)) in integer and is_op(after, *MOVES, "Concat"):
        assert after is not None
        if len(after.outputs) > 1 or attribute(after, "mode") == "linear":
            break
        value = integer[after] or value
    return value


def relevant_range(value: ir.Value) -> tuple[ir.Value | None, float, float]:
    """Beyond these bounds, what follows no longer tells values apart. The tensor, if any, is added first."""
    readers = [use.node for use in value.uses()]
    types = sorted(node.op_type for node in readers)
    if types == ["Add"] and is_rectifier(sole_consumer(readers[0].outputs[0])):
        return next(other for other in readers[0].inputs if other is not value), 0, np.inf
    is_gate = len(readers) == 2 and any(sole_consumer(node.outputs[0]) in readers for node in readers)
    if types == ["HardSwish"] or (types == ["HardSigmoid", "Mul"] and is_gate):
        return None, _hard_bounds(readers)[0], np.inf
    if types == ["HardSigmoid"]:
        return None, *_hard_bounds(readers)
    if types == ["Mul", "Sigmoid"] and is_gate:
        return None, -8, np.inf  # SiLU(−8) is −0.003
    return (None, -8, 8) if types == ["Sigmoid"] else (None, -np.inf, np.inf)


def _hard_bounds(readers: list[ir.Node]) -> tuple[float, float]:
    gate = next((node for node in readers if is_op(node, "HardSigmoid")), None)
    alpha, beta = (attribute(gate, "alpha", 0.2), attribute(gate, "beta", 0.5)) if gate else (1 / 6, 0.5)
    return (-beta / alpha, (1 - beta) / alpha) if alpha > 0 else (-np.inf, np.inf)
