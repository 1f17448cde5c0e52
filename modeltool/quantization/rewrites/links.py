"""The tensors between convolutions on which each channel can carry a gain of its own."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from modeltool.load.onnxfile.graph import attribute, is_constant, is_op
from modeltool.load.onnxfile.patterns import SelfGate, is_rectifier, scalar_operand, self_gate, upper_bound
from modeltool.quantization.layers import Layer, layers_of
from modeltool.quantization.qdq.placement import respells
from modeltool.quantization.rewrites.padding import joins_channels
from modeltool.quantization.rewrites.rewrite import Draft

_COMMUTING = ("MaxPool", "AveragePool", "GlobalAveragePool", "LeakyRelu", "Resize")


@dataclass(frozen=True, eq=False)
class Reader:
    layer: Layer
    offset: int  # of the maker's channels among its inputs
    is_pooled: bool  # it reads means, which hold little of the rounding noise


@dataclass(eq=False)
class Link:
    """A convolution whose output reaches only convolutions, through operators that commute with a positive gain."""

    maker: Layer
    value: ir.Value  # after its activation
    gated: SelfGate | None  # an activation whose gate must get the channels without their gains
    readers: list[Reader] = field(default_factory=list)
    shifts: list[ir.Node] = field(default_factory=list)  # Adds of a number, which must take the gains too
    bound: float = np.inf  # of a Clip on the way


def links(draft: Draft, names: Collection[str]) -> Iterator[Link]:
    """The links whose maker and readers are all among the named layers."""
    layers = {layer.node: layer for layer in layers_of(draft.graph) if layer.is_conv and layer.name in names}
    for maker in layers.values():
        value = maker.node.outputs[0]
        gated = self_gate(value) if respells(draft.options) else None
        if gated is not None and gated.norm is None:
            link = Link(maker, gated.product.outputs[0], gated)
        else:
            readers = value.consumers()
            is_fused = len(readers) == 1 and is_rectifier(readers[0]) and not value.is_graph_output()
            link = Link(maker, readers[0].outputs[0] if is_fused else value, None)
            link.bound = upper_bound(readers[0]) if is_fused else np.inf
        if _follow(link, layers, draft) and any(not reader.is_pooled for reader in link.readers):
            yield link


def _follow(link: Link, layers: dict[ir.Node, Layer], draft: Draft) -> bool:
    """Fill in the link's readers. False if anything else would see the gains."""
    waiting, width = [(link.value, 0, False)], len(link.maker.stored)
    for value, offset, is_pooled in waiting:
        if value.is_graph_output():
            return False
        for node, position in (use for use in value.uses() if not is_op(use.node, "Shape")):
            if (layer := layers.get(node)) and (layer.groups == 1 or layer.is_depthwise):
                link.readers.append(Reader(layer, offset, is_pooled))
                continue
            before = _channels_before(node, position, draft)
            if before is None:
                return False
            if is_op(node, "Add"):
                if draft.shape(value)[1] != width or not respells(draft.options):
                    return False
                link.shifts.append(node)
            link.bound = min(link.bound, upper_bound(node) if is_rectifier(node) else np.inf)
            waiting.append((node.outputs[0], offset + before, is_pooled or is_op(node, "GlobalAveragePool")))
    carrying = [value for value, _, _ in waiting]
    products = (maker for value in carrying[1:] if (maker := value.producer()) and is_op(maker, "Mul"))
    return all(sum(value in carrying for value in node.inputs) == 1 for node in products)


def _channels_before(node: ir.Node, position: int, draft: Draft) -> int | None:
    """Where the channels of this input begin in the node's output, if it passes their gains on."""
    value = node.inputs[position]
    if node.graph is not draft.graph or len(node.outputs) > 1 or value is None:
        return None
    if is_op(node, "Concat"):
        earlier = [value for value in node.inputs[:position] if value]
        return sum(draft.shape(operand)[1] for operand in earlier) if joins_channels(node, draft) else None
    is_product = is_op(node, "Mul") and not any(map(is_constant, node.inputs))
    commutes = position == 0 and (is_rectifier(node) or is_op(node, *_COMMUTING)) and not attribute(node, "antialias")
    if not (is_product or commutes or scalar_operand(node, "Add") is not None):
        return None
    if is_op(node, "Mul", "Add", "Resize"):  # these could change the channels
        before, after = draft.shape(value), draft.shape(node.outputs[0])
        return 0 if len(before) == len(after) and before[1] == after[1] else None
    return 0
