"""Finding and reading the files that a user names."""

import codecs
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from modeltool.core.errors import InputError, nearest
from modeltool.core.files.ledger import note_inputs
from modeltool.core.limits import MAX_TEXT_BYTES, check_limit

PathLike = str | os.PathLike[str]

_BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8": (codecs.BOM_UTF8,),
}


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


def read_text(path: Path, most_bytes: int = MAX_TEXT_BYTES, encoding: str | None = None) -> str:
    """Decode a text file by its byte order mark, or else as `encoding` or UTF-8. Every line end becomes \\n."""
    note_inputs([path])
    try:
        check_limit(path.stat().st_size, most_bytes, "bytes of text", path)
        with path.open("rb") as file:
            head = file.read(4)
        encoding = next((name for name, marks in _BYTE_ORDER_MARKS.items() if head.startswith(marks)), encoding)
        text = path.read_text(encoding or "utf-8")
    except OSError as error:
        raise InputError(f"Cannot read '{path}': {error.strerror}.") from error
    except LookupError:
        raise InputError(f"--encoding '{encoding}' is unknown. Give a name such as cp1252, gbk or shift_jis.") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(
            f"'{path}' is neither {encoding or 'UTF-8'} text nor a known data format. Save it as UTF-8, or name a data "
            "file's encoding, as in --encoding cp1252."
        )
    return text.replace("\ufeff", "").replace("\x1a", "")


def sha256(path: Path) -> str:
    """The digest of a file, or of the files directly inside a folder."""
    if path.is_dir():
        return sha256_of_all(path, [file.name for file in path.iterdir() if file.is_file()])
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sha256_of_all(folder: Path, names: Iterable[str]) -> str:
    parts = [f"{name}:{sha256(folder / name)}" for name in sorted(names)]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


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
