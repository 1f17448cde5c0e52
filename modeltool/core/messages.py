"""Warnings and progress. The library never prints: the CLI decides what is shown."""

import ctypes
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import IO, TypeVar

Item = TypeVar("Item")

logger = logging.getLogger("modeltool")
logger.addHandler(logging.NullHandler())

show_progress: ContextVar[bool] = ContextVar("show_progress", default=False)
_collectors: ContextVar[tuple[list[str], ...]] = ContextVar("collectors", default=())
_wording: ContextVar[Callable[[str], str]] = ContextVar("wording", default=str)


def warn(text: str) -> None:
    """Log a warning once, and add it to the report of every command that is running."""
    text, collectors = _wording.get()(text), _collectors.get()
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


@contextmanager
def warnings_worded_by(reword: Callable[[str], str]) -> Iterator[None]:
    token = _wording.set(reword)
    try:
        yield
    finally:
        _wording.reset(token)


def _logged(items: Iterable[Item], title: str, total: int | None) -> Iterator[Item]:
    """Log the count at the start, and then at most once a second."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    due = 0.0
    for done, item in enumerate(items):
        if time.monotonic() >= due:
            due = time.monotonic() + 1
            logger.debug("%s: %s done", title, f"{done:,} of {total:,}" if total else f"{done:,}")
        yield item


def progress(items: Iterable[Item], title: str, total: int | None = None) -> Iterable[Item]:
    """The items, with a bar on a terminal, and otherwise with a count in the log at the level DEBUG."""
    if not show_progress.get():
        return _logged(items, title, total) if logger.isEnabledFor(logging.DEBUG) else items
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
