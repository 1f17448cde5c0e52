"""Operators that work along axes: reductions, softmax and normalisations."""

from collections.abc import Iterable

import numpy as np

from modeltool.backends.litert.operators import INT32, Operator, Tensor, constant, emit
from modeltool.backends.litert.rules.call import Call, NoLiteRtForm, Rule
from modeltool.backends.litert.views import View, elementwise, viewed

_REDUCTIONS = {  # what is done to each element, along the axes, and to the result
    "ReduceMean": (None, "MEAN", None),
    "ReduceSum": (None, "SUM", None),
    "ReduceMax": (None, "REDUCE_MAX", None),
    "ReduceMin": (None, "REDUCE_MIN", None),
    "ReduceProd": (None, "REDUCE_PROD", None),
    "ReduceL1": ("ABS", "SUM", None),
    "ReduceL2": ("SQUARE", "SUM", "SQRT"),
    "ReduceSumSquare": ("SQUARE", "SUM", None),
}
_INT32_TYPE = 2  # in the schema's TensorType


def reduced(code: str, x: View, axes: Iterable[int]) -> View:
    """The axes stay, with size 1."""
    places = sorted({x.order.index(axis % x.rank) for axis in axes})
    shape = [1 if at in places else size for at, size in enumerate(x.laid().shape)]
    return viewed(emit(code, [x.laid(), constant(places, INT32)], shape, keepDims=True), x.order)


def _reduce(call: Call) -> View:
    before, code, after = _REDUCTIONS[call.node.op_type]
    axes, x = call.attribute("axes", call.constant(1, ())), elementwise(before, call.x) if before else call.x
    if len(axes) or not call.attribute("noop_with_empty_axes"):
        x = reduced(code, x, axes if len(axes) else range(x.rank))
    return (elementwise(after, x) if after else x).reshaped(call.shape)


def _softmax(call: Call) -> View:
    rows = call.x.laid(order := call.x.ending_in(call.axis(-1)))
    return viewed(emit("SOFTMAX", [rows], rows.shape, beta=1.0), order)


def _log_softmax(call: Call) -> View:
    lowered = call.x - reduced("REDUCE_MAX", call.x, [call.axis(-1)])
    return lowered - elementwise("LOG", reduced("SUM", elementwise("EXP", lowered), [call.axis(-1)]))


def _standardised(x: View, axes: Iterable[int], call: Call, centres: bool = True) -> View:
    x = x - reduced("MEAN", x, axes) if centres else x
    variance = reduced("MEAN", elementwise("SQUARE", x), axes)
    return x * elementwise("RSQRT", variance + call.attribute("epsilon", 1e-5))


def _layer_norm(call: Call) -> View:
    centres = call.node.op_type == "LayerNormalization"
    result = _standardised(call.x, range(call.axis(-1), call.x.rank), call, centres) * call.operands[1]
    return result + bias if (bias := call.view(2)) else result


def _group_norm(call: Call) -> View:
    """An instance norm has a group for each channel."""
    x, (scale, bias) = call.x, call.operands[1:]
    groups = call.attribute("num_groups", x.shape[1])
    grouped = x.unflattened(1, (groups, x.shape[1] // groups))
    by_channel = (x.shape[1], *[1] * (x.rank - 2))
    result = _standardised(grouped, range(2, grouped.rank), call).reshaped(x.shape)
    return result * scale.reshaped(by_channel) + bias.reshaped(by_channel)


def _lp_norm(call: Call) -> View:
    before, after = ("SQUARE", "SQRT") if call.attribute("p", 2) == 2 else ("ABS", "ABS")
    length = elementwise(after, reduced("SUM", elementwise(before, call.x), [call.axis(-1)]))
    return call.x / elementwise("MAXIMUM", length, np.finfo(np.float32).tiny)


def _arg_extreme(call: Call) -> View:
    if call.attribute("select_last_index"):
        raise NoLiteRtForm("it takes the last of equal values")
    rows = call.x.laid(order := call.x.ending_in(call.axis()))
    code = "ARG_MAX" if call.node.op_type == "ArgMax" else "ARG_MIN"
    inputs = [rows, constant([call.x.rank - 1], INT32)]
    indices = emit(code, inputs, rows.shape[:-1], INT32, outputType=_INT32_TYPE)
    shape = tuple(1 if axis == call.axis() else size for axis, size in enumerate(call.x.shape))
    return View(indices, shape, order).reshaped(call.shape)


def _top_k(call: Call) -> list[View]:
    is_largest, count = call.attribute("largest", 1), call.constant(1).item()
    rows = (call.x if is_largest else call.x * -1).laid(order := call.x.ending_in(call.axis(-1)))
    outputs = [Tensor((*rows.shape[:-1], count), dtype) for dtype in (rows.dtype, INT32)]
    Operator("TOPK_V2", [rows, constant(count, INT32)], outputs)
    values, indices = (viewed(tensor, order) for tensor in outputs)
    return [values if is_largest else values * -1, indices]


def _cumulative_sum(call: Call) -> View:
    rows, axis = call.x.laid(), constant(call.x.order.index(call.constant(1).item() % call.x.rank), INT32)
    options = {name: bool(call.attribute(name)) for name in ("exclusive", "reverse")}
    return viewed(emit("CUMSUM", [rows, axis], rows.shape, None, **options), call.x.order)


RULES: dict[str, Rule] = {
    **dict.fromkeys(_REDUCTIONS, _reduce),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _layer_norm),
    **dict.fromkeys(("InstanceNormalization", "GroupNormalization"), _group_norm),
    **dict.fromkeys(("ArgMax", "ArgMin"), _arg_extreme),
    "GlobalAveragePool": lambda call: reduced("MEAN", call.x, range(2, call.x.rank)),
    "GlobalMaxPool": lambda call: reduced("REDUCE_MAX", call.x, range(2, call.x.rank)),
    "Softmax": _softmax,
    "LogSoftmax": _log_softmax,
    "LpNormalization": _lp_norm,
    "TopK": _top_k,
    "CumSum": _cumulative_sum,
}
