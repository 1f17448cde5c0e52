"""Writing the fused operators that ONNX Runtime's optimizer saves as standard ones, whose layers can be quantized.

The runtime fuses them again when it loads the result.
"""

import contextlib
import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.core.errors import InputError
from modeltool.core.examples import check_inputs
from modeltool.load.onnxfile.graph import (
    Builder,
    constant,
    is_constant,
    operand,
    redirect,
    tidy,
)
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.quantization.simplification.writer import Writer

_DOMAIN = "com.microsoft"
_HAS_LAYER_NORM, _HAS_AXES_AS_INPUT = 17, 18
Values = Sequence[ir.Value | None]


def _activated(op: Writer) -> Values:
    own = {name: held.value for name, held in op.node.attributes.items() if not name.startswith("activation")}
    value = op.sum(op(op.node.op_type.removeprefix("Fused"), *op.node.inputs[:3], **own), operand(op.node, 3))
    kind, numbers = op.setting("activation"), list(op.setting("activation_params", ()))
    if kind == "Clip":
        return [op(kind, value, *numbers)]
    stated = {name: op.setting(f"activation_{name}") for name in ("alpha", "beta", "gamma")}
    stated |= dict(zip(stated, numbers, strict=False))
    return [
        op(kind, value, **{name: number for name, number in stated.items() if number is not None}) if kind else value
    ]


def _matmul(op: Writer) -> Values:
    def turned(value: ir.Value | None, shape: tuple[int, ...], side: str) -> ir.Value | None:
        swaps, moves_batch = op.setting(f"trans{side}"), op.setting(f"transBatch{side}")
        if not (swaps or moves_batch):
            return value
        axes = list(range(len(shape)))
        axes = [*axes[1:-1], 0, axes[-1]] if moves_batch else axes
        return op("Transpose", value, perm=axes[:-2] + axes[-2:][:: -1 if swaps else 1])

    product = op("MatMul", *map(turned, op.inputs(2), op.shapes, "AB"))
    return [product if op.setting("alpha", 1.0) == 1 else op("Mul", product, op.setting("alpha"))]


