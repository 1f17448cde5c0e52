"""Channel shuffles, with the splits and concatenations around them, absorbed by the weights that read them.

Each channel of such a tensor is a copy of one channel of an earlier tensor. A convolution takes its channels in any
order, so it reads slices of those earlier tensors, and nothing is shuffled at run time.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import onnx_ir as ir
import torch

from modeltool.backends.onnxruntime.cost import DIRECT_WIDTH, INPUT_MULTIPLE
from modeltool.load.onnxfile.gains import note_places
from modeltool.load.onnxfile.graph import (
    attribute,
    constant,
    is_constant,
    is_op,
    layer_name,
    set_operand,
    sole_consumer,
)
from modeltool.load.onnxfile.patterns import is_rectifier, source_of
from modeltool.options.groups import QuantizeOptions
from modeltool.quantization.layers import Layer
from modeltool.quantization.rewrites.padding import joins_channels, spread
from modeltool.quantization.rewrites.rewrite import Draft, Skipped
from modeltool.quantization.trainable.operators import OPERATORS

Channel = tuple[ir.Value, int]
_STEPS = ("Reshape", "Transpose", "Gather", "Slice", "Split", "Squeeze", "Unsqueeze")
_MOST_SLICES = 2  # of one tensor
_SCATTERED = "its channels are scattered, so slices would take longer than the shuffle"
_IN_ORDER = "it needs its shuffled channels in their order"


@dataclass(frozen=True, eq=False)
class Shuffled:
    channels: list[Channel]  # where each channel of the tensor comes from
    readers: list[tuple[Layer | None, list[Layer]]]  # a depthwise layer if there is one, and the dense ones behind it


def suits(options: QuantizeOptions) -> bool:
    return options.deployment.processor != "gpu" and options.activation_bits == 8


def find(draft: Draft) -> Iterator[Shuffled | Skipped]:
    if not any(_may_shuffle(node) for node in draft.graph):
        return
    matches, still_shuffled = list[Shuffled](), set[ir.Value]()
    for value, channels in _origins(draft).items():
        ends = [node for node in value.consumers() if not is_op(node, *_STEPS, "Concat", "Shape")]
        sources = {origin for origin, _ in channels}
        if not ends or len(list(_runs(channels))) <= len(sources):
            continue
        readers = [found for node in ends if (found := _absorbers(node, draft))]
        is_scattered = len(_sorted_runs(channels)) > _MOST_SLICES * len(sources)
        if len(readers) == len(ends) and not is_scattered:
            matches.append(Shuffled(channels, readers))
        else:
            still_shuffled |= sources
            yield Skipped(layer_name(ends[0]), _SCATTERED if is_scattered else _IN_ORDER)
    # Where the shuffles must run anyway, slices would only come on top of them.
    yield from (match for match in matches if still_shuffled.isdisjoint(origin for origin, _ in match.channels))
    draft.shapes.clear()


def _may_shuffle(node: ir.Node) -> bool:
    before = source_of(node).producer() if is_op(node, "Transpose") and not is_constant(node.inputs[0]) else None
    if before is None or not is_op(before, "Reshape") or is_constant(before.inputs[0]):
        return False
    is_reshaped_again = is_op(sole_consumer(node.outputs[0]), "Reshape")
    return is_reshaped_again and is_op(source_of(before).producer(), "Concat", "Conv", "Relu")


def _origins(draft: Draft) -> dict[ir.Value, list[Channel]]:
    """The feature maps whose channels are all copies. Numbered elements are sent through the moves to find them."""
    origins: dict[ir.Value, list[Channel]] = {}
    numbers: dict[ir.Value, tuple[ir.Value, np.ndarray]] = {}  # the feature map that the moves began at

    def channels_of(value: ir.Value) -> list[Channel]:
        return origins.get(value) or [(value, at) for at in range(draft.shape(value)[1])]

    def numbered(value: ir.Value) -> np.ndarray:
        return np.arange(np.prod(draft.shape(value)), dtype=np.int32).reshape(draft.shape(value))

    for node in draft.graph:
        if joins_channels(node, draft):
            origins[node.outputs[0]] = [channel for value in node.inputs if value for channel in channels_of(value)]
        elif is_op(node, *_STEPS) and not is_constant(node.inputs[0]):
            source = source_of(node)
            if source not in numbers and len(draft.shape(source)) != 4:
                continue
            start, array = numbers.get(source) or (source, numbered(source))
            for value, moved in zip(node.outputs, _moved(node, array, draft), strict=False):
                picked = _picked_channels(numbered(start), moved)
                if picked is None:
                    numbers[value] = start, moved
                else:
                    available = channels_of(start)
                    origins[value] = [available[at] for at in picked]
    return origins


def _moved(node: ir.Node, array: np.ndarray, draft: Draft) -> list[np.ndarray]:
    """The node's outputs on this array, or none if they depend on more than shapes and constants."""
    if is_op(node, "Reshape", "Squeeze", "Unsqueeze"):
        return [array.reshape(draft.shape(node.outputs[0]))]
    if is_op(node, "Split"):
        axis = attribute(node, "axis", 0)
        return np.split(array, np.cumsum([draft.shape(value)[axis] for value in node.outputs])[:-1], axis)
    if not all(value is None or is_constant(value) for value in node.inputs[1:]):
        return []
    operands = [None if value is None else torch.tensor(constant(value)) for value in node.inputs[1:]]
    return [OPERATORS[node.op_type](node, torch.from_numpy(array), *operands).numpy()]


