"""The placement of a graph that runs on integers alone. All that is left to decide is which nodes take 16 bits."""

import math
from collections.abc import Collection

import onnx_ir as ir

from modeltool.backends.onnxruntime.operators import MOVES, fused_end
from modeltool.core.targets import Target
from modeltool.load.onnxfile.graph import LAYER_TYPES, is_constant, is_op, key
from modeltool.load.onnxfile.patterns import clip_bounds
from modeltool.load.onnxfile.units import converts_units
from modeltool.quantization.layers import layers_of, pool_before
from modeltool.quantization.plan import Plan
from modeltool.quantization.qdq.placement import Placement, activations, grid_owner, is_product, reaching_outputs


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
    always |= _starts_of_variances(graph)
    planned = {layer.node: plan.layers[layer.name].is_wide for layer in layers}
    if layers and planned[layers[-1].node] and (pool := pool_before(layers[-1])):
        always.add(pool)
    wide_nodes, wide_tensors = set[ir.Node](), set[ir.Value]()
    for node, end in integer.items():
        # TensorFlow Lite Micro has ELU only for 8 bits, and an Ethos-U55 or U65 the product of two tensors.
        if target.has_integer_ends and (is_op(node, "Elu") or is_product(node)):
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
    # So does a clipped part: Qualcomm's runtime drops a Clip after a convolution, and leaves its work to the grid.
    bounds, joins = _bounds_of_tensors(graph), [node for node in integer if is_op(node, "Concat")]
    mixed = {node for node in joins if len(bounds[node.outputs[0]]) > 1}
    apart = mixed | always.intersection(joins)
    parts = {value for node in mixed for value in activations(node)}
    capped = {value for value in parts if all(high < math.inf for _, high in bounds[value])}
    sharing = {node: end for node, end in integer.items() if node not in apart}
    grids = {value: grid_owner(value, sharing) for value in (*entering, *made)}
    return Placement(layers, integer, [], {}, grids, wide_nodes=wide_nodes, wide_tensors=wide_tensors, capped=capped)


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


def _starts_of_variances(graph: ir.Graph) -> set[ir.Node]:
    """Each Sub of a mean, and each square whose mean is taken. At 8 bits, most squares would round to zero."""
    found = set()
    for node in graph:
        is_square = is_op(node, "Mul") and node.inputs[0] is node.inputs[1]
        is_averaged = any(is_op(after, "ReduceMean") for after in node.successors())
        centres = is_op(node, "Sub") and any(is_op(before, "ReduceMean") for before in node.predecessors())
        if centres or (is_square and is_averaged):
            found.add(node)
    return found


def _changes_units(node: ir.Node) -> bool:
    """Arithmetic with a constant, or a Concat of values of different kinds."""
    if is_op(node, "Concat"):
        return len({_maker_type(value) for value in activations(node)}) > 1
    return is_op(node, "Add", "Sub", "Mul") and any(map(is_constant, node.inputs))


def _bounds_of_tensors(graph: ir.Graph) -> dict[ir.Value, set[tuple[float, float]]]:
    """For each tensor, what each part that it is moved or joined from was clipped to."""
    bounds = {value: {clip_bounds(None)} for value in graph.inputs}
    for node in graph:
        own = {clip_bounds(node)}
        if is_op(node, *MOVES, "Concat"):
            own = {pair for value in activations(node) for pair in bounds[value]}
        bounds.update(dict.fromkeys(node.outputs, own))
    return bounds


def _maker_type(value: ir.Value) -> str | None:
    while (node := value.producer()) is not None and is_op(node, *MOVES):
        value = activations(node)[0]
    return None if node is None else node.op_type
