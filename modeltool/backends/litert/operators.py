"""LiteRT's tensors and operators as plain values. A graph is whatever its output tensors are made from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

FLOAT, INT8, INT16, INT32, BOOL = map(np.dtype, ("float32", "int8", "int16", "int32", "bool"))


@dataclass(frozen=True)
class Grid:
    """value = scale · (code − zero_point). Weights have a scale for each index of `axis`."""

    scales: tuple[float, ...]
    zero_point: int = 0
    axis: int = 0
    dtype: np.dtype = INT8  # of an activation's codes

    @property
    def scale(self) -> float:
        return self.scales[0]

    @property
    def ends(self) -> tuple[float, float]:
        limits = np.iinfo(self.dtype)
        return (limits.min - self.zero_point) * self.scale, (limits.max - self.zero_point) * self.scale


@dataclass(eq=False)
class Tensor:
    shape: tuple[int, ...]
    dtype: np.dtype
    grid: Grid | None = None
    data: np.ndarray | None = None  # of a constant
    name: str = ""
    producer: "Operator | None" = field(default=None, repr=False)
    derived: dict[Any, "Tensor"] = field(default_factory=dict, repr=False)  # conversions of it, so each is made once


@dataclass(eq=False)
class Operator:
    code: str
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for tensor in self.outputs:
            tensor.producer = self

    @property
    def source(self) -> Tensor:
        """The first input that is computed."""
        given = [tensor for tensor in self.inputs if tensor]
        return next((tensor for tensor in given if tensor.data is None), given[0])


def constant(array: Any, dtype: Any = None, grid: Grid | None = None) -> Tensor:
    data = np.asarray(array, dtype, order="C")
    return Tensor(data.shape, data.dtype, grid, data)


def emit(code: str, inputs: Sequence[Tensor | None], shape: Sequence[int], dtype: Any = None, **options: Any) -> Tensor:
    """The output of a new operator. It has the type of the first input, unless `dtype` is a type or a grid."""
    first = next(tensor for tensor in inputs if tensor)
    grid = dtype if isinstance(dtype, Grid) else first.grid if dtype is None else None
    result = Tensor(tuple(map(int, shape)), grid.dtype if grid else np.dtype(dtype or first.dtype), grid)
    Operator(code, list(inputs), [result], options)
    return result


def converted(code: str, tensor: Tensor, dtype: Any) -> Tensor:
    """The tensor after a CAST, a QUANTIZE or a DEQUANTIZE."""
    if (code, dtype) not in tensor.derived:
        tensor.derived[code, dtype] = emit(code, [tensor], tensor.shape, dtype)
    return tensor.derived[code, dtype]


def operators_for(outputs: Iterable[Tensor]) -> list[Operator]:
    """The operators that these tensors need, each after its inputs."""
    ordered: dict[Operator, None] = {}
    pending = [tensor.producer for tensor in outputs if tensor.producer][::-1]
    while pending:
        makers = (tensor.producer for tensor in pending[-1].inputs if tensor)
        if missing := next((op for op in makers if op and op not in ordered), None):
            pending.append(missing)
        else:
            ordered[pending.pop()] = None
    return list(ordered)
