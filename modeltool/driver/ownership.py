"""Telling the files that modeltool wrote from everybody else's, by their content."""

import json
import re
from collections.abc import Collection
from pathlib import Path

from modeltool.core.errors import InputError
from modeltool.core.files import is_input, is_stream, keeping_inputs
from modeltool.formats.base import Format
from modeltool.formats.table import (
    FORMATS,
    format_at,
    format_named,
    read_model,
)

LISTING, LISTING_VERSION = "modeltool.json", 1  # in a model that is a folder, it names the files that belong to it
_HEAD_BYTES = 2**16
_DESCRIBED = "|".join(kind.name for kind in FORMATS if kind.is_described)
_DESCRIPTION = rf'\{{\s*"version": \d+,\s*"format": "({_DESCRIBED})",\s*"inputs":'
# How each of our other files starts, by the end of its name. A spreadsheet may have saved the history again.
_SIGNATURES = {
    "plan.json": r'\{\s*"version": \d+,\s*"bits":',
    "report.json": r'\{\s*"report_version": \d+,',
    "manifest.json": r'\{\s*"version": \d+,\s*"passed": \w+,\s*"model":',
    ".model.json": _DESCRIPTION,
    "report.md": r"## modeltool [✅❌] ",
    "report.html": r"<!doctype html>.*<title>(Passed|Failed): .*<h1>(PASSED|FAILED): ",
    "junit.xml": r'<\?xml.*<testcase classname="modeltool"',
    "training.csv": r"version,step,epoch,phase,",
    "history.csv": r"(?=.*\bfailed_gates\b)(?=.*\bfidelity_db\b)|\s*$",
    ".png": r".?PNG.{,40}tEXtSoftwaremodeltool",
    LISTING: r'\{\s*"version": \d+,\s*"files":',
}


def is_ours(path: Path) -> bool:
    """Whether modeltool wrote this file or folder, and may move it: the running command does not read it."""
    if not path.exists() or is_stream(path) or is_input(path):
        return False
    with keeping_inputs(apart=True):
        try:
            return _is_ours(path)
        except (InputError, OSError):
            return False


def _is_ours(path: Path) -> bool:
    if path.is_dir():
        return bool(listed_in(path))
    if pattern := next((pattern for ending, pattern in _SIGNATURES.items() if path.name.endswith(ending)), None):
        return re.match(pattern, _head(path), re.DOTALL) is not None
    if path.suffix == ".data":
        model = path.with_suffix("")
        owners = (model, model.with_suffix(f".previous{model.suffix}"))
        return any(is_ours(owner) and path in format_at(owner).data_files(owner) for owner in owners)
    return format_at(path).is_ours(read_model(path))


def described_format(path: Path) -> Format | None:
    """The format of the model that a STEM.model.json of ours describes."""
    if not is_ours(path):
        return None
    with keeping_inputs(apart=True):
        found = re.match(_DESCRIPTION, _head(path))
    return format_named(found[1]) if found else None


def _head(path: Path) -> str:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES).replace(b"\0", b"").decode(errors="ignore")


def write_listing(folder: Path) -> None:
    """List a new folder's files. Its configs come first, since no reader opens the model without them."""
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    names.sort(key=lambda name: "/" in name or not name.endswith("config.json"))
    (folder / LISTING).write_text(json.dumps({"version": LISTING_VERSION, "files": names}, indent=2) + "\n")


def listed_in(folder: Path) -> list[str]:
    """The files of a model that is a folder, with the listing itself last. Empty for any other folder."""
    with keeping_inputs(apart=True):
        try:
            names = [str(name) for name in json.loads((folder / LISTING).read_bytes())["files"]]
        except (OSError, ValueError, KeyError, TypeError):
            return []
    return [*(name for name in names if (folder / name).resolve().is_relative_to(folder.resolve())), LISTING]


def require_ours(path: Path, listed: Collection[str] = ()) -> Path:
    """Refuse a name that we chose, if somebody else's file has it. `listed` are the names that a folder vouches for."""
    is_listed = any(path.match(name) for name in listed)
    if path.exists() and not is_stream(path) and not is_listed and not is_ours(path):
        raise InputError(f"'{path}' exists, and modeltool did not write it. Move it away, or choose another -o.")
    return path
