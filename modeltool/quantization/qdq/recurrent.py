"""LSTM, GRU and RNN layers with int8 weights. Only LSTM has an integer kernel, and only in ONNX Runtime."""

import numpy as np
import onnx_ir as ir
import torch

from modeltool.core.targets import Target
from modeltool.load.onnxfile.graph import RECURRENT_TYPES, Builder, attribute, constant, is_op, layer_name, set_operand
from modeltool.options.filters import TensorInfo
from modeltool.options.groups import QuantizeOptions
from modeltool.quantization.numerics.rounding import WeightLimits, round_nearest, smallest_scale
from modeltool.quantization.plan import Precision
from modeltool.quantization.qdq.weights import float_weight

INTEGER_LSTM, _DOMAIN = "DynamicQuantizeLSTM", "com.microsoft"
_LEAST_HIDDEN = 64  # a smaller state takes longer to round at every step than the integer product saves
_PAIR_LIMIT = 128  # for every target, since no slower kernel can stand in on an x86 CPU without VNNI
_OWN_INPUTS = 8  # of an LSTM; the integer one adds a scale and a zero point for each of the two weights


def cells(graph: ir.Graph) -> list[ir.Node]:
    found = [(node, list(map(constant, node.inputs[1:3]))) for node in graph if is_op(node, *RECURRENT_TYPES)]
    return [node for node, pair in found if all(array is not None and array.dtype == np.float32 for array in pair)]


def _weight(node: ir.Node, position: int) -> np.ndarray:
    return np.asarray(constant(node.inputs[position]))


def describe(node: ir.Node) -> TensorInfo:
    return TensorInfo(f"{layer_name(node)}.weight", _weight(node, 1).shape, "float32", (node.op_type,))


def missing_kernel(node: ir.Node, target: Target) -> str | None:
    if not is_op(node, "LSTM") or attribute(node, "layout", 0) or not target.is_onnxruntime:
        return f"the runtime has no integer kernel for this {node.op_type}"
    is_barred = target.standard_operators
    return "its integer kernel is no standard operator; --target x86-vnni and arm use it" if is_barred else None


def reason_for_float(node: ir.Node, options: QuantizeOptions) -> str | None:
    """Why the layer computes in float unless an override says otherwise."""
    if reason := missing_kernel(node, options.deployment):
        return reason
    if options.dynamic is False or options.activation_bits > 8:
        return "its integer kernel scales 8-bit activations at run time"
    if options.has_budget and not options.dynamic:
        return "a budget's search cannot weigh the noise of its integer kernel"
    is_small = _weight(node, 2).shape[-1] < _LEAST_HIDDEN
    return "so small a state is faster in float" if is_small and not options.dynamic else None


def runs_on_integers(node: ir.Node, precision: Precision, target: Target) -> bool:
    return precision.on_integers and missing_kernel(node, target) is None


def quantize_cell(node: ir.Node, precision: Precision, target: Target, builder: Builder) -> None:
    """Round both weights, with a scale for each gate's output."""
    on_integers, grids = runs_on_integers(node, precision, target), []
    for position, role in ((1, "weight_ih"), (2, "weight_hh")):
        weight, name = torch.tensor(_weight(node, position)), f"{layer_name(node)}.{role}"
        limits = _limits(weight.shape[-1], precision.bits or 8, _PAIR_LIMIT if on_integers else None)
        if not on_integers:  # one scale must serve both directions, as DequantizeLinear takes a single axis
            scale = smallest_scale(weight, limits).amax(0, keepdim=True).clamp(min=1e-20)
            codes = builder.constant(f"{name}.integers", round_nearest(weight / scale, limits).to(torch.int8).numpy())
            set_operand(node, position, float_weight(codes, scale.flatten().numpy(), 1, 3, name, target, builder))
            continue
        scale = smallest_scale(weight, limits).clamp(min=1e-20)
        integers = round_nearest(weight / scale, limits).to(torch.int8).mT.contiguous().numpy()
        set_operand(node, position, builder.constant(f"{name}.integers", integers))
        grids.append(builder.constant(f"{name}.scale", scale[..., 0].numpy()))
        grids.append(builder.constant(f"{name}.zero_point", np.zeros(scale.shape[:2], np.int8)))
    if on_integers:
        node.domain, node.op_type = _DOMAIN, INTEGER_LSTM
        node.attributes.pop("layout", None)
        builder.graph.opset_imports.setdefault(_DOMAIN, 1)
        for position, value in enumerate(grids, _OWN_INPUTS):
            set_operand(node, position, value)


def _limits(columns: int, bits: int, pair_limit: int | None) -> WeightLimits:
    partners = torch.arange(columns) ^ 1  # the x86 kernel adds neighbouring columns first
    return WeightLimits(2 ** (bits - 1) - 1, pair_limit, torch.where(partners < columns, partners, -1))


def make_float(node: ir.Node, builder: Builder) -> None:
    """Turn an integer LSTM back into a float one, whose weights keep their rounding."""
    grids = [np.asarray(constant(value), np.float32) for value in node.inputs[_OWN_INPUTS:]]
    for position, (scale, zero_point) in enumerate((grids[:2], grids[2:]), 1):
        integers = _weight(node, position).swapaxes(1, 2)
        weight = (integers - zero_point.reshape(len(integers), -1, 1)) * scale.reshape(len(integers), -1, 1)
        set_operand(node, position, builder.constant(f"{layer_name(node)}.weight", np.ascontiguousarray(weight)))
    node.resize_inputs(_OWN_INPUTS)
    node.domain, node.op_type = "", "LSTM"
