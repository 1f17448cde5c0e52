"""Replacing a model that is a folder, which may also hold the user's own files."""

import ctypes
import errno
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from modeltool.core.files.ledger import require_no_input
from modeltool.core.files.writing import scratch_folder

_AT_FDCWD, _RENAME_EXCHANGE, _RENAME_SWAP = -100, 2, 2  # from the headers of Linux and of macOS


def replace_in_folder(folder: Path, old: Sequence[str], new: Mapping[str, Path]) -> None:
    """Take the files named `old` out of a folder and put `new` in, by their names in it. All others stay.

    The new folder is put together beside the old one, and one call exchanges the two. A reader or a kill therefore
    finds one model or the other. Where no exchange is possible, the files are replaced one by one. For that case,
    `old` and `new` each start with the file without which no reader opens the model.
    """
    folder = folder.resolve()
    for name in (*old, *new):
        require_no_input(folder / name)
    if not folder.exists():
        _create(folder, new)
    elif not _exchanged(folder, old, new):
        _replace_one_by_one(folder, old, new)
    if not new and not _is_current(folder):
        with suppress(OSError):  # it holds the user's files
            folder.rmdir()


def can_be_moved(folder: Path) -> bool:
    """Whether a folder can give way to another. A mount point cannot, and the current folder would be lost."""
    return os.access(folder.parent, os.W_OK) and not os.path.ismount(folder) and not _is_current(folder)


def _is_current(folder: Path) -> bool:
    return Path.cwd().resolve().is_relative_to(folder)


def _create(folder: Path, new: Mapping[str, Path]) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(folder.parent) as scratch:
        _gather(new, scratch / "new")
        (scratch / "new").rename(folder)


def _exchanged(folder: Path, old: Sequence[str], new: Mapping[str, Path]) -> bool:
    if not can_be_moved(folder):
        return False
    with scratch_folder(folder.parent) as scratch:
        twin = scratch / "twin"
        try:
            # Hard links take no room, and keep each of the user's files the very same file.
            shutil.copytree(folder, twin, symlinks=True, copy_function=os.link)
            if twin.stat().st_uid != folder.stat().st_uid:
                return False
            _remove(twin, old)
            _gather(new, twin)
            _exchange(twin, folder)
        except OSError:  # nothing has changed yet
            return False
        _rescue_latest(twin, folder, old)
    return True


def _exchange(first: Path, second: Path) -> None:
    """Swap two folders in one step. Python has no call for it."""
    library = ctypes.CDLL(None, use_errno=True) if sys.platform != "win32" else None
    one, other = os.fsencode(first), os.fsencode(second)
    if on_linux := getattr(library, "renameat2", None):
        failed = on_linux(_AT_FDCWD, one, _AT_FDCWD, other, _RENAME_EXCHANGE)
    elif on_macos := getattr(library, "renamex_np", None):
        failed = on_macos(one, other, _RENAME_SWAP)
    else:
        raise OSError(errno.ENOSYS, "This system cannot exchange two folders")
    if failed:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _rescue_latest(former: Path, folder: Path, old: Sequence[str]) -> None:
    """Bring over what another program saved into the folder while its twin was being put together."""
    _remove(former, old)
    for file in [path for path in former.rglob("*") if path.is_file() and not path.is_symlink()]:
        place = folder / file.relative_to(former)
        if not place.exists() or file.stat().st_mtime_ns > place.stat().st_mtime_ns:
            place.parent.mkdir(parents=True, exist_ok=True)
            file.replace(place)


def _replace_one_by_one(folder: Path, old: Sequence[str], new: Mapping[str, Path]) -> None:
    """Files of the two models never stand together, and the first file is there only while all of its own are."""
    with scratch_folder(folder) as scratch:
        _gather(new, scratch)
        _remove(folder, old)
        for name in reversed(list(new)):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).replace(folder / name)


def _gather(files: Mapping[str, Path], folder: Path) -> None:
    """Put the files into a folder under their names, and on to its disk."""
    folder.mkdir(exist_ok=True)
    for name, source in files.items():
        file = folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.unlink(missing_ok=True)  # it would be a link to a file of the folder that is being replaced
        try:
            os.link(source, file)
        except OSError:  # another disk, or one without links
            shutil.copyfile(source, file)
        with file.open("r+b") as opened:
            os.fsync(opened.fileno())


def _remove(folder: Path, names: Sequence[str]) -> None:
    """Remove the files, and the inner folders that held nothing else."""
    for name in names:
        (folder / name).unlink(missing_ok=True)
        for inner in Path(name).parents[:-1]:
            with suppress(OSError):
                (folder / inner).rmdir()
