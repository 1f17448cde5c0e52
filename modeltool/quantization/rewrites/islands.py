"""Leaving in float the groups of layers that do too little work to pay for entering and leaving integers."""

from collections.abc import Iterator

import onnx_ir as ir

from modeltool.load.onnxfile.graph import LAYER_TYPES, is_op
from modeltool.quantization.layers import Layer, is_layer
from modeltool.quantization.qdq.cost import converted_elements
from modeltool.quantization.qdq.placement import Placement, activations, place
from modeltool.quantization.rewrites.rewrite import Draft

_REASON = "it is faster in float: rounding its input and restoring its output take longer than integers save"
_FEW_ELEMENTS = 2**16  # in two samples; fewer take no time either way


def find(draft: Draft) -> Iterator[list[Layer]]:
    placement = place(draft.graph, draft.plan, draft.options)
    for island in _islands(placement):
        layers = [Layer(node) for node in island if is_layer(node)]
        if not layers or any(layer.name in draft.pinned for layer in layers):
            continue
        products = [node for node in island if is_op(node, *LAYER_TYPES)]
        in_float = sum(draft.costs.layer_time(layer.node, draft.shape, on_integers=False) for layer in layers)
        on_integers = sum(draft.costs.layer_time(node, draft.shape, on_integers=True) for node in products)
        converted = converted_elements(island, placement, draft.shape)
        if converted >= _FEW_ELEMENTS and in_float < on_integers + draft.costs.conversion * converted:
            yield layers


def _islands(placement: Placement) -> Iterator[list[ir.Node]]:
    """The groups of integer nodes that pass rounded tensors to each other, or share one."""
    tensors = {node: [*activations(node), end, *node.outputs[1:]] for node, end in placement.integer.items()}
    touching: dict[ir.Value | None, list[ir.Node]] = {}
    for node, values in tensors.items():
        for value in filter(None, values):
            touching.setdefault(value, []).append(node)
    seen = set[ir.Node]()
    for first in (node for node in tensors if node not in seen):
        seen.add(first)
        island = [first]
        for node in island:
            neighbours = dict.fromkeys(other for value in tensors[node] for other in touching.pop(value, ()))
            fresh = [other for other in neighbours if other not in seen]
            seen.update(fresh)
            island.extend(fresh)
        yield island


def apply(layers: list[Layer], draft: Draft) -> None:
    draft.plan = draft.plan.computing_in_float([layer.name for layer in layers], _REASON)
