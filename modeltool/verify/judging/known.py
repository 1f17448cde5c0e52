"""What of an output is known without the model: its mean, and the input where the output follows it.

Outputs here are samples × positions… × channels.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from modeltool.core.examples import Arrays

View = Callable[[np.ndarray, tuple[int, ...]], np.ndarray | None]

_FOLLOWS = 0.5  # the share of the output's variance that the input must explain
_IS_THE_JOB = 1e-6  # with less than this share left over, passing the input on is what the model is for
_MIXED_CHANNELS = 4  # up to this many, an output channel may follow any mix of the input's
_FITTED_VALUES = 2**20


@dataclass(frozen=True)
class Following:
    """output ≈ view(input) × mix + a constant."""

    position: int  # of the input
    view: View
    mix: np.ndarray  # input channels × output channels, or one gain for each channel

    def predict(self, inputs: Arrays, shape: tuple[int, ...]) -> np.ndarray | float:
        viewed = self.view(list(inputs.values())[self.position], shape)
        if viewed is None:
            return 0.0
        return viewed @ self.mix if self.mix.ndim == 2 else viewed * self.mix


def follows_input(inputs: Arrays, output: np.ndarray) -> bool:
    return any(left < _FOLLOWS for left, _ in _fits([inputs], [output]))


def following(inputs: Sequence[Arrays], outputs: Sequence[np.ndarray]) -> Following | None:
    """How the output follows an input, if it does."""
    left, found = min(_fits(inputs, outputs), key=lambda fit: fit[0], default=(1.0, None))
    return found if _IS_THE_JOB < left < _FOLLOWS else None


def _fits(inputs: Sequence[Arrays], outputs: Sequence[np.ndarray]) -> Iterator[tuple[float, Following]]:
    """Each way to predict the output from an input, with the share of its variance that is left over."""
    used = int(np.searchsorted(np.cumsum([output.size for output in outputs]), _FITTED_VALUES)) + 1
    most, width = max(1, _FITTED_VALUES // max(1, outputs[0][0].size)), outputs[0].shape[-1]
    pairs = [(list(given.values()), output[:most]) for given, output in zip(inputs, outputs[:used], strict=False)]
    usable = [
        at
        for at, a in enumerate(inputs[0].values())
        if a.ndim and a.size and (a.dtype.kind == "f" or a.dtype == np.uint8)
    ]
    for position, view in itertools.product(usable, _VIEWS):
        viewed = [(view(given[position][:most], y.shape), y) for given, y in pairs if y.shape[-1] == width]
        rows = [(x.reshape(-1, x.shape[-1]), y.reshape(-1, width)) for x, y in viewed if x is not None]
        if len({x.shape[1] for x, _ in rows}) == 1:
            x, y = (np.concatenate(side, dtype=np.float64) for side in zip(*rows, strict=True))
            if fit := _least_squares(x, y, outputs[0].ndim > 2):
                yield fit[0], Following(position, view, fit[1].astype(np.float32))


def _least_squares(x: np.ndarray, y: np.ndarray, may_mix: bool) -> tuple[float, np.ndarray] | None:
    if len(x) < 8 or not (np.isfinite(x).all() and np.isfinite(y).all()):
        return None
    x, y = x - x.mean(0), y - y.mean(0)
    if may_mix and max(x.shape[1], y.shape[1]) <= _MIXED_CHANNELS:
        mix = np.linalg.lstsq(x.T @ x, x.T @ y, rcond=1e-9)[0]
        left = y - x @ mix
    elif x.shape[1] == y.shape[1]:
        mix = (x * y).sum(0) / np.square(x).sum(0).clip(min=1e-30)
        left = y - x * mix
    else:
        return None
    return (float(np.square(left).sum() / total), mix) if (total := np.square(y).sum()) > 0 else None


def _laid_out(array: np.ndarray, shape: tuple[int, ...], channels_first: bool) -> np.ndarray | None:
    """The input with its channels last, and with as many axes as the output."""
    array = np.moveaxis(array, 1, -1) if channels_first and array.ndim > 2 else array
    sizes, wanted = [n for n in array.shape[1:] if n != 1], [n for n in shape[1:] if n != 1]
    if array.ndim != len(shape) and sizes == wanted and len(array) == shape[0]:
        return array.reshape(shape).astype(np.float32)
    return array.astype(np.float32) if array.ndim == len(shape) and len(array) == shape[0] else None


def _resized(
    given: np.ndarray, shape: tuple[int, ...], channels_first: bool, kernel: Callable | None
) -> np.ndarray | None:
    """The input at the output's size: enlarged by a kernel, or with none as it is or cropped to its centre."""
    array = _laid_out(given, shape, channels_first)
    if array is None or (array.shape[-1] != shape[-1] and max(array.shape[-1], shape[-1]) > _MIXED_CHANNELS):
        return None
    sizes = list(zip(array.shape[1:-1], shape[1:-1], strict=True))
    if kernel is None:
        cuts = [slice((old - new) // 2, (old - new) // 2 + new) for old, new in sizes]
        return array[:, *cuts] if all(old / 2 < new <= old for old, new in sizes) else None
    if not sizes or not all(old < new <= 4096 for old, new in sizes):
        return None
    for axis, (old, new) in enumerate(sizes, 1):
        weights = kernel(np.abs(((np.arange(new) + 0.5) * old / new - 0.5)[None] - np.arange(old)[:, None]))
        array = np.moveaxis(np.moveaxis(array, axis, -1) @ (weights / weights.sum(0)).astype(np.float32), -1, axis)
    return array


def _last_step(array: np.ndarray, shape: tuple[int, ...], channels_first: bool) -> np.ndarray | None:
    """A series' last value, held for as long as the forecast goes."""
    if array.ndim not in (2, 3) or len(shape) > 3 or len(array) != shape[0]:
        return None
    last = array[:, -1:] if array.ndim == 2 else array[..., -1] if channels_first else array[:, -1]
    last = last[:, None] if len(shape) == 3 else last
    return np.broadcast_to(last.astype(np.float32), shape) if last.shape[-1] in (1, shape[-1]) else None


def _cubic(distance: np.ndarray, a: float = -0.75) -> np.ndarray:
    near = (a + 2) * distance**3 - (a + 3) * distance**2 + 1
    return np.where(distance <= 1, near, (distance < 2) * a * (distance**3 - 5 * distance**2 + 8 * distance - 4))


# Nearest, linear and cubic, in numpy: `compare --against` must run where torch is not installed.
_KERNELS = (None, lambda distance: 1.0 * (distance <= 0.5), lambda distance: (1 - distance).clip(min=0), _cubic)
_WAYS = [*(partial(_resized, kernel=kernel) for kernel in _KERNELS), partial(_last_step)]
_VIEWS: list[View] = [partial(way, channels_first=first) for first in (True, False) for way in _WAYS]
