"""ONNX's tensors as views of LiteRT's.

A view has ONNX's shape, and knows in which order its axes lie in memory. So a Transpose, and most Reshapes, only make
another view. Data moves when an operator needs an order that its input does not have, as a convolution needs NHWC.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from math import prod
from typing import Any

import numpy as np

from modeltool.backends.litert.operators import FLOAT, INT32, Tensor, constant, converted, emit

NHWC = (0, 2, 3, 1)
_SHORT_ROW = 8
# On floats. Given more than four axes, the other kernels of old interpreters abort.
_BROADCAST_FIVE_AXES = ("ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM")


@dataclass(frozen=True, eq=False)
class View:
    tensor: Tensor
    shape: tuple[int, ...]
    order: tuple[int, ...]  # the axes as they lie in memory, outermost first

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.tensor.dtype

    def laid(self, order: Sequence[int] | None = None) -> Tensor:
        """The data as a tensor whose axes are in this order, or in the one that they have."""
        order = self.order if order is None else tuple(order)
        wanted = tuple(self.shape[axis] for axis in order)
        if self.tensor.data is not None:
            stored = self.tensor.data.reshape([self.shape[axis] for axis in self.order])
            return constant(stored.transpose([self.order.index(axis) for axis in order]))
        have, want = ([axis for axis in axes if self.shape[axis] > 1] for axes in (self.order, order))
        if have == want:
            return reshaped_tensor(self.tensor, wanted)
        if self.rank <= 4:
            runs, sources = [[axis] for axis in order], [[axis] for axis in self.order]
        else:  # axes that stay neighbours move as one, which keeps the rank within the kernel's limit
            cuts = np.flatnonzero(np.diff([have.index(axis) for axis in want]) != 1) + 1
            runs = [run.tolist() for run in np.split(np.array(want), cuts)]
            sources = sorted(runs, key=lambda run: have.index(run[0]))
        source = reshaped_tensor(self.tensor, tuple(prod(self.shape[axis] for axis in run) for run in sources))
        if (perm := tuple(map(sources.index, runs)), "perm") not in source.derived:
            shape = [source.shape[axis] for axis in perm]
            source.derived[perm, "perm"] = emit("TRANSPOSE", [source, constant(perm, INT32)], shape)
        return reshaped_tensor(source.derived[perm, "perm"], wanted)

    def around(self, axis: int, order: Sequence[int]) -> tuple[Tensor, int]:
        """The data in this order for an operator along one axis, and that axis' place. It has four axes at most.

        LiteRT's GPU delegate takes no more, so with more, those before the axis join, and so do those after it.
        """
        tensor, at = self.laid(order), list(order).index(axis)
        if self.rank <= 4:
            return tensor, at
        shape = (1, prod(tensor.shape[:at]), tensor.shape[at], prod(tensor.shape[at + 1 :]))
        return reshaped_tensor(tensor, shape), 2

    def resized(self, axis: int, size: int, tensor: Tensor, order: Sequence[int]) -> "View":
        """The view of what such an operator gives."""
        return View(tensor, (*self.shape[:axis], size, *self.shape[axis + 1 :]), tuple(order))

    def ending_in(self, *axes: int) -> tuple[int, ...]:
        """The nearest order in which these axes come last."""
        last = [axis % self.rank for axis in axes]
        return (*(axis for axis in self.order if axis not in last), *last)

    def transposed(self, perm: Sequence[int]) -> "View":
        return View(self.tensor, tuple(self.shape[axis] for axis in perm), tuple(map(list(perm).index, self.order)))

    def reshaped(self, shape: Sequence[int]) -> "View":
        """Axes that merge must lie side by side. Each such group goes where its innermost axis is now."""
        if tuple(shape) == self.shape:
            return self
        groups = sorted(_matching_axes(self.shape, shape), key=lambda group: max(map(self.order.index, group[0])))
        old, new = ([axis for group in groups for axis in group[side]] for side in (0, 1))
        is_in_place = old == [axis for axis in self.order if axis in old]
        tensor = self.tensor if is_in_place else self.laid(_with_unit_axes(old, self.rank))
        return View(tensor, tuple(shape), _with_unit_axes(new, len(shape)))

    def unflattened(self, axis: int, sizes: Sequence[int], count: int = 1) -> "View":
        """With `sizes` in the place of `count` axes from `axis` on."""
        return self.reshaped((*self.shape[:axis], *sizes, *self.shape[axis + count :]))

    def cast(self, dtype: Any) -> "View":
        return self if self.dtype == dtype else viewed(converted("CAST", self.laid(), np.dtype(dtype)), self.order)

    def __add__(self, other: Any) -> "View":
        return elementwise("ADD", self, other)

    def __sub__(self, other: Any) -> "View":
        return elementwise("SUB", self, other)

    def __mul__(self, other: Any) -> "View":
        return elementwise("MUL", self, other)

    def __truediv__(self, other: Any) -> "View":
        return elementwise("DIV", self, other)


def viewed(tensor: Tensor, order: Sequence[int] | None = None) -> View:
    """The view of a tensor whose axes stand for these of ONNX's."""
    order = tuple(range(len(tensor.shape)) if order is None else order)
    return View(tensor, tuple(tensor.shape[order.index(axis)] for axis in range(len(order))), order)


