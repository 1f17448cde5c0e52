"""Finding inputs on the other side of a module's `if x.shape[-1] > 100`, which no trace at one size reaches."""

import math
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from modeltool.core.examples import Arrays
from modeltool.load.checkpoint.example import runs_on

Axes = Mapping[str, Sequence[int]]  # for each input, axes that change together
_Place = tuple[str, int]  # a line of code, and an instruction in it
_MOST_PROBES = 4
_LONGEST_AXIS, _MOST_ELEMENTS = 2048, 2**22
_STRIDE = 32  # many networks run only on multiples of it


@dataclass(frozen=True)
class Branch:
    place: str  # the line of code
    inputs: Arrays  # that take its other path


@dataclass(frozen=True)
class _Comparison:
    ratio: float  # of its two sides, so the result changes where this crosses 1
    result: bool


def other_paths(module: nn.Module, inputs: Arrays, groups: Sequence[Axes]) -> list[Branch]:
    """For each comparison of a size that depends on a group of axes, inputs for which it comes out otherwise."""
    groups = [group for group in groups if any(group.values())]
    seen = _comparisons(module, inputs) if groups else {}
    found: list[Branch] = []
    for group in groups if seen else ():
        doubled = _comparisons(module, _scaled(inputs, group, lambda size: 2 * size) or inputs)
        open_places = {place for place in seen if place in doubled and doubled[place].ratio != seen[place].ratio}
        for place in sorted(open_places)[: 2 * _MOST_PROBES]:
            if place not in open_places or len(found) == _MOST_PROBES:
                continue
            # The ratio is taken to be a power of the size, as it is for a side, an area or a count of tokens.
            power = math.log2(doubled[place].ratio / seen[place].ratio)
            factor = math.exp(min(20, -math.log(seen[place].ratio) / power))
            for other in _beyond(inputs, group, factor):
                flipped = {
                    at for at, now in _comparisons(module, other).items() if now.result != seen.get(at, now).result
                }
                if place in flipped:
                    found.append(Branch(place[0], other))
                    open_places -= flipped
                    break
    return found


def _beyond(inputs: Arrays, group: Axes, factor: float) -> list[Arrays]:
    """The inputs at sizes just past this multiple of their own."""
    larger = (
        lambda size: math.ceil(size * factor * 1.05) + 1,
        lambda size: (int(size * factor * 1.05) // _STRIDE + 1) * _STRIDE,
    )
    smaller = (lambda size: max(1, math.floor(size * factor * 0.95) - 1),)
    changes = (*larger, *smaller) if math.isclose(factor, 1) else larger if factor > 1 else smaller
    return [arrays for change in changes if (arrays := _scaled(inputs, group, change))]


def _scaled(inputs: Arrays, group: Axes, change: Callable[[int], int]) -> Arrays | None:
    """Repeat or cut the values along these axes. None where the result would take too long to run."""
    result = dict(inputs)
    for name, axes in group.items():
        shape = [change(size) if axis in axes else size for axis, size in enumerate(inputs[name].shape)]
        is_long = any(shape[axis] > max(_LONGEST_AXIS, 2 * inputs[name].shape[axis]) for axis in axes)
        if is_long or math.prod(shape) > _MOST_ELEMENTS or not inputs[name].size:
            return None
        for axis in axes:
            result[name] = np.take(result[name], range(shape[axis]), axis, mode="wrap")
    return result


def _comparisons(module: nn.Module, inputs: Arrays) -> dict[_Place, _Comparison]:
    """The first comparison of a tensor's size at each place in the code. There are none if the module does not run."""
    found: dict[_Place, _Comparison] = {}

    class Size(int):
        __hash__ = int.__hash__

    def comparing(compare: Callable[[Any, Any], bool]) -> Callable[[int, Any], bool]:
        def method(size: int, other: Any) -> bool:
            if not isinstance(other, int | float):
                return NotImplemented
            result, caller = compare(int(size), other + 0.0), sys._getframe(1)
            if int(size) > 0 and float(other) > 0:
                place = f"{Path(caller.f_code.co_filename).name}, line {caller.f_lineno}"
                found.setdefault((place, caller.f_lasti), _Comparison(int(size) / float(other), result))
            return result

        return method

    def computing(compute: Callable[[int, Any], Any]) -> Callable[[int, Any], Any]:
        def method(size: int, other: Any) -> Any:
            result = compute(size, other)
            return Size(result) if type(result) is int else result

        return method

    for name in ("lt", "le", "gt", "ge"):
        setattr(Size, f"__{name}__", comparing(getattr(operator, name)))
    for name in ("add", "radd", "sub", "mul", "rmul", "floordiv"):
        setattr(Size, f"__{name}__", computing(getattr(int, f"__{name}__")))

    class Watching(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Size):
                return torch.Size([Size(size) for size in result])
            return Size(result) if getattr(func, "__name__", "") in ("size", "numel") else result

    with Watching():
        return found if runs_on(module, inputs) else {}
