"""How much memory a piece of work adds to this process, on the host and on a GPU."""

import contextlib
import ctypes
import gc
import mmap
import subprocess
import threading
from collections.abc import Callable
from pathlib import Path

from modeltool.core.devices import parse_device

_STATUS = Path("/proc/self/statm")


def peak_memory(work: Callable[[], object], backend: str) -> tuple[int | None, int | None]:
    """Bytes on the host (Linux only) and on the GPU. What `work` returns is still alive when they are read."""
    gc.collect()
    with contextlib.suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be used again, unseen
    gpu_before = _gpu_bytes(backend, reset=True)
    readings, done = [_resident()], threading.Event()

    def watch() -> None:
        while not done.wait(0.001):
            readings.append(_resident())

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        _alive = work()
        readings.append(_resident())
        gpu_after = _gpu_bytes(backend, reset=False)
    finally:
        done.set()
        watcher.join()
    gpu = None if gpu_before is None or gpu_after is None else max(0, gpu_after - gpu_before)
    return max(readings) - readings[0] if _STATUS.exists() else None, gpu


def _resident() -> int:
    return int(_STATUS.read_text().split()[1]) * mmap.PAGESIZE if _STATUS.exists() else 0


def _gpu_bytes(backend: str, reset: bool) -> int | None:
    runtime, _, device = backend.partition(":")
    if device == "cpu":
        return None
    index = 0 if device == "tensorrt" else parse_device(device)[1]
    if runtime == "torch":
        import torch

        if reset:
            torch.cuda.init()
            torch.cuda.reset_peak_memory_stats(index)
        return torch.cuda.max_memory_allocated(index)
    # ONNX Runtime's arena never shrinks, so what is in use afterwards is its peak. Other processes count too.
    command = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    try:
        used = subprocess.run(command, capture_output=True, text=True, check=True, timeout=20).stdout.split()
        return sum(map(int, used)) * 2**20
    except (OSError, subprocess.SubprocessError, ValueError):
        return None
