"""Data movement in fewer and larger copies: chains of Reshape and Transpose, upsampling, and growing Concats.

Integer convolutions run with their channels last, and the runtime cancels a Transpose that asks for that layout.
So these rewrites state their work in it, where whole pixels move at once.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modeltool.load.onnxfile.graph import attribute, constant, is_constant, is_op, operand, sole_consumer
from modeltool.load.onnxfile.patterns import source_of
from modeltool.quantization.rewrites.rewrite import Draft

TO_CHANNELS_LAST, TO_CHANNELS_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
_LARGEST_BLOCK = 2**24  # elements that are numbered to follow a chain


@dataclass(frozen=True, eq=False)
class Chain:
    """Each block of `source` is cut into `sizes`, and these axes are put in `order`."""

    source: ir.Value
    end: ir.Value
    from_conv: bool
    to_conv: bool
    sizes: list[int]
    order: list[int]


def find_chains(draft: Draft) -> Iterator[Chain]:
    seen, (made, read) = set[ir.Node](), channels_last(draft)
    for first in list(draft.graph):
        nodes, node = [], first
        while node and node not in seen and _keeps_blocks(node):
            nodes.append(node)
            seen.add(node)
            node = sole_consumer(node.outputs[0])  # type: ignore[assignment]
        if len(nodes) < 2:
            continue
        source, end = source_of(nodes[0]), nodes[-1].outputs[0]
        from_conv, to_conv = source in made and len(_inner(source)) == 3, end in read and len(_inner(end)) == 3
        turns = sum(is_op(node, "Transpose") for node in nodes) + from_conv + to_conv
        block = math.lcm(*(math.prod(_inner(value)) for value in (source, *(node.outputs[0] for node in nodes))))
        if turns < 2 or block > _LARGEST_BLOCK:
            continue
        numbers = np.arange(block, dtype=np.int32).reshape(-1, *_inner(source))
        if from_conv:
            numbers = numbers.reshape([numbers.shape[axis] for axis in TO_CHANNELS_LAST]).transpose(TO_CHANNELS_FIRST)
        for node in nodes:
            if is_op(node, "Transpose"):
                numbers = numbers.transpose(attribute(node, "perm"))
            numbers = numbers.reshape(-1, *_inner(node.outputs[0]))
        if found := _as_one_transpose((numbers.transpose(TO_CHANNELS_LAST) if to_conv else numbers).ravel()):
            yield Chain(source, end, from_conv, to_conv, *found)


def channels_last(draft: Draft) -> tuple[set[ir.Value], set[ir.Value]]:
    """The tensors that integer convolutions make with their channels last, and those that they want so."""
    alike = ("Relu", "Clip", "LeakyRelu", "Sigmoid", "HardSigmoid", "Add", "Mul", "Concat", "MaxPool", "Resize")
    made, read = set[ir.Value | None](), set[ir.Value | None]()
    convolutions = {node for node in draft.graph if is_op(node, "Conv") and draft.is_static(node)}
    for node in draft.graph:
        if node in convolutions or (is_op(node, *alike) and not made.isdisjoint(node.inputs)):
            made.update(node.outputs)
    for node in reversed(draft.graph):
        if node in convolutions or (is_op(node, *alike) and node.outputs[0] in read):
            read.update(node.inputs)
    return {value for value in made if value}, {value for value in read if value}


def _inner(value: ir.Value) -> list[int]:
    """The sizes after the first, or none unless the file fixes them all."""
    sizes = [size for size in (value.shape or ())[1:] if isinstance(size, int) and size > 0]
    return sizes if value.shape and len(sizes) == len(value.shape) - 1 else []


def _keeps_blocks(node: ir.Node) -> bool:
    """A move that leaves the first axis first, and so treats every block of a longer batch alike."""
    is_move = is_op(node, "Reshape") or (is_op(node, "Transpose") and attribute(node, "perm", [1])[0] == 0)
    return is_move and not is_constant(node.inputs[0]) and bool(_inner(source_of(node)) and _inner(node.outputs[0]))


def _as_one_transpose(numbers: np.ndarray) -> tuple[list[int], list[int]] | None:
    """The shape and the permutation that take 0, 1, 2, … to these numbers, if there are any."""
    axes, rest = list[tuple[int, int]](), numbers
    while len(rest) > 1:
        breaks = np.flatnonzero(np.diff(rest) != rest[1])
        size = int(breaks[0]) + 1 if len(breaks) else len(rest)
        if size < 2 or len(rest) % size:
            return None
        axes.insert(0, (int(rest[1]), size))
        rest = rest[::size]
    stored = sorted(axes, reverse=True)
    sizes, order = [size for _, size in stored], [stored.index(axis) for axis in axes]
    moved = np.arange(len(numbers)).reshape(sizes).transpose(order).ravel()
    return (sizes, order) if np.array_equal(moved, numbers) else None


def apply_chain(chain: Chain, draft: Draft) -> None:
    builder, name, value, inner = draft.builder, f"{chain.end.name}_moved", chain.source, _inner(chain.end)
    if chain.from_conv:
        value = builder.node("Transpose", [value], name, perm=TO_CHANNELS_LAST)
    if len(chain.order) > 1:
        value = builder.node("Reshape", [value, draft.integers(f"{name}.shape", [-1, *chain.sizes])], name)
        value = builder.node("Transpose", [value], name, perm=[0, *(axis + 1 for axis in chain.order)])
    shape = draft.integers(f"{name}.shape", [-1, *(inner[1:] + inner[:1] if chain.to_conv else inner)])
    value = builder.node("Reshape", [value, shape], name)
    if chain.to_conv:
        value = builder.node("Transpose", [value], name, perm=TO_CHANNELS_FIRST)
    draft.replace(chain.end, value)


def find_upsampling(draft: Draft) -> Iterator[tuple[ir.Node, np.ndarray]]:
    """Nearest Resizes that repeat each pixel a whole number of times."""
    made, read = channels_last(draft)
    resizes = [node for node in draft.graph if is_op(node, "Resize")]
    for node in (node for node in resizes if attribute(node, "mode", "nearest") == "nearest"):
        rounding = attribute(node, "nearest_mode", "round_prefer_floor")
        mapping = attribute(node, "coordinate_transformation_mode", "half_pixel")
        repeats = (mapping, rounding) == ("asymmetric", "floor") or (mapping == "half_pixel" and "round" in rounding)
        scales = constant(operand(node, 2))
        if scales is None or scales.shape != (4,) or attribute(node, "axes") or not repeats:
            continue
        is_whole = (scales[:2] == 1).all() and (scales % 1 == 0).all()
        if is_whole and node.inputs[0] in made and node.outputs[0] in read:
            yield node, scales.astype(np.int64)


def apply_upsampling(match: tuple[ir.Node, np.ndarray], draft: Draft) -> None:
    """Tiling the channels repeats each pixel along its row, and tiling that row repeats it down the picture."""
    (node, (_, _, down, along)), builder = match, draft.builder
    name, source = f"{node.outputs[0].name}_repeated", source_of(node)
    pixels = builder.node("Transpose", [source], name, perm=TO_CHANNELS_LAST)
    tiled = builder.node("Tile", [pixels, draft.integers(f"{name}.along", [1, 1, 1, along])], name)
    tiled = builder.node("Tile", [tiled, draft.integers(f"{name}.down", [1, 1, down, 1])], name)
    factors = draft.integers(f"{name}.factors", [1, down, along, 1])
    shape = builder.node("Mul", [builder.node("Shape", [pixels], f"{name}_shape"), factors], f"{name}_shape")
    larger = builder.node("Reshape", [tiled, shape], name)
    draft.replace(node.outputs[0], builder.node("Transpose", [larger], name, node, perm=TO_CHANNELS_FIRST))


def find_growing(draft: Draft) -> Iterator[tuple[ir.Node, list[ir.Value | None]]]:
    """Concats that begin with all the inputs of an earlier one, as in a DenseNet, each with its shorter inputs."""
    known: dict[tuple[object, ...], ir.Value] = {}
    for node in [node for node in draft.graph if is_op(node, "Concat") and not any(map(is_constant, node.inputs))]:
        parts = (attribute(node, "axis"), *node.inputs)
        length = next((n for n in range(len(parts) - 1, 2, -1) if parts[:n] in known), None)
        known[parts] = node.outputs[0]
        if length:
            yield node, [known[parts[:length]], *node.inputs[length - 1 :]]


def apply_growing(match: tuple[ir.Node, list[ir.Value | None]], _draft: Draft) -> None:
    node, inputs = match
    node.resize_inputs(len(inputs))
    for position, value in enumerate(inputs):
        node.replace_input_with(position, value)
