"""How long a float graph takes at any widths of its groups, by the backend's rates. No clock is read."""

import functools
from dataclasses import astuple
from math import prod

import numpy as np
import onnx_ir as ir

from modeltool.backends.costs import FloatRates, macs
from modeltool.load.onnxfile.graph import LAYER_TYPES, attribute, constant, is_op, sole_consumer
from modeltool.load.onnxfile.patterns import gelu_nodes, self_gate
from modeltool.pruning.graphs import Graph
from modeltool.quantization.rewrites.transformer.exported import unfused_gelus

Widths = tuple[int, ...]  # the units that each group keeps

_FREE = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Shape")
_FUSED = ("Relu", "Clip", "LeakyRelu", "HardSigmoid", "HardSwish", "Add")  # into the convolution before them
_SLOW = ("Erf", "Gelu", "Sigmoid", "Tanh", "Softmax", "Exp", "LayerNormalization", "Resize")
_BY_ROW = ("Softmax", "LayerNormalization")
_BLOCKS = (8, 16)  # channels, with AVX2 and AVX-512; a convolution and its activation pay for whole blocks
_FEWEST_ELEMENTS = 16  # an operator on fewer only works out a shape


class Prices:
    """The work of each node is the product of a constant and the shares that are left of its input and its output."""

    def __init__(self, graph: Graph, rates: FloatRates) -> None:
        groups, tensors, shape = graph.coupling.groups, graph.coupling.tensors, graph.shape
        self.whole: Widths = tuple(len(group.units) for group in groups)
        self._graph, self._rates, self._shape = graph, np.array(astuple(rates)), shape
        # The last row stands for every tensor that keeps its width.
        self._rows = {value: at for at, value in enumerate(tensors)}
        self._channels = np.array([*(len(channels.units) for channels in tensors.values()), 1])
        self._of_a_unit = np.zeros((len(self._channels), len(groups)))
        for at, channels in enumerate(tensors.values()):
            self._of_a_unit[at] = [np.count_nonzero(channels.units == group.units[0]) for group in groups]
        of_convolutions = [any(layer.is_conv for layer in group.makers) for group in groups]
        is_second_axis = np.array([*(channels.axis == 1 for channels in tensors.values()), False])
        self._is_blocked = is_second_axis & self._of_a_unit[:, of_convolutions].any(1)
        nodes = graph.model.graph
        fused = set() if any(unfused_gelus(nodes)) else gelu_nodes(nodes)
        fused |= {gated.product for node in nodes if (gated := self_gate(node.outputs[0]))}
        self._owners, terms = zip(
            *((node, term) for node in nodes if node not in fused for term in self._terms(node)), strict=True
        )
        self._kinds, self._amounts, *factors = (np.array(column) for column in zip(*terms, strict=True))
        self._factors = np.stack(factors)

    @functools.cached_property
    def can_go(self) -> list[bool]:
        """For each group, whether it may lose all its units."""
        return [group in self._graph.branches for group in self._graph.coupling.groups]

    @functools.cached_property
    def _goes_with(self) -> np.ndarray:
        """Terms × groups: whether the term's node goes when the group does."""
        branches, groups = self._graph.branches, self._graph.coupling.groups
        return np.array([[node in branches.get(group, ()) for group in groups] for node in self._owners], bool)

    def _terms(self, node: ir.Node) -> list[tuple[int, float, int, int]]:
        """Each kind of work: its place in the rates, its amount, and the two tensors that scale it."""
        source, output = node.inputs[0] if node.inputs else None, node.outputs[0]
        elements = sum(prod(self._shape(value)) for value in node.outputs)
        before, after, neither = self._rows.get(source, -1), self._rows.get(output, -1), -1  # type: ignore[arg-type]

        def term(kind: str, amount: float, first: int, second: int = neither) -> tuple[int, float, int, int]:
            return list(FloatRates.__annotations__).index(kind), amount, first, second

        read = prod(self._shape(source)) if source is not None else 0
        if not is_op(node, *LAYER_TYPES):
            if is_op(node, *_FREE) or _is_fused(node) or max(elements, read) < _FEWEST_ELEMENTS:
                return []
            kind = "slow_element" if is_op(node, *_SLOW) else "element"
            if read > elements and source is not None and constant(source) is None:  # a pool reads more than it writes
                return [term(kind, read, before), term("node", 1, neither)]
            terms = [term(kind, elements, after), term("node", 1, neither)]
            if is_op(node, *_BY_ROW):
                terms.append(term("row", elements / self._shape(output)[attribute(node, "axis", -1)], after))
            return terms
        count, weight = macs(node, self._shape), constant(node.inputs[1])
        moved = "conv_element" if is_op(node, "Conv", "ConvTranspose") else "dense_element"
        terms = [term(moved, read, before), term(moved, elements, after), term("layer", 1, neither)]
        if weight is None:  # attention
            return [*terms, term("dense_mac", count, after)]
        is_grouped = attribute(node, "group", 1) > 1
        kind = "dense_mac" if weight.ndim < 3 else "conv_mac"
        if is_grouped and weight.shape[1] == 1:
            kind = "depthwise_mac"
        other = neither if is_grouped else before
        if is_op(node, "Conv") and not is_grouped:
            terms.append(term("patch_element", count / len(weight), before))
        return [*terms, term(kind, count, after, other), term("weight", weight.size, after, other)]

    def work(self, widths: Widths) -> np.ndarray:
        """The amount of each kind of work."""
        left = self._channels - self._of_a_unit @ np.subtract(self.whole, widths)
        in_blocks = np.mean([np.ceil(left / block) * block for block in _BLOCKS], 0)
        shares = (np.where(self._is_blocked, in_blocks, left) / self._channels)[self._factors]
        stays = ~self._goes_with[:, np.equal(widths, 0)].any(1) if 0 in widths else True
        return np.bincount(self._kinds, self._amounts * shares.prod(0) * stays, len(self._rates))

    def time(self, widths: Widths | None = None) -> float:
        """In units of a convolution's multiply-accumulate."""
        return float(self.work(self.whole if widths is None else widths) @ self._rates)


def _is_fused(node: ir.Node) -> bool:
    if not is_op(node, *_FUSED):
        return False
    makers = [value.producer() for value in node.inputs if value is not None and sole_consumer(value) is node]
    return any(is_op(maker, "Conv") or (is_op(maker, "Add") and _is_fused(maker)) for maker in makers if maker)
