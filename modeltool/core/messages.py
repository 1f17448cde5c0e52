"""Warnings and progress. The library never prints: the CLI decides what is shown."""

import ctypes
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import IO, TypeVar

Item = TypeVar("Item")

logger = logging.getLogger("modeltool")
logger.addHandler(logging.NullHandler())

show_progress: ContextVar[bool] = ContextVar("show_progress", default=False)
_collectors: ContextVar[tuple[list[str], ...]] = ContextVar("collectors", default=())


def warn(text: str) -> None:
    """Log a warning once, and add it to the report of every command that is running."""
    collectors = _collectors.get()
    if not any(text in collected for collected in collectors):
        logger.warning(text)
    for collected in collectors:
        if text not in collected:
            collected.append(text)


@contextmanager
def collect_warnings() -> Iterator[list[str]]:
    collected: list[str] = []
    token = _collectors.set((*_collectors.get(), collected))
    try:
        yield collected
    finally:
        _collectors.reset(token)


def progress(items: Iterable[Item], title: str, total: int | None = None) -> Iterable[Item]:
    if not show_progress.get():
        return items
    from tqdm import tqdm

    return tqdm(items, desc=title, total=total, leave=False, delay=0.5)


@contextmanager
def _redirected(descriptor: int, log: IO[bytes]) -> Iterator[None]:
    saved = os.dup(descriptor)
    os.dup2(log.fileno(), descriptor)
    try:
        yield
    finally:
        os.dup2(saved, descriptor)
        os.close(saved)


def stderr_into(log: IO[bytes]) -> AbstractContextManager[None]:
    """Catch what a native library writes to the process's standard error."""
    return _redirected(2, log)


@contextmanager
def stdout_into(log: IO[bytes]) -> Iterator[None]:
    """Catch what it writes to the standard output, where a report may go as JSON. C holds that back until a flush."""
    flush = ctypes.CDLL("ucrtbase" if os.name == "nt" else None).fflush
    flush(None)
    with _redirected(1, log):
        try:
            yield
        finally:
            flush(None)
