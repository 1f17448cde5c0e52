"""How channels pass through each operator, one row each. An operator without a row keeps the channels that it reads."""

from collections.abc import Callable, Iterable

import numpy as np
import onnx_ir as ir

from modeltool.backends.costs import ShapeOf
from modeltool.load.onnxfile.graph import attribute, constant, is_constant, is_op, operand
from modeltool.quantization.channels.flow import FIXED, Flow, Operand, along, channel_axes, compact
from modeltool.quantization.layers import Layer, is_layer, obstacle

Rule = Callable[[ir.Node, Flow], None]


def follow(node: ir.Node, flow: Flow) -> None:
    """Give the node's outputs their channels."""
    is_known = all(flow.shape(value) for value in node.outputs if value.uses())
    if is_layer(node) and is_known:
        _layer(Layer(node), flow)
    elif not is_op(node, "Shape") and any(value in flow.numbers for value in node.inputs):
        rule = _RULES.get(node.op_type, _unknown) if is_op(node, node.op_type) and is_known else _unknown
        rule(node, flow)


def places_after(node: ir.Node, position: int, shape: ShapeOf) -> np.ndarray | None:
    """Where each channel on axis 1 of one input lies on that axis of the output. None unless each passes by itself."""
    value, output, flow = node.inputs[position], node.outputs[0], Flow(shape)
    if value is None or len(shape(value)) < 2 or len(shape(value)) != len(shape(output)):
        return None
    if shape(value)[1] == shape(output)[1] == 1:
        return np.zeros(1, int)
    for given in dict.fromkeys(node.inputs):
        if given is not None and not is_constant(given) and len(shape(given)) == len(shape(output)):
            flow.start(given, 1)
    follow(node, flow)
    if output not in flow.numbers:
        return None
    own, found = flow.units(flow.numbers[value]).ravel(), flow.units(flow.numbers[output])
    places = np.flatnonzero(np.isin(found.ravel(), own))
    is_apart = value not in flow.fixed and len(set(own)) == len(own) and found.size == found.shape[1]
    return places if is_apart and len(places) == len(own) else None


def _named(node: ir.Node) -> str:
    return f"{'an' if node.op_type[0] in 'AEIOU' else 'a'} {node.op_type}"


def _unknown(node: ir.Node, flow: Flow) -> None:
    reason = f"it reaches {_named(node)}, which modeltool cannot follow"
    if is_op(node, "Conv", "ConvTranspose", "Gemm"):
        reason = f"it reaches {_named(node)} that cannot be edited: {obstacle(node)}"
    for value in node.inputs:
        flow.fix(value, reason)


def _mixes(node: ir.Node) -> str:
    return f"{_named(node)} needs all of its channels"


def _first(node: ir.Node, flow: Flow) -> np.ndarray | None:
    """The channels of the first input. The others only give sizes and axes, so any channels there must stay."""
    for value in node.inputs[1:]:
        flow.fix(value, _mixes(node))
    return flow.current(node.inputs[0]) if node.inputs[0] in flow.numbers else None


def _only_on(node: ir.Node, flow: Flow, axis: int) -> np.ndarray | None:
    """The channels of the first input, for an operator that takes them on this axis alone."""
    if (numbers := _first(node, flow)) is None:
        return None
    return flow.tie_along(numbers, set(range(numbers.ndim)) - {axis % numbers.ndim}, _mixes(node))


def _layer(layer: Layer, flow: Flow) -> None:
    """A layer ends the channels that it reads, and starts new ones. The two sides of a group go together."""
    node, output, axis = layer.node, layer.node.outputs[0], -1 if layer.is_dense else 1
    read = _only_on(node, flow, axis)
    groups = attribute(node, "group", 1)
    flow.start(output, axis)
    flow.operands.append(Operand(node, 1, output, layer.output_axis))
    if operand(node, 2) is not None:
        flow.operands.append(Operand(node, 2, output, 0))
    if groups == 1:
        flow.operands.append(Operand(node, 1, layer.input, 1 - layer.output_axis))
    elif read is None or not layer.is_conv:
        for value in (layer.input, output):
            flow.fix(value, "its groups of channels cannot change")
    else:
        read = np.broadcast_to(read.ravel(), flow.shape(layer.input)[1]).reshape(groups, -1)
        flow.tie(read, read[:, :1])
        flow.tie(flow.numbers[output].reshape(groups, -1), read[:, :1])


