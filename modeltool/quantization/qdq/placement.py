"""Deciding which nodes run on integers, and which tensors share a grid."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from modeltool.backends.onnxruntime.operators import MOVES, fused_end, has_kernel
from modeltool.load.onnxfile.graph import LAYER_TYPES, attribute, is_constant, is_op, sole_consumer
from modeltool.load.onnxfile.patterns import (
    is_rectifier,
    pad_value,
)
from modeltool.options.groups import QuantizeOptions
from modeltool.quantization.layers import Layer, layers_of, obstacle
from modeltool.quantization.plan import DYNAMIC, Plan


@dataclass(frozen=True)
class Placement:
    layers: list[Layer]  # all whose weights become integers
    integer: dict[ir.Node, ir.Value | None]  # nodes on integer kernels, each with the end of its fused activation
    dynamic: list[Layer]  # on integer kernels too, but with float input and output
    reasons: dict[ir.Node, str]  # why a layer computes in float
    grids: dict[ir.Value, ir.Value]  # each quantized tensor, and the one whose values choose its grid
    skips: dict[ir.Node, ir.Value] = field(default_factory=dict)  # residual Adds with one quantized input
    # Where everything runs on integers: the nodes that take and give 16 bits, and the tensors that are made with 16.
    wide_nodes: set[ir.Node] = field(default_factory=set)
    wide_tensors: set[ir.Value] = field(default_factory=set)
    capped: set[ir.Value] = field(default_factory=set)  # from a Clip, and joined with tensors that may be larger

    @functools.cached_property
    def on_integers(self) -> set[ir.Node]:
        return {*self.integer, *(layer.node for layer in self.dynamic)}

    @functools.cached_property
    def made_by_integers(self) -> set[ir.Value]:
        return {value for node, end in self.integer.items() for value in (end, *node.outputs[1:]) if value}

    def keeps_16_bits(self, value: ir.Value) -> bool:
        """Whether no reader gets the tensor at 8 bits."""
        if value not in self.wide_tensors:
            return False
        return all(node in self.wide_nodes for node in value.consumers() if node in self.integer)

    def rounded_uses(self, value: ir.Value) -> list[Any]:
        """The uses that read the rounded tensor: all after an integer node, and else only the integer ones."""
        if value in self.made_by_integers:
            return list(value.uses())
        readers = {node for node in value.consumers() if node in self.integer and value in activations(node)}
        return [use for use in value.uses() if use.node in readers or self.skips.get(use.node) is value]


def activations(node: ir.Node) -> list[ir.Value]:
    """The inputs that must be on a grid for the node to run on integers."""
    takes_all = is_op(node, "Add", "Sub", "Mul", "Concat") or is_product(node)
    return [value for value in (node.inputs if takes_all else node.inputs[:1]) if value and not is_constant(value)]


def is_product(node: ir.Node) -> bool:
    """A MatMul of two activations, as in attention."""
    return is_op(node, "MatMul") and not any(map(is_constant, node.inputs))


def has_int8_kernels(options: QuantizeOptions) -> bool:
    """Whether the model is for ONNX Runtime's int8 kernels."""
    return options.deployment.is_onnxruntime and options.activation_bits == 8


def respells(options: QuantizeOptions) -> bool:
    """Whether operators with no integer kernel of their own are spelled with others that have one."""
    return options.deployment.respells and options.activation_bits == 8


def has_float_products(options: QuantizeOptions) -> bool:
    """Whether an integer Gemm or MatMul can give floats. A kernel that does so by scaling rows is not `--static`."""
    return not (options.deployment.scales_rows and options.dynamic is False)


def place(graph: ir.Graph, plan: Plan, options: QuantizeOptions) -> Placement:
    reasons, target = {}, options.deployment
    for node in graph.all_nodes():
        if is_op(node, *LAYER_TYPES) and (reason := obstacle(node) if node.graph is graph else "it is in a subgraph"):
            reasons[node] = reason
    layers, static, dynamic, heads = [], [], [], reaching_outputs(graph, plan)
    for layer in layers_of(graph):
        node, precision = layer.node, plan.layers[layer.name]
        layers += [layer] if precision.bits else []
        if not precision.on_integers:
            reasons[node] = plan.reasons.get(layer.name, "the plan says so")
        elif precision.mode == DYNAMIC:
            dynamic.append(layer)
        elif not target.quantizes_outputs:
            static.append(node)
        elif not layer.is_dense and node.outputs[0] in heads:
            reasons[node] = "it gives the model's output, which stays float"
        elif is_op(node, "ConvTranspose"):
            reasons[node] = "no integer kernel takes a transposed convolution of this form"
        else:
            static.append(node)
    for node in graph if options.attention else ():
        if is_product(node) and node.outputs[0].dtype in (None, ir.DataType.FLOAT):
            static.append(node)
            del reasons[node]
    if target.quantizes_outputs:
        integer, grids = _regions(graph, static, heads, options)
        return Placement(layers, integer, dynamic, reasons, grids)
    skips = _skips(graph, static)
    tensors = [*(value for node in static for value in activations(node)), *skips.values()]
    return Placement(layers, dict.fromkeys(static), dynamic, reasons, {value: value for value in tensors}, skips)


