"""Fusing what the rules wrote: biases and rectifiers into the operator before them, and Q/DQ into integer kernels.

An operator moves onto integers only where that computes the same: all that it reads was rounded, and its result is
rounded next. Any other stays in float. XNNPACK makes one lookup table of a chain of those between a DEQUANTIZE and a
QUANTIZE, so hard-swish, SiLU and GELU each take a single pass over the bytes.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from modeltool.backends.litert.operators import (
    FLOAT,
    INT8,
    INT32,
    Grid,
    Operator,
    Tensor,
    constant,
    converted,
    emit,
    operators_for,
)

SIGMOID_GRID = Grid((1 / 256,), -128)  # the only one that the integer LOGISTIC takes
_RECTIFIERS = {"RELU": (1, 0, math.inf), "RELU_N1_TO_1": (2, -1, 1), "RELU6": (3, 0, 6)}  # the fused code, and bounds
MOVES = ("RESHAPE", "TRANSPOSE", "SLICE", "GATHER", "PAD", "MAX_POOL_2D")
_LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
# What the scales of an operator's inputs may be in XNNPACK, as powers of two of its output's.
_RATIOS = {"ADD": (-10, 8), "SUB": (-10, 8), "MUL": (-16, 8), "MEAN": (-8, 8), "LEAKY_RELU": (-7, 7)}
_LARGEST_BIAS = 2**30
_FEW_ROWS = 16  # with more, as in a transformer, another pass over a dense layer's output would show in the time
_LEAST_FACTOR = 1e-12  # a bias is divided by its channel's factor, and must stay finite

Readers = Mapping[Tensor, Sequence[Operator | None]]  # None stands for the caller


def fuse_biases_and_rectifiers(outputs: Mapping[str, Tensor]) -> None:
    operators = operators_for(outputs.values())
    readers = readers_of(operators, outputs)
    for op in operators:
        while op.outputs[0].producer is op and (after := _sole(readers, op.outputs[0])) and _absorb(op, after):
            op.outputs = after.outputs
            op.outputs[0].producer = op


def with_integer_kernels(outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The outputs of a graph with the same inputs, and with integer kernels wherever XNNPACK has them."""
    operators = operators_for(outputs.values())
    readers, new = readers_of(operators, outputs), dict[Tensor | None, Tensor]()
    for op in operators:
        op.inputs = [new.get(tensor, tensor) for tensor in op.inputs]
        grid = next_grid(op.outputs[0], readers)
        if result := _on_integers(op, grid) or _in_float(op, grid):
            new[op.outputs[0]], result.name = result, result.name or op.outputs[0].name
    return {name: new.get(tensor, tensor) for name, tensor in outputs.items()}


def readers_of(operators: Sequence[Operator], outputs: Mapping[str, Tensor]) -> Readers:
    readers: dict[Tensor, list[Operator | None]] = {tensor: [None] for tensor in outputs.values()}
    for op in operators:
        for tensor in dict.fromkeys(filter(None, op.inputs)):
            readers.setdefault(tensor, []).append(op)
    return readers


def _sole(readers: Readers, tensor: Tensor) -> Operator | None:
    return found[0] if len(found := readers.get(tensor, ())) == 1 else None


def _absorb(op: Operator, after: Operator) -> bool:
    if op.options.get("fusedActivationFunction") != 0:
        return False
    if after.code in _RECTIFIERS and after.source.dtype == FLOAT:
        op.options["fusedActivationFunction"] = _RECTIFIERS[after.code][0]
        return True
    bias, width = _number(after), op.outputs[0].shape[-1:]
    if op.code == "FULLY_CONNECTED" and after.code == "ADD" and op.inputs[2] is None and bias is not None:
        if (bias.size,) == bias.shape[-1:] == width:
            op.inputs[2] = constant(bias.ravel())
        return op.inputs[2] is not None
    return False


