"""Warnings and progress. The library never prints: the CLI decides what is shown."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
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
def stderr_into(log: IO[bytes]) -> Iterator[None]:
    """Catch what a native library writes to the process's standard error."""
    stderr = os.dup(2)
    os.dup2(log.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