def working_type(dtype: Any) -> np.dtype:
    """LiteRT's kernels are most complete for 32 bits."""
    dtype = np.dtype(dtype)
    return FLOAT if dtype.kind == "f" else INT32 if dtype == np.int64 else dtype


def constant_view(array: Any, dtype: Any = None) -> View:
    array = np.asarray(array, dtype)
    if array.dtype == np.int64:
        array = array.clip(np.iinfo(INT32).min, np.iinfo(INT32).max)
    return viewed(constant(array, working_type(array.dtype)))


def leading_order(views: Sequence[View]) -> tuple[int, ...]:
    """The order of the largest view that is computed, which would cost the most to change."""
    return max(views, key=lambda view: (view.tensor.data is None, prod(view.shape))).order


def elementwise(code: str, *operands: Any, dtype: Any = None, **options: Any) -> View:
    """An operator that broadcasts its operands. Plain numbers take the type of the last view."""
    own = [operand for operand in operands if isinstance(operand, View)][-1].dtype
    views = [operand if isinstance(operand, View) else constant_view(operand, own) for operand in operands]
    shape = np.broadcast_shapes(*(view.shape for view in views))
    views = [view.reshaped((1,) * (len(shape) - view.rank) + view.shape) for view in views]
    order = leading_order(views)
    laid = tuple(shape[axis] for axis in order)
    options |= {"fusedActivationFunction": 0} if code in ("ADD", "SUB", "MUL", "DIV") else {}
    inputs = [view.laid(order) for view in views]
    if len(views) > 1 and len(shape) > 4 and not (own == FLOAT and code in _BROADCAST_FIVE_AXES):
        inputs = _in_fewest_axes(inputs, laid)
        laid = np.broadcast_shapes(*(tensor.shape for tensor in inputs))
    inputs = [_for_long_rows(tensor, laid) for tensor in inputs]
    return View(emit(code, inputs, laid, dtype or (own if len(views) > 1 else None), **options), shape, order)


def _in_fewest_axes(tensors: list[Tensor], shape: tuple[int, ...]) -> list[Tensor]:
    """Join the neighbouring axes along which the same operands are broadcast."""
    axes = (axis for axis, size in enumerate(shape) if size > 1)
    runs = [list(run) for _, run in groupby(axes, lambda axis: [tensor.shape[axis] > 1 for tensor in tensors])]
    return [
        reshaped_tensor(tensor, tuple(prod(tensor.shape[axis] for axis in run) for run in runs)) for tensor in tensors
    ]


def _for_long_rows(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """XNNPACK starts its kernel anew for each row, so a constant for three colours is repeated across the width."""
    if tensor.data is None or tensor.data.size == 1 or len(shape) < 2 or shape[-1] >= _SHORT_ROW:
        return tensor
    return constant(np.broadcast_to(tensor.data, (*tensor.shape[:-2], *shape[-2:])))


def reshaped_tensor(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if tensor.shape == shape:
        return tensor
    if tensor.data is not None:
        return constant(tensor.data.reshape(shape))
    if tensor.producer and tensor.producer.code == "RESHAPE":
        return reshaped_tensor(tensor.producer.source, shape)
    if shape not in tensor.derived:
        tensor.derived[shape] = emit("RESHAPE", [tensor, constant(shape, INT32)], shape)
    return tensor.derived[shape]


def _matching_axes(old: Sequence[int], new: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """The smallest groups of old and of new axes that hold the same elements. Axes of size 1 are in none."""
    ends = [{axis: prod(shape[: axis + 1]) for axis, size in enumerate(shape) if size > 1} for shape in (old, new)]
    cuts = sorted({1, *(set(ends[0].values()) & set(ends[1].values()))})
    return [
        ([a for a, end in ends[0].items() if low < end <= high], [a for a, end in ends[1].items() if low < end <= high])
        for low, high in pairwise(cuts)
    ]


def _with_unit_axes(order: list[int], rank: int) -> tuple[int, ...]:
    """Complete an order. Axes of size 1 can lie anywhere, so each follows the axis before it."""
    order = list(order)
    for axis in (axis for axis in range(rank) if axis not in order):
        order.insert(order.index(axis - 1) + 1 if axis else 0, axis)
    return tuple(order)