def _number(op: Operator) -> np.ndarray | None:
    return next((tensor.data for tensor in op.inputs if tensor and tensor.data is not None), None)


def bounds_of(op: Operator) -> tuple[float, float] | None:
    """Of an operator that only clips."""
    if op.code in ("MAXIMUM", "MINIMUM") and (number := _number(op)) is not None and number.size == 1:
        return (number.item(), math.inf) if op.code == "MAXIMUM" else (-math.inf, number.item())
    return _RECTIFIERS[op.code][1:] if op.code in _RECTIFIERS else None


def next_grid(tensor: Tensor, readers: Readers) -> Grid | None:
    """The grid that the tensor is rounded to, after nothing but operators that commute with rounding."""
    while (after := _sole(readers, tensor)) and (after.code in (*MOVES, "CONCATENATION") or bounds_of(after)):
        tensor = after.outputs[0]
    return after.outputs[0].grid if after and after.code == "QUANTIZE" else None


def codes_of(tensor: Tensor | None) -> Tensor | None:
    """The integers that a float tensor was restored from."""
    return tensor.producer.source if tensor and tensor.producer and tensor.producer.code == "DEQUANTIZE" else None


def rounded(tensor: Tensor, grid: Grid) -> Tensor:
    if tensor.data is not None:
        codes, limits = (tensor.data / np.float32(grid.scale)).round() + grid.zero_point, np.iinfo(grid.dtype)
        return constant(codes.clip(limits.min, limits.max), grid.dtype, grid)
    source = codes_of(tensor) or tensor
    return source if source.grid == grid else converted("QUANTIZE", source, grid)


def _on_integers(op: Operator, grid: Grid | None) -> Tensor | None:
    """A replacement for the operator's output. `grid` is the one that it is rounded to next."""
    output, codes = op.outputs[0], codes_of(op.source)
    if op.code == "QUANTIZE" and output.grid:
        return rounded(op.source, output.grid)
    if output.dtype != FLOAT:
        return None
    code, options = op.code, op.options
    inputs: Sequence[Tensor | None] | None = None
    if code == "CONCATENATION":
        grids = {source.grid if (source := codes_of(tensor)) else None for tensor in op.inputs}
        grid = grid or (next(iter(grids)) if len(grids) == 1 else None)
        inputs = [rounded(tensor, grid) for tensor in op.inputs if tensor] if grid and any(grids) else None
    elif codes is None or codes.grid is None:
        return None
    elif bounds := bounds_of(op):
        return op.source if bounds[0] <= codes.grid.ends[0] and codes.grid.ends[1] <= bounds[1] else None
    elif code in MOVES or (code == "RESIZE_BILINEAR" and grid == codes.grid):
        grid, inputs = codes.grid, [codes, *op.inputs[1:]]
    elif code == "LOGISTIC" and grid == SIGMOID_GRID:
        inputs = [codes]
    elif code in _RATIOS and grid:
        inputs = _operands(op, grid)
    elif code in _LAYERS and grid:
        inputs = _layer_inputs(codes, op.inputs[1], op.inputs[2], grid)
        options = options | {"asymmetricQuantizeInputs": False} if code == "FULLY_CONNECTED" else options
    elif code == "AVERAGE_POOL_2D" and grid:  # XNNPACK has no integer kernel for it
        window, options = (options["filterHeight"], options["filterWidth"]), dict(options, depthMultiplier=1)
        del options["filterHeight"], options["filterWidth"]
        weights = constant(np.full((1, *window, output.shape[3]), 1 / math.prod(window)), FLOAT)
        code, inputs = "DEPTHWISE_CONV_2D", _layer_inputs(codes, weights, None, grid)
    if inputs is None:
        return None
    result = emit(code, inputs, output.shape, grid, **options)
    result.name = output.name
    return converted("DEQUANTIZE", result, FLOAT)