def _meet(node: ir.Node, flow: Flow, parts: Iterable[tuple[int, np.ndarray]], free: int | None = None) -> None:
    """Tie the channels that broadcast against each other. On the `free` axis, the inputs need not be alike."""
    parts, output = list(parts), node.outputs[0]
    rank = len(flow.shape(output))
    arrays = [numbers.reshape((1,) * (rank - numbers.ndim) + numbers.shape) for _, numbers in parts]
    # An input with a single channel, such as a map of attention, is repeated for all channels and goes with none.
    arrays = [numbers for numbers in arrays if numbers.size > 1]
    if not arrays:
        return
    result = np.broadcast_to(arrays[0], np.broadcast_shapes(*(numbers.shape for numbers in arrays)))
    for numbers in arrays[1:]:
        flow.tie(result, numbers)
    several = {position for position, numbers in parts if numbers.size > 1}
    for position, value in enumerate(node.inputs):
        if value is None:
            continue
        if is_constant(value):
            flow.operands.append(Operand(node, position, output))
            continue
        # Where an input has entries of its own that are no channels of a layer, none can go.
        own = dict(parts)[position].shape if position in several else ()
        shape, own = ((1,) * (rank - len(sizes)) + sizes for sizes in (flow.shape(value), own))
        rigid = [axis for axis in range(rank) if shape[axis] > 1 and own[axis] == 1 and axis != free]
        result = flow.tie_along(result, rigid, f"{_named(node)} joins it with channels that must stay")
    flow.numbers[output] = result


def _tracked(node: ir.Node, flow: Flow) -> list[tuple[int, np.ndarray]]:
    return [(position, flow.current(value)) for position, value in enumerate(node.inputs) if value in flow.numbers]


def _elementwise(node: ir.Node, flow: Flow) -> None:
    _meet(node, flow, _tracked(node, flow))


def _by_channel(node: ir.Node, flow: Flow) -> None:
    """Pools, and normalisations with a constant for each channel."""
    has_constants = is_op(node, "BatchNormalization", "InstanceNormalization")
    if any(value.uses() for value in node.outputs[1:]) or not all(map(is_constant, node.inputs[1:])):
        _unknown(node, flow)
    elif (numbers := _only_on(node, flow, 1)) is not None:
        flow.numbers[node.outputs[0]] = numbers
        flow.operands += [Operand(node, at, node.outputs[0], 0) for at in range(1, len(node.inputs)) if has_constants]


def _along_axes(axes_of: Callable[[ir.Node, Flow], Iterable[int]]) -> Rule:
    """The rule of an operator that works along some axes, and leaves the others as they are."""

    def rule(node: ir.Node, flow: Flow) -> None:
        if (numbers := _first(node, flow)) is None:
            return
        axes = [axis % numbers.ndim for axis in axes_of(node, flow)]
        numbers = flow.tie_along(numbers, axes, _mixes(node))
        keeps_axes = len(flow.shape(node.outputs[0])) == numbers.ndim
        flow.numbers[node.outputs[0]] = numbers if keeps_axes else numbers.squeeze(tuple(axes))

    return rule


def _input_shape(node: ir.Node, flow: Flow) -> tuple[int, ...]:
    return flow.shape(node.inputs[0]) if node.inputs[0] else ()


def _resized_axes(node: ir.Node, flow: Flow) -> list[int]:
    sizes = zip(_input_shape(node, flow), flow.shape(node.outputs[0]), strict=True)
    return [axis for axis, (before, after) in enumerate(sizes) if before != after]


def _reduced_axes(node: ir.Node, flow: Flow) -> Iterable[int]:
    axes = attribute(node, "axes", constant(operand(node, 1)))
    return range(len(_input_shape(node, flow))) if axes is None or not len(axes) else map(int, axes)


def _normalised_axes(node: ir.Node, flow: Flow) -> range:
    rank = len(_input_shape(node, flow))
    return range(attribute(node, "axis", -1) % rank, rank)


def _reshape(node: ir.Node, flow: Flow) -> None:
    if (numbers := _first(node, flow)) is not None:
        whole = np.broadcast_to(numbers.astype(np.int32), _input_shape(node, flow))
        flow.numbers[node.outputs[0]] = compact(whole.reshape(flow.shape(node.outputs[0])))


def _expand(node: ir.Node, flow: Flow) -> None:
    if (numbers := _first(node, flow)) is not None:
        rank = len(flow.shape(node.outputs[0]))
        flow.numbers[node.outputs[0]] = numbers.reshape((1,) * (rank - numbers.ndim) + numbers.shape)


def _transpose(node: ir.Node, flow: Flow) -> None:
    if (numbers := _first(node, flow)) is not None:
        flow.numbers[node.outputs[0]] = numbers.transpose(attribute(node, "perm"))