def _skips(graph: ir.Graph, static: list[ir.Node]) -> dict[ir.Node, ir.Value]:
    """For each Add of a convolution's output, its other input. The runtime fuses such an Add into the Conv."""
    skips, convolutions = {}, {node for node in static if is_op(node, "Conv")}
    for node in graph:
        summands = [value for value in node.inputs if value] if is_op(node, "Add") else []
        fusing = [summand for summand in summands if summand.producer() in convolutions and sole_consumer(summand)]
        if fusing and not is_constant(other := summands[summands[0] is fusing[0]]):
            skips[node] = other
    return skips


def _regions(
    graph: ir.Graph, static: list[ir.Node], heads: set[ir.Value], options: QuantizeOptions
) -> tuple[dict[ir.Node, ir.Value | None], dict[ir.Value, ir.Value]]:
    """The layers, and the operators between them that can stay on integers."""
    # Forward: what could run on integers, since all its inputs are on a grid anyway.
    integer = {node: fused_end(node, options.deployment.fuses_gates) for node in static}
    wanted = {value for node in static for value in activations(node)}
    on_grid = wanted | {end for node, end in integer.items() if is_op(node, "Conv")}
    possible, lowers = [], respells(options)
    for node in graph:
        fused = node.outputs[0] in on_grid and is_rectifier(node) and node.inputs[0] not in on_grid
        if lowers and is_op(node, "Pad") and node.outputs[0] in wanted and has_kernel(node, lowers):
            on_grid.update(activations(node))  # padding bytes is cheaper than padding floats
        if not fused and has_kernel(node, lowers) and all(value in on_grid for value in activations(node)):
            possible.append(node)
            on_grid.update([fused_end(node), *node.outputs[1:]])
    # Backward: of those, only what leads to an integer layer. Anywhere else, rounding would buy nothing.
    for node in reversed(possible):
        ends = [fused_end(node), *node.outputs[1:]]
        if not wanted.isdisjoint(ends) and not any(end.is_graph_output() or end in heads for end in ends):
            integer[node] = ends[0]
            wanted.update(activations(node))
    # Gemm and MatMul have kernels with a float output.
    in_float = {n for n, end in integer.items() if is_op(n, "Gemm", "MatMul") and (end not in wanted or end in heads)}
    ends_of = {node: None if node in in_float and has_float_products(options) else end for node, end in integer.items()}
    tensors = [value for n in graph if n in integer for value in (*activations(n), ends_of[n], *n.outputs[1:])]
    return ends_of, {value: grid_owner(value, ends_of) for value in tensors if value}


def reaching_outputs(graph: ir.Graph, plan: Plan) -> set[ir.Value]:
    """The tensors whose rounding error would reach an output with no learned layer or pooling to average it."""
    found = set(graph.outputs)
    for node in reversed(graph):
        averages = is_op(node, *LAYER_TYPES, "GlobalAveragePool", "Shape") and not plan.has_fixed_weights(node)
        if not found.isdisjoint(node.outputs) and not averages:
            found.update(value for value in node.inputs if value)
    return found


def grid_owner(value: ir.Value, integer: Mapping[ir.Node, ir.Value | None]) -> ir.Value:
    """The tensor whose values choose this one's grid: the end of its chain of moves and joins."""
    while (producer := value.producer()) in integer and is_op(producer, *MOVES):
        if pad_value(producer) < 0 and _is_rectified(activations(producer)[0]):  # type: ignore[arg-type]
            break
        value = activations(producer)[0]  # type: ignore[arg-type]
    while (after := sole_consumer(value)) in integer and is_op(after, *MOVES, "Concat"):
        assert after is not None
        # A rectifier is fused only into a grid that starts at zero.
        needs_zero = _is_rectified(value) and not _is_rectified(after.outputs[0])
        if len(after.outputs) > 1 or attribute(after, "mode") == "linear" or needs_zero:
            break
        value = integer[after] or value
    return value


def _is_rectified(value: ir.Value) -> bool:
    """Whether every element comes from a rectifier."""
    node = value.producer()
    if node is not None and is_op(node, *MOVES, "Concat"):
        return pad_value(node) >= 0 and all(map(_is_rectified, activations(node)))
    return is_rectifier(node)
