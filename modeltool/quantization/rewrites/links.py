"""The tensors between convolutions on which each channel can carry a gain of its own."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from modeltool.load.onnxfile.graph import attribute, is_constant, is_op
from modeltool.load.onnxfile.patterns import SelfGate, is_rectifier, scalar_operand, self_gate, upper_bound
from modeltool.quantization.channels.rules import places_after
from modeltool.quantization.layers import Layer, layers_of
from modeltool.quantization.qdq.placement import respells
from modeltool.quantization.rewrites.padding import joins_channels
from modeltool.quantization.rewrites.rewrite import Draft

_COMMUTING = ("MaxPool", "AveragePool", "GlobalAveragePool", "LeakyRelu", "Resize")


@dataclass(frozen=True, eq=False)
class Maker:
    layer: Layer
    value: ir.Value  # after its activation
    gated: SelfGate | None  # an activation whose gate must get the channels without their gains


@dataclass(frozen=True, eq=False)
class Reader:
    layer: Layer
    offset: int  # of the makers' channels among its inputs
    is_pooled: bool  # it reads means, which hold little of the rounding noise
    source: ir.Value  # the last activation, sum or product on the way that has just those channels


@dataclass(eq=False)
class Link:
    """Convolutions whose outputs reach only convolutions, through operators that commute with a positive gain.

    There are several where residual Adds join them, since both terms of a sum need the same gains.
    """

    makers: list[Maker]
    readers: list[Reader] = field(default_factory=list)
    shifts: list[ir.Node] = field(default_factory=list)  # Adds of a number, which must take the gains too
    sums: dict[ir.Node, ir.Value] = field(default_factory=dict)  # residual Adds, each with its activation's output
    products: dict[ir.Value, ir.Value] = field(default_factory=dict)  # with a gate, each with the source before it
    carrying: set[ir.Value] = field(default_factory=set)  # every tensor that has the gains
    bound: float = np.inf  # of a Clip on the way

    @property
    def name(self) -> str:
        return self.makers[0].layer.name


def links(draft: Draft, names: Collection[str]) -> Iterator[Link]:
    """The links whose makers and readers are all among the named layers."""
    layers = {layer.node: layer for layer in layers_of(draft.graph) if layer.is_conv and layer.name in names}
    groups: list[Link] = []
    for layer in layers.values():
        if link := _follow(_maker(layer, draft), layers, draft):
            joined = [other for other in groups if not other.sums.keys().isdisjoint(link.sums)] if link.sums else []
            groups = [other for other in groups if other not in joined] + [_union([*joined, link])]
    yield from (link for link in groups if _is_closed(link) and any(not reader.is_pooled for reader in link.readers))


def _maker(layer: Layer, draft: Draft) -> Maker:
    value = layer.node.outputs[0]
    gated = self_gate(value) if respells(draft.options) else None
    if gated is not None and gated.norm is None:
        return Maker(layer, gated.product.outputs[0], gated)
    return Maker(layer, _rectified(value), None)


def _rectified(value: ir.Value) -> ir.Value:
    """The output of the rectifier that fuses with the tensor's node, or else the tensor."""
    readers = value.consumers()
    is_fused = len(readers) == 1 and is_rectifier(readers[0]) and not value.is_graph_output()
    return readers[0].outputs[0] if is_fused else value


def _follow(maker: Maker, layers: dict[ir.Node, Layer], draft: Draft) -> Link | None:
    """All that one convolution's gains reach. None if anything would see them that cannot take them."""
    link, width = Link([maker]), len(maker.layer.stored)
    waiting = [(maker.value, 0, False, maker.value)]
    for value, offset, is_pooled, source in waiting:
        if value.is_graph_output():
            return None
        link.carrying.add(value)
        if (before := value.producer()) and is_rectifier(before):
            link.bound = min(link.bound, upper_bound(before))
        for node, position in (use for use in value.uses() if not is_op(use.node, "Shape")):
            if (layer := layers.get(node)) and (layer.groups == 1 or layer.is_depthwise):
                link.readers.append(Reader(layer, offset, is_pooled, source))
                continue
            if (start := _channels_before(node, position, draft)) is None:
                return None
            result, last = node.outputs[0], source
            is_whole = not is_op(node, "Add", "Mul") or draft.shape(value)[1] == width
            if is_op(node, "Add") and scalar_operand(node, "Add") is not None:
                if not (is_whole and respells(draft.options)):
                    return None
                link.shifts.append(node)
            elif is_op(node, "Add"):
                if not is_whole:
                    return None
                if node in link.sums:
                    continue
                link.sums[node] = last = _rectified(result)
            elif is_op(node, "Mul") and is_whole and not is_pooled:
                link.products[result], last = source, result
            waiting.append((result, offset + start, is_pooled or is_op(node, "GlobalAveragePool"), last))
    return link


def _union(parts: list[Link]) -> Link:
    return Link(
        [maker for part in parts for maker in part.makers],
        list({(reader.layer.node, reader.offset): reader for part in parts for reader in part.readers}.values()),
        list(dict.fromkeys(node for part in parts for node in part.shifts)),
        {node: value for part in parts for node, value in part.sums.items()},
        {product: source for part in parts for product, source in part.products.items()},
        {value for part in parts for value in part.carrying},
        min(part.bound for part in parts),
    )


def _is_closed(link: Link) -> bool:
    """Whether both terms of each sum have the gains, and only one factor of each product."""
    later = link.carrying.difference(maker.value for maker in link.makers)
    products = [node for value in later if (node := value.producer()) and is_op(node, "Mul")]
    has_both_terms = all(link.carrying.issuperset(node.inputs) for node in link.sums)
    return has_both_terms and all(sum(value in link.carrying for value in node.inputs) == 1 for node in products)


def _channels_before(node: ir.Node, position: int, draft: Draft) -> int | None:
    """Where the channels of this input begin in the node's output, if it passes their gains on."""
    value = node.inputs[position]
    if node.graph is not draft.graph or len(node.outputs) > 1 or value is None:
        return None
    is_of_tensors = is_op(node, "Mul", "Add") and not any(map(is_constant, node.inputs))
    commutes = position == 0 and (is_rectifier(node) or is_op(node, *_COMMUTING)) and not attribute(node, "antialias")
    if not (is_of_tensors or commutes or joins_channels(node, draft) or scalar_operand(node, "Add") is not None):
        return None
    places = places_after(node, position, draft.shape)
    return None if places is None else int(places[0])