def _concat(node: ir.Node, flow: Flow) -> None:
    parts, rank = _tracked(node, flow), len(flow.shape(node.outputs[0]))
    axis = attribute(node, "axis") % rank
    if any(channel_axes(numbers) not in ([], [axis]) for _, numbers in parts):  # it joins positions, or parts of heads
        _meet(node, flow, [(at, flow.tie_along(numbers, [axis], _mixes(node))) for at, numbers in parts], axis)
        return
    known, sizes = dict(parts), [flow.shape(value)[axis] if value else 0 for value in node.inputs]
    pieces = [np.broadcast_to(np.ravel(known.get(at, FIXED)), size) for at, size in enumerate(sizes)]
    flow.numbers[node.outputs[0]] = along(np.concatenate(pieces), axis, rank)


def _split(node: ir.Node, flow: Flow) -> None:
    if (numbers := _first(node, flow)) is None:
        return
    axis = attribute(node, "axis", 0) % numbers.ndim
    if channel_axes(numbers) == [axis]:
        ends = np.cumsum([flow.shape(value)[axis] for value in node.outputs])
        flow.numbers.update(zip(node.outputs, np.split(numbers, ends[:-1], axis), strict=True))
    else:  # such as into queries, keys and values, whose heads go together
        flow.numbers.update(dict.fromkeys(node.outputs, flow.tie_along(numbers, [axis], _mixes(node))))


def sliced_axes(node: ir.Node, rank: int) -> list[int] | None:
    """None where they are computed."""
    if operand(node, 3) is None:
        starts = constant(node.inputs[1])
        return None if starts is None else list(range(len(starts)))
    axes = constant(node.inputs[3])
    return None if axes is None else [int(axis) % rank for axis in axes]


def _slice(node: ir.Node, flow: Flow) -> None:
    if (numbers := _first(node, flow)) is None:
        return
    if (axes := sliced_axes(node, numbers.ndim)) is None:
        _unknown(node, flow)
        return
    starts, ends = constant(node.inputs[1]), constant(node.inputs[2])
    steps = np.ones(len(axes)) if operand(node, 4) is None else constant(node.inputs[4])
    for at, axis in enumerate(axes):
        is_plain = channel_axes(numbers) == [axis] and steps is not None and steps[at] == 1
        if is_plain and starts is not None and ends is not None:
            numbers = numbers.take(range(numbers.shape[axis])[starts[at] : ends[at]], axis)
        else:
            numbers = flow.tie_along(numbers, [axis], _mixes(node))
    flow.numbers[node.outputs[0]] = numbers


def _gather(node: ir.Node, flow: Flow) -> None:
    if (numbers := _first(node, flow)) is not None:
        axis = attribute(node, "axis", 0) % numbers.ndim
        numbers = flow.tie_along(numbers, [axis], _mixes(node))
        picked = (1,) * (len(flow.shape(node.outputs[0])) - numbers.ndim + 1)
        flow.numbers[node.outputs[0]] = numbers.reshape(numbers.shape[:axis] + picked + numbers.shape[axis + 1 :])


def _product(node: ir.Node, flow: Flow) -> None:
    """Two activations, as in attention. Each matrix goes whole, with the one that it is multiplied by."""
    if min(len(flow.shape(value)) for value in node.inputs if value) < 3 or any(map(is_constant, node.inputs)):
        _unknown(node, flow)
        return
    parts = [(at, flow.tie_along(numbers, [-1, -2], _mixes(node))) for at, numbers in _tracked(node, flow)]
    _meet(node, flow, parts)


_ELEMENTWISE = """Abs Add Cast Ceil Clip Cos Div Elu Equal Erf Exp Floor Gelu Greater HardSigmoid HardSwish
Identity IsNaN LeakyRelu Less Log Max Min Mish Mul Neg Not Pow PRelu Reciprocal Relu Sigmoid Sin Softplus Sqrt Sub Sum
Tanh Where"""
_BY_CHANNEL = "AveragePool BatchNormalization GlobalAveragePool GlobalMaxPool InstanceNormalization MaxPool"
_RULES: dict[str, Rule] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(_BY_CHANNEL.split(), _by_channel),
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), _reshape),
    **dict.fromkeys(("Resize", "Pad", "Tile"), _along_axes(_resized_axes)),
    **dict.fromkeys(("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2"), _along_axes(_reduced_axes)),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _along_axes(lambda node, _: [attribute(node, "axis", -1)])),
    "LayerNormalization": _along_axes(_normalised_axes),
    "Expand": _expand,
    "Transpose": _transpose,
    "Concat": _concat,
    "Split": _split,
    "Slice": _slice,
    "Gather": _gather,
    "MatMul": _product,
}
