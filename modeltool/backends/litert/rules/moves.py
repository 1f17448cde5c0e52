"""Operators that pick or rearrange values. XNNPACK takes slices and concatenations, so most are spelled with those."""

from collections.abc import Sequence
from math import prod

import numpy as np

from modeltool.backends.litert.operators import INT32, Tensor, constant, emit
from modeltool.backends.litert.rules.call import Call, NoLiteRtForm, Rule
from modeltool.backends.litert.views import NHWC, View, constant_view, leading_order, viewed

_MOST_JOINED = 5  # XNNPACK takes no concatenation of more
_MOST_PIECES = 16  # with more, one GATHER outside XNNPACK is faster


def joined(views: Sequence[View], axis: int) -> View:
    views = [view for view in views if view.shape[axis]]
    if len(views) == 1:
        return views[0]
    if len(views) > _MOST_JOINED:
        return joined([joined(views[at : at + _MOST_JOINED], axis) for at in range(0, len(views), _MOST_JOINED)], axis)
    order = leading_order(views)
    tensors, (at, *_) = zip(*(view.around(axis, order) for view in views), strict=True)
    size = sum(view.shape[axis] for view in views)
    shape = [*tensors[0].shape[:at], size, *tensors[0].shape[at + 1 :]]
    return views[0].resized(axis, size, emit("CONCATENATION", tensors, shape, axis=at), order)


def sliced(x: View, axis: int, start: int, count: int) -> View:
    if count == x.shape[axis]:
        return x
    source, at = x.around(axis, x.order)
    begin, sizes = [0] * len(source.shape), list(source.shape)
    begin[at], sizes[at] = start, count
    return x.resized(
        axis, count, emit("SLICE", [source, constant(begin, INT32), constant(sizes, INT32)], sizes), x.order
    )


