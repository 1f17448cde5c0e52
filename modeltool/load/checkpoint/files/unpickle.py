"""Loading a torch pickle without running any of its code.

torch's restricted unpickler does the loading. It stops at the first class that it does not know, and it
reads protocol 2 only. For such files the pickle is first rewritten: every unknown global becomes an inert
placeholder, and newer opcodes become their older equals.
"""

import io
import pickle
import pickletools
import struct
import warnings
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import torch
from torch import _weights_only_unpickler as restricted

from modeltool.core.limits import MAX_PICKLE_BYTES

_STRINGS = ("BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8")
_BYTES = ("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8")
_SETS_AS_SEQUENCES = {"EMPTY_SET": pickle.EMPTY_LIST, "ADDITEMS": pickle.APPENDS, "FROZENSET": pickle.TUPLE}


class Placeholder(list):
    """Stands for an object of an unknown class. It only keeps the data that the file gives it."""

    origin = ""

    def __new__(cls, *arguments: Any) -> "Placeholder":
        self = super().__new__(cls)
        self.__dict__.update(arguments=arguments, entries={}, state=None)
        return self

    def __init__(self, *arguments: Any) -> None:
        self.arguments: tuple[Any, ...]
        self.entries: dict[Any, Any]

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other

    @property
    def is_module(self) -> bool:
        return isinstance(self.state, dict) and {"_modules", "_parameters"} <= self.state.keys()


def load_pickle(path: Path, *, mmap: bool, trust: bool) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if trust:
            return torch.load(path, map_location="cpu", weights_only=False, mmap=mmap)
        try:
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
        except pickle.UnpicklingError:
            return _load_with_placeholders(path, mmap)


def _load_with_placeholders(path: Path, mmap: bool) -> Any:
    def allow(name: str) -> bytes:
        key = name.encode().hex()
        if key not in registered:
            registered.add(key)
            holder = type("Placeholder", (Placeholder,), {"origin": name})
            torch.serialization.add_safe_globals([(holder, f"modeltool.{key}")])
        return f"cmodeltool\n{key}\n".encode()

    class Unpickler(restricted.Unpickler):
        def __init__(self, file: IO[bytes], **options: Any) -> None:
            super().__init__(io.BytesIO(_rewrite(file, allow)), encoding="latin1")

        def _check_set_item_target(self, opcode: str) -> None:
            if not isinstance(self.stack[-1], Placeholder):
                super()._check_set_item_target(opcode)

    registered: set[str] = set()
    reader = SimpleNamespace(__name__=__name__, Unpickler=Unpickler, load=lambda f, **_: Unpickler(f).load())
    before = torch.serialization.get_safe_globals()
    try:
        # weights_only=False only lets us pass the reader: it is still torch's restricted unpickler.
        return torch.load(path, map_location="cpu", pickle_module=reader, weights_only=False, mmap=mmap)
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(before)


def _rewrite(file: IO[bytes], allow: Callable[[str], bytes]) -> bytes:
    """Translate one pickle from `file` into the opcodes and globals that the restricted unpickler takes."""
    out: list[bytes] = []
    # Strings are held back and never memoised in the output, since STACK_GLOBAL may take the last two.
    held: list[str] = []
    memo: dict[int, str | None] = {}
    begin, size = file.tell(), 0
    for opcode, argument, start in pickletools.genops(file):
        name, end = opcode.name, file.tell()
        value: Any = argument
        if max(end - begin, size) > MAX_PICKLE_BYTES:
            raise pickle.UnpicklingError(f"the pickle is past the limit of {MAX_PICKLE_BYTES:,} bytes")
        text = value if name in _STRINGS else memo.get(value) if name.endswith("BINGET") else None
        if text is not None:
            held.append(text)
            size += len(text)
        elif name in ("MEMOIZE", "BINPUT", "LONG_BINPUT"):
            index = len(memo) if name == "MEMOIZE" else value
            memo[index] = held[-1] if held else None
            if not held:
                out.append(pickle.LONG_BINPUT + struct.pack("<I", index))
        elif name not in ("PROTO", "FRAME"):
            if name == "STACK_GLOBAL":
                translated, held = _global(held[-2], held[-1], allow), held[:-2]
            elif name == "GLOBAL":
                translated = _global(value.partition(" ")[0], value.partition(" ")[2], allow)
            elif name in _BYTES:
                spelled = _unicode(bytes(value).decode("latin1")) + _unicode("latin1")
                translated = b"c_codecs\nencode\n" + spelled + pickle.TUPLE2 + pickle.REDUCE
            elif name in _SETS_AS_SEQUENCES:
                translated = _SETS_AS_SEQUENCES[name]
            else:
                file.seek(start or 0)
                translated = file.read(end - (start or 0))
            out += [*map(_unicode, held), translated]
            held = []
    return b"".join(out)


def _global(module: str, name: str, allow: Callable[[str], bytes]) -> bytes:
    lines = f"{module}\n{name}\n".encode()
    full = ".".join(restricted._read_global_instruction(io.BytesIO(lines).readline))
    if full in restricted._get_allowed_globals() and lines.count(b"\n") == 2:
        return pickle.GLOBAL + lines
    return allow(full)


def _unicode(text: str) -> bytes:
    data = text.encode("utf-8", "surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(data)) + data
