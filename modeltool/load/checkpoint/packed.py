"""Integer tensors as a checkpoint stores them.

A tensor is viewed as rows (its first axis) and columns (the rest). `group_size` consecutive columns share a
scale and a zero point: value = scale · (code − zero_point). `scale` is rows × groups, or 1 × 1 for a whole
tensor. Codes are unsigned, and each row is a little-endian bit stream that is padded to a whole byte.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np
import torch

from modeltool.core.manifest import PackedLayout

CHUNK_ELEMENTS = 2**22


@dataclass(frozen=True, eq=False)
class Packed:
    layout: PackedLayout
    codes: torch.Tensor
    scale: torch.Tensor
    zero_point: torch.Tensor | None  # None: symmetric, around 2^(bits − 1)

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.layout.shape)

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.layout.dtype)

    @property
    def parts(self) -> dict[str, torch.Tensor]:
        parts = {"codes": self.codes, "scale": self.scale, "zero_point": self.zero_point}
        return {name: part for name, part in parts.items() if part is not None}

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    def is_consistent(self) -> bool:
        bits, shape, group = self.layout.bits, self.layout.shape, self.layout.group_size
        dtype = getattr(torch, self.layout.dtype, None)
        if not (2 <= bits <= 8 and shape and group > 0 and isinstance(dtype, torch.dtype)):
            return False
        columns = prod(shape[1:])
        return (
            self.codes.dtype == torch.uint8
            and self.codes.shape == (shape[0], -(-columns * bits // 8))
            and self.scale.shape in ((1, 1), (shape[0], -(-columns // group)))
            and (self.zero_point is None or self.zero_point.shape == self.scale.shape)
        )

    def integers(self, rows: slice = slice(None)) -> torch.Tensor:
        """Return code − zero_point for these rows, as a float matrix."""
        codes = unpack(self.codes[rows], self.layout.bits, prod(self.shape[1:])).float()
        middle = 2 ** (self.layout.bits - 1)
        return codes - (middle if self.zero_point is None else self._spread(self.zero_point, rows))

    def values(self, rows: slice) -> torch.Tensor:
        return self.integers(rows) * self._spread(self.scale, rows)

    def _spread(self, by_group: torch.Tensor, rows: slice) -> torch.Tensor:
        part = by_group if len(by_group) == 1 else by_group[rows]
        if part.shape[1] == 1:
            return part
        return part.repeat_interleave(self.layout.group_size, dim=1)[:, : prod(self.shape[1:])]


Stored = torch.Tensor | Packed


def row_chunks(shape: torch.Size) -> Iterator[slice]:
    """Slices of the first axis, small enough that temporaries stay far below a large tensor's size."""
    step = max(1, CHUNK_ELEMENTS // max(1, prod(shape[1:])))
    return (slice(start, start + step) for start in range(0, shape[0] if shape else 1, step))


def rows_of(stored: Stored, rows: slice) -> torch.Tensor:
    """Some rows of either kind of tensor, as a matrix."""
    if isinstance(stored, Packed):
        return stored.values(rows)
    part = torch.atleast_1d(stored)[rows]
    return part.reshape(len(part), prod(part.shape[1:]))


def dense(stored: Stored) -> torch.Tensor:
    if isinstance(stored, torch.Tensor):
        return stored
    result = torch.empty(stored.shape, dtype=stored.dtype)
    largest = min(torch.finfo(stored.dtype).max, torch.finfo(torch.float32).max)
    for rows in row_chunks(stored.shape):
        result[rows] = stored.values(rows).clamp(-largest, largest).view(-1, *stored.shape[1:])
    return result


def pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    if bits == 8:
        return codes
    planes = np.unpackbits(codes.numpy()[..., None], axis=-1, count=bits, bitorder="little")
    return torch.from_numpy(np.packbits(planes.reshape(len(codes), -1), axis=1, bitorder="little"))


def unpack(stream: torch.Tensor, bits: int, columns: int) -> torch.Tensor:
    if bits == 8:
        return stream
    planes = np.unpackbits(stream.numpy(), axis=1, count=columns * bits, bitorder="little")
    codes = np.packbits(planes.reshape(len(stream), columns, bits), axis=-1, bitorder="little")
    return torch.from_numpy(codes[..., 0])