def _gelu(op: Writer) -> Values:
    x = op.sum(*op.inputs(2))
    if op.node.op_type == "FastGelu":
        cubic = op("Add", x, op("Mul", op("Pow", x, 3), 0.044715))
        gate = op("Tanh", op("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        gate = op("Erf", op("Div", x, math.sqrt(2)))
    return [op("Mul", op("Mul", x, op("Add", gate, 1)), 0.5)]


def _quick_gelu(op: Writer) -> Values:
    x, slope = op.node.inputs[0], op.setting("alpha", 1.702)
    return [op("Mul", x, op("Sigmoid", x if slope == 1 else op("Mul", x, slope)))]


def _norm(op: Writer, x: ir.Value | None, gain: ir.Value | None, shift: ir.Value | None, epsilon: float) -> ir.Value:
    axis, epsilon = op.setting("axis", -1), op.setting("epsilon", epsilon)
    if "Simplified" not in op.node.op_type:
        return op("LayerNormalization", x, gain, shift, axis=axis, epsilon=epsilon)
    if axis not in (-1, len(op.shapes[0]) - 1):
        raise NotImplementedError
    squares, as_input = op("Pow", x, 2), op.builder.graph.opset_imports[""] >= _HAS_AXES_AS_INPUT
    mean = op("ReduceMean", squares, [-1]) if as_input else op("ReduceMean", squares, axes=[-1])
    return op("Mul", op("Div", x, op("Sqrt", op("Add", mean, epsilon))), gain)


def _plain_norm(op: Writer) -> Values:
    x, gain, shift = op.inputs(3)
    return [_norm(op, x, gain, shift, 1e-5)]


def _skip_norm(op: Writer) -> Values:
    x, skip, gain, shift, bias = op.inputs(5)
    shift, bias = (None, shift) if "Simplified" in op.node.op_type else (shift, bias)
    total = op.sum(x, bias, skip)
    return [_norm(op, total, gain, shift, 1e-12), None, None, total]


def _embedding_norm(op: Writer) -> Values:
    ids, segments, words, places, kinds, gain, shift, mask, positions = op.inputs(9)
    if positions is None:
        place = op("Slice", places, [0], op("Shape", ids, start=1))
    else:
        place = op("Gather", places, positions)
    total = op.sum(op("Gather", words, ids), place, segments and op("Gather", kinds, segments))
    lengths = mask and op("ReduceSum", mask, [1], keepdims=0)
    return [_norm(op, total, gain, shift, 1e-12), lengths, total]


def _attention(op: Writer) -> Values:
    x, weight, bias, mask, past, scores_bias = op.inputs(6)
    if past or op.setting("do_rotary"):
        raise NotImplementedError
    heads, widths = op.setting("num_heads"), op.setting("qkv_hidden_sizes", [op.shapes[1][1] // 3] * 3)
    joined, ends = op.sum(op("MatMul", x, weight), bias), np.cumsum([0, *widths]).tolist()
    parts = [op("Reshape", op("Slice", joined, [ends[at]], [ends[at + 1]], [2]), [0, 0, heads, -1]) for at in range(3)]
    query, key, value = (
        op("Transpose", part, perm=[0, 2, 3, 1] if at == 1 else [0, 2, 1, 3]) for at, part in enumerate(parts)
    )
    scores = op.sum(
        op("Mul", op("MatMul", query, key), op.setting("scale") or (widths[0] / heads) ** -0.5), scores_bias
    )
    ones = op("Expand", [1], op("Shape", x, start=1, end=2))
    counts = op("CumSum", ones, op("Squeeze", [0]))  # 1, 2, … for the tokens
    if mask is not None:
        if op.shapes[3] == op.shapes[0][:1]:  # each sample's length
            mask = op("LessOrEqual", counts, op("Unsqueeze", op("Cast", mask, to=ir.DataType.INT64), [1, 2, 3]))
        elif (rank := len(op.shapes[3])) in (2, 3):
            mask = op("Cast", op("Unsqueeze", mask, [1, 2][: 4 - rank]), to=ir.DataType.BOOL)
        else:
            raise NotImplementedError
        scores = op("Add", scores, op("Where", mask, 0, op.setting("mask_filter_value", -10000)))
    if op.setting("unidirectional"):
        is_past = op("LessOrEqual", counts, op("Unsqueeze", counts, [1]))
        scores = op("Add", scores, op("Where", is_past, 0, -1e30))
    mixed = op("MatMul", op("Softmax", scores, axis=-1), value)
    return [op("Reshape", op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, widths[2]])]


# Each gives the node's outputs, with None for those that it cannot, or raises NotImplementedError.
_EXPANSIONS: dict[str, Callable[[Writer], Values]] = {
    **dict.fromkeys(("FusedConv", "FusedGemm"), _activated),
    **dict.fromkeys(("FusedMatMul", "TransposeMatMul"), _matmul),
    **dict.fromkeys(("Gelu", "BiasGelu", "FastGelu"), _gelu),
    "QuickGelu": _quick_gelu,
    **dict.fromkeys(("LayerNormalization", "SimplifiedLayerNormalization"), _plain_norm),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), _skip_norm),
    "EmbedLayerNormalization": _embedding_norm,
    "Attention": _attention,
}


def fused_nodes(ir_model: ir.Model) -> list[ir.Node]:
    """The nodes to expand. The runtime saves its norms in the standard domain, where converters would reject them."""
    has_norm = ir_model.opset_imports.get("", 0) >= _HAS_LAYER_NORM
    for node in ir_model.graph:
        if node.domain == f"{_DOMAIN}.nchwc":
            raise InputError(
                "ONNX Runtime saved this model with its weights laid out for one CPU (NCHWc). Use the file from before "
                "that, or save it at the level ORT_ENABLE_EXTENDED."
            )
        if node.op_type == "SimplifiedLayerNormalization" or (node.op_type == "LayerNormalization" and not has_norm):
            node.domain = _DOMAIN
            ir_model.opset_imports.setdefault(_DOMAIN, 1)
    return [node for node in ir_model.graph if node.domain == _DOMAIN and node.op_type in _EXPANSIONS]


def least_opset(nodes: list[ir.Node]) -> int:
    return _HAS_LAYER_NORM if any("Norm" in node.op_type or node.op_type == "Attention" for node in nodes) else 0


def unfuse(ir_model: ir.Model, source: OnnxModel) -> None:
    """Expand the fused nodes in place. One in a form that is not covered stays, and computes in float."""
    if not (nodes := fused_nodes(ir_model)):
        return
    # Shape inference stops at these operators, so a run of the source tells the ranks.
    names = [value.name or "" for node in nodes for value in node.inputs if value and not is_constant(value)]
    inputs = check_inputs(source.inputs.tensors, source.samples, None, 0)
    shapes = {name: array.shape for name, array in OnnxRunner(source, inner=names, optimise=False)(inputs).items()}
    known = {
        node: [value and shapes.get(value.name or "", np.asarray(constant(value)).shape) for value in node.inputs]
        for node in nodes
    }
    builder = Builder(ir_model.graph)
    for node, sizes in known.items():
        with contextlib.suppress(NotImplementedError):
            results = _EXPANSIONS[node.op_type](Writer(node, builder, sizes))
            pairs = [(old, new) for old, new in zip(node.outputs, results, strict=False) if new and _is_read(old)]
            for old, new in pairs if len(pairs) == sum(map(_is_read, node.outputs)) else ():
                redirect(old, new, builder)
    tidy(ir_model)


def _is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()