def _picked_channels(whole: np.ndarray, moved: np.ndarray) -> np.ndarray | None:
    """The channels of `whole` that `moved` consists of, if it is nothing but a choice of them."""
    if not moved.size or moved.ndim != 4 or moved.shape[:1] + moved.shape[2:] != whole.shape[:1] + whole.shape[2:]:
        return None
    picked = moved[0, :, 0, 0] // whole[0, 0].size
    return picked if picked.max() < whole.shape[1] and np.array_equal(whole[:, picked], moved) else None


def _runs(channels: list[Channel]) -> Iterator[list[Channel]]:
    for _, run in groupby(enumerate(channels), lambda pair: (pair[1][0], pair[1][1] - pair[0])):
        yield [channel for _, channel in run]


def _sorted_runs(channels: list[Channel]) -> list[list[Channel]]:
    rank = {value: at for at, value in enumerate(dict.fromkeys(value for value, _ in channels))}
    return list(_runs(sorted(channels, key=lambda channel: (rank[channel[0]], channel[1]))))


def _absorbers(node: ir.Node, draft: Draft) -> tuple[Layer | None, list[Layer]] | None:
    layer = draft.editable(node)
    if layer is None or layer.groups == 1:
        return (None, [layer]) if layer else None
    after = sole_consumer(node.outputs[0])
    value = after.outputs[0] if after is not None and is_rectifier(after) else node.outputs[0]
    dense = [reader for use in value.uses() if (reader := draft.editable(use.node)) and reader.groups == 1]
    is_private = len(dense) == len(value.uses()) and not value.is_graph_output()
    return (layer, dense) if layer.is_depthwise and is_private else None


def apply(match: Shuffled, draft: Draft) -> None:
    has_depthwise = any(depthwise for depthwise, _ in match.readers)
    order = _reading_order(match.channels, DIRECT_WIDTH if has_depthwise else INPUT_MULTIPLE, draft)
    free: dict[Channel, list[int]] = {}
    for at, channel in enumerate(order):
        free.setdefault(channel, []).append(at)
    places = np.array([free[channel].pop(0) for channel in match.channels])
    widened = functools.partial(spread, places=places, width=len(order))
    value = _gathered(order, draft)
    for depthwise, dense in match.readers:
        set_operand((depthwise or dense[0]).node, 0, value)
        if depthwise:
            draft.set_weights(depthwise, widened(depthwise.stored), widened(depthwise.bias_or_zeros()))
            depthwise.node.attributes["group"] = ir.AttrInt64("group", len(order))
            note_places(depthwise.node, places)
            depthwise.node.outputs[0].shape = dense[0].input.shape = None
        for layer in dense:
            draft.set_weights(layer, widened(layer.stored, 1))


def _reading_order(channels: list[Channel], multiple: int, draft: Draft) -> list[Channel]:
    """The channels by their tensor and index, and then some more that no weight reads, to fill the kernel's width."""
    runs, missing = _sorted_runs(channels), -len(channels) % multiple
    for run in runs:
        value, first = run[0]
        before = min(missing, first)
        after = min(missing - before, draft.shape(value)[1] - first - len(run))
        run[:] = [(value, at) for at in range(first - before, first + len(run) + after)]
        missing -= before + after
    return [channel for run in runs for channel in run]


def _gathered(order: list[Channel], draft: Draft) -> ir.Value:
    pieces = []
    for run in _runs(order):
        value, first = run[0]
        if len(run) < draft.shape(value)[1]:
            bounds = [draft.integers(f"{value.name}.cut", [bound]) for bound in (first, first + len(run), 1)]
            value = draft.builder.node("Slice", [value, *bounds], f"{value.name}_part")
        pieces.append(value)
    return draft.builder.node("Concat", pieces, f"{pieces[0].name}_joined", axis=1) if pieces[1:] else pieces[0]
