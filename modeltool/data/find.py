"""Telling what kind of data a path holds."""

import glob
import re
import tarfile
import zipfile
from dataclasses import replace
from itertools import islice
from pathlib import Path

from modeltool.core.errors import InputError, some
from modeltool.core.files import existing, explain_impostor
from modeltool.data import arrays, folders, npy
from modeltool.data.archives import read_archives
from modeltool.data.coco import read_coco
from modeltool.data.features import read_features
from modeltool.data.lists import parse_labels, read_list
from modeltool.data.parquet import read_parquet
from modeltool.data.source import (
    SPLITS,
    ReadRequest,
    Source,
    choose_split,
    image_files,
    is_image_name,
    require_no_split,
)
from modeltool.data.text import lines, rows

_LIST_SUFFIXES = (".txt", ".csv", ".tsv")


def read_source(reference: str, request: ReadRequest, model_width: int | None) -> Source:
    paths = _expand(reference)
    labels = existing(request.labels_file, "The labels file") if request.labels_file else None
    if paths[0].is_dir():
        return _read_folder(paths[0], request, labels)
    source = _read_files(paths, request, model_width)
    return _with_labels(source, labels) if labels else source


def _expand(reference: str) -> list[Path]:
    """A path, a glob, or numbered shards as in data-{000..015}.tar."""
    if not Path(reference).exists():
        if span := re.search(r"\{(\d{1,6})\.\.(\d{1,6})\}", reference):
            numbers = [str(at).zfill(len(span[1])) for at in range(int(span[1]), int(span[2]) + 1)] or [span[0]]
            return [existing(reference.replace(span[0], number), "The shard") for number in numbers]
        if found := sorted(glob.glob(reference)):
            return [Path(path) for path in found]
    return [existing(reference, "The data")]


def _read_folder(folder: Path, request: ReadRequest, labels: Path | None) -> Source:
    if labels:
        return read_coco(labels, folder) if _is_json(labels) else read_list(labels, request, folder)
    if shards := sorted([*folder.glob("*.parquet"), *folder.glob("*/*.parquet")]) or sorted(folder.glob("*.tar")):
        return _read_files(shards, request, None)
    children = [child.name for child in folders.subfolders(folder)]
    if children and all(name.lower() in SPLITS for name in children):
        return _read_folder(folder / choose_split(children, request, folder), replace(request, split=None), None)
    if len(children) <= 1:
        texts = sorted(path for path in folder.iterdir() if path.suffix.lower() in _LIST_SUFFIXES)
        listings = [path for path in texts if path.is_file() and _lists_images(path)]
        if len(listings) > 1:
            raise InputError(f"'{folder}' has several label lists: {some(p.name for p in listings)}. Pass one.")
        if listings:
            return read_list(listings[0], request)
    require_no_split(request, folder)
    return folders.read_folder(folder)


def _lists_images(path: Path) -> bool:
    return any(is_image_name(cell) for _, cells in islice(rows(path), 50) for cell in cells)


def _is_json(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(64).removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{")


def _read_files(paths: list[Path], request: ReadRequest, model_width: int | None) -> Source:
    path = paths[0]
    if all(is_image_name(one.name) for one in paths):
        return image_files(paths)
    explain_impostor(path)
    with path.open("rb") as file:
        head = file.read(8)
    if head.startswith(b"PAR1"):
        return read_parquet(paths, request)
    if head.startswith((b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")):
        raise InputError(f"'{path}' is compressed, so it cannot be indexed. Decompress it (a plain .tar is fine).")
    if path.suffix == ".tar" or tarfile.is_tarfile(path):
        return read_archives(paths, request)
    if len(paths) > 1:
        raise InputError(f"The pattern matches {some(paths)}. Only images, tar and Parquet files can be joined.")
    if head.startswith(b"\x93NUMPY"):
        return arrays.from_arrays({"x": npy.read_npy(path)}, request, path)
    if head.startswith((b"PK", b"\x80")):
        return arrays.from_arrays(_read_zip_or_pickle(path, head.startswith(b"PK")), request, path)
    if _is_json(path):
        return read_coco(path, None)
    return read_list(path, request) if _lists_images(path) else read_features(path, request, model_width)


def _read_zip_or_pickle(path: Path, is_zip: bool) -> dict:
    found = npy.read_npz(path) if is_zip else {}
    if is_zip and not found:
        with zipfile.ZipFile(path) as archive:
            if not any(name.endswith("data.pkl") for name in archive.namelist()):
                raise InputError(f"'{path}' holds no arrays. Unpack a zip of images; save a spreadsheet as CSV.")
    return found or arrays.read_tensors(path, is_zip)


def _with_labels(source: Source, path: Path) -> Source:
    with path.open("rb") as file:
        is_array = file.read(6) == b"\x93NUMPY"
    if is_array:
        array = npy.read_npy(path)
        if array.dtype.hasobject or not array.ndim:
            raise InputError(f"'{path}' must hold one number or name for each sample.")
        count, fields = len(array), arrays.label_fields(array.open())
    else:
        numbered = list(lines(path))
        count = len(numbered)
        fields = parse_labels([[text for _, text in numbered]], [line for line, _ in numbered], path)
    if count != source.size:
        raise InputError(f"'{path}' has {count} labels for {source.size} samples. Give one for each, and no header.")
    return replace(replace(source, labels=None, target=None, class_names=None), **fields)
