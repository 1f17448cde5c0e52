"""The one place that knows which files a command reads and which it will write, so that no input is ever replaced.

Outputs are declared before any work. Every input is noted as it is found, and so is whatever else Python opens for
reading, such as the files that the user's own code loads. A clash is refused the moment that both sides are known.
"""

import functools
import importlib.util
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from modeltool.core.errors import InputError, OutputIsInput

_Identity = tuple[int, int]  # device and inode: the same through any link or spelling


@dataclass(frozen=True)
class _Ledger:
    inputs: dict[_Identity, Any] = field(default_factory=dict)
    doomed: dict[_Identity, Any] = field(default_factory=dict)  # the files that stand under the outputs' names
    outputs: set[str] = field(default_factory=set)


_current: ContextVar[_Ledger | None] = ContextVar("ledger", default=None)


@contextmanager
def keeping_inputs(*, apart: bool = False) -> Iterator[None]:
    """Keep a ledger for one command. An inner block shares it, unless it is `apart`: to update a file of our own."""
    token = _current.set(_Ledger() if apart else _current.get() or _Ledger())
    try:
        yield
    finally:
        _current.reset(token)


def note_inputs(paths: Iterable[Any]) -> None:
    if (ledger := _current.get()) is None:
        return
    for path in paths:
        if identity := _identity(path):
            ledger.inputs[identity] = path
            if identity in ledger.doomed:
                require_no_input(ledger.doomed[identity])


def declare_output(path: os.PathLike[str]) -> None:
    if (ledger := _current.get()) is None:
        return
    require_no_input(path)
    if (name := os.path.normcase(os.path.realpath(path))) in ledger.outputs:
        raise InputError(f"Two outputs would both be named '{path}'. Give each its own name.")
    ledger.outputs.add(name)
    if identity := _identity(path):
        ledger.doomed[identity] = path
        _watch_opens()


def is_input(path: os.PathLike[str]) -> bool:
    ledger, identity = _current.get(), _identity(path)
    # A scratch file that was read and then removed may have passed its inode on, so look at the input again.
    return bool(ledger and identity in ledger.inputs and _identity(ledger.inputs[identity]) == identity)


def require_no_input(output: os.PathLike[str]) -> None:
    if is_input(output):
        raise OutputIsInput(f"The output '{output}' is also an input. Choose another name for it.")


def _identity(path: Any) -> _Identity | None:
    with suppress(OSError, ValueError):
        status = os.stat(path)
        return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None
    return None


@functools.cache
def _watch_opens() -> None:
    """Note each opening of a file that is about to be replaced. A hook cannot be removed, so this waits for one."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not (ledger := _current.get()):
            return
        path, _, flags = arguments
        if isinstance(path, int) or flags & (os.O_WRONLY | os.O_RDWR):
            return
        with suppress(ValueError):  # a module that was imported before is read from its cache, not its source
            path = importlib.util.source_from_cache(path) if isinstance(path, str) and path.endswith(".pyc") else path
        if _identity(path) in ledger.doomed:
            note_inputs([path])

    sys.addaudithook(hook)
