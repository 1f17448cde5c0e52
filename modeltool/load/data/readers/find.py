"""Telling what kind of data a path holds, and handing it to its reader."""

import glob
import re
import tarfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from modeltool.core.errors import InputError, some
from modeltool.core.files import existing, explain_impostor, note_inputs
from modeltool.core.messages import warn
from modeltool.load.data.arrays import label_fields
from modeltool.load.data.readers.coco import read_coco
from modeltool.load.data.readers.features import read_features
from modeltool.load.data.readers.folders import read_folder, read_pairs, subfolders
from modeltool.load.data.readers.lists import read_list
from modeltool.load.data.readers.numpy_files import DAMAGE, map_npy, read_npy, read_npz
from modeltool.load.data.readers.parquet import read_parquet
from modeltool.load.data.readers.sentences import TEXT_SUFFIXES, read_sentences
from modeltool.load.data.readers.tar import read_tar
from modeltool.load.data.readers.tensors import read_tensors
from modeltool.load.data.readers.yolo import YAML_SUFFIXES, read_yolo
from modeltool.load.data.source import SPLITS, ReadRequest, Source, damaged_if, is_sample_name, sample_files
from modeltool.load.data.tables import lines, parse_labels, rows

_LIST_SUFFIXES = (".txt", ".csv", ".tsv")


@dataclass(frozen=True)
class Format:
    matches: Callable[[Path, ReadRequest], bool]
    read: Callable[[Any, ReadRequest], Source]
    joins: bool = False  # whether `read` takes a list of shards, in place of one path


FORMATS = (  # the first that matches reads the file
    Format(lambda path, request: request.spec.takes_tokens and path.suffix.lower() in TEXT_SUFFIXES, read_sentences),
    Format(lambda path, _: path.suffix.lower() in YAML_SUFFIXES, read_yolo),
    Format(lambda path, _: _starts_with(path, b"PAR1"), read_parquet, joins=True),
    Format(lambda path, _: path.suffix == ".tar" or tarfile.is_tarfile(path), read_tar, joins=True),
    Format(lambda path, _: _starts_with(path, np.lib.format.MAGIC_PREFIX), read_npy),
    Format(lambda path, _: _zip_holds(path, ".npy"), read_npz),
    Format(lambda path, _: _zip_holds(path, "data.pkl") or _starts_with(path, b"\x80"), read_tensors),
    Format(lambda path, _: path.suffix.lower() == ".json" or _starts_with(path, b"{"), read_coco),
    Format(lambda path, request: _lists_files(path, request), read_list),
    Format(lambda path, _: True, read_features),
)


def read_source(reference: str, request: ReadRequest) -> Source:
    paths, labels_file = _expand(reference), request.options.labels if request.role == "data" else None
    labels = existing(labels_file, "The labels file") if labels_file else None
    if paths[0].is_dir():
        return _read_folder(paths[0], request, labels)
    source = _read_files(paths, request)
    return _with_labels(source, labels, request.encoding) if labels else source


def _expand(reference: str) -> list[Path]:
    """List the files of a path, a glob, or numbered shards as in data-{000..015}.tar."""
    if not Path(reference).exists():
        if span := re.search(r"\{(\d{1,6})\.\.(\d{1,6})\}", reference):
            numbers = [str(at).zfill(len(span[1])) for at in range(int(span[1]), int(span[2]) + 1)] or [span[0]]
            return [existing(reference.replace(span[0], number), "The shard") for number in numbers]
        if found := sorted(glob.glob(reference)):
            return [Path(path) for path in found]
    return [existing(reference, "The data")]


def _read_folder(folder: Path, request: ReadRequest, labels: Path | None) -> Source:
    if labels and labels.is_dir():
        return read_pairs(folder, labels)
    if labels:
        return (read_coco if _starts_with(labels, b"{") else read_list)(labels, request, folder)
    if (folder / "data.yaml").is_file() and any(folder.glob("**/labels")):
        return read_yolo(folder / "data.yaml", request)
    if shards := sorted([*folder.glob("*.parquet"), *folder.glob("*/*.parquet")]) or sorted(folder.glob("*.tar")):
        return _read_files(shards, request)
    children = [child.name for child in subfolders(folder)]
    if children and all(name.lower() in SPLITS for name in children):
        return _read_split(folder, children, request)
    if len(children) <= 1:
        texts = sorted(path for path in folder.iterdir() if path.suffix.lower() in _LIST_SUFFIXES)
        listings = [path for path in texts if path.is_file() and _lists_files(path, request)]
        if len(listings) > 1:
            raise InputError(f"'{folder}' has several label lists: {some(p.name for p in listings)}. Pass one.")
        if listings:
            return read_list(listings[0], request)
    request.require_no_split(folder)
    return read_folder(folder, request)


def _read_split(folder: Path, splits: list[str], request: ReadRequest) -> Source:
    """Read one of a folder's splits. Beside a test split, the validation split is the one to score."""
    training, validation = ([name for name in splits if name.lower().startswith(word)] for word in ("train", "val"))
    if request.role == "data" and request.split is None and validation and len(splits) > len(training) + 1:
        warn(f"Of the splits in '{folder}', '{validation[0]}' is scored. Choose another with --split.")
        request = replace(request, split=validation[0])
    chosen = request.choose_split(splits, folder)
    source = _read_folder(folder / chosen, replace(request, split=None), None)
    return replace(source, calib_split=next((name for name in training if name != chosen), None))


def _lists_files(path: Path, request: ReadRequest) -> bool:
    return any(is_sample_name(cell) for _, cells in islice(rows(path, request.encoding), 50) for cell in cells)


def _starts_with(path: Path, *marks: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(64).removeprefix(b"\xef\xbb\xbf").lstrip().startswith(marks)


def _zip_holds(path: Path, suffix: str) -> bool:
    if not _starts_with(path, b"PK\3\4", b"PK\5\6"):
        return False
    with damaged_if(DAMAGE, path), zipfile.ZipFile(path) as archive:
        if not any(name.endswith((".npy", "data.pkl")) for name in archive.namelist()):
            raise InputError(f"'{path}' holds no arrays. Unpack a zip of images; save a spreadsheet as CSV.")
        return any(name.endswith(suffix) for name in archive.namelist())


def _read_files(paths: list[Path], request: ReadRequest) -> Source:
    if all(is_sample_name(path.name) for path in paths):
        return sample_files(paths)
    note_inputs(paths)
    explain_impostor(path := paths[0])
    if _starts_with(path, b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"):
        raise InputError(f"'{path}' is compressed, so it cannot be indexed. Decompress it (a plain .tar is fine).")
    found = next(row for row in FORMATS if row.matches(path, request))
    if len(paths) > 1 and not found.joins:
        raise InputError(f"The pattern matches {some(paths)}. Only images, tar and Parquet files can be joined.")
    return found.read(paths if found.joins else path, request)


def _with_labels(source: Source, path: Path, encoding: str | None) -> Source:
    if _starts_with(path, np.lib.format.MAGIC_PREFIX):
        array = np.atleast_1d(map_npy(path))
        count, fields = len(array), label_fields(array)
    else:
        numbered = list(lines(path, encoding))
        count = len(numbered)
        fields = parse_labels([[text for _, text in numbered]], [line for line, _ in numbered], path)
    if count != source.size:
        raise InputError(f"'{path}' has {count} labels for {source.size} samples. Give one for each, and no header.")
    return replace(replace(source, labels=None, target=None, class_names=None, columns=None), **fields)
