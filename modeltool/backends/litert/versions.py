"""The version of each operator. An interpreter refuses one that is newer than its kernel, which would misread it.

The numbers are those that TensorFlow's converter gives, for the forms that this writer has.
"""

import math
from collections.abc import Callable, Iterable

from modeltool.backends.litert.operators import BOOL, FLOAT, INT8, INT16, INT32, Operator, Tensor

OLDEST_RUNTIME = "2.14.0"  # the oldest in which the files are tested
_NEWER = {("FULLY_CONNECTED", 12): "2.17.0"}

# Version 2 of each of these brought int8.
_INT8_IS_2 = {
    *("ADD", "SUB", "MUL", "MEAN", "MAXIMUM", "MINIMUM", "LOGISTIC", "MAX_POOL_2D", "AVERAGE_POOL_2D"),
    *("CONCATENATION", "GATHER", "PAD", "SLICE", "TRANSPOSE", "RESIZE_BILINEAR", "DEQUANTIZE"),
    *("SOFTMAX", "TANH", "BATCH_MATMUL", "TRANSPOSE_CONV", "RESIZE_NEAREST_NEIGHBOR", "RSQRT"),
    *("ABS", "RELU", "RELU6", "REDUCE_MAX", "REDUCE_MIN", "SUM", "ARG_MAX", "ARG_MIN", "TOPK_V2"),
    *("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"),
}
_WITH_INT16 = {  # the version of an operator that gives int16
    **dict.fromkeys(("QUANTIZE", "LEAKY_RELU"), 2),
    **dict.fromkeys(("LOGISTIC", "TANH", "SOFTMAX", "MEAN", "MAX_POOL_2D", "AVERAGE_POOL_2D"), 3),
    **dict.fromkeys(("CONCATENATION", "PAD", "BATCH_MATMUL", "RSQRT"), 3),
    **dict.fromkeys(("CONV_2D", "ADD", "MUL", "SLICE", "GATHER", "MAXIMUM", "MINIMUM"), 4),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), 4),
    **dict.fromkeys(("DEPTHWISE_CONV_2D", "SUB", "TRANSPOSE"), 5),
}


def _input(op: Operator, position: int = 0) -> Tensor:
    tensor = op.inputs[position]
    assert tensor is not None
    return tensor


def _rank(op: Operator) -> int:
    return len(_input(op).shape)


def _is_by_channel(tensor: Tensor) -> bool:
    return tensor.grid is not None and len(tensor.grid.scales) > 1


def _scales_rows(op: Operator) -> bool:
    return _input(op).dtype == FLOAT and _input(op, 1).dtype == INT8


def _broadcasts_five_axes(op: Operator) -> bool:
    first, second = _input(op).shape, _input(op, 1).shape
    return first != second and max(len(first), len(second)) > 4


def _magnifies(op: Operator) -> bool:
    scales = [tensor.grid.scale for tensor in op.inputs if tensor and tensor.grid]
    grid = op.outputs[0].grid
    return grid is not None and math.prod(scales) >= grid.scale


def _casts(op: Operator, name: str) -> bool:
    return name in (_input(op).dtype.name, op.outputs[0].dtype.name)


def _is_dilated(op: Operator) -> bool:
    return op.options.get("dilationHFactor", 1) > 1 or op.options.get("dilationWFactor", 1) > 1


# For each operator, its later versions and what calls for each.
_FEATURES: dict[str, dict[int, Callable[[Operator], bool]]] = {
    "CONV_2D": {
        3: lambda op: _input(op).dtype == INT8,
        6: lambda op: _input(op).shape[-1] != _input(op, 1).shape[-1],  # groups
    },
    "DEPTHWISE_CONV_2D": {2: _is_dilated, 3: lambda op: _input(op).dtype == INT8},
    "FULLY_CONNECTED": {
        5: lambda op: op.options["keepNumDims"],
        9: _scales_rows,
        12: lambda op: _scales_rows(op) and _is_by_channel(_input(op, 1)),
    },
    "TRANSPOSE_CONV": {3: lambda op: len(op.inputs) > 3},  # a bias
    "TRANSPOSE": {3: lambda op: _input(op).dtype == BOOL, 4: lambda op: _rank(op) > 4, 6: lambda op: _rank(op) > 5},
    "GATHER": {3: lambda op: _input(op).dtype == BOOL},
    "SLICE": {5: lambda op: _rank(op) > 4},
    "PAD": {4: lambda op: _rank(op) > 4},
    "RESIZE_BILINEAR": {3: lambda op: op.options["halfPixelCenters"]},
    "DEQUANTIZE": {5: lambda op: _is_by_channel(_input(op))},
    "MUL": {3: _magnifies},
    "SUB": {3: _broadcasts_five_axes},
    "DIV": {2: _broadcasts_five_axes},
    "MAXIMUM": {3: _broadcasts_five_axes},
    "MINIMUM": {3: _broadcasts_five_axes},
    "ABS": {5: lambda op: _input(op).dtype == INT32},
    "SIGN": {2: lambda op: _input(op).dtype == INT32},
    "ARG_MAX": {3: lambda op: _input(op).dtype == BOOL},
    "ARG_MIN": {3: lambda op: _input(op).dtype == BOOL},
    "CAST": {2: lambda op: _casts(op, "uint32"), 3: lambda op: _casts(op, "int8"), 4: lambda op: _casts(op, "uint16")},
}


def version_of(op: Operator) -> int:
    least = 2 if op.code in _INT8_IS_2 and _input(op).dtype == INT8 else 1
    if op.outputs[0].dtype == INT16:
        least = _WITH_INT16.get(op.code, 1)
    return max([least, *(version for version, is_used in _FEATURES.get(op.code, {}).items() if is_used(op))])


def oldest_runtime(kinds: Iterable[tuple[str, int]]) -> str:
    """The first release of LiteRT, or of TensorFlow Lite, that runs these operators in these versions."""
    releases = [OLDEST_RUNTIME, *(_NEWER[kind] for kind in kinds if kind in _NEWER)]
    return max(releases, key=lambda release: [int(part) for part in release.split(".")])
