"""Operators that work on each element by itself."""

import functools
import math

import numpy as np

from modeltool.backends.litert.operators import BOOL, FLOAT, INT16, Grid, converted
from modeltool.backends.litert.rules.call import Call, NoLiteRtForm, Rule
from modeltool.backends.litert.views import View, constant_view, elementwise, viewed, working_type

_SAME = {
    **{name: name.upper() for name in ("Add", "Sub", "Mul", "Abs", "Neg", "Sqrt", "Exp", "Log", "Sin", "Cos", "Tanh")},
    **{name: name.upper() for name in ("Relu", "Floor", "Ceil", "Round", "Sign")},
    **{name: f"LOGICAL_{name.upper()}" for name in ("And", "Or", "Not")},
    "Sigmoid": "LOGISTIC",
    "HardSwish": "HARD_SWISH",
    "Where": "SELECT_V2",
}
_FOLDS = {"Sum": "ADD", "Max": "MAXIMUM", "Min": "MINIMUM"}
_COMPARISONS = {
    "Equal": "EQUAL",
    "Xor": "NOT_EQUAL",
    "Less": "LESS",
    "Greater": "GREATER",
    "LessOrEqual": "LESS_EQUAL",
    "GreaterOrEqual": "GREATER_EQUAL",
}
_RECTIFIERS: dict[tuple[float, float], str] = {(0, math.inf): "RELU", (0, 6): "RELU6", (-1, 1): "RELU_N1_TO_1"}


def clipped(x: View, low: float, high: float) -> View:
    if x.dtype == FLOAT and (low, high) in _RECTIFIERS:
        return elementwise(_RECTIFIERS[low, high], x)
    if x.dtype == FLOAT and low == 0:  # which the operator before takes in
        x = elementwise("RELU", x)
    elif low > -math.inf:
        x = elementwise("MAXIMUM", x, low)
    return elementwise("MINIMUM", x, high) if high < math.inf else x


def _clip(call: Call) -> View:
    """A bound may be computed, as where a spectrogram is cut off some decibels below its peak."""
    low, high = call.view(1), call.view(2)
    if all(bound is None or call.is_constant(at) for at, bound in ((1, low), (2, high))):
        return clipped(call.x, *(float(np.squeeze(call.constant(*end))) for end in ((1, -math.inf), (2, math.inf))))
    x = call.x if low is None else elementwise("MAXIMUM", call.x, low.reshaped(()))
    return x if high is None else elementwise("MINIMUM", x, high.reshaped(()))


def _prelu(call: Call) -> View:
    """Old interpreters read a slope for each index of the innermost axis, however few there are."""
    x, slope = call.operands
    if call.is_constant(1) and x.rank:
        row = [size if axis == x.order[-1] else 1 for axis, size in enumerate(x.shape)]
        slope = constant_view(call.constant(1) * np.ones(row, FLOAT))
    return elementwise("PRELU", x, slope)


def _hard_sigmoid(call: Call) -> View:
    """Spelled with a ReLU6, which the sum before it takes in."""
    slope, offset = 6 * call.attribute("alpha", 0.2), 6 * call.attribute("beta", 0.5)
    return clipped((call.x if math.isclose(slope, 1, rel_tol=1e-6) else call.x * slope) + offset, 0, 6) * (1 / 6)


def _divide(call: Call) -> View:
    """A product is faster, and has an integer kernel."""
    if call.is_constant(1) and call.x.dtype == FLOAT and np.abs(call.constant(1)).min() > 1e-30:
        return call.x * (1 / call.constant(1))
    return call.x / call.operands[1]


def _power(call: Call) -> View:
    """POW takes fifty times as long as a product."""
    x, exponent = call.x, call.constant(1) if call.is_constant(1) else np.zeros(2)
    if exponent.size == 1 and x.dtype == FLOAT and x.shape == call.shape:
        if code := {2: "SQUARE", 0.5: "SQRT", -0.5: "RSQRT"}.get(exponent.item()):
            return elementwise(code, x)
        if exponent.item() in (1, 3, 4):
            return functools.reduce(View.__mul__, [x] * int(exponent.item()))
    return elementwise("POW", x, call.operands[1].cast(x.dtype))


