"""Channels of zeros, added where they take a convolution from a general kernel to a direct one.

Tensors that are joined by operators which treat each channel alone form a bundle, and get the same new channels.
Convolutions write zeros there, and read them with zero weights.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from modeltool.backends.onnxruntime.cost import DIRECT_WIDTH, INPUT_MULTIPLE, OUTPUT_MULTIPLE, is_direct
from modeltool.load.onnxfile.gains import note_places
from modeltool.load.onnxfile.graph import attribute, constant, is_constant, is_op, operand, set_operand
from modeltool.load.onnxfile.patterns import norm_terms, scalar_operand, source_of
from modeltool.quantization.rewrites.rewrite import Draft, Skipped

_BY_CHANNEL = ("Relu", "Clip", "LeakyRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "MaxPool", "AveragePool",
               "GlobalAveragePool", "GlobalMaxPool")  # fmt: skip
_MOST_GROWTH = 2


@dataclass(eq=False)
class Bundle:
    values: list[ir.Value]
    width: int
    multiple: int = 1  # that its kernels want
    unit: int = 1  # the channels of a group, which stay together
    obstacle: str | None = None
    joins: list[list["Bundle"]] = field(default_factory=list)  # the inputs of each Concat that makes a member

    def layout(self) -> tuple[np.ndarray, int]:
        """The new index of each channel, and the new width."""
        if self.obstacle:
            return np.arange(self.width), self.width
        if self.joins:
            return _joined(self.joins[0])
        step = math.lcm(self.multiple, self.unit)
        least = DIRECT_WIDTH if self.multiple >= OUTPUT_MULTIPLE else 0
        width = max(-(-self.width // step) * step, -(-least // step) * step)
        return np.arange(self.width), width if width <= _MOST_GROWTH * self.width else self.width


def _joined(parts: list[Bundle]) -> tuple[np.ndarray, int]:
    places, width = [], 0
    for own, own_width in (part.layout() for part in parts):
        places.append(own + width)
        width += own_width
    return np.concatenate(places), width


def find(draft: Draft) -> Iterator[tuple[list[ir.Value], np.ndarray, int] | Skipped]:
    layers = [layer for node in draft.graph if draft.is_static(node) and (layer := draft.editable(node))]
    if all(is_direct(layer.stored.shape, layer.groups) or layer.input.is_graph_input() for layer in layers):
        return
    bundles = _bundles(draft)
    for layer in layers:
        before, after = bundles[layer.input], bundles[layer.node.outputs[0]]
        if math.prod(draft.shape(layer.node.outputs[0])[2:]) == 1:
            continue
        if layer.groups == 1:
            before.multiple = max(before.multiple, INPUT_MULTIPLE)
            after.multiple = max(after.multiple, OUTPUT_MULTIPLE)
        elif DIRECT_WIDTH % layer.stored.shape[1] == 0:  # narrow groups are later merged to this width
            after.multiple = DIRECT_WIDTH
    distinct = list(dict.fromkeys(bundles.values()))
    _settle(distinct)
    layouts = [(bundle, *bundle.layout()) for bundle in distinct]
    for bundle, places, width in layouts:
        maker = next((layer for value in bundle.values if (layer := draft.editable(value.producer()))), None)
        if width > bundle.width:
            yield bundle.values, places, width
        elif maker and bundle.obstacle and bundle.width % bundle.multiple:
            yield Skipped(maker.name, bundle.obstacle)
    draft.shapes.clear()


def _bundles(draft: Draft) -> dict[ir.Value, Bundle]:
    bundles: dict[ir.Value, Bundle] = {}

    def of(value: ir.Value) -> Bundle:
        if value not in bundles:
            bundles[value] = Bundle([value], (*draft.shape(value), 0, 0)[1])
        return bundles[value]

    concats, sliced = [], set[ir.Value]()
    blocked = dict.fromkeys([*draft.graph.inputs, *draft.graph.outputs], "the model's input or output")
    for node in draft.graph:
        inputs = [value for value in node.inputs if value is not None and not is_constant(value)]
        layer = draft.editable(node)
        if layer and layer.groups == 1:
            of(layer.input), of(node.outputs[0])
        elif _keeps_channels(node, inputs, draft):
            for value in inputs[: 2 if is_op(node, "Add", "Mul") else 1]:
                whole, part = sorted((of(value), of(node.outputs[0])), key=lambda side: -len(side.values))
                if whole is not part:
                    whole.values, whole.unit = whole.values + part.values, math.lcm(whole.unit, part.unit)
                    bundles.update(dict.fromkeys(part.values, whole))
            if layer:
                of(layer.input).unit = math.lcm(of(layer.input).unit, layer.stored.shape[1])
        elif joins_channels(node, draft):
            concats.append((inputs, node.outputs[0]))
        else:
            is_slice = _reads_leading_channels(node, draft)
            sliced.update(inputs if is_slice else ())
            blocked |= dict.fromkeys([*([] if is_slice else inputs), *node.outputs], f"a {node.op_type}")
    for inputs, output in concats:
        of(output).joins.append([of(value) for value in inputs])
    for value, bundle in bundles.items():
        if bundle.joins and (value in sliced or bundle.unit > 1):
            bundle.obstacle = "its channels are joined for a reader that needs them side by side"
        is_captured = any(use.node.graph is not draft.graph for use in value.uses())
        if value in blocked or is_captured:
            bundle.obstacle = f"its channels reach {blocked.get(value, 'a subgraph')}"
    return bundles


def joins_channels(node: ir.Node, draft: Draft) -> bool:
    if not is_op(node, "Concat") or any(map(is_constant, node.inputs)):
        return False
    rank = len(draft.shape(node.outputs[0]))
    return rank > 2 and attribute(node, "axis") % rank == 1


def _reads_leading_channels(node: ir.Node, draft: Draft) -> bool:
    """A Slice of channels that are counted from the front, which new ones at the back do not disturb."""
    bounds = [constant(operand(node, at)) for at in (1, 2, 3)] if is_op(node, "Slice") else [None]
    if any(bound is None or bound.size != 1 for bound in bounds) or constant(operand(node, 4)) not in (None, 1):
        return False
    start, stop, axis = (np.asarray(bound).item() for bound in bounds)
    return axis == 1 and 0 <= start < stop <= draft.shape(source_of(node))[1]


def _keeps_channels(node: ir.Node, inputs: list[ir.Value], draft: Draft) -> bool:
    """Whether each channel of the node's output comes from the same channel, or group, of its inputs alone."""
    if layer := draft.editable(node):
        return len(layer.stored) == layer.groups * layer.stored.shape[1]
    if not is_op(node, *_BY_CHANNEL, "Add", "Mul", "BatchNormalization", "Pad", "Resize") or len(node.outputs) > 1:
        return False
    shape = draft.shape(node.outputs[0])
    matching = [value for value in inputs if len(own := draft.shape(value)) == len(shape) > 2 and own[1] == shape[1]]
    if not inputs or inputs[0] not in matching:
        return False
    if is_op(node, "Add", "Mul"):
        return len(matching) == 2 or scalar_operand(node, "Add", "Mul") is not None
    if is_op(node, "Pad"):
        pads = constant(node.inputs[1])
        return pads is not None and operand(node, 3) is None and not pads[1 :: len(shape)].any()
    if is_op(node, "Resize"):  # sizes would name the channels
        return operand(node, 3) is None and is_constant(operand(node, 2))
    return is_op(node, *_BY_CHANNEL) or norm_terms(node) is not None


