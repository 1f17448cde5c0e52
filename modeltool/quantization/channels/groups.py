"""The channels of a graph that can be removed, in groups whose units are interchangeable."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modeltool.backends.costs import ShapeOf
from modeltool.quantization.channels.flow import FIXED, Flow, Operand, channel_axes
from modeltool.quantization.channels.rules import follow
from modeltool.quantization.layers import Layer, layers_of


@dataclass(frozen=True, eq=False)
class Channels:
    """Where a tensor has its channels, and the unit of each."""

    axis: int
    units: np.ndarray


@dataclass(frozen=True, eq=False)
class Group:
    """Units that occur in the same tensors: the channels of a residual stream, or the heads of one attention."""

    units: np.ndarray
    makers: tuple[Layer, ...]
    unit_width: int  # the channels of one unit in the tensor that has the fewest, among those that layers read


@dataclass(frozen=True, eq=False)
class Coupling:
    tensors: dict[ir.Value, Channels]  # those with a channel that can go
    operands: tuple[Operand, ...]
    groups: tuple[Group, ...]
    reasons: dict[ir.Node, str]  # for each layer that keeps all its outputs


def coupling_of(graph: ir.Graph, shape: ShapeOf, fixed: Mapping[str, str] | None = None) -> Coupling:
    """Follow every layer's channels. `fixed` names tensors that must keep theirs, each with the reason."""
    flow = Flow(shape)
    for node in graph:
        follow(node, flow)
    for value in flow.numbers:
        if value.is_graph_output():
            flow.fix(value, "its channels are outputs of the model")
        elif fixed and value.name and value.name in fixed:
            flow.fix(value, fixed[value.name])
    _keep_one_axis(flow)
    layers = [layer for layer in layers_of(graph) if layer.node.outputs[0] in flow.numbers]
    reasons = _reasons(layers, flow)  # while the units that must stay can still be told apart
    alone = [value for value in flow.numbers if flow.current(value).size == 1]  # it would be empty without that unit
    for value in (*flow.fixed, *alone):
        flow.tie(flow.numbers[value], np.array(FIXED))
    tensors = {}
    for value in flow.numbers:
        if axes := channel_axes(units := flow.current(value)):
            tensors[value] = Channels(axes[0], units.ravel())
    groups = _groups(tensors, layers)
    makers = {layer for group in groups for layer in group.makers}
    whole = {layer.node: reasons[layer] for layer in layers if layer not in makers}
    return Coupling(tensors, tuple(one for one in flow.operands if one.follows in tensors), groups, whole)


def _keep_one_axis(flow: Flow) -> None:
    """What is left of a tensor must be a tensor again. So of several axes of channels, only the longest may shrink."""
    while several := [value for value in flow.numbers if len(channel_axes(flow.current(value))) > 1]:
        for value in several:
            units = flow.current(value)
            shorter = sorted(channel_axes(units), key=units.shape.__getitem__)[:-1]
            flow.tie_along(units, shorter, "a Reshape spreads its channels over several axes")


def _groups(tensors: dict[ir.Value, Channels], layers: list[Layer]) -> tuple[Group, ...]:
    places: dict[int, list[tuple[ir.Value, int]]] = {}
    for value, channels in tensors.items():
        for unit, count in Counter(channels.units.tolist()).items():
            places.setdefault(unit, []).append((value, count))
    places.pop(FIXED, None)
    alike: dict[tuple[tuple[ir.Value, int], ...], list[int]] = {}
    for unit, its_places in places.items():
        alike.setdefault(tuple(its_places), []).append(unit)
    groups = []
    for signature, units in alike.items():
        counts = dict(signature)
        widths = [counts[layer.input] for layer in layers if layer.input in counts]
        if len(units) > 1 and widths:
            makers = tuple(layer for layer in layers if layer.node.outputs[0] in counts)
            groups.append(Group(np.array(units), makers, min(widths)))
    return tuple(groups)


def _reasons(layers: list[Layer], flow: Flow) -> dict[Layer, str]:
    """For each layer, the first thing on the way of its channels that holds them."""
    first: dict[int, str] = {}
    for numbers, reason in flow.reasons:
        first = dict.fromkeys(flow.units(numbers).tolist(), reason) | first
    first.pop(FIXED, None)
    found = {}
    for layer in layers:
        own = flow.units(flow.numbers[layer.node.outputs[0]]).ravel().tolist()
        reached = (first[unit] for unit in own if unit in first)
        found[layer] = (
            next(reached, "its channels are tied to others that must stay") if own[1:] else "it has one channel"
        )
    return found
