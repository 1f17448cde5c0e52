"""GridSample, which reads a map between its pixels, and Col2Im, which adds patches up to a map."""

import functools
from itertools import product
from math import prod

import numpy as np

from modeltool.backends.litert.operators import INT32
from modeltool.backends.litert.rules.arithmetic import clipped
from modeltool.backends.litert.rules.call import Call, NoLiteRtForm, Rule
from modeltool.backends.litert.rules.layers import dense
from modeltool.backends.litert.rules.moves import gathered, sliced, taken
from modeltool.backends.litert.views import View, elementwise


def _taps(call: Call, axis: int) -> list[tuple[View, View]]:
    """The pixels that each point reads along one axis of the map, and their weights."""
    size, grid = call.x.shape[axis], call.operands[1]
    coordinate = sliced(grid, grid.rank - 1, call.x.rank - 1 - axis, 1)
    place = coordinate * ((size - call.attribute("align_corners", 0)) / 2) + (size - 1) / 2
    if call.attribute("padding_mode") == "border":
        place = clipped(place, 0, size - 1)
    if call.attribute("mode") == "nearest" or size == 1:
        place = elementwise("ROUND", place) if call.attribute("mode") == "nearest" else place
        pixels = [clipped(place, 0, size - 1)]
    else:
        pixels = [low := clipped(elementwise("FLOOR", place), 0, size - 2), low + 1]
    # The weight max(0, 1 − distance) fades out beyond the edge, as zero padding does.
    weights = [elementwise("RELU", elementwise("SUB", 1, elementwise("ABS", place - pixel))) for pixel in pixels]
    return [(pixel.cast(INT32), weight) for pixel, weight in zip(pixels, weights, strict=True)]


def _grid_sample(call: Call) -> View:
    if call.x.rank != 4 or "cubic" in call.attribute("mode", "") or call.attribute("padding_mode") == "reflection":
        raise NoLiteRtForm("it is cubic, reflects at the edge, or samples a volume")
    batch, channels, height, width = call.x.shape
    pixels = call.x.transposed((0, 2, 3, 1)).reshaped((batch * height * width, channels))
    starts, terms = np.arange(batch).reshape(-1, 1, 1, 1) * height, []
    for (row, row_weight), (column, column_weight) in product(_taps(call, 2), _taps(call, 3)):
        places = ((row + starts) * width + column).reshaped((batch, *call.shape[2:]))
        terms.append(gathered(pixels, 0, places) * (row_weight * column_weight))
    return functools.reduce(View.__add__, terms).transposed((0, 3, 1, 2))


def _col2im(call: Call) -> View:
    """Along each axis, it is a product with a matrix from the taps of all patches to the pixels."""
    sizes, block = call.constant(1), call.constant(2)
    rank, matrices = len(sizes), []
    strides, dilations = (call.attribute(name, [1] * rank) for name in ("strides", "dilations"))
    pads = np.reshape(call.attribute("pads", [0] * 2 * rank), (2, rank)).T
    for size, taps, stride, dilation, (before, after) in zip(sizes, block, strides, dilations, pads, strict=True):
        starts = np.arange(-before, size + after - (taps - 1) * dilation, stride)
        matrices.append(np.arange(size)[:, None, None] == starts[:, None] + np.arange(taps) * dilation)
    counts = [matrix.shape[1] for matrix in matrices]
    x = call.x.reshaped((*call.shape[:2], *block.tolist(), *counts))
    x = x.transposed((0, 1, *(axis for at in range(rank) for axis in (2 + rank + at, 2 + at))))
    x = x.reshaped((*call.shape[:2], *(prod(matrix.shape[1:]) for matrix in matrices)))
    for axis, matrix in enumerate((matrix.reshape(len(matrix), -1) for matrix in matrices), 2):
        is_move = (matrix.sum(1) == 1).all()
        x = taken(x, axis, matrix.argmax(1)) if is_move else dense(x, matrix.astype(np.float32), axis)
    return x


RULES: dict[str, Rule] = {"GridSample": _grid_sample, "Col2Im": _col2im}
