"""What a placement costs in time, by the backend's cost model."""

from collections.abc import Collection
from math import prod

import onnx_ir as ir

from modeltool.backends.costs import Costs, ShapeOf, macs
from modeltool.load.onnxfile.graph import LAYER_TYPES, is_op
from modeltool.quantization.qdq.placement import Placement, activations


def integer_share(graph: ir.Graph, placement: Placement, shape_of: ShapeOf) -> float | None:
    """The percentage of the multiply-accumulates that is on integer kernels."""
    counts = {node: macs(node, shape_of) for node in graph if is_op(node, *LAYER_TYPES)}
    total = sum(counts.values())
    return 100 * sum(counts.get(node, 0) for node in placement.on_integers) / total if total else None


def converted_elements(nodes: Collection[ir.Node], placement: Placement, shape_of: ShapeOf) -> int:
    """The elements that enter or leave integers at these nodes."""
    made = placement.made_by_integers
    entering = {value for node in nodes for value in node.inputs if value in placement.grids and value not in made}
    ends = {value for node in nodes for value in (placement.integer.get(node), *node.outputs[1:]) if value in made}
    leaving = {value for value in ends if value and any(node not in placement.integer for node in value.consumers())}
    return sum(map(prod, map(shape_of, filter(None, entering | leaving))))


def _changing_width(placement: Placement) -> set[ir.Value]:
    """The tensors that are made with 8 bits and read with 16, or the other way round."""
    readers = placement.integer if placement.wide_nodes else ()
    return {
        value
        for node in readers
        for value in activations(node)
        if (value in placement.wide_tensors) != (node in placement.wide_nodes)
    }


def float_time(nodes: Collection[ir.Node], shape_of: ShapeOf, costs: Costs) -> float:
    """Of the layers among these nodes, if all computed in float."""
    return sum(costs.layer_time(node, shape_of, on_integers=False) for node in nodes if is_op(node, *LAYER_TYPES))


def estimated_time(graph: ir.Graph, placement: Placement, shape_of: ShapeOf, costs: Costs) -> float:
    """Of the whole model. What takes as long in float as on integers, such as a Softmax, is left out."""
    total = 0.0
    for node in graph:
        width = costs.wide if node in placement.wide_nodes else 1
        if is_op(node, *LAYER_TYPES):
            total += width * costs.layer_time(node, shape_of, node in placement.on_integers)
        elif node in placement.integer:
            total += width * costs.operator_time(node, shape_of)
    total += costs.conversion * sum(prod(shape_of(value)) for value in _changing_width(placement))
    for layer in placement.dynamic:
        *rows, width = shape_of(layer.input) or (0, 0)
        total += prod(rows) * costs.row_scaling_time(width, layer.stored.shape[layer.output_axis])
    return total + (costs.conversion + costs.reordering) * converted_elements(placement.integer, placement, shape_of)
