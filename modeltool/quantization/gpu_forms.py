"""Attention and GELU as single operators, for which a GPU's runtime has fused kernels. Exporters spell them in pieces.

Attention with a mask stays in pieces. Masks hold numbers beyond float16, which would keep the operator in float32.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.core.examples import Arrays
from modeltool.load.onnxfile.graph import Builder, attribute, copy_of, is_op, redirect, sole_consumer, tidy
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.onnxfile.patterns import scalar_operand, source_of, spelled_gelus
from modeltool.quantization.qdq.placement import activations, is_product
from modeltool.quantization.simplification.declared_shapes import probe
from modeltool.quantization.simplification.simplify import at_opset

_GELU_OPSET, _ATTENTION_OPSET = 20, 23
_LARGEST_SCORE = 1e3  # of one batch. Inside the operator, nothing would show a score that overflows float16
_SWAP = [0, 1, 3, 2]


@dataclass(frozen=True)
class _Attention:
    """result = softmax(scale · queries · turned_keys) · values"""

    queries: ir.Value
    turned_keys: ir.Value
    values: ir.Value
    scale: float
    scores: ir.Value
    result: ir.Value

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
    for x, result in list(spelled_gelus(ir_model.graph)):
        _replace(result, builder.node("Gelu", [x], f"{result.name}_gelu", result.producer()), builder)
    tidy(ir_model)
    return model if probe(model).mismatch(ir_model) else fused


def _replace(old: ir.Value, new: ir.Value, builder: Builder) -> None:
    new.type, new.shape = old.type, old.shape
    redirect(old, new, builder)


def _unscaled(value: ir.Value) -> tuple[ir.Value, float]:
    """The tensor before any products with a number, and that number."""
    scale = 1.0
    while (node := value.producer()) and (number := scalar_operand(node, "Mul", "Div")):
        value, scale = source_of(node), scale * number if is_op(node, "Mul") else scale / number
    return value, scale


def _attentions(graph: ir.Graph) -> Iterator[_Attention]:
    for softmax in (node for node in graph if is_op(node, "Softmax") and attribute(node, "axis", -1) in (-1, 3)):
        scores, scale = _unscaled(source_of(softmax))
        first, second = scores.producer(), sole_consumer(softmax.outputs[0])
        if first and second and is_product(first) and is_product(second) and second.inputs[0] is softmax.outputs[0]:
            (queries, left), (keys, right) = map(_unscaled, activations(first))
            if (whole := scale * left * right) > 0:
                yield _Attention(queries, keys, activations(second)[1], whole, scores, second.outputs[0])


def _fuse_attention(model: OnnxModel, inputs: Arrays, builder: Builder) -> None:
    found = list(_attentions(model.graph))
    watched = [value for match in found for value in (*match.tensors, *_reshaped_keys(match.turned_keys))]
    arrays = OnnxRunner(model, inner=[str(value.name) for value in watched], optimise=False)(inputs)
    for match in found:
        queries, turned, values, scores = (arrays[str(value.name)] for value in match.tensors)
        has_heads = all(array.ndim == 4 and array.shape[:2] == scores.shape[:2] for array in (queries, turned, values))
        if not has_heads or np.abs(scores).max() > _LARGEST_SCORE:
            continue
        name, keys = f"{match.result.name}_attention", None
        for source in _reshaped_keys(match.turned_keys):
            if np.array_equal(arrays[str(source.name)], turned.transpose(_SWAP)):
                keys = source
        keys = keys or _turned_back(match.turned_keys, builder)
        operands = [match.queries, keys, match.values]
        fused = builder.node("Attention", operands, name, match.result.producer(), scale=match.scale)
        _replace(match.result, fused, builder)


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
