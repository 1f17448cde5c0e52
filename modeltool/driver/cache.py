"""Results of stages, kept by a key of everything that they depend on.

An entry is a folder of files and an index of their digests. It appears by one rename, and is checked when it is
read, so neither a kill, a full disk nor a second run can make a wrong one count.
"""

import contextlib
import dataclasses
import json
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import ConfigDict, TypeAdapter

from modeltool.core.files import scratch_folder, sha256
from modeltool.core.messages import collect_warnings, logger, warn
from modeltool.core.report import plain

Value = TypeVar("Value")

_INDEX = "index.json"
_ENTRIES_A_STAGE = 4


@dataclasses.dataclass
class Cache:
    folder: Path | None
    work: Path
    near: Path = Path()  # the config's folder, from which the user's files are named
    imported: Callable[[], Iterable[Path]] = tuple  # the user's files so far: a stage may import more than its key knew
    reused: list[str] = dataclasses.field(default_factory=list)

    def stage(self, name: str, key: str, kind: type[Value], compute: Callable[[Path], Value]) -> tuple[Value, Path]:
        """Fetch or compute a stage: its value, and the folder into which `compute` wrote its files."""
        files = self.work / name
        entry = self.folder / f"{name}-{key[:32]}" if self.folder else None
        if entry is not None and (found := _fetch(entry, files, kind, self.near)) is not None:
            logger.info("Reusing the stage '%s'", name)
            self.reused.append(name)
            return found, files
        logger.info("Running the stage '%s'", name)
        files.mkdir()
        with collect_warnings() as warnings:
            value = compute(files)
        if entry is not None:
            try:
                code = {os.path.relpath(path, self.near): sha256(path) for path in self.imported()}
                _store(entry, files, {"value": plain(value, keep_nan=True), "warnings": warnings, "code": code})
                _evict(entry.parent, name)
            except OSError as error:
                warn(f"The cache in '{entry.parent}' cannot be written ({error.strerror}), so nothing is kept.")
        return value, files


def _fetch(entry: Path, files: Path, kind: type[Value], near: Path) -> Value | None:
    if not entry.is_dir():
        return None
    try:
        # The copy is what gets checked, so another run may remove the entry at any time.
        shutil.copytree(entry, files)
        digests = json.loads((files / _INDEX).read_bytes())
        (files / _INDEX).unlink()
        if digests != _digests(files):
            raise ValueError("damaged")
        document = json.loads((files / "value.json").read_bytes())
        if any(sha256(near / name) != digest for name, digest in document["code"].items()):
            raise ValueError("outdated")
        reader = TypeAdapter[Any](cast(Any, kind | None), config=ConfigDict(arbitrary_types_allowed=True))
        value = reader.validate_python(document["value"])
        os.utime(entry)
    except (OSError, ValueError, KeyError, TypeError):
        for folder in (entry, files):
            shutil.rmtree(folder, ignore_errors=True)
        return None
    for text in document["warnings"]:
        warn(text)
    return value


def _digests(folder: Path) -> dict[str, str]:
    return {path.name: sha256(path) for path in sorted(folder.iterdir())}


def _store(entry: Path, files: Path, document: dict[str, Any]) -> None:
    entry.parent.mkdir(parents=True, exist_ok=True)
    if not any(entry.parent.iterdir()):  # only in a folder of our own
        (entry.parent / ".gitignore").write_text("*\n")
    with scratch_folder(entry.parent) as scratch:
        draft = shutil.copytree(files, scratch / "entry")
        (draft / "value.json").write_text(json.dumps(document))
        (draft / _INDEX).write_text(json.dumps(_digests(draft)))
        with contextlib.suppress(OSError):  # another run was quicker
            draft.rename(entry)


def _evict(folder: Path, stage: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        entries = sorted(folder.glob(f"{stage}-{'[0-9a-f]' * 32}"), key=lambda entry: entry.stat().st_mtime)
        for entry in entries[:-_ENTRIES_A_STAGE]:
            shutil.rmtree(entry, ignore_errors=True)
