"""What a plan costs in bytes and in time, from shapes alone, so that the same inputs give the same plan."""

from collections.abc import Mapping
from math import prod

import onnx_ir as ir

from modeltool.load.onnxfile.graph import LAYER_TYPES, attribute, constant, is_op
from modeltool.quantization.plan import Plan
from modeltool.quantization.qdq.placement import Placement

Shapes = Mapping[str, tuple[int, ...]]

# In units of one integer multiply-accumulate, fitted to the latencies of random plans for three CNNs on x86.
# A float one costs 1.8 with AVX2, and about 3 with VNNI.
_FLOAT_MAC, _ELEMENT, _CONVERSION = 2.3, 30, 85


def shape_of(value: ir.Value | None, shapes: Shapes) -> tuple[int, ...] | None:
    array = constant(value)
    return array.shape if array is not None else shapes.get(getattr(value, "name", ""))


def layer_macs(graph: ir.Graph, shapes: Shapes) -> dict[ir.Node, float]:
    macs = {}
    for node in (node for node in graph if is_op(node, *LAYER_TYPES)):
        first, second = (shape_of(value, shapes) for value in node.inputs[:2])
        if not first or not second:
            continue
        if is_op(node, "Conv", "ConvTranspose"):
            strides = prod(attribute(node, "strides", [1])) if is_op(node, "Conv") else 1
            macs[node] = first[0] * prod(first[2:]) * prod(second) / strides
        else:
            macs[node] = prod(first) * second[0 if attribute(node, "transB", 0) else -1]
    return macs


def integer_share(placement: Placement, macs: Mapping[ir.Node, float]) -> float | None:
    """The percentage of the multiply-accumulates that is on integer kernels."""
    total = sum(macs.values())
    return 100 * sum(count for node, count in macs.items() if node in placement.on_integers) / total if total else None


def estimated_time(placement: Placement, macs: Mapping[ir.Node, float], shapes: Shapes) -> float:
    dynamic, total = {layer.node for layer in placement.dynamic}, 0.0
    for node, count in macs.items():
        elements = prod(shape_of(node.inputs[0], shapes) or ())
        if node in placement.integer or node in dynamic:
            total += count + elements * (_ELEMENT + _CONVERSION * (node in dynamic))
        else:
            total += count * _FLOAT_MAC + elements * _ELEMENT
    for value in placement.grids:
        enters = value not in placement.made_by_integers
        if enters or any(use.node not in placement.integer for use in value.uses()):
            total += _CONVERSION * prod(shape_of(value, shapes) or ())
    return total


def weight_bytes(plan: Plan, sizes: Mapping[str, int], has_int4: bool) -> float:
    """The stored size of the plan's weights. `sizes` holds the number of weights under each layer's name."""
    bits = {name: 32 if p.bits is None else 4 if p.bits <= 4 and has_int4 else 8 for name, p in plan.layers.items()}
    return sum(count * bits[name] / 8 for name, count in sizes.items())
