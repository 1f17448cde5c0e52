"""Softmax without the passes that exporters put around it, and over an axis that its kernel is slow on."""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from modeltool.load.onnxfile.graph import attribute, constant, is_op
from modeltool.load.onnxfile.patterns import only_reader, scalar_operand, source_of
from modeltool.quantization.qdq.dynamic import reduced
from modeltool.quantization.qdq.placement import is_product
from modeltool.quantization.rewrites.rewrite import Draft

_SHORT_AXIS = 32
_COPIES = ("Expand", "Reshape", "Slice", "Transpose", "Unsqueeze", "Squeeze", "Identity")
_UNBOUNDED = (-math.inf, math.inf)


def find_idle(draft: Draft) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Tensors that equal an earlier one: scores plus a mask of zeros, and a Softmax whose NaN would become 0.

    torch exports both for fused attention. A row is NaN only if it is all −∞, which a finite mask rules out.
    """
    for node in [node for node in draft.graph if is_op(node, "Softmax")]:
        scores, result = source_of(node), node.outputs[0]
        is_finite = _lowest_score(scores) >= float(np.finfo(np.float32).min)
        if is_finite and (guard := guard_against_nan(result)):
            yield guard.outputs[0], result
        plain, mask = add.inputs if (add := scores.producer()) and is_op(add, "Add") else (None, None)
        if plain and mask_bounds(mask) == (0, 0) and draft.shape(plain) == draft.shape(scores):
            yield scores, plain


def guard_against_nan(chances: ir.Value) -> ir.Node | None:
    """The Where that puts a number in the place of each NaN of a Softmax."""
    for guard in (node for node in chances.consumers() if is_op(node, "Where")):
        test, filler = guard.inputs[0] and guard.inputs[0].producer(), constant(guard.inputs[1])
        is_scalar = filler is not None and filler.shape in ((), (1,))
        if test and is_op(test, "IsNaN") and test.inputs[0] is guard.inputs[2] is chances and is_scalar:
            return guard
    return None


def apply_idle(match: tuple[ir.Value, ir.Value], draft: Draft) -> None:
    draft.replace(*match)


def _lowest_score(value: ir.Value | None) -> float:
    """Of a product plus masks. The product counts as 0: beside the largest float, rounding loses it."""
    node = value and value.producer()
    if node and is_op(node, "Add"):
        return sum(map(_lowest_score, node.inputs))
    if node and scalar_operand(node, "Mul", "Div"):
        node = source_of(node).producer()
    return 0 if node and is_product(node) else mask_bounds(value)[0]


def mask_bounds(value: ir.Value | None) -> tuple[float, float]:
    """The lowest and the highest value of a mask that is picked from constants."""
    if (array := constant(value)) is not None and array.size:
        return float(array.min()), float(array.max())
    node = value and value.producer()
    if node and is_op(node, "Where"):
        is_always_first = mask_bounds(node.inputs[0]) == (1, 1)
        lows, highs = zip(*map(mask_bounds, node.inputs[1 : 2 if is_always_first else 3]), strict=True)
        return min(lows), max(highs)
    return mask_bounds(node.inputs[0]) if node and is_op(node, *_COPIES) else _UNBOUNDED


def find_flattened(draft: Draft) -> Iterator[tuple[ir.Value, ir.Node]]:
    """Flatten, Softmax and Reshape, as ONNX spells an old Softmax over the last axis of a tensor of unknown rank."""
    for node in [node for node in draft.graph if is_op(node, "Softmax") and attribute(node, "axis", -1) in (-1, 1)]:
        flatten, reshape = source_of(node).producer(), only_reader(node.outputs[0])
        if flatten and reshape and is_op(flatten, "Flatten") and is_op(reshape, "Reshape") and reshape.inputs[1]:
            scores, sizes = source_of(flatten), reshape.inputs[1].producer()
            is_restored = sizes and is_op(sizes, "Shape") and sizes.inputs[0] is scores and not sizes.attributes
            if is_restored and attribute(flatten, "axis", 1) in (-1, len(draft.shape(scores)) - 1):
                yield scores, reshape


def apply_flattened(match: tuple[ir.Value, ir.Node], draft: Draft) -> None:
    scores, reshape = match
    softmax = source_of(reshape).producer()
    draft.replace(reshape.outputs[0], draft.builder.node("Softmax", [scores], f"{scores.name}_softmax", softmax))


def find_short(draft: Draft) -> Iterator[ir.Node]:
    """A Softmax over a short axis that is not the last, for which the runtime transposes twice and runs tiny rows."""
    for node in [node for node in draft.graph if is_op(node, "Softmax") and attribute(node, "axis", -1) != -1]:
        shape, axis = draft.shape(node.outputs[0]), attribute(node, "axis")
        if shape and shape[axis] <= _SHORT_AXIS < math.prod(shape[axis % len(shape) + 1 :]):
            yield node


def apply_short(node: ir.Node, draft: Draft) -> None:
    builder, source, name = draft.builder, source_of(node), f"{node.outputs[0].name}_softmax"
    axis = attribute(node, "axis") % len(draft.shape(source))
    peak = reduced("ReduceMax", source, axis, f"{name}_peak", builder)
    powers = builder.node("Exp", [builder.node("Sub", [source, peak], f"{name}_lowered")], f"{name}_powers")
    total = reduced("ReduceSum", powers, axis, f"{name}_total", builder)
    draft.replace(node.outputs[0], builder.node("Div", [powers, total], name, node))