def taken(x: View, axis: int, indices: np.ndarray) -> View:
    """numpy's `take`, for a vector of indices from 0 on."""
    size, count = x.shape[axis], len(indices)
    if size < count <= size * _MOST_PIECES and np.array_equal(indices, np.arange(size).repeat(count // size)):
        copies = joined([x.unflattened(axis, (size, 1))] * (count // size), axis + 1)
        return copies.unflattened(axis, (count,), 2)
    if 1 < count < size and size % count == 0 and np.array_equal(indices, np.arange(indices[0], size, size // count)):
        phases = x.unflattened(axis, (count, size // count))
        return sliced(phases, axis + 1, indices[0], 1).unflattened(axis, (count,), 2)
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    if len(runs) <= _MOST_PIECES:
        return joined([sliced(x, axis, run[0], len(run)) for run in runs], axis)
    return gathered(x, axis, constant_view(indices))


def gathered(x: View, axis: int, indices: View) -> View:
    count = prod(indices.shape)
    shape = [count if at == axis else x.shape[at] for at in x.order]
    inputs = [x.laid(), indices.cast(INT32).reshaped([count]).laid()]
    return viewed(emit("GATHER", inputs, shape, axis=x.order.index(axis)), x.order).unflattened(axis, indices.shape)


def zero_padded(source: Tensor, widths: np.ndarray) -> Tensor:
    """`widths` has a row of two for each axis. XNNPACK fuses this into a convolution after it."""
    return emit("PAD", [source, constant(widths, INT32)], source.shape + widths.sum(1)) if widths.any() else source


def padded(x: View, before: Sequence[int], after: Sequence[int], mode: str = "constant", value: float = 0) -> View:
    if mode == "constant" and value == 0 and any((*before, *after)):
        source, widths = x.laid(), np.array([before, after]).T[list(x.order)]
        if x.rank > 1 and not widths[-1].any():  # the kernel starts anew for each row, so pixels join into lines
            widths[-2] *= source.shape[-1]
            source, widths = viewed(source).reshaped((*source.shape[:-2], prod(source.shape[-2:]))).laid(), widths[:-1]
        return View(zero_padded(source, widths), tuple((np.add(before, after) + x.shape).tolist()), x.order)
    for axis, ends in enumerate(zip(before, after, strict=True)):
        if any(ends) and mode == "constant":
            fill = [np.full((*x.shape[:axis], width, *x.shape[axis + 1 :]), value, x.dtype) for width in ends]
            x = joined([constant_view(fill[0]), x, constant_view(fill[1])], axis)
        elif any(ends):
            x = taken(x, axis, np.pad(np.arange(x.shape[axis]), ends, mode))  # type: ignore[call-overload]
    return x


def _pad(call: Call) -> View:
    x, widths = call.x, np.zeros((2, call.x.rank), int)
    widths[:, call.constant(3, np.arange(x.rank))] = call.constant(1).reshape(2, -1)
    for axis, (before, after) in enumerate(widths.clip(max=0).T):
        x = sliced(x, axis, -before, x.shape[axis] + before + after)
    value = np.asarray(call.constant(2, 0)).item()
    before, after = widths.clip(min=0).tolist()
    return padded(x, before, after, call.attribute("mode", "constant"), value)


def _slice(call: Call) -> View:
    x, starts, ends = call.x, call.constant(1), call.constant(2)
    axes, steps = call.constant(3, range(len(starts))), call.constant(4, [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        x = taken(x, axis % x.rank, np.arange(x.shape[axis])[max(start, -x.shape[axis]) : end : step])
    return x


def _split(call: Call) -> list[View]:
    sizes = [shape[call.axis()] for shape in call.shapes]
    return [sliced(call.x, call.axis(), sum(sizes[:at]), size) for at, size in enumerate(sizes)]


def _gather(call: Call) -> View:
    if not call.is_constant(1):
        return gathered(call.x, call.axis(), call.operands[1])
    indices = call.constant(1).ravel() % call.x.shape[call.axis()]
    return taken(call.x, call.axis(), indices).reshaped(call.shape)


def _flat(x: View) -> View:
    return x.reshaped([prod(x.shape)])


def _places(x: View) -> np.ndarray:
    return np.arange(prod(x.shape)).reshape(x.shape)


def _gather_elements(call: Call) -> View:
    x, axis = call.x, call.axis()
    firsts = _places(x)[tuple(slice(1 if at == axis else size) for at, size in enumerate(call.shape))]
    indices = constant_view(call.constant(1) % x.shape[axis]) if call.is_constant(1) else call.operands[1]
    return gathered(_flat(x), 0, indices * prod(x.shape[axis + 1 :]) + firsts)


def _addressed(call: Call) -> np.ndarray:
    """The flat places that the indices of a GatherND or a ScatterND stand for."""
    if call.attribute("batch_dims") or call.attribute("reduction", "none") != "none":
        raise NoLiteRtForm("it has batch axes or a reduction")
    return _places(call.x)[tuple(np.moveaxis(call.constant(1), -1, 0))].ravel()


def _scatter_nd(call: Call) -> View:
    sources, targets = _places(call.x).ravel(), _addressed(call)
    sources[targets] = len(sources) + np.arange(len(targets))
    return taken(joined([_flat(call.x), _flat(call.operands[2])], 0), 0, sources).reshaped(call.shape)


def _repeat(call: Call) -> View:
    """Expand and Tile."""
    call.constant(1)
    x = call.x.reshaped((1,) * (len(call.shape) - call.x.rank) + call.x.shape)
    for axis, size in enumerate(call.shape):
        x = taken(x, axis, np.arange(size) % x.shape[axis])
    return x


def _reshape(call: Call) -> View:
    call.constant(1)
    return call.x.reshaped(call.shape)


def _depth_to_space(call: Call) -> View:
    block, channels = call.attribute("blocksize"), call.shape[1]
    x = call.x
    if call.attribute("mode", "DCR") == "CRD":  # a move of its own, since the two together would take five axes
        x = x.unflattened(1, (channels, block * block)).transposed((0, 2, 1, 3, 4)).reshaped(x.shape)
        x = viewed(x.laid(NHWC), NHWC)
    return x.unflattened(1, (block, block, channels)).transposed((0, 3, 4, 1, 5, 2)).reshaped(call.shape)


def _space_to_depth(call: Call) -> View:
    block, (height, width) = call.attribute("blocksize"), call.shape[2:]
    return call.x.unflattened(2, (height, block, width, block), 2).transposed((0, 3, 5, 1, 2, 4)).reshaped(call.shape)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), _reshape),
    **dict.fromkeys(("Expand", "Tile"), _repeat),
    **dict.fromkeys(("Identity", "Dropout"), lambda call: call.x),
    "Transpose": lambda call: call.x.transposed(call.attribute("perm", range(call.x.rank)[::-1])),
    "Concat": lambda call: joined(call.operands, call.axis()),
    "Split": _split,
    "Slice": _slice,
    "Pad": _pad,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": lambda call: taken(_flat(call.x), 0, _addressed(call)).reshaped(call.shape),
    "ScatterND": _scatter_nd,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
}
