""".npy and .npz files, mapped into memory so that only the rows in use are read."""

import shutil
import tempfile
import zipfile
import zlib
from math import prod
from pathlib import Path
from tokenize import TokenError

import numpy as np

from modeltool.core.limits import MAX_MODEL_BYTES, check_limit
from modeltool.load.data.arrays import Unopened, from_arrays
from modeltool.load.data.source import ReadRequest, Source, damaged_if

# zipfile raises RuntimeError for an unknown version or a password, and numpy parses a header as Python.
DAMAGE = (ValueError, EOFError, RuntimeError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error)


def map_npy(path: Path) -> np.ndarray:
    with damaged_if(DAMAGE, path):
        return np.load(path, mmap_mode="r")


def read_npy(path: Path, request: ReadRequest) -> Source:
    return from_arrays({"x": map_npy(path)}, request, path)


def read_npz(path: Path, request: ReadRequest) -> Source:
    with damaged_if(DAMAGE, path), zipfile.ZipFile(path) as archive:
        check_limit(sum(member.file_size for member in archive.infolist()), MAX_MODEL_BYTES, "unpacked bytes", path)
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        return from_arrays({member.filename[:-4]: _member(archive, member, path) for member in members}, request, path)


def _member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path) -> Unopened:
    """Map an array where it lies in the archive, or unpacked in a temporary file. np.load would read it whole."""
    with archive.open(member) as stream:
        is_short = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_short else np.lib.format.read_array_header_2_0
        (shape, by_column, dtype), start = read_header(stream), stream.tell()

    @damaged_if(DAMAGE, path)
    def mapped() -> np.ndarray:
        if member.file_size < start + prod(shape) * dtype.itemsize:
            raise ValueError("the array is cut off")
        if member.compress_type == zipfile.ZIP_STORED:  # a zip's local header ends with the lengths of two fields
            fields = np.fromfile(path, "<u2", 2, offset=member.header_offset + 26)
            offset = member.header_offset + 30 + int(fields.sum()) + start
            return np.memmap(path, dtype, "r", offset, shape, "F" if by_column else "C")
        with tempfile.TemporaryFile() as unpacked, zipfile.ZipFile(path) as again, again.open(member) as stream:
            shutil.copyfileobj(stream, unpacked)
            return np.memmap(unpacked, dtype, "r", start, shape, "F" if by_column else "C")

    return Unopened(shape, dtype, mapped)
