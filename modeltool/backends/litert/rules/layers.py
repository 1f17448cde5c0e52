"""Convolutions and matrix products. Integer weights are written as they are, and never rounded again."""

from collections.abc import Callable
from math import prod

import numpy as np

from modeltool.backends.litert.operators import FLOAT, INT32, Grid, Tensor, constant, emit
from modeltool.backends.litert.rules.call import Call, NoLiteRtForm, Rule
from modeltool.backends.litert.rules.moves import sliced
from modeltool.backends.litert.rules.reductions import reduced
from modeltool.backends.litert.rules.windows import SAME, VALID, window_of
from modeltool.backends.litert.views import NHWC, View, leading_order, viewed
from modeltool.load.onnxfile import graph


def _weights(call: Call, axis: int, arrange: Callable[[np.ndarray], np.ndarray], new_axis: int = 0) -> Tensor:
    """The layer's weights in LiteRT's layout, in which `arrange` moves the outputs from `axis` to `new_axis`.

    Integers behind a DequantizeLinear are for an integer kernel. Behind a Cast and a Mul they only save space, and
    XNNPACK turns them to float when it loads the file.
    """
    floats, maker = call.constant(1), call.node.inputs[1].producer()  # type: ignore[union-attr]
    source = maker.inputs[0] if maker and graph.is_op(maker, "DequantizeLinear", "Mul") else None
    cast = source.producer() if source else None
    codes = graph.constant(cast.inputs[0] if cast and graph.is_op(cast, "Cast") else source)
    scales = graph.constant(maker.inputs[1]) if maker and source else None
    if codes is not None and scales is not None and codes.dtype == np.int8 and scales.size in (1, floats.shape[axis]):
        by_output = scales.reshape([-1 if at == axis else 1 for at in range(floats.ndim)])
        if codes.shape == floats.shape and codes.min() > -128 and np.array_equal(codes * by_output, floats):
            codes = arrange(codes)
            tensor = constant(codes, grid=Grid(tuple(np.resize(scales, codes.shape[new_axis]).tolist()), 0, new_axis))
            return (
                tensor if graph.is_op(maker, "DequantizeLinear") else emit("DEQUANTIZE", [tensor], codes.shape, FLOAT)
            )
    return constant(arrange(floats), FLOAT)


def _bias(call: Call) -> Tensor:
    return constant(call.constant(2, np.zeros(call.shape[1])), FLOAT)


