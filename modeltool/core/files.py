"""File handling: inputs stay as they are, and outputs appear whole or not at all."""

import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from modeltool.core.errors import InputError, nearest
from modeltool.core.limits import MAX_TEXT_BYTES, check_limit
from modeltool.core.messages import warn

PathLike = str | os.PathLike[str]

_SCRATCH, _SECONDS_TO_LOCK = ".modeltool-scratch-", 10
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]


def existing(path: PathLike, what: str) -> Path:
    found = Path(path).expanduser()
    try:
        if not found.exists():
            siblings = os.listdir(found.parent) if found.parent.is_dir() else []
            raise InputError(f"{what} '{path}' does not exist.{nearest(found.name, siblings[:2000])}")
    except OSError as error:
        raise InputError(f"{what} '{path}' cannot be read: {error.strerror}.") from error
    if not (found.is_file() or found.is_dir()):
        raise InputError(f"{what} '{path}' is not a regular file. Save it to a file first.")
    return found


def check_output(output: Path, inputs: Iterable[object]) -> Path:
    """Refuse, before any work, an output that would replace an input or cannot be written."""
    if output.is_dir():
        raise InputError(f"The output '{output}' is a folder. Give -o a file name.")
    for source in inputs:
        if not isinstance(source, str | os.PathLike):
            continue
        if output.exists() and os.path.exists(source) and output.samefile(source):
            raise InputError(f"The output '{output}' is also an input. Choose another name with -o.")
    folder = next(parent for parent in output.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write in '{folder}'. Choose another place with -o.")
    return output


@contextmanager
def staged(output: Path) -> Iterator[Path]:
    """Yield a scratch path with the output's name, and move it into place if the block succeeds.

    Files written beside it (ONNX external data) move first, so the main file never points at nothing.
    """
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(output.parent) as scratch:
            yield scratch / output.name
            for written in sorted(scratch.iterdir(), key=lambda path: path.name == output.name):
                move_into_place(written, output.parent / written.name)
    except OSError as error:
        raise cannot_write(output, error) from error


def move_into_place(written: Path, output: Path) -> None:
    with written.open("r+b") as file:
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
                    shutil.rmtree(lock.parent, ignore_errors=True)
    folder = Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=parent))
    try:
        with FileLock(folder / "lock"):
            (folder / "files").mkdir()
            yield folder / "files"
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def cannot_write(output: Path, error: OSError) -> InputError:
    return InputError(f"Cannot write '{output}': {error.strerror or error}. Free space or write elsewhere.")


def read_text(path: Path, most_bytes: int = MAX_TEXT_BYTES) -> str:
    """Decode a text file, with \\n for every kind of line end."""
    from charset_normalizer import from_path

    check_limit(path.stat().st_size, most_bytes, "bytes of text", path)
    # The default threshold is meant for prose, and would reject tables of symbols and numbers.
    match = from_path(path, cp_isolation=_ENCODINGS, threshold=100).best()
    if match is None or "\0" in str(match):
        raise InputError(f"'{path}' is neither text nor a known data format. Save a table as CSV, in UTF-8.")
    if match.encoding != "utf_8":
        warn(f"'{path}' was read as {match.encoding}. If that is wrong, save it as UTF-8 with a byte order mark.")
    return re.sub(r"\r\n?", "\n", str(match).replace("\ufeff", "").replace("\x1a", ""))


def write_text(output: Path, text: str) -> None:
    with staged(output) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def sha256(path: Path) -> str:
    """The digest of a file, or of the files directly inside a folder."""
    if path.is_dir():
        parts = [f"{file.name}:{sha256(file)}" for file in sorted(path.iterdir()) if file.is_file()]
        return hashlib.sha256("\n".join(parts).encode()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def explain_impostor(path: Path) -> None:
    """Name the things that failed downloads leave behind under a model's or a data set's name."""
    try:
        with path.open("rb") as file:
            head = file.read(512)
    except OSError as error:
        raise InputError(f"Cannot read '{path}': {error.strerror}.") from error
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        raise InputError(f"'{path}' is empty. Save or download it again.")
    if text.startswith(b"version https://git-lfs"):
        raise InputError(f"'{path}' is a Git LFS pointer, not the file itself. Run: git lfs pull")
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        raise InputError(f"'{path}' is an HTML page, probably from a failed download. Download it again.")
