"""What a placement costs in time, by the backend's cost model."""

from collections.abc import Collection
from math import prod

import onnx_ir as ir

from modeltool.backends.onnxruntime import cost
from modeltool.load.onnxfile.graph import LAYER_TYPES, is_op
from modeltool.quantization.qdq.placement import Placement


def integer_share(graph: ir.Graph, placement: Placement, shape_of: cost.ShapeOf) -> float | None:
    """The percentage of the multiply-accumulates that is on integer kernels."""
    counts = {node: cost.macs(node, shape_of) for node in graph if is_op(node, *LAYER_TYPES)}
    total = sum(counts.values())
    return 100 * sum(counts.get(node, 0) for node in placement.on_integers) / total if total else None


def converted_elements(nodes: Collection[ir.Node], placement: Placement, shape_of: cost.ShapeOf) -> int:
    """The elements that enter or leave integers at these nodes."""
    made = placement.made_by_integers
    entering = {value for node in nodes for value in node.inputs if value in placement.grids and value not in made}
    ends = {value for node in nodes for value in (placement.integer.get(node), *node.outputs[1:]) if value in made}
    leaving = {value for value in ends if value and any(node not in placement.integer for node in value.consumers())}
    return sum(map(prod, map(shape_of, filter(None, entering | leaving))))


def estimated_time(nodes: Collection[ir.Node], placement: Placement, shape_of: cost.ShapeOf) -> float:
    layers = [node for node in nodes if is_op(node, *LAYER_TYPES)]
    total = sum(cost.layer_time(node, shape_of, node in placement.on_integers) for node in layers)
    for layer in (layer for layer in placement.dynamic if layer.node in layers):
        *rows, width = shape_of(layer.input) or (0, 0)
        total += prod(rows) * cost.row_scaling_time(width, layer.stored.shape[layer.output_axis])
    return total + cost.CONVERSION * converted_elements(
        [n for n in nodes if n in placement.integer], placement, shape_of
    )
