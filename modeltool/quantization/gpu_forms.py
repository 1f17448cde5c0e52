"""Attention and GELU as single operators, for which a GPU has fused kernels. Exporters spell them in pieces."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.core.examples import Arrays
from modeltool.load.onnxfile.graph import (
    Builder,
    attribute,
    constant,
    copy_of,
    is_constant,
    is_op,
    sole_consumer,
    tidy,
)
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.onnxfile.patterns import source_of, spelled_gelus
from modeltool.quantization.qdq.placement import activations, is_product
from modeltool.quantization.rewrites.softmax import guard_against_nan, mask_bounds
from modeltool.quantization.simplification.declared_shapes import probe
from modeltool.quantization.simplification.simplify import at_opset
from modeltool.quantization.simplification.writer import Writer, join_gelus, replace_value

_GELU_OPSET, _ATTENTION_OPSET = 20, 23
_LARGEST_SCORE = 1e3  # of one batch. Inside the operator, nothing would show a score that overflows float16
_HIDDEN = -1e4  # masks hold the lowest float32. This hides a score as well, and fits float16
_SWAP = [0, 1, 3, 2]

_Factor = tuple[ir.Value, int]  # a number, and its power


@dataclass(frozen=True)
class _Mask:
    """Numbers to add to the scores. Where `hides` is set, booleans that equal it at the scores to leave out."""

    value: ir.Value
    hides: bool | None = None
    filler: float = _HIDDEN


@dataclass(frozen=True)
class _Attention:
    """result = softmax(scale · queries · turned_keys + mask) · values"""

    queries: ir.Value
    turned_keys: ir.Value
    values: ir.Value
    factors: list[_Factor]  # of the scale
    scores: ir.Value
    result: ir.Value
    mask: _Mask | None
    guard: ir.Node | None  # which makes the result 0 where the mask hides a whole row

    @property
    def tensors(self) -> tuple[ir.Value, ...]:
        return self.queries, self.turned_keys, self.values, self.scores


def with_fused_operators(model: OnnxModel, inputs: Arrays, newest_opset: int) -> OnnxModel:
    """A copy at the lowest opset that has the operators. The model itself if it has no such part."""
    has_attention = newest_opset >= _ATTENTION_OPSET and any(_attentions(model.graph))
    has_gelu = newest_opset >= _GELU_OPSET and any(spelled_gelus(model.graph))
    if not has_attention and not has_gelu:
        return model
    ir_model = at_opset(copy_of(model.ir_model), _ATTENTION_OPSET if has_attention else _GELU_OPSET, model.label)
    fused, builder = replace(model, ir_model=ir_model, path=None), Builder(ir_model.graph)
    if has_attention:
        _fuse_attention(fused, inputs, builder)
    join_gelus(builder)
    tidy(ir_model)
    return model if probe(model).mismatch(ir_model) else fused


def _unscaled(value: ir.Value) -> tuple[ir.Value, list[_Factor]]:
    """The tensor before any products with numbers, and those numbers."""
    factors = []
    while (node := value.producer()) and is_op(node, "Mul", "Div"):
        first, second = (operand for operand in node.inputs if operand)
        if is_op(node, "Mul") and _is_number(first):
            first, second = second, first
        if not _is_number(second):
            break
        value = first
        factors.append((second, 1 if is_op(node, "Mul") else -1))
    return value, factors


def _is_number(value: ir.Value) -> bool:
    """A constant of one element, or what an exporter computes from sizes alone, as the root of a head's width."""
    if (array := constant(value)) is not None:
        return array.size == 1
    node = value.producer()
    if node is None or not is_op(node, "Shape", "Slice", "Gather", "Cast", "Sqrt", "Div"):
        return False
    return is_op(node, "Shape") or all(_is_number(operand) for operand in node.inputs if operand)


def _unmasked(value: ir.Value) -> tuple[ir.Value, _Mask | None]:
    """The scores before a mask is added to them or fills them, and that mask."""
    node = value.producer()
    operands = [operand for operand in node.inputs if operand] if node else []
    if is_op(node, "Add"):
        for scores, mask in (operands, operands[::-1]):
            if (product := _unscaled(scores)[0].producer()) and is_product(product):
                return scores, _Mask(mask)
    if is_op(node, "Where"):
        for filler, scores, hides in ((operands[1], operands[2], True), (operands[2], operands[1], False)):
            if (number := constant(filler)) is not None and number.size == 1 and number.item() <= _HIDDEN:
                return scores, _Mask(operands[0], hides, number.item())
    return value, None


