"""Cutting units out of a graph: its weights, its other constants, and the sizes that its operators are given."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from modeltool.backends.costs import ShapeOf
from modeltool.load.onnxfile.graph import Builder, attribute, constant, copy_of, is_op, operand, set_operand, tidy
from modeltool.pruning.branches import bypass_empty
from modeltool.quantization.channels.groups import Coupling
from modeltool.quantization.channels.rules import sliced_axes

# Where each operator that is told the sizes of its output reads them.
_SIZES_AT = {"Reshape": 1, "Expand": 1, "Resize": 3}


def cut(
    ir_model: ir.Model,
    coupling: Coupling,
    gone: np.ndarray,
    shape: ShapeOf,
    free_sizes: ShapeOf,
    constants: Mapping[tuple[ir.Node, int], np.ndarray] | None = None,
) -> ir.Model:
    """A copy of the graph without the units that are `gone`.

    `free_sizes` gives a tensor's shape on other inputs than `shape` does, to tell the sizes that follow the input.
    `constants` replace the operands at these places before they are cut.
    """
    masks = {value: ~np.isin(channels.units, gone) for value, channels in coupling.tensors.items()}
    masks = {value: mask for value, mask in masks.items() if not mask.all()}
    result = copy_of(ir_model)
    twins, builder = dict(zip(ir_model.graph, result.graph, strict=True)), Builder(result.graph)
    arrays = dict(constants or {})
    for entry in (entry for entry in coupling.operands if entry.follows in masks):
        place = entry.node, entry.position
        array = np.asarray(arrays.get(place, constant(entry.node.inputs[entry.position])))
        axis = coupling.tensors[entry.follows].axis - len(shape(entry.follows)) if entry.axis is None else entry.axis
        if -axis <= array.ndim and array.shape[axis] == len(masks[entry.follows]):
            arrays[place] = np.compress(masks[entry.follows], array, axis)
    for (node, position), array in arrays.items():
        replace_operand(twins[node], position, array, builder)
    for node, twin in twins.items():
        if node.inputs and (source := node.inputs[0]) in masks:
            _recount(node, twin, masks[source], coupling.tensors[source].axis, shape, builder)
        for value, its_twin in zip(node.outputs, twin.outputs, strict=True):
            if value in masks:
                axis = coupling.tensors[value].axis
                is_free = shape(value)[axis] != free_sizes(value)[axis]
                _resize(twin, its_twin, axis, len(shape(value)), masks[value], is_free, builder)
    values = {value: twin for node, one in twins.items() for value, twin in zip(node.outputs, one.outputs, strict=True)}
    bypass_empty(result.graph, {values[one]: len(shape(one)) for one, mask in masks.items() if not mask.any()}, builder)
    tidy(result)
    return result


def replace_operand(node: ir.Node, position: int, array: np.ndarray, builder: Builder) -> None:
    """Give a node a new constant. It takes the old one's name, unless another node reads that too."""
    old = operand(node, position)
    name = old.name if old and old.name else f"{node.name}.{position}"
    new = builder.constant(name, np.ascontiguousarray(array))
    set_operand(node, position, new)
    if old is not None and old.is_initializer() and not old.uses():
        builder.graph.initializers.pop(name)
        new.name = name


def _recount(node: ir.Node, twin: ir.Node, mask: np.ndarray, axis: int, shape: ShapeOf, builder: Builder) -> None:
    """Edit an operator that counts the channels of its input."""
    rank = len(shape(node.outputs[0]))
    before = np.concatenate([[0], np.cumsum(mask)])  # how many channels are left before each place
    if is_op(node, "Conv") and (groups := attribute(node, "group", 1)) > 1:
        twin.attributes["group"] = ir.AttrInt64("group", groups * int(before[-1]) // len(mask))
    elif is_op(node, "Split") and attribute(node, "axis", 0) % rank == axis:
        ends = np.cumsum([0, *(shape(value)[axis] for value in node.outputs)])
        twin.attributes.pop("num_outputs", None)
        replace_operand(twin, 1, np.diff(before[ends]), builder)
    elif is_op(node, "Slice") and axis in (axes := sliced_axes(node, rank) or []):
        at = axes.index(axis)
        starts, ends = (np.array(constant(value)) for value in node.inputs[1:3])
        span = range(len(mask))[starts[at] : ends[at]]
        starts[at], ends[at] = before[span.start], before[span.stop]
        replace_operand(twin, 1, starts, builder)
        replace_operand(twin, 2, ends, builder)


def _resize(
    node: ir.Node, output: ir.Value, axis: int, rank: int, mask: np.ndarray, is_free: bool, builder: Builder
) -> None:
    """Write a tensor's new width into its declared shape, and into the sizes that its node is given."""
    width = int(mask.sum())
    if output.shape is not None:
        output.shape = ir.Shape([*output.shape[:axis], None if is_free else width, *output.shape[axis + 1 :]])
    position = _SIZES_AT.get(node.op_type)
    if position is None or (sizes := operand(node, position)) is None:
        return
    # Expand lines its sizes up with the last axes, and Resize may list the axes that it changes.
    count = len(given) if (given := constant(sizes)) is not None else _length(sizes, rank)
    axes = [at % rank for at in attribute(node, "axes", range(rank - count, rank))]
    if axis not in axes:
        return
    is_here = np.arange(count) == axes.index(axis)
    if given is not None:
        # −1 and 0 stand for a size that follows from the input, and so does an Expand's 1.
        replace_operand(node, position, np.where(is_here & (given > 1), width, given), builder)
    elif is_free:  # such as batch × heads
        share = np.array([width, len(mask)]) // np.gcd(width, len(mask))
        times, over = (builder.constant(f"{sizes.name}.share", np.where(is_here, part, 1)) for part in share)
        scaled = builder.node("Div", [builder.node("Mul", [sizes, times], "sizes"), over], "sizes")
        is_given = builder.node("Greater", [sizes, builder.constant("zero", np.int64(0))], "is_given")
        set_operand(node, position, builder.node("Where", [is_given, scaled, sizes], "sizes"))
    else:
        set_operand(node, position, _with_size(sizes, is_here, width, builder))


def _length(sizes: ir.Value, usual: int) -> int:
    length = sizes.shape[0] if sizes.shape else None
    return length if isinstance(length, int) else usual


def _with_size(sizes: ir.Value, is_here: np.ndarray, width: int, builder: Builder) -> ir.Value:
    """Computed sizes with one entry replaced. A Concat stays one, since runtimes fuse attention only in that form."""
    maker, at = sizes.producer(), int(is_here.argmax())
    if maker is not None and is_op(maker, "Concat"):
        pieces = [piece for piece in maker.inputs if piece is not None]
        ends = np.cumsum([_length(piece, 1) for piece in pieces])
        number = int(np.searchsorted(ends, at, "right"))
        if ends[-1] == len(is_here):
            array = constant(pieces[number])
            if array is not None or _length(pieces[number], 1) == 1:
                edited = np.ones(1, np.int64) if array is None else array.copy()
                edited[at - ends[number]] = width
                pieces[number] = builder.constant(f"{sizes.name}.width", edited)
                return builder.node("Concat", pieces, sizes.name or "sizes", axis=0)
    condition, new = builder.constant("is_width", is_here), builder.constant("width", np.int64(width))
    return builder.node("Where", [condition, new, sizes], sizes.name or "sizes")
