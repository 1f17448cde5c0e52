"""Leaving in float the groups of layers that do too little work to pay for entering and leaving integers."""

import math
from collections.abc import Iterator

import onnx_ir as ir

from modeltool.quantization.layers import Layer, is_layer
from modeltool.quantization.plan import Precision
from modeltool.quantization.qdq.placement import Placement, activations, place
from modeltool.quantization.rewrites.rewrite import Draft

_REASON = "it is faster in float: rounding its input and restoring its output take longer than integers save"
_LEAST_PRODUCTS = 40  # for each converted element. Measured, integers break even between 50 and 100
_FEW_ELEMENTS = 2**16  # in two samples; fewer take no time either way


def find(draft: Draft) -> Iterator[list[Layer]]:
    placement = place(draft.graph, draft.plan, draft.options)
    for island in _islands(placement):
        layers = [Layer(node) for node in island if is_layer(node)]
        if not layers or any(layer.name in draft.pinned for layer in layers):
            continue
        entering = {value for node in island for value in activations(node)} - placement.made_by_integers
        made = [value for node in island for value in (placement.integer[node], *node.outputs[1:]) if value]
        leaving = {value for value in made if any(node not in placement.integer for node in value.consumers())}
        converted = sum(math.prod(draft.shape(value)) for value in entering | leaving)
        if converted >= _FEW_ELEMENTS and sum(map(draft.products, layers)) < _LEAST_PRODUCTS * converted:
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
            fresh = dict.fromkeys(
                other for value in tensors[node] for other in touching.pop(value, ()) if other not in seen
            )
            seen.update(fresh)
            island.extend(fresh)
        yield island


def apply(layers: list[Layer], draft: Draft) -> None:
    draft.plan = draft.plan.changed(
        {layer.name: Precision(draft.plan.layers[layer.name].bits) for layer in layers}, _REASON
    )
