"""The placement of a graph that runs on integers alone. All that is left to decide is which nodes take 16 bits."""

from collections.abc import Collection

import onnx_ir as ir

from modeltool.backends.onnxruntime.operators import MOVES, fused_end
from modeltool.core.targets import Target
from modeltool.load.onnxfile.graph import LAYER_TYPES, is_constant, is_op, key
from modeltool.load.onnxfile.units import converts_units
from modeltool.quantization.layers import layers_of
from modeltool.quantization.plan import Plan
from modeltool.quantization.qdq.drift import is_linear_resize
from modeltool.quantization.qdq.placement import Placement, activations, grid_owner, reaching_outputs


def place_whole(graph: ir.Graph, plan: Plan, target: Target, exact: Collection[str]) -> Placement:
    """`exact` names the tensors that lose nothing at 8 bits, such as pixels.

    A layer has the width that the plan gives it. Any other node has 16 bits if one of its inputs has.
    """
    integer: dict[ir.Node, ir.Value | None] = {}
    fused = set()
    for node in graph:
        if node not in fused and not converts_units(node):
            integer[node] = fused_end(node)
            fused.add(fused_end(node).producer())
    layers = layers_of(graph)
    always = _wide_in_any_plan(graph, integer, plan, exact if target.has_integer_ends else ())
    planned = {layer.node: plan.layers[layer.name].is_wide for layer in layers}
    wide_nodes, wide_tensors = set[ir.Node](), set[ir.Value]()
    for node, end in integer.items():
        if target.has_integer_ends and is_linear_resize(node):  # TensorFlow Lite Micro has it only for 8 bits
            continue
        if node in always or planned.get(node, not wide_tensors.isdisjoint(activations(node))):
            wide_nodes.add(node)
            wide_tensors.update(filter(None, [end, *node.outputs[1:]]))
    made = dict.fromkeys(value for node, end in integer.items() for value in (end, *node.outputs[1:]) if value)
    entering = dict.fromkeys(value for node in integer for value in activations(node) if value not in made)
    for value in entering:
        if value.name not in exact and not wide_nodes.isdisjoint(value.consumers()):
            wide_tensors.add(value)
    # The parts of a table have 8 bits until they are joined, so each needs a grid of its own.
    sharing = {node: end for node, end in integer.items() if not (node in always and is_op(node, "Concat"))}
    grids = {value: grid_owner(value, sharing) for value in (*entering, *made)}
    return Placement(layers, integer, [], {}, grids, wide_nodes=wide_nodes, wide_tensors=wide_tensors)


def _wide_in_any_plan(graph: ir.Graph, nodes: Collection[ir.Node], plan: Plan, exact: Collection[str]) -> set[ir.Node]:
    """Arithmetic before the first learned layer and after the last, and the nodes that lead to it.

    There it normalises inputs or decodes boxes, and no layer averages its rounding errors away.
    """

    def is_learned(node: ir.Node) -> bool:
        return is_op(node, *LAYER_TYPES) and not plan.has_fixed_weights(node)

    heads, front = reaching_outputs(graph, plan), set(graph.inputs)
    for node in graph:
        if not is_learned(node) and front.issuperset(activations(node)):
            front.update(node.outputs)
    found, wanted = set[ir.Node](), set[ir.Value]()
    for node in reversed(graph):
        is_outer = any(value in heads or value in front for value in node.outputs)
        if not is_outer or is_learned(node) or key(node) in exact:
            continue
        if (node in nodes and _changes_units(node)) or not wanted.isdisjoint(node.outputs):
            found.add(node)
            wanted.update(activations(node))
    return found


def _changes_units(node: ir.Node) -> bool:
    """Arithmetic with a constant, or a Concat of values of different kinds."""
    if is_op(node, "Concat"):
        return len({_maker_type(value) for value in activations(node)}) > 1
    return is_op(node, "Add", "Sub", "Mul") and any(map(is_constant, node.inputs))


def _maker_type(value: ir.Value) -> str | None:
    while (node := value.producer()) is not None and is_op(node, *MOVES):
        value = activations(node)[0]
    return None if node is None else node.op_type