def _erf(call: Call) -> View:
    """Abramowitz and Stegun's formula 7.1.26, whose error is below 1.5e-7."""
    t = elementwise("DIV", 1, elementwise("ABS", call.x) * 0.3275911 + 1)
    series = t * 1.061405429
    for factor in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = (series + factor) * t
    tail = series * elementwise("EXP", call.x * call.x * -1)
    return elementwise("SUB", 1, tail) * elementwise("SIGN", call.x)


def _softplus(x: View) -> View:
    """max(x, 0) + log(1 + exp(−|x|)), which cannot overflow."""
    return elementwise("RELU", x) + elementwise("LOG", elementwise("EXP", elementwise("ABS", x) * -1) + 1)


def _elu(x: View, alpha: float) -> View:
    return elementwise("ELU", x) if alpha == 1 else elementwise("ELU", clipped(x, -math.inf, 0)) * alpha + _relu(x)


def _relu(x: View) -> View:
    return elementwise("RELU", x)


def _modulo(call: Call) -> View:
    if call.attribute("fmod"):
        raise NoLiteRtForm("its result has the sign of the dividend")
    return elementwise("FLOOR_MOD", *call.operands)


def _grid(call: Call) -> Grid:
    """uint8 codes lie 128 above the int8 codes of the same values."""
    scale, zero_point = call.constant(1), call.constant(2, np.uint8(0))
    if scale.size == 1 and zero_point.dtype == INT16 and zero_point.item() == 0:
        return Grid((scale.item(),), dtype=INT16)
    if scale.size > 1 or zero_point.dtype.itemsize > 1:
        raise NoLiteRtForm("its activations do not have 8 bits and one scale")
    return Grid((scale.item(),), zero_point.item() - 128 * (zero_point.dtype == np.uint8))


def _dequantize(call: Call) -> View:
    if call.x.tensor.grid != _grid(call):
        raise NoLiteRtForm("it reads codes that were not rounded to its own scale")
    return viewed(converted("DEQUANTIZE", call.x.laid(), FLOAT), call.x.order)


RULES: dict[str, Rule] = {
    **dict.fromkeys(_SAME, lambda call: elementwise(_SAME[call.node.op_type], *call.operands)),
    **dict.fromkeys(
        _COMPARISONS, lambda call: elementwise(_COMPARISONS[call.node.op_type], *call.operands, dtype=BOOL)
    ),
    **dict.fromkeys(
        _FOLDS, lambda call: functools.reduce(functools.partial(elementwise, _FOLDS[call.node.op_type]), call.operands)
    ),
    **dict.fromkeys(("Cast", "CastLike"), lambda call: call.x.cast(working_type(call.dtype))),
    "Div": _divide,
    "Pow": _power,
    "Mod": _modulo,
    "Reciprocal": lambda call: elementwise("DIV", 1, call.x),
    "IsNaN": lambda call: elementwise("NOT_EQUAL", call.x, call.x, dtype=BOOL),
    "Clip": _clip,
    "HardSigmoid": _hard_sigmoid,
    "LeakyRelu": lambda call: elementwise("LEAKY_RELU", call.x, alpha=call.attribute("alpha", 0.01)),
    "PRelu": _prelu,
    "Elu": lambda call: _elu(call.x, call.attribute("alpha", 1)),
    "Selu": lambda call: _elu(call.x, call.attribute("alpha", 1.6732632)) * call.attribute("gamma", 1.050701),
    "Gelu": lambda call: elementwise("GELU", call.x, approximate=call.attribute("approximate") == "tanh"),
    "Erf": _erf,
    "Softplus": lambda call: _softplus(call.x),
    "Mish": lambda call: call.x * elementwise("TANH", _softplus(call.x)),
    "QuantizeLinear": lambda call: viewed(converted("QUANTIZE", call.x.laid(), _grid(call)), call.x.order),
    "DequantizeLinear": _dequantize,
}
