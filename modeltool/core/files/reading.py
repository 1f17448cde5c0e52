"""Finding and reading the files that a user names."""

import hashlib
import os
import re
from pathlib import Path

from modeltool.core.errors import InputError, nearest
from modeltool.core.files.ledger import note_inputs
from modeltool.core.limits import MAX_TEXT_BYTES, check_limit
from modeltool.core.messages import warn

PathLike = str | os.PathLike[str]

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]


def existing(path: PathLike, what: str) -> Path:
    found = Path(os.path.expanduser(path))
    try:
        if not found.exists():
            siblings = os.listdir(found.parent) if found.parent.is_dir() else []
            raise InputError(f"{what} '{path}' does not exist.{nearest(found.name, siblings[:2000])}")
    except OSError as error:
        raise InputError(f"{what} '{path}' cannot be read: {error.strerror}.") from error
    if not (found.is_file() or found.is_dir()):
        raise InputError(f"{what} '{path}' is not a regular file. Save it to a file first.")
    note_inputs([found])
    return found


def read_text(path: Path, most_bytes: int = MAX_TEXT_BYTES) -> str:
    """Decode a text file, with \\n for every kind of line end."""
    from charset_normalizer import from_path

    note_inputs([path])
    try:
        check_limit(path.stat().st_size, most_bytes, "bytes of text", path)
        # The default threshold is meant for prose, and would reject tables of symbols and numbers.
        matches = from_path(path, cp_isolation=_ENCODINGS, threshold=100, preemptive_behaviour=False)
    except OSError as error:
        raise InputError(f"Cannot read '{path}': {error.strerror}.") from error
    # Bytes are hardly ever valid UTF-8 by chance, however much more another reading of them looks like prose.
    match = next((match for match in matches if match.encoding == "utf_8" and "\0" not in str(match)), matches.best())
    if match is None or "\0" in str(match):
        raise InputError(f"'{path}' is neither text nor a known data format. Save a table as CSV, in UTF-8.")
    if match.encoding != "utf_8":
        warn(f"'{path}' was read as {match.encoding}. If that is wrong, save it as UTF-8 with a byte order mark.")
    return re.sub(r"\r\n?", "\n", str(match).replace("\ufeff", "").replace("\x1a", ""))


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
