"""Keeping a memory-mapped checkpoint from filling the process's memory as it is read."""

import ctypes
import mmap
import sys

from modeltool.load.checkpoint.packed import Packed, Stored

_MADV_PAGEOUT = 21
_WORTHWHILE_BYTES = 2**21


def release(stored: Stored) -> None:
    """Tell Linux that this tensor's pages are not needed soon. Their contents stay valid."""
    tensor = stored.codes if isinstance(stored, Packed) else stored
    if sys.platform != "linux" or not tensor.is_cpu or tensor.nbytes < _WORTHWHILE_BYTES:
        return
    # Storage that torch cannot resize is not its own allocation, so it comes from a mapped file.
    if tensor.untyped_storage().resizable() or not tensor.is_contiguous():
        return
    slack = tensor.data_ptr() % mmap.PAGESIZE
    start, length = ctypes.c_void_p(tensor.data_ptr() - slack), ctypes.c_size_t(tensor.nbytes + slack)
    ctypes.CDLL(None).madvise(start, length, _MADV_PAGEOUT)
