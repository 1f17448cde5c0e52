"""Branches that can go whole, such as a residual block or a gate. On a small network, operators cost more than MACs.

A branch goes with the last unit of its group. It ends in a Concat, which loses that input, or in a layer that is left
with only its bias, which makes a constant of one side of an Add or a Mul.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir
import torch

from modeltool.backends.costs import ShapeOf
from modeltool.load.onnxfile.graph import (
    LAYER_TYPES,
    Builder,
    attribute,
    constant,
    is_constant,
    is_op,
    operand,
    redirect,
)
from modeltool.quantization.channels.groups import Coupling, Group
from modeltool.quantization.layers import Layer, is_layer
from modeltool.quantization.trainable.operators import OPERATORS

Edge = tuple[ir.Node, ir.Value]  # a node, and an input that it is to do without

_FOLDED = ("Add", "Sub", "Mul", "Div", "Relu", "LeakyRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Mish",
           "Tanh", "Erf", "Gelu", "Identity")  # fmt: skip


def branches_of(graph: ir.Graph, coupling: Coupling, shape: ShapeOf) -> dict[Group, set[ir.Node]]:
    """Each group that can go whole, and the nodes that go with it. They can all go together."""
    found: dict[Group, set[ir.Node]] = {}
    taken, left = set[Edge](), {node for node in graph if is_layer(node)}
    for group in sorted(coupling.groups, key=lambda group: len(group.units)):
        own = {value for value, channels in coupling.tensors.items() if np.isin(channels.units, group.units).all()}
        ends = {
            edge for value in own for node in value.consumers() for edge in _ends(node, value, own, coupling, shape)
        }
        if not ends or not all(_keeps_an_input(node, taken | ends) for node, _ in ends):
            continue
        dead = _unread_nodes(graph, ends)
        # A denoiser is one branch around its input, and without that it would be no model.
        if left - dead and all(value.producer() in dead for value in own) and not _is_split(group, coupling):
            found[group] = dead
            taken, left = taken | ends, left - dead
    return found


def _ends(node: ir.Node, value: ir.Value, own: Collection[ir.Value], coupling: Coupling, shape: ShapeOf) -> list[Edge]:
    """Where the graph can do without an empty tensor that this node reads."""
    if node.outputs[0] in own:
        return []
    if is_op(node, "Concat"):
        return [(node, value)] if attribute(node, "axis") % len(shape(value)) == coupling.tensors[value].axis else []
    if not is_layer(node):
        return []
    constants, edges = {node.outputs[0]}, []
    for after in node.graph or ():
        others = [one for one in after.inputs if one is not None and one not in constants and not is_constant(one)]
        given = [one for one in after.inputs if one is not None and one in constants]
        if given and not others and is_op(after, *_FOLDED):
            constants.add(after.outputs[0])
        elif given and others and is_op(after, "Add", "Mul") and shape(others[0]) == shape(after.outputs[0]):
            edges.append((after, given[0]))
    return edges


def _keeps_an_input(node: ir.Node, edges: Collection[Edge]) -> bool:
    return any((node, value) not in edges and not is_constant(value) for value in node.inputs)


def _is_split(group: Group, coupling: Coupling) -> bool:
    """Whether a Split or a Slice hands on the group with others, and so could be left empty when those go too."""
    parts = (channels for value, channels in coupling.tensors.items() if is_op(value.producer(), "Split", "Slice"))
    return any(0 < np.isin(channels.units, group.units).mean() < 1 for channels in parts)


def _unread_nodes(graph: ir.Graph, without: Collection[Edge]) -> set[ir.Node]:
    needed, dead = set[ir.Value | None](graph.outputs), set()
    for node in reversed(graph):
        if needed.isdisjoint(node.outputs):
            dead.add(node)
        else:
            needed.update(value for value in node.inputs if (node, value) not in without)
    return dead


def bypass_empty(graph: ir.Graph, empty: dict[ir.Value, int], builder: Builder) -> None:
    """Let nothing that stays read a tensor that has lost all its channels. `empty` gives the rank of each."""
    constants: set[ir.Value | None] = set()
    for node in list(graph):
        output, result = node.outputs[0], None
        if output in empty:
            continue
        if is_op(node, "Concat") and len(left := [one for one in node.inputs if one not in empty]) < len(node.inputs):
            node.resize_inputs(len(left))
            for position, value in enumerate(left):
                node.replace_input_with(position, value)
        elif is_op(node, *LAYER_TYPES) and node.inputs[0] in empty:
            result = _bias_alone(Layer(node), empty[node.inputs[0]])
        elif is_op(node, *_FOLDED) and not constants.isdisjoint(node.inputs):
            result = _folded(node)
        if result is not None:
            constants.add(new := builder.constant(f"{output.name}.constant", result))
            redirect(output, new, builder)


def _bias_alone(layer: Layer, rank: int) -> np.ndarray:
    bias = constant(operand(layer.node, 2))
    bias = np.zeros(layer.stored.shape[layer.output_axis], np.float32) if bias is None else bias
    return bias if layer.is_dense else bias.reshape(1, -1, *[1] * (rank - 2))


def _folded(node: ir.Node) -> np.ndarray | None:
    if not all(value is None or is_constant(value) for value in node.inputs):
        return None
    given = [None if value is None else torch.tensor(constant(value)) for value in node.inputs]
    return OPERATORS[node.op_type](node, *given).numpy()
