"""Telling the files that modeltool wrote from everybody else's, by their content."""

import json
import re
from collections.abc import Collection
from pathlib import Path

from modeltool.core.errors import InputError
from modeltool.core.files import is_input, is_stream, keeping_inputs
from modeltool.core.formats import sniff
from modeltool.load.onnx import own_manifest
from modeltool.load.onnxfile.external import external_files
from modeltool.load.onnxfile.read import read_onnx

LISTING, LISTING_VERSION = "modeltool.json", 1  # in a model that is a folder, it names the files that belong to it
_HEAD_BYTES = 2**16
# How each of our other files starts, by the end of its name. A spreadsheet may have saved the history again.
_SIGNATURES = {
    "plan.json": r'\{\s*"version": \d+,\s*"bits":',
    "report.json": r'\{\s*"report_version": \d+,',
    "manifest.json": r'\{\s*"version": \d+,\s*"passed": \w+,\s*"model":',
    ".model.json": r'\{\s*"version": \d+,\s*"format": "(onnx|tflite)",\s*"inputs":',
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
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES).replace(b"\0", b"").decode(errors="ignore")
        return re.match(pattern, head, re.DOTALL) is not None
    if path.suffix == ".data":
        model = path.with_suffix("")
        owners = (model, model.with_suffix(f".previous{model.suffix}"))
        return any(is_ours(owner) and path in external_files(read_onnx(owner).ir_model) for owner in owners)
    if sniff(path) == "onnx":  # another tool that edits our file keeps its metadata, and signs as the producer
        return read_onnx(path).ir_model.producer_name == "modeltool"
    return own_manifest(path) is not None


def described_format(path: Path) -> str | None:
    """The format of the model that a STEM.model.json of ours describes."""
    with keeping_inputs(apart=True):
        return ("tflite" if b'"tflite"' in path.read_bytes()[:64] else "onnx") if is_ours(path) else None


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
