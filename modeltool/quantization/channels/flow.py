"""Channels on their way through a graph, and the ties between them.

Each output of a layer gets a number. A tensor that holds such channels has an array of numbers that broadcasts against
it: for a convolution's output, its shape is 1 × channels × 1 × 1. Numbers that must go together are tied into a unit.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modeltool.backends.costs import ShapeOf

FIXED = 0  # the number of every channel that must stay, such as those of the model's inputs


@dataclass(frozen=True)
class Operand:
    """A constant input of a node, with an entry for each channel of a tensor."""

    node: ir.Node
    position: int
    follows: ir.Value
    axis: int | None = None  # None: it broadcasts against that tensor


class Flow:
    def __init__(self, shape: ShapeOf) -> None:
        self.shape = shape
        self.numbers: dict[ir.Value, np.ndarray] = {}
        self.operands: list[Operand] = []
        self.reasons: list[tuple[np.ndarray, str]] = []  # why these numbers were tied to each other, or fixed
        self.fixed: list[ir.Value] = []  # the tensors that must keep every channel
        self._parents = np.array([FIXED])

    def start(self, value: ir.Value, axis: int) -> None:
        """Give a tensor new channels along this axis."""
        shape = self.shape(value)
        new = np.arange(shape[axis]) + len(self._parents)
        self._parents = np.concatenate([self._parents, new])
        self.numbers[value] = along(new, axis, len(shape))

    def units(self, numbers: np.ndarray) -> np.ndarray:
        """For each number, the lowest that it is tied to."""
        while not np.array_equal(above := self._parents[self._parents], self._parents):
            self._parents = above
        return self._parents[numbers]

    def tie(self, first: np.ndarray, second: np.ndarray) -> None:
        """Tie the numbers that meet when the two arrays are broadcast."""
        first, second = (side.ravel() for side in np.broadcast_arrays(first, second))
        while len(first):
            first, second = self.units(first), self.units(second)
            differ = first != second
            first, second = first[differ], second[differ]
            np.minimum.at(self._parents, np.maximum(first, second), np.minimum(first, second))

    def tie_along(self, numbers: np.ndarray, axes: Iterable[int], reason: str) -> np.ndarray:
        """Tie all numbers along these axes, whose length then cannot change. Gives the array without them."""
        for axis in axes:
            if numbers.shape[axis] > 1:
                first = numbers.take([0], axis)
                self.tie(numbers, first)
                self.reasons.append((first.ravel(), reason))
                numbers = first
        return numbers

    def fix(self, value: ir.Value | None, reason: str) -> None:
        """Keep every channel of a tensor."""
        if value in self.numbers:
            self.reasons.append((self.numbers[value].ravel(), reason))
            self.fixed.append(value)

    def current(self, value: ir.Value) -> np.ndarray:
        """A tensor's units, with length 1 on each axis along which they do not change."""
        return compact(self.units(self.numbers[value]))


def along(vector: np.ndarray, axis: int, rank: int) -> np.ndarray:
    return vector.reshape([-1 if at == axis % rank else 1 for at in range(rank)])


def compact(numbers: np.ndarray) -> np.ndarray:
    for axis in range(numbers.ndim):
        if numbers.shape[axis] > 1 and (numbers == (first := numbers.take([0], axis))).all():
            numbers = first
    return numbers


def channel_axes(numbers: np.ndarray) -> list[int]:
    return [axis for axis, size in enumerate(numbers.shape) if size > 1]
