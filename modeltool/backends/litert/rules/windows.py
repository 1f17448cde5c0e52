"""Sliding windows: how they are padded, and pooling."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from modeltool.backends.litert.operators import Tensor, emit
from modeltool.backends.litert.rules.call import Call, NoLiteRtForm, Rule
from modeltool.backends.litert.rules.moves import joined, padded, taken, zero_padded
from modeltool.backends.litert.views import NHWC, View, viewed

SAME, VALID = 0, 1


@dataclass(frozen=True)
class Window:
    """A window over height and width. One over a single axis gets a height of 1."""

    x: View
    size: np.ndarray  # of the output
    kernel: np.ndarray
    strides: np.ndarray
    dilations: np.ndarray
    before: np.ndarray
    stated_after: np.ndarray

    @property
    def reach(self) -> np.ndarray:
        return (self.kernel - 1) * self.dilations + 1

    @property
    def after(self) -> np.ndarray:
        """The padding that the last window really reads."""
        return ((self.size - 1) * self.strides + self.reach - self.x.shape[2:] - self.before).clip(min=0)

    @property
    def is_same(self) -> bool:
        """Whether LiteRT's own padding does, which puts an odd pixel at the end."""
        has_size = (self.size == -(-np.array(self.x.shape[2:]) // self.strides)).all()
        return bool(has_size and np.isin(self.after - self.before, (0, 1)).all())

    def padded(self) -> Tensor:
        return zero_padded(self.x.laid(NHWC), np.array([[0, *self.before, 0], [0, *self.after, 0]]).T)

    def without_overhang(self) -> "Window":
        """A pool's only window, ended at the map's edge. Some networks pool globally with a huge one."""
        room = self.before + self.x.shape[2:]
        is_cut = (self.size == 1) & (self.kernel > room)
        return replace(self, kernel=np.where(is_cut, room, self.kernel), strides=np.where(is_cut, 1, self.strides))

    def over_frames(self) -> "Window":
        """A window over three axes as one over two: frames join the batch, and their taps the channels."""
        x = padded(self.x, [0, 0, self.before[0], 0, 0], [0, 0, self.after[0], 0, 0])
        starts = np.arange(self.size[0]) * self.strides[0]
        taps = joined([taken(x, 2, starts + tap * self.dilations[0]) for tap in range(self.kernel[0])], 1)
        frames = taps.transposed((0, 2, 1, 3, 4)).unflattened(0, [x.shape[0] * len(starts)], 2)
        return self.planar(frames)

    def planar(self, frames: View) -> "Window":
        """The part of a window over three axes that lies within a frame."""
        return Window(frames, *(numbers[1:] for name, numbers in vars(self).items() if name != "x"))

    def deep(self, pixels: View) -> "Window":
        """The other part, over a map of frames × pixels."""
        across = {"size": pixels.shape[3], "kernel": 1, "strides": 1, "dilations": 1, "before": 0, "stated_after": 0}
        return Window(pixels, **{name: np.array([getattr(self, name)[0], number]) for name, number in across.items()})

    def options(self, padding: int) -> dict[str, Any]:
        return {"padding": padding, "strideH": self.strides[0], "strideW": self.strides[1]}


def window_of(call: Call, kernel: Sequence[int], is_transposed: bool = False) -> Window:
    rank = len(kernel)
    if rank > (2 if is_transposed else 3):
        raise NoLiteRtForm(f"it slides over {rank} axes")

    def planar(numbers: Sequence[int], filler: int = 1) -> np.ndarray:
        return np.array([*[filler] * (2 - rank), *numbers])

    x = call.x.unflattened(2, planar(call.x.shape[2:]).tolist(), rank)
    strides, dilations = (planar(call.attribute(name, [1] * rank)) for name in ("strides", "dilations"))
    size, pads, mode = planar(call.shape[2:]), call.attribute("pads", [0] * 2 * rank), call.attribute("auto_pad", "")
    before, after = planar(pads[:rank], 0), planar(pads[rank:], 0)
    if mode.startswith("SAME") or call.attribute("output_shape"):
        few, many = (np.array(x.shape[2:]), size) if is_transposed else (size, np.array(x.shape[2:]))
        extra = planar(call.attribute("output_padding", [0] * rank), 0)
        total = ((few - 1) * strides + (planar(kernel) - 1) * dilations + 1 + extra - many).clip(min=0)
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        after = total - before
    return Window(x, size, planar(kernel), strides, dilations, before, after)


def _pooled(code: str, window: Window, source: Tensor, padding: int) -> View:
    if (window.dilations > 1).any():
        raise NoLiteRtForm("it is dilated")
    if window.kernel.prod() == 1:  # XNNPACK does not take this as a pool
        rows, columns = (np.arange(size) * step for size, step in zip(window.size, window.strides, strict=True))
        return taken(taken(window.x, 2, rows), 3, columns)
    options = window.options(padding) | {"filterHeight": window.kernel[0], "filterWidth": window.kernel[1]}
    return viewed(emit(code, [source], (source.shape[0], *window.size, source.shape[3]), **options), NHWC)


def _max_pool(call: Call, stated: Window) -> View:
    """Repeating the edge changes no maximum. After a ReLU, zeros do not either, and they cost less."""
    window = stated.without_overhang()
    if window.is_same:
        return _pooled("MAX_POOL_2D", window, window.x.laid(NHWC), SAME)
    maker = call.x.tensor.producer
    while maker and maker.code in ("QUANTIZE", "DEQUANTIZE"):
        maker = maker.source.producer
    mode = "constant" if maker and maker.code in ("RELU", "RELU6") else "edge"
    source = padded(window.x, [0, 0, *window.before], [0, 0, *window.after], mode)
    return _pooled("MAX_POOL_2D", window, source.laid(NHWC), VALID)


def _average_pool(call: Call, stated: Window) -> View:
    """Pool over zeros, and then correct the windows that ONNX divides by fewer pixels."""
    window, shares = stated.without_overhang(), []
    for axis, length in enumerate(window.x.shape[2:]):
        starts = np.arange(window.size[axis]) * window.strides[axis] - window.before[axis]
        counted = (-window.before[axis], length + window.stated_after[axis])
        low, high = counted if call.attribute("count_include_pad") else (0, length)
        shares.append(window.kernel[axis] / ((starts + stated.kernel[axis]).clip(max=high) - starts.clip(min=low)))
    factors, result = functools.reduce(np.outer, shares), _pooled("AVERAGE_POOL_2D", window, window.padded(), VALID)
    return result if (factors == 1).all() else result * factors


def _pool(over_two_axes: Callable[[Call, Window], View], call: Call) -> View:
    """A maximum or a mean over three axes is one within each frame, and then one across the frames."""
    window = window_of(call, call.attribute("kernel_shape"))
    if len(window.kernel) == 2:
        return over_two_axes(call, window).reshaped(call.shape)
    batch, _, depth = window.x.shape[:3]
    frames = window.x.transposed((0, 2, 1, 3, 4)).unflattened(0, [batch * depth], 2)
    pooled = over_two_axes(call, window.planar(frames))
    pixels = (
        pooled.unflattened(0, (batch, depth)).transposed((0, 2, 1, 3, 4)).unflattened(3, [window.size[1:].prod()], 2)
    )
    return over_two_axes(call, window.deep(pixels)).reshaped(call.shape)


RULES: dict[str, Rule] = {
    "MaxPool": functools.partial(_pool, _max_pool),
    "AveragePool": functools.partial(_pool, _average_pool),
}
