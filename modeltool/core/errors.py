"""The errors that users are meant to see, each with its exit status."""

import errno
import re
from collections.abc import Iterable
from difflib import get_close_matches

# torch on the CPU and ONNX Runtime raise their general errors when an allocation fails, so only the text tells.
_NO_MEMORY = re.compile(r"out of memory|bad_alloc|bad allocation|(can't|failed to) allocate memory", re.IGNORECASE)


class ModeltoolError(Exception):
    """Base of all expected failures. The message names the cause and the fix.

    A message of several lines takes an argument for each. The CLI escapes any other newline, such as a file name's.
    """

    exit_code = 4

    def __str__(self) -> str:
        return "\n".join(map(str, self.args))


class VerificationError(ModeltoolError):
    """A result was checked by running it, and it was wrong. It did not get the output's name."""

    exit_code = 1

    def __init__(self, *lines: str, model: object = None) -> None:
        super().__init__(*lines)
        self.model = model  # the wrong result, where there is one to keep as rejected


class InputError(ModeltoolError):
    """A file, an option or the data cannot be used."""

    exit_code = 2


class OutputIsInput(InputError):
    """Writing an output would replace a file that the command reads."""


class DeviceError(ModeltoolError):
    """A requested device or runtime is missing."""

    exit_code = 3


def brief(error: BaseException, width: int = 300) -> str:
    """One line for another library's exception."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
    return text if len(text) <= width else text[: width - 1] + "…"


def some(items: Iterable[object], most: int = 6) -> str:
    """The first few items, and a count of the rest."""
    listed = [str(item) for item in items]
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the nearest spelling, or nothing."""
    matches = get_close_matches(word, list(known), n=1)
    return f" Did you mean '{matches[0]}'?" if matches else ""


def missing_extra(what: str, extra: str) -> DeviceError:
    return DeviceError(f"{what} needs the '{extra}' extra. In the modeltool clone, run: pip install '.[{extra}]'")


def out_of_memory(error: BaseException | None) -> ModeltoolError | None:
    """The error to report if a failed allocation lies behind this one, whatever that blames."""
    while error is not None:
        if not isinstance(error, ModeltoolError):
            said = not isinstance(error, OSError) and _NO_MEMORY.search(str(error))
            if said and re.search(r"\bcuda", str(error), re.IGNORECASE):
                return DeviceError("The GPU ran out of memory. Lower --batch-size, or use --device cpu.")
            if said or isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
                return InputError("Out of memory. Lower --batch-size, or use a larger machine.")
        error = error.__cause__
    return None
