"""Writing outputs: each appears whole or not at all, and none replaces an input."""

import errno
import os
import re
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from modeltool.core.errors import InputError
from modeltool.core.files.ledger import declare_output, note_inputs, require_no_input

_SCRATCH, _SECONDS_TO_LOCK = ".modeltool-scratch-", 10


def check_output(output: Path, inputs: Iterable[object] = ()) -> Path:
    """Declare an output before any work, and refuse one that would replace an input or cannot be written.

    Inputs need not be listed, since each is noted when it is found. Those that are get their refusal sooner.
    """
    note_inputs(source for source in inputs if isinstance(source, str | os.PathLike))
    try:
        if output.is_dir():
            raise InputError(f"The output '{output}' is a folder. Give it a file name.")
        if is_stream(output):
            require_no_input(output)
            return output
        declare_output(output)
        folder = next(parent for parent in output.absolute().parents if parent.exists())
    except OSError as error:
        raise cannot_write(output, error) from error
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write in '{folder}'. Choose another place with -o.")
    return output


def is_stream(path: Path) -> bool:
    """Whether a path is a pipe, a device or an open descriptor, which are written to and never replaced."""
    is_descriptor = re.fullmatch(r"/dev/(stdout|stderr|fd/\d+)|/proc/\w+/fd/\d+", os.path.abspath(path))
    return path.exists() and bool(is_descriptor or not (path.is_file() or path.is_dir()))


def beside(output: Path, suffix: str) -> Path:
    """Name a file that goes with an output. Nothing can stand beside a stream, so there it is thrown away."""
    return Path(os.devnull) if is_stream(output) else output.with_suffix(suffix)


@contextmanager
def staged(output: Path) -> Iterator[Path]:
    """Yield a scratch path with the output's name, and move it into place if the block succeeds.

    Files written beside it (ONNX external data) move first, so the main file never points at nothing.
    """
    try:
        folder = Path(tempfile.gettempdir()) if is_stream(output) else output.parent
        folder.mkdir(parents=True, exist_ok=True)
        with scratch_folder(folder) as scratch:
            yield scratch / output.name
            written = sorted(scratch.iterdir(), key=lambda path: path.name == output.name)
            if is_stream(output) and len(written) > 1:
                raise InputError(f"The result is several files, so it cannot go to '{output}'. Name a file.")
            for path in written:
                move_into_place(path, output.parent / path.name)
    except OSError as error:
        raise cannot_write(output, error) from error


def move_into_place(written: Path, output: Path) -> None:
    require_no_input(output)
    with written.open("r+b") as file:
        if is_stream(output):
            with output.open("ab") as stream:
                shutil.copyfileobj(file, stream)
            return
        os.fsync(file.fileno())
    written.replace(output)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """An empty, hidden folder that goes away. Those that a killed process left behind go with it."""
    from filelock import FileLock

    for lock in parent.glob(f"{_SCRATCH}*/lock"):
        with suppress(OSError):  # a living process holds its lock, and one that has just started is about to
            if time.time() - lock.stat().st_mtime > _SECONDS_TO_LOCK:
                with FileLock(lock, blocking=False):
                    pass  # its owner is gone. The lock is closed first, since Windows removes no open file.
                shutil.rmtree(lock.parent, ignore_errors=True)
    folder = Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=parent))
    try:
        with FileLock(folder / "lock"):
            (folder / "files").mkdir()
            yield folder / "files"
    except BaseException as error:
        _drop_locals(error)
        raise
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _drop_locals(error: BaseException | None) -> None:
    """An error's frames keep sessions and arrays alive, and Windows removes no file that one of those maps."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


def is_scratch(path: object) -> bool:
    return _SCRATCH in str(path)


def sole_publisher() -> AbstractContextManager[object]:
    """A lock for the moment in which finished files get their names, so that two runs never mix theirs.

    It is one for all of a user's commands, so that no lock file is left beside an output. A holder may take it again.
    """
    from filelock import FileLock

    user = "" if sys.platform == "win32" else os.getuid()  # there, each user has a temporary folder
    return FileLock(Path(tempfile.gettempdir(), f"modeltool-publisher{user}.lock"), is_singleton=True)


def why_no_room(error: BaseException | None) -> OSError | None:
    """The full disk or the quota behind an error. Writers in C++ and Rust pass on only the system's words for it."""
    while error is not None:
        for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            if os.strerror(number) in str(error):
                return OSError(number, os.strerror(number))
        error = error.__cause__ or error.__context__
    return None


def cannot_write(output: Path, error: OSError) -> InputError:
    return InputError(f"Cannot write '{output}': {error.strerror or error}. Free space or write elsewhere.")


def write_text(output: Path, text: str) -> None:
    with staged(output) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")
