"""Computing only the token that is read. A classifier takes one from its last block, which then needs no others.

Going back from the outputs, each tensor is needed whole, or only at the first or the last index of one axis. An
operator that treats that axis index by index passes the need on to its inputs. So it crosses the feed-forward layers
and the queries, and stops at the keys and the values.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modeltool.load.onnxfile.graph import attribute, constant, is_constant, is_op, operand
from modeltool.quantization.layers import is_layer
from modeltool.quantization.rewrites.rewrite import Draft

_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Erf", "Tanh", "Sigmoid", "Relu", "Gelu",
                "Cast", "Identity", "IsNaN", "Where")  # fmt: skip


@dataclass(frozen=True)
class Row:
    axis: int
    index: int  # 0 or −1, which both stay valid once the axis has one element, and where it is broadcast


Needs = dict[int, Row | None]  # what a node needs of its inputs, by position; None is the whole tensor
Narrowed = dict[ir.Node, tuple[Row, Needs]]  # the nodes that are to give one row


def find(draft: Draft) -> Iterator[Narrowed]:
    if not any(is_op(node, "Softmax") for node in draft.graph):  # spares other models the run that finds the shapes
        return
    needs: dict[ir.Value | None, set[Row | None]] = {value: {None} for value in draft.graph.outputs}
    needs |= {
        value: {None} for node in draft.graph.all_nodes() if node.graph is not draft.graph for value in node.inputs
    }
    narrowed: Narrowed = {}
    for node in reversed(list(draft.graph)):  # a copy, since finding the shapes sorts the graph
        asked = {row for value in node.outputs for row in needs.get(value, ())}
        if not asked:
            continue
        row = asked.pop() if len(asked) == len(node.outputs) == 1 else None
        passed = _passed_on(node, row, draft) if row else None
        if row and passed:
            narrowed[node] = row, passed
        for position, need in (passed or _own_needs(node, draft)).items():
            needs.setdefault(node.inputs[position], set()).add(need)
    if any(map(is_layer, narrowed)):
        yield narrowed


def _own_needs(node: ir.Node, draft: Draft) -> Needs:
    """Of a node whose whole output is needed."""
    needs: Needs = dict.fromkeys(range(len(node.inputs)))
    index = constant(node.inputs[1]) if is_op(node, "Gather") else None
    if index is not None and index.size == 1 and index.item() in (0, -1):
        shape = _shape(node, 0, draft)
        axis = attribute(node, "axis", 0) % max(1, len(shape))
        if len(shape) > 2 and shape[axis] > 1:
            needs[0] = Row(axis, index.item())
    return needs


def _passed_on(node: ir.Node, row: Row, draft: Draft) -> Needs | None:
    """What the node needs to give only this row. None if it mixes the rows."""
    shape = draft.shape(node.outputs[0])
    rank = len(shape)

    def broadcast(position: int) -> Row | None:
        own = _shape(node, position, draft)
        axis = row.axis - rank + len(own)
        return Row(axis, row.index) if axis >= 0 and own[axis] > 1 else None

    if is_op(node, *_ELEMENTWISE):
        return {position: broadcast(position) for position in range(len(node.inputs))}
    if is_op(node, "Transpose"):
        return {0: Row(attribute(node, "perm", range(rank)[::-1])[row.axis], row.index)}
    if is_op(node, "Reshape"):
        keeps_axis = _shape(node, 0, draft)[: row.axis + 1] == shape[: row.axis + 1]
        return {0: row} if keeps_axis and _last_sizes(node, rank - row.axis - 1) is not None else None
    if row.axis == rank - 1:
        return None
    if is_op(node, "MatMul"):
        ranks = [len(_shape(node, position, draft)) for position in (0, 1)]
        is_by_row = min(ranks) > 1 and (row.axis == rank - 2 or ranks[1] == 2)
        return {0: broadcast(0), 1: None} if is_by_row else None
    if is_op(node, "Softmax", "LayerNormalization") and attribute(node, "axis", -1) in (-1, rank - 1):
        return {position: broadcast(position) for position, value in enumerate(node.inputs) if value}
    if is_op(node, "ReduceMean") and attribute(node, "keepdims", 1):
        axes = np.ravel(attribute(node, "axes", constant(operand(node, 1)))).tolist()
        return {0: row} if axes in ([-1], [rank - 1]) else None
    return None


def _shape(node: ir.Node, position: int, draft: Draft) -> tuple[int, ...]:
    value = node.inputs[position]
    return draft.shape(value) if value else ()


def _last_sizes(reshape: ir.Node, count: int) -> list[int] | None:
    """The last entries of a Reshape's target, if they are constants."""
    target = reshape.inputs[1]
    maker = target.producer() if target else None
    sizes: list[int] = []
    for part in reversed(maker.inputs if maker and is_op(maker, "Concat") else [target]):
        if not is_constant(part):
            break
        sizes = np.ravel(np.asarray(constant(part))).tolist() + sizes
    return sizes[len(sizes) - count :] if len(sizes) >= count else None


def apply(narrowed: Narrowed, draft: Draft) -> None:
    slices: dict[tuple[ir.Value, Row], ir.Value] = {}
    for node, (row, needs) in narrowed.items():
        output = node.outputs[0]
        if is_op(node, "Reshape"):
            sizes = [0] * row.axis + [1] + (_last_sizes(node, len(draft.shape(output)) - row.axis - 1) or [])
            node.replace_input_with(1, draft.integers(f"{output.name}.sizes", sizes))
            node.attributes.pop("allowzero", None)
        output.shape = _one_row(output.shape, row)
        for position, need in needs.items():
            value = node.inputs[position]
            if need and value and value.producer() not in narrowed:
                if (value, need) not in slices:
                    slices[value, need] = _sliced(value, need, draft)
                node.replace_input_with(position, slices[value, need])
    draft.shapes.clear()


def _sliced(value: ir.Value, row: Row, draft: Draft) -> ir.Value:
    name = f"{value.name}_row"
    if (array := constant(value)) is not None:
        return draft.builder.constant(name, array.take([row.index], row.axis))
    bounds = {"start": row.index, "end": 1 if row.index == 0 else sys.maxsize, "axis": row.axis}
    operands = [draft.integers(f"{name}.{role}", [number]) for role, number in bounds.items()]
    result = draft.builder.node("Slice", [value, *operands], name)
    result.type, result.shape = value.type, _one_row(value.shape, row)
    return result


def _one_row(shape: ir.Shape | None, row: Row) -> ir.Shape | None:
    return None if shape is None else ir.Shape([1 if axis == row.axis else size for axis, size in enumerate(shape)])