def _in_float(op: Operator, grid: Grid | None) -> Tensor | None:
    """A replacement for the output of a layer that multiplies floats by int8 weights with a scale for each output.

    TensorFlow Lite Micro takes the first scale of a DEQUANTIZE for all channels, and interpreters before 2.17 lack a
    dense layer that rounds each row by itself for such weights. So the weights get one scale, and a MUL the others.
    """
    if op.code not in (*_LAYERS, "TRANSPOSE_CONV"):
        return None
    weights, bias = codes_of(op.inputs[1]) or op.inputs[1], op.inputs[-1]
    if weights is None or weights.grid is None or weights.data is None:
        return None
    is_calibrated = grid is not None and codes_of(op.source) is not None  # yet no integer kernel takes its scales
    scales_rows = op.code == "FULLY_CONNECTED" and weights is op.inputs[1] and not is_calibrated
    if scales_rows and math.prod(op.source.shape[:-1]) > _FEW_ROWS:
        return None
    scales, output = np.array(weights.grid.scales, np.float64), op.outputs[0]
    factors = np.maximum(scales / scales.max(), _LEAST_FACTOR)
    inputs, codes = list(op.inputs), constant(weights.data, grid=Grid((float(scales.max()),)))
    inputs[1] = codes if scales_rows else converted("DEQUANTIZE", codes, FLOAT)
    if bias is not None and bias.data is not None:
        inputs[-1] = constant(bias.data / factors, FLOAT)
    options = dict(op.options)
    rectifier = options.pop("fusedActivationFunction", 0)
    product = emit(op.code, inputs, output.shape, FLOAT, **options)
    return emit("MUL", [product, constant(factors, FLOAT)], output.shape, fusedActivationFunction=rectifier)


def _operands(op: Operator, grid: Grid) -> list[Tensor | None] | None:
    inputs: list[Tensor | None] = []
    for tensor in filter(None, op.inputs):
        if tensor.data is not None and tensor.dtype == FLOAT and tensor.data.size == 1:  # exactly one step
            inputs.append(constant(np.sign(tensor.data), INT8, Grid((abs(tensor.data.item()) or grid.scale,))))
        else:
            inputs.append(tensor if tensor.dtype == INT32 else codes_of(tensor))
    scales, (least, most) = [tensor.grid.scale for tensor in inputs if tensor and tensor.grid], _RATIOS[op.code]
    ratios = np.array([math.prod(scales)] if op.code == "MUL" else scales) / grid.scale
    has_slope = 2**-7 <= op.options.get("alpha", 1) <= 1
    return inputs if all(inputs) and has_slope and ((2.0**least < ratios) & (ratios < 2.0**most)).all() else None


def _layer_inputs(codes: Tensor, weights: Tensor | None, bias: Tensor | None, grid: Grid) -> list[Tensor | None] | None:
    assert codes.grid and weights
    if weights.data is None:
        return None
    step, sums = codes.grid.scale, np.zeros(1) if bias is None or bias.data is None else bias.data.astype(np.float64)
    if weights.grid is None:  # a depthwise layer with one weight a channel is exact, since each channel has its scale
        taps = weights.data.reshape(-1, weights.shape[-1])
        if len(weights.shape) != 4 or weights.shape[0] != 1 or (taps != taps[0]).any():
            return None
        units = np.maximum(np.abs(taps[0]) / 127, np.abs(sums) / (step * _LARGEST_BIAS))
        units = np.where(units > 1e-20, units, 1e-20).astype(FLOAT)
        weights = constant((weights.data / units).round(), INT8, Grid(tuple(units.tolist()), 0, 3))
    assert weights.grid
    scales = np.float32(step) * np.array(weights.grid.scales, FLOAT)
    if scales.max() >= 256 * grid.scale or scales.min() < np.finfo(FLOAT).tiny or np.abs(sums / scales).max() >= 2**31:
        return None
    return [codes, weights, constant((sums / scales).round(), INT32, Grid(tuple(scales.tolist())))]