def _settle(bundles: list[Bundle]) -> None:
    """Pass each Concat's wishes and obstacles on to its inputs, until nothing changes."""
    changed = True
    while changed:
        changed = False
        for bundle in (bundle for bundle in bundles if bundle.joins):
            parts = [part for join in bundle.joins for part in join]
            if not bundle.obstacle and not _agree(bundle.joins):
                bundle.obstacle, changed = "its channels are joined in two ways that must stay alike", True
            is_short = not bundle.obstacle and bundle.layout()[1] % bundle.multiple
            for part in parts:
                before = part.obstacle, part.multiple
                part.obstacle = part.obstacle or bundle.obstacle
                part.multiple = max(part.multiple, bundle.multiple if is_short else 1)
                changed |= before != (part.obstacle, part.multiple)


def _agree(joins: list[list[Bundle]]) -> bool:
    """Whether the Concats of one bundle leave their gaps in the same places."""
    (places, width), *others = map(_joined, joins)
    return all(width == other_width and np.array_equal(places, other) for other, other_width in others)


def spread(array: np.ndarray, axis: int = 0, *, places: np.ndarray, width: int, filler: float = 0) -> np.ndarray:
    """The array with `width` entries along the axis, and its own at `places`."""
    wide = np.full((*array.shape[:axis], width, *array.shape[axis + 1 :]), filler, array.dtype)
    wide[(slice(None),) * axis + (places,)] = array
    return wide


def apply(match: tuple[list[ir.Value], np.ndarray, int], draft: Draft) -> None:
    values, places, width = match
    widened = functools.partial(spread, places=places, width=width)
    for value in values:
        node = value.producer()
        assert node is not None
        if layer := draft.editable(node):
            if layer.groups > 1:
                node.attributes["group"] = ir.AttrInt64("group", width // layer.stored.shape[1])
            draft.set_weights(layer, widened(layer.stored), None if (bias := layer.bias()) is None else widened(bias))
            note_places(node, places)
        for position in range(1, 5) if is_op(node, "BatchNormalization") else ():
            terms = widened(np.asarray(constant(node.inputs[position])), filler=position == 4)
            set_operand(node, position, draft.builder.constant(f"{value.name}.terms", terms))
        for reader in value.consumers():
            if (layer := draft.editable(reader)) and layer.groups == 1:
                draft.set_weights(layer, widened(layer.stored, 1))
        if value.shape is not None:
            value.shape = ir.Shape([value.shape[0], width, *value.shape[2:]])
