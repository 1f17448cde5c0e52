"""Moving every operator onto integers, for an NPU or a microcontroller. One that has no such kernel is refused.

Each operator stands between a DEQUANTIZE and a QUANTIZE here. The forms are those that TensorFlow Lite Micro and Arm's
compiler take: at 16 bits, zero points are 0 and biases have 64 bits.
"""

import math
from collections.abc import Mapping

import numpy as np

from modeltool.backends.litert.fusion import MOVES, Readers, bounds_of, codes_of, next_grid, readers_of, rounded
from modeltool.backends.litert.operators import (
    FLOAT,
    INT8,
    INT16,
    INT32,
    Grid,
    Operator,
    Tensor,
    constant,
    converted,
    emit,
    operators_for,
)
from modeltool.backends.litert.rules.moves import taken, zero_padded
from modeltool.backends.litert.rules.resize import bilinear_matrix
from modeltool.backends.litert.rules.windows import VALID
from modeltool.backends.litert.views import View, reshaped_tensor, viewed

# Of ONNX's operators, those that `only_integers` takes in their usual uses.
OPERATORS = (
    *("Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "Sub", "Mul", "Concat", "Relu", "Clip", "LeakyRelu"),
    *("Sigmoid", "Tanh", "Softmax", "MaxPool", "AveragePool", "GlobalAveragePool", "ReduceMean", "Resize", "Pad"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Gather", "Tile", "Expand"),
    *("DepthToSpace", "SpaceToDepth", "Identity", "Elu", "Pow"),
)
_UNIT_RANGE = {INT8: Grid((1 / 256,), -128), INT16: Grid((2**-15,), dtype=INT16)}
_FIXED_GRIDS = {
    "LOGISTIC": _UNIT_RANGE,
    "SOFTMAX": _UNIT_RANGE,
    "TANH": {INT8: Grid((1 / 128,)), INT16: _UNIT_RANGE[INT16]},
}
_KEEP_GRID = (*MOVES, "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "AVERAGE_POOL_2D")
_RESCALE = ("ADD", "SUB", "MUL", "MEAN", "LEAKY_RELU", "BATCH_MATMUL", "ELU", "RSQRT")
_MOST_DEPTHWISE_STRIDE = 3  # on an Ethos-U
_LONGEST_MEAN = 4095  # along one axis, on an Ethos-U
_LARGEST_MATRIX = 2**18  # of zeros and ones, in place of a GATHER


class NoIntegerKernel(Exception):
    def __init__(self, op: Operator) -> None:
        self.code, self.layer = op.code, op.outputs[0].name or op.source.name


def only_integers(
    inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The inputs and the outputs of the same graph without any float. Biases and rectifiers must be fused already."""
    operators = operators_for(outputs.values())
    readers, new, entries = readers_of(operators, outputs), dict[Tensor | None, Tensor](), dict(inputs)
    for name, tensor in inputs.items():
        if grid := next_grid(tensor, readers):
            entries[name] = Tensor(tensor.shape, grid.dtype, grid)
            new[tensor] = converted("DEQUANTIZE", entries[name], FLOAT)
    for op in operators:
        op.inputs = [new.get(tensor, tensor) for tensor in op.inputs]
        output = op.outputs[0]
        codes = _codes_for(op, readers)
        codes.name = codes.name or output.name
        new[output] = converted("DEQUANTIZE", codes, FLOAT) if output.dtype == FLOAT else codes
    ends = {name: new.get(tensor, tensor) for name, tensor in outputs.items()}
    return entries, {name: codes_of(tensor) or tensor for name, tensor in ends.items()}


def _codes_for(op: Operator, readers: Readers) -> Tensor:
    """The integers of the operator's output."""
    output, codes = op.outputs[0], codes_of(op.source)
    if op.code == "DEQUANTIZE":
        return op.source
    if codes is None or codes.grid is None:
        raise NoIntegerKernel(op)
    if op.code == "QUANTIZE" and output.grid:
        return rounded(op.source, output.grid)
    grid = next_grid(output, readers)
    if bounds := bounds_of(op):
        return _clipped(codes, *bounds)
    if op.code == "AVERAGE_POOL_2D" and max(op.options["strideH"], op.options["strideW"]) <= _MOST_DEPTHWISE_STRIDE:
        return _pool_as_depthwise(op, codes, grid or codes.grid)
    if op.code == "RESIZE_BILINEAR" and not _is_plain_doubling(op, codes):
        return _resized_by_matrices(op, codes)
    if op.code == "GATHER" and (picked := _gathered_by_matrix(op, codes)):
        return picked
    if op.code in _KEEP_GRID:
        return emit(op.code, [codes, *op.inputs[1:]], output.shape, codes.grid, **op.options)
    if op.code in _FIXED_GRIDS:
        return emit(op.code, [codes], output.shape, _FIXED_GRIDS[op.code][codes.dtype], **op.options)
    if op.code == "CONCATENATION":
        grid = grid or codes.grid
        return emit(op.code, [rounded(part, grid) for part in op.inputs if part], output.shape, grid, **op.options)
    if grid is None:  # it is a step inside one ONNX node, whose range calibration has not seen
        raise NoIntegerKernel(op)
    if op.code == "ADD" and (joined := _padded_sum_as_convolution(op, codes, grid)):
        return joined
    if op.code == "MEAN" and (mean := _mean_over_height_and_width(op, codes, grid)):
        return mean
    if op.code in _RESCALE:
        operands = [_operand(op, tensor, codes.dtype) for tensor in op.inputs if tensor]
        options = op.options | {"potScaleInt16": False} if op.code in ("ADD", "SUB") else op.options
        return emit(op.code, operands, output.shape, grid, **options)
    if op.code == "DEPTHWISE_CONV_2D" and max(op.options["strideH"], op.options["strideW"]) > _MOST_DEPTHWISE_STRIDE:
        return _with_long_strides(op, codes, grid)
    if op.code in ("CONV_2D", "DEPTHWISE_CONV_2D"):
        return emit(op.code, [codes, *_weights_and_bias(op, codes)], output.shape, grid, **op.options)
    if op.code == "TRANSPOSE_CONV":
        weights, bias = _weights_and_bias(op, codes)
        return emit(op.code, [op.inputs[0], weights, codes, bias], output.shape, grid, **op.options)
    if op.code == "FULLY_CONNECTED":
        return _dense(codes, *_weights_and_bias(op, codes), grid, op.options["fusedActivationFunction"])
    raise NoIntegerKernel(op)


def _operand(op: Operator, tensor: Tensor, dtype: np.dtype) -> Tensor:
    if tensor.dtype == INT32:
        return tensor
    if tensor.data is not None:
        step = np.float32(np.abs(tensor.data).max() / np.iinfo(dtype).max or 1)
        return rounded(tensor, Grid((float(step),), dtype=dtype))
    if (codes := codes_of(tensor)) is None:
        raise NoIntegerKernel(op)
    return codes


def _clipped(codes: Tensor, low: float, high: float) -> Tensor:
    """With no operator for a bound that the grid keeps by itself."""
    grid = codes.grid
    assert grid is not None
    half_a_step = grid.scale / 2
    if low > grid.ends[0] + half_a_step:
        codes = emit("MAXIMUM", [codes, rounded(constant([low], FLOAT), grid)], codes.shape)
    if high < grid.ends[1] - half_a_step:
        codes = emit("MINIMUM", [codes, rounded(constant([high], FLOAT), grid)], codes.shape)
    return codes


def _bias(values: np.ndarray, codes: Tensor, weights: Tensor) -> Tensor:
    assert codes.grid and weights.grid
    steps = np.float32(codes.grid.scale) * np.array(weights.grid.scales, FLOAT)
    dtype = INT32 if codes.dtype == INT8 else np.dtype(np.int64)
    return constant((values.astype(np.float64) / steps).round(), dtype, Grid(tuple(steps.tolist())))


def _rounded_weights(weights: np.ndarray, axis: int) -> Tensor:
    others = tuple(at for at in range(weights.ndim) if at != axis)
    steps = (np.abs(weights).max(others, keepdims=True) / 127).clip(min=1e-12)
    return constant((weights / steps).round(), INT8, Grid(tuple(steps.ravel().tolist()), 0, axis))


def _weights_and_bias(op: Operator, codes: Tensor) -> tuple[Tensor, Tensor]:
    weights, bias = op.inputs[1], op.inputs[-1]
    if weights is None or weights.data is None:
        raise NoIntegerKernel(op)
    if weights.grid is None:  # those that a rule made, such as the matrix of a Resize
        weights = _rounded_weights(weights.data, 3 if op.code == "DEPTHWISE_CONV_2D" else 0)
    return weights, _bias(np.zeros(1) if bias is None or bias.data is None else bias.data, codes, weights)


def _pool_as_depthwise(op: Operator, codes: Tensor, grid: Grid) -> Tensor:
    """The pool's own kernel keeps its input's grid, which is coarse for means."""
    options, shape = dict(op.options, depthMultiplier=1), op.outputs[0].shape
    window = options.pop("filterHeight"), options.pop("filterWidth")
    steps = (1 / (127 * math.prod(window)),) * shape[3]
    weights = constant(np.full((1, *window, shape[3]), 127), INT8, Grid(steps, 0, 3))
    return emit("DEPTHWISE_CONV_2D", [codes, weights, _bias(np.zeros(1), codes, weights)], shape, grid, **options)


def _padded_sum_as_convolution(op: Operator, codes: Tensor, grid: Grid) -> Tensor | None:
    """More channels and then a number for each, in one pass. By Vela's estimate, the two take fifty times as long."""
    pad, numbers = codes.producer, next((part.data for part in op.inputs if part and part.data is not None), None)
    if pad is None or pad.code != "PAD" or numbers is None or len(codes.shape) != 4:
        return None
    source, widths, rows = pad.source, pad.inputs[1], numbers.reshape(-1, *numbers.shape[-1:])
    assert widths is not None and widths.data is not None
    if widths.data[:3].any() or (rows != rows[0]).any() or op.outputs[0].shape != codes.shape:
        return None
    copies = np.eye(codes.shape[3], source.shape[3], -widths.data[3, 0])[:, None, None]
    weights = constant(127 * copies, INT8, Grid((1 / 127,) * len(copies)))
    options = {"padding": VALID, "strideH": 1, "strideW": 1}
    options["fusedActivationFunction"] = op.options["fusedActivationFunction"]
    return emit("CONV_2D", [source, weights, _bias(rows[0], source, weights)], codes.shape, grid, **options)


def _dense(codes: Tensor, weights: Tensor, bias: Tensor, grid: Grid | None, rectifier: int = 0) -> Tensor:
    """As a convolution. Older kernels of a dense layer take the first channel's scale for all, with no error."""
    assert weights.data is not None
    rows, taps = math.prod(codes.shape[:-1]), constant(weights.data[:, None, None], grid=weights.grid)
    options = {"padding": VALID, "strideH": 1, "strideW": 1, "fusedActivationFunction": rectifier}
    pixels, outputs = reshaped_tensor(codes, (1, 1, rows, codes.shape[-1])), weights.shape[0]
    product = emit("CONV_2D", [pixels, taps, bias], (1, 1, rows, outputs), grid, **options)
    return reshaped_tensor(product, (*codes.shape[:-1], outputs))


def _times_matrix(x: View, matrix: np.ndarray, axis: int) -> View:
    """Along one axis. Each row holds shares that sum to 1, so the result stays on its grid."""
    rows, weights = x.laid(order := x.ending_in(axis)), _rounded_weights(matrix, 0)
    return viewed(_dense(rows, weights, _bias(np.zeros(1), rows, weights), rows.grid), order)


def _is_plain_doubling(op: Operator, codes: Tensor) -> bool:
    """The one bilinear Resize that both an Ethos-U and TensorFlow Lite Micro take in every mode but `alignCorners`."""
    doubles = op.outputs[0].shape[1:3] == (2 * codes.shape[1], 2 * codes.shape[2])
    return doubles and codes.dtype == INT8 and not op.options["alignCorners"]


def _resized_by_matrices(op: Operator, codes: Tensor) -> Tensor:
    x = viewed(codes)
    for axis in (1, 2):
        x = _times_matrix(x, bilinear_matrix(op.outputs[0].shape[axis], codes.shape[axis], **op.options), axis)
    return x.laid(range(4))


def _gathered_by_matrix(op: Operator, codes: Tensor) -> Tensor | None:
    """An Ethos-U55 or U65 has no GATHER, and TensorFlow Lite Micro none for 16 bits."""
    indices, axis = op.inputs[1], op.options["axis"]
    if indices is None or indices.data is None or indices.data.size * codes.shape[axis] > _LARGEST_MATRIX:
        return None
    picks = indices.data[:, None] == np.arange(codes.shape[axis])
    return _times_matrix(viewed(codes), picks.astype(FLOAT), axis).laid(range(len(codes.shape)))


def _mean_over_height_and_width(op: Operator, codes: Tensor, grid: Grid) -> Tensor | None:
    """Any mean as the kind that an Ethos-U takes. None if it takes this one as it is."""
    assert op.inputs[1] is not None and op.inputs[1].data is not None
    axes, rank = op.inputs[1].data.tolist(), len(codes.shape)
    *batch, height, width, depth = (1, 1, 1, *codes.shape)
    is_across_a_volume = rank - 1 in axes and min(height, width, depth) > 1
    if math.prod(batch) == 1 and not is_across_a_volume and max(codes.shape[axis] for axis in axes) <= _LONGEST_MEAN:
        return None
    count = math.prod(codes.shape[axis] for axis in axes)
    rows = max(size for size in range(1, math.isqrt(count) + 1) if count % size == 0)
    turned = viewed(codes).laid([*axes, *(axis for axis in range(rank) if axis not in axes)])
    kept = math.prod(codes.shape) // count
    inputs = [reshaped_tensor(turned, (1, rows, count // rows, kept)), constant([1, 2], INT32)]
    return reshaped_tensor(emit("MEAN", inputs, (1, 1, 1, kept), grid, keepDims=True), op.outputs[0].shape)


def _with_long_strides(op: Operator, codes: Tensor, grid: Grid) -> Tensor:
    """A depthwise convolution at every place, and then the places that its strides keep."""
    weights, bias = _weights_and_bias(op, codes)
    wanted, shape, widths = op.outputs[0].shape, list(op.outputs[0].shape), np.zeros((4, 2), int)
    strides = {1: op.options["strideH"], 2: op.options["strideW"]}
    for axis, dilation in ((1, op.options["dilationHFactor"]), (2, op.options["dilationWFactor"])):
        reach = (weights.shape[axis] - 1) * dilation + 1
        missing = (wanted[axis] - 1) * strides[axis] + reach - codes.shape[axis]
        before = max(0, missing) // 2  # as SAME pads
        widths[axis] = before, missing - before + strides[axis] - 1  # up to a whole number of strides
        shape[axis] = wanted[axis] * strides[axis]
    options = op.options | {"padding": VALID, "strideH": 1, "strideW": 1}
    x = viewed(emit(op.code, [zero_padded(codes, widths), weights, bias], shape, grid, **options))
    for axis, stride in strides.items():
        x = taken(x, axis, np.arange(0, shape[axis], stride))
    return x.laid(range(4))
