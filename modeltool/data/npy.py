"""Reading .npy and .npz files a row at a time."""

import functools
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np

from modeltool.core.errors import InputError, brief
from modeltool.core.limits import MAX_MODEL_BYTES, check_limit
from modeltool.data.source import ByteRanges


class DiskArray:
    """The part of ndarray's interface that a data set needs. The file opens on the first read."""

    def __init__(self, stream: IO[bytes], size: int, reopen: Callable[[], IO[bytes]]) -> None:
        version = np.lib.format.read_magic(stream)
        read = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        self.shape, self._by_column, self.dtype = read(stream)
        self._header, self._reopen, self.ndim = stream.tell(), reopen, len(self.shape)
        self._row_bytes = prod(self.shape[1:]) * self.dtype.itemsize
        self._ranges: ByteRanges | None = None
        self._whole: np.ndarray | None = None
        if not self.dtype.hasobject and size < self._header + prod(self.shape) * self.dtype.itemsize:
            raise ValueError("the array is cut off")

    def __len__(self) -> int:
        return self.shape[0]

    def open(self) -> "DiskArray":
        if self._ranges is None:
            file = self._reopen()
            self._start, self._ranges = file.tell() + self._header, ByteRanges(file)
            self._whole = np.asarray(self) if self._by_column else None  # its rows are not contiguous
        return self

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        ranges = self.open()._ranges
        assert ranges is not None
        flat = np.frombuffer(ranges.read(self._start, len(self) * self._row_bytes), self.dtype)
        return flat.reshape(self.shape, order="F" if self._by_column else "C")

    def __getitem__(self, row: int) -> np.ndarray:
        assert self._ranges is not None
        if self._whole is not None:
            return self._whole[row]
        data = self._ranges.read(self._start + row * self._row_bytes, self._row_bytes)
        return np.frombuffer(data, self.dtype).reshape(self.shape[1:])


def read_npy(path: Path) -> DiskArray:
    try:
        with path.open("rb") as stream:
            return DiskArray(stream, path.stat().st_size, lambda: path.open("rb"))
    except ValueError as error:
        raise _damaged(path, error) from error


def read_npz(path: Path) -> dict[str, DiskArray]:
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            check_limit(sum(one.file_size for one in archive.infolist()), MAX_MODEL_BYTES, "unpacked bytes", path)
            for member in (one for one in archive.infolist() if one.filename.endswith(".npy")):
                with archive.open(member) as stream:
                    reopen = functools.partial(_open_member, path, member)
                    arrays[member.filename.removesuffix(".npy")] = DiskArray(stream, member.file_size, reopen)
    except (ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise _damaged(path, error) from error
    return arrays


def _open_member(path: Path, member: zipfile.ZipInfo) -> IO[bytes]:
    """A file positioned at the member's first byte. A compressed member goes through a temporary file."""
    if member.compress_type == zipfile.ZIP_STORED:
        file = path.open("rb")
        file.seek(member.header_offset + 26)  # the local header ends with the lengths of two fields
        file.seek(int(np.frombuffer(file.read(4), "<u2").sum()), 1)
        return file
    spool = tempfile.TemporaryFile()  # noqa: SIM115 (ByteRanges closes it)
    try:
        with zipfile.ZipFile(path) as archive, archive.open(member) as stream:
            shutil.copyfileobj(stream, spool)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise _damaged(path, error) from error
    spool.seek(0)
    return spool


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(f"'{path}' is cut off or damaged ({brief(error, 120)}). Save or copy it again.")