def _attentions(graph: ir.Graph) -> Iterator[_Attention]:
    for softmax in (node for node in graph if is_op(node, "Softmax") and attribute(node, "axis", -1) in (-1, 3)):
        scaled, mask = _unmasked(source_of(softmax))
        scores, factors = _unscaled(scaled)
        guard = guard_against_nan(softmax.outputs[0])
        if guard is not None and constant(guard.inputs[1]) != 0:
            continue
        chances = (guard or softmax).outputs[0]
        first, second = scores.producer(), sole_consumer(chances)
        if first and second and is_product(first) and is_product(second) and second.inputs[0] is chances:
            (queries, left), (keys, right) = map(_unscaled, activations(first))
            values, result = activations(second)[1], second.outputs[0]
            yield _Attention(queries, keys, values, [*factors, *left, *right], scores, result, mask, guard)


def _fuse_attention(model: OnnxModel, inputs: Arrays, builder: Builder) -> None:
    found = list(_attentions(model.graph))
    watched = [value for match in found for value in (*match.tensors, *_reshaped_keys(match.turned_keys))]
    watched += [match.mask.value for match in found if match.mask]
    watched += [number for match in found for number, _ in match.factors]
    computed = [str(value.name) for value in watched if value.producer()]
    arrays = {str(value.name): np.asarray(constant(value)) for value in watched if is_constant(value)}
    arrays |= {**inputs, **OnnxRunner(model, inner=computed, optimise=False)(inputs)}
    added: dict[_Mask, tuple[ir.Value, ir.Value]] = {}  # the layers share their masks
    for match in found:
        queries, turned, values, scores = (arrays[str(value.name)] for value in match.tensors)
        has_heads = all(array.ndim == 4 and array.shape[:2] == scores.shape[:2] for array in (queries, turned, values))
        mask_shape = arrays[str(match.mask.value.name)].shape if match.mask else ()
        if not has_heads or np.broadcast_shapes(mask_shape, scores.shape) != scores.shape:
            continue
        terms = [arrays[str(number.name)].astype(np.float64) ** power for number, power in match.factors]
        if any(term.size != 1 for term in terms) or np.abs(scores).max() > _LARGEST_SCORE:
            continue
        if (scale := math.prod(term.item() for term in terms)) <= 0:
            continue
        keys, last = None, match.result.producer()
        for source in _reshaped_keys(match.turned_keys):
            if np.array_equal(arrays[str(source.name)], turned.transpose(_SWAP)):
                keys = source
        keys = keys or _turned_back(match.turned_keys, builder)
        assert last is not None
        op, operands, open_rows = Writer(last, builder, []), [match.queries, keys, match.values], None
        if match.mask is not None:
            if match.mask not in added:
                added[match.mask] = _as_numbers(match.mask, op)
            numbers, open_rows = added[match.mask]
            is_whole = len(mask_shape) == 4 and min(mask_shape[2:]) > 1
            operands.append(numbers if is_whole else _for_each_pair(numbers, match.queries, keys, op))
        fused = builder.node("Attention", operands, f"{match.result.name}_attention", last, scale=float(scale))
        if match.guard is not None and match.mask is not None and _may_be_infinite(match.mask):
            fused = op("Mul", fused, open_rows)
        replace_value(match.result, fused, builder)


def _may_be_infinite(mask: _Mask) -> bool:
    lowest = mask_bounds(mask.value)[0] if mask.hides is None else mask.filler
    return lowest == -np.inf


def _as_numbers(mask: _Mask, op: Writer) -> tuple[ir.Value, ir.Value]:
    """The mask as numbers that fit float16, and 1 or 0 for each row: whether it has a score above −∞."""
    numbers = mask.value
    if mask.hides is not None:
        numbers = op("Where", mask.value, *((mask.filler, 0) if mask.hides else (0, mask.filler)))
    is_open = op("Greater", op("ReduceMax", numbers, [-1]), -np.inf)
    return op("Max", numbers, _HIDDEN), op("Cast", is_open, to=int(ir.DataType.FLOAT))


def _for_each_pair(mask: ir.Value, queries: ir.Value, keys: ir.Value, op: Writer) -> ir.Value:
    """ONNX Runtime's kernels broadcast a mask over samples and heads, but not over queries or keys."""
    lengths = [op("Shape", tensor, start=2, end=3) for tensor in (queries, keys)]
    return op("Expand", mask, op("Concat", [1, 1], *lengths, axis=0))


def _reshaped_keys(turned: ir.Value) -> list[ir.Value]:
    """The tensor before a Reshape, a Transpose and a Reshape, if there is one. So torch's exporter swaps two axes."""
    for op_type in ("Reshape", "Transpose", "Reshape"):
        if (node := turned.producer()) is None or not is_op(node, op_type):
            return []
        turned = source_of(node)
    return [turned]


def _turned_back(turned: ir.Value, builder: Builder) -> ir.Value:
    source, order, before = turned, _SWAP, turned.producer()
    if before and is_op(before, "Transpose") and (earlier := attribute(before, "perm")):
        source, order = source_of(before), [earlier[axis] for axis in _SWAP]
    return source if order == sorted(order) else builder.node("Transpose", [source], f"{turned.name}_keys", perm=order)