def _conv(call: Call) -> View:
    outputs, width, *kernel = call.constant(1).shape
    window, depth = window_of(call, kernel), prod(kernel[:-2])
    if depth > 1 and width < call.x.shape[1]:
        raise NoLiteRtForm("it has groups and slides over 3 axes")
    window = window.over_frames() if len(kernel) == 3 else window
    (batch, channels), planar = window.x.shape[:2], (outputs, depth * width, *window.kernel)
    is_depthwise = depth * width == 1 and channels > 1
    layout = (1, 2, 3, 0) if is_depthwise else NHWC

    def arrange(array: np.ndarray) -> np.ndarray:
        return array.reshape(outputs, width, depth, -1).swapaxes(1, 2).reshape(planar).transpose(layout)

    weights = _weights(call, 0, arrange, layout.index(0))
    # A pointwise convolution does not mind whether height comes before width.
    is_pointwise = window.is_same and window.kernel.prod() == window.strides.prod() == 1
    order = (0, *(axis for axis in window.x.order if axis > 1), 1) if is_pointwise else NHWC
    source = window.x.laid(order) if window.is_same else window.padded()
    options = window.options(SAME if window.is_same else VALID) | {"fusedActivationFunction": 0}
    options |= {"dilationHFactor": window.dilations[0], "dilationWFactor": window.dilations[1]}
    options |= {"depthMultiplier": outputs // channels} if is_depthwise else {}
    shape = [(batch, outputs, *window.size)[axis] for axis in order]
    code = "DEPTHWISE_CONV_2D" if is_depthwise else "CONV_2D"
    result = viewed(emit(code, [source, weights, _bias(call)], shape, **options), order)
    by_frame = result.unflattened(0, (call.shape[0], batch // call.shape[0]))
    return (
        by_frame.transposed((0, 2, 1, 3, 4)).reshaped(call.shape) if len(kernel) == 3 else result.reshaped(call.shape)
    )


def _conv_transpose(call: Call) -> View:
    """LiteRT's has no groups, no dilation and no padding of its own choice: zeros fill the weights, and slices crop."""
    inputs, width, *kernel = call.constant(1).shape
    window, groups = window_of(call, kernel, is_transposed=True), call.attribute("group", 1)

    def arrange(array: np.ndarray) -> np.ndarray:
        dense, each = np.zeros((groups, width, *window.reach, groups, inputs // groups), array.dtype), np.arange(groups)
        blocks = array.reshape(groups, -1, width, *window.kernel).transpose(0, 2, 3, 4, 1)
        dense[each, :, :: window.dilations[0], :: window.dilations[1], each] = blocks
        return dense.reshape(groups * width, *window.reach, inputs)

    size = np.maximum((np.array(window.x.shape[2:]) - 1) * window.strides + window.reach, window.before + window.size)
    shape = (call.shape[0], *size, call.shape[1])
    operands = [constant(shape, INT32), _weights(call, 1, arrange), window.x.laid(NHWC), _bias(call)]
    result = viewed(emit("TRANSPOSE_CONV", operands, shape, FLOAT, **window.options(VALID)), NHWC)
    for axis in (0, 1):
        result = sliced(result, 2 + axis, window.before[axis], window.size[axis])
    return result.reshaped(call.shape)


def _batch_norm(call: Call) -> View:
    """On feature maps a depthwise convolution of one tap, which is one pass and has an integer kernel."""
    weight, bias, mean, variance = (call.constant(position).astype(np.float64) for position in range(1, 5))
    x, scale = call.x, weight / np.sqrt(variance + call.attribute("epsilon", 1e-5))
    if x.rank != 4 or x.order[-1] != 1:
        by_channel = (-1, *[1] * (x.rank - 2))
        return x * scale.reshape(by_channel) + (bias - mean * scale).reshape(by_channel)
    inputs = [x.laid(), constant(scale.reshape(1, 1, 1, -1), FLOAT), constant(bias - mean * scale, FLOAT)]
    options = {"padding": VALID, "strideH": 1, "strideW": 1, "depthMultiplier": 1, "fusedActivationFunction": 0}
    return viewed(emit("DEPTHWISE_CONV_2D", inputs, inputs[0].shape, **options), x.order)


def dense(x: View, weights: Tensor | np.ndarray, axis: int = -1, bias: Tensor | None = None) -> View:
    """The product along one axis with weights of outputs × inputs."""
    weights = weights if isinstance(weights, Tensor) else constant(weights, FLOAT)
    rows = x.laid(order := x.ending_in(axis))
    options = {"keepNumDims": True, "asymmetricQuantizeInputs": weights.grid is not None, "fusedActivationFunction": 0}
    return viewed(
        emit("FULLY_CONNECTED", [rows, weights, bias], (*rows.shape[:-1], weights.shape[0]), **options), order
    )


def _product(left: View, right: View) -> View:
    """Of matrices along the last two axes. The kernel takes either one transposed."""
    rank = max(left.rank, right.rank)
    left, right = (view.reshaped((1,) * (rank - view.rank) + view.shape) for view in (left, right))
    outer, inner = [axis for axis in leading_order([left, right]) if axis < rank - 2], [rank - 2, rank - 1]
    turned = [view.order.index(rank - 1) < view.order.index(rank - 2) for view in (left, right)]
    if left.shape[:-2] != right.shape[:-2]:
        turned[0] = False  # old interpreters misread a transposed first operand beside one that is broadcast
    inputs = [view.laid(outer + inner[:: -1 if flag else 1]) for view, flag in zip((left, right), turned, strict=True)]
    shape = (*np.broadcast_shapes(*(tensor.shape[:-2] for tensor in inputs)), left.shape[-2], right.shape[-1])
    return viewed(emit("BATCH_MATMUL", inputs, shape, adjX=turned[0], adjY=turned[1]), outer + inner)


def _matmul(call: Call) -> View:
    left, right = call.operands
    left = left.reshaped((1, *left.shape)) if left.rank == 1 else left
    if call.is_constant(1) and right.rank == 2:
        return dense(left, _weights(call, 1, np.transpose)).reshaped(call.shape)
    return _product(left, right.reshaped((*right.shape, 1)) if right.rank == 1 else right).reshaped(call.shape)


def _gemm(call: Call) -> View:
    left, right = call.x.transposed((1, 0)) if call.attribute("transA") else call.x, call.operands[1]
    alpha, beta, bias = call.attribute("alpha", 1), call.attribute("beta", 1), call.view(2)
    if call.is_constant(1):
        weights = _weights(call, 0, np.asarray) if call.attribute("transB") else _weights(call, 1, np.transpose)
        if alpha == beta == 1 and bias is not None and call.is_constant(2) and bias.shape == call.shape[1:]:
            return dense(left, weights, bias=_bias(call))
        result = dense(left, weights)
    else:
        result = _product(left, right.transposed((1, 0)) if call.attribute("transB") else right)
    result = result if alpha == 1 else result * alpha
    return result if bias is None else result + (bias if beta == 1 else bias * beta)


def _einsum(call: Call) -> View:
    """Of two tensors, as a product of batches × rows × shared and batches × shared × columns."""
    given, _, wanted = call.attribute("equation").replace(" ", "").partition("->")
    terms = given.split(",")
    if len(terms) != 2 or not wanted or "." in given or any(len(set(term)) < len(term) for term in terms):
        raise NoLiteRtForm("its equation is not a plain product of two tensors")
    pairs = list(zip(terms, call.operands, strict=True))
    sizes = {letter: size for term, view in pairs for letter, size in zip(term, view.shape, strict=True)}
    shared = [letter for letter in terms[0] if letter in terms[1] and letter not in wanted]
    batch = [letter for letter in wanted if letter in terms[0] and letter in terms[1]]
    rows, columns = ([letter for letter in wanted if letter in term and letter not in batch] for term in terms)
    matrices = []
    for (term, view), groups in zip(pairs, ((batch, rows, shared), (batch, shared, columns)), strict=True):
        kept = [term.index(letter) for group in groups for letter in group]
        summed = [axis for axis in range(view.rank) if axis not in kept]
        view = (reduced("SUM", view, summed) if summed else view).transposed(kept + summed)
        matrices.append(view.reshaped([prod(sizes[letter] for letter in group) for group in groups]))
    letters = batch + rows + columns
    return _product(*matrices).reshaped([sizes[letter] for letter in letters]).transposed([*map(letters.index, wanted)])


def _stft(call: Call) -> View:
    """A convolution with the windowed cosines and sines."""
    step, taper, (batch, frames, bins, _) = call.constant(1).item(), call.constant(2), call.shape
    if call.x.shape[2:] == (2,):
        raise NoLiteRtForm("its signal is complex")
    taper = np.ones(call.constant(3).item()) if taper is None else taper
    angles = 2 * np.pi * np.outer(np.arange(bins), np.arange(len(taper))) / len(taper)
    waves = (np.stack([np.cos(angles), -np.sin(angles)], 1) * taper).reshape(2 * bins, 1, -1, 1)
    signal = call.x.reshaped((batch, 1, call.x.shape[1], 1)).laid(range(4))
    inputs = [signal, constant(waves, FLOAT), constant(np.zeros(2 * bins), FLOAT)]
    spectra = emit("CONV_2D", inputs, (batch, 1, frames, 2 * bins), padding=VALID, strideH=1, strideW=step)
    return viewed(spectra).reshaped(call.shape)


RULES: dict[str, Rule] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "BatchNormalization": _batch_norm,
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Einsum": _einsum,
    "STFT": _stft,
}
