"""Tar archives, indexed and never unpacked: class folders, or WebDataset shards."""

import json
import tarfile
from dataclasses import dataclass
from os.path import commonprefix
from pathlib import Path, PurePosixPath
from typing import Any

from modeltool.core.errors import InputError
from modeltool.load.data.audio import takes_sound
from modeltool.load.data.source import (
    LABEL_NAMES,
    SPLITS,
    ReadRequest,
    Source,
    damaged_if,
    is_image_name,
    is_sample_name,
    is_sound_name,
    named_labels,
    sample_files,
)
from modeltool.load.data.tables import parse_labels


@dataclass(frozen=True, slots=True)
class _Member:
    archive: Path
    name: str
    offset: int
    size: int

    def __str__(self) -> str:
        return f"{self.archive.name}/{self.name}"

    def read_bytes(self) -> bytes:
        with self.archive.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)

    @property
    def sample(self) -> tuple[Path, str, str]:
        """The key that a WebDataset sample's files share: their name up to its first dot."""
        folder, _, file = self.name.rpartition("/")
        return self.archive, folder, file.partition(".")[0]


def read_tar(paths: list[Path], request: ReadRequest) -> Source:
    members = [member for path in paths for member in _index(path)]
    images = [] if takes_sound(request.spec) else [m for m in members if is_image_name(m.name)]
    images = sorted(images or (m for m in members if is_sound_name(m.name)), key=lambda m: (m.archive, m.name))
    suffixes = [f".{key}" for key in _label_keys(request)] or [".cls", ".label"]
    samples = {image.sample for image in images}
    for suffix in [*suffixes, ".json"]:
        labels = {m.sample: m for m in members if m.name.endswith(suffix) and m.sample in samples}
        if labels:
            request.require_no_split(paths[0])
            return _web_dataset([image for image in images if not image.name.endswith(suffix)], labels, request)
    return _class_folders(images, request, paths[0])


def _label_keys(request: ReadRequest) -> tuple[str, ...]:
    keys = request.label_keys(lambda _: False)
    if len(keys) > 1:
        raise InputError("A tar archive gives one label a sample. For several, write a label list or Parquet.")
    return keys


def _index(path: Path) -> list[_Member]:
    members: dict[str, _Member] = {}
    with damaged_if((tarfile.TarError,), path), tarfile.open(path, "r:") as archive:
        while (info := archive.next()) is not None:
            name = str(PurePosixPath(info.name))
            if info.isfile():
                members[name] = _Member(path, name, info.offset_data, info.size)
            elif info.islnk() and (twin := members.get(str(PurePosixPath(info.linkname)))):
                members[name] = _Member(path, name, twin.offset, twin.size)
            elif info.issym() and is_sample_name(name):
                raise InputError(f"'{name}' in '{path}' is a link. Make the archive with tar --dereference.")
            archive.members.clear()  # type: ignore[attr-defined]
        if archive.offset + tarfile.BLOCKSIZE > path.stat().st_size:
            raise tarfile.ReadError("its end marker is missing")
    return list(members.values())


def _web_dataset(images: list[_Member], labels: dict[Any, _Member], request: ReadRequest) -> Source:
    for image in images:
        if image.sample not in labels:
            raise InputError(f"'{image.name}' in '{image.archive}' has no label file, and other samples do.")
    targets = [labels[image.sample] for image in images]
    if not targets or is_image_name(targets[0].name):
        return sample_files(images, target=lambda at: targets[at].read_bytes())
    cells = [_label_text(member, request) for member in targets]
    if None in cells and request.role == "calib":
        return sample_files(images)
    if None in cells:
        member = targets[cells.index(None)]
        raise InputError(f"'{member.name}' in '{member.archive}' has no label. Name its field with --label-key.")
    return sample_files(images, **parse_labels([list(map(str, cells))], range(1, len(cells) + 1), images[0].archive))


def _label_text(member: _Member, request: ReadRequest) -> str | None:
    try:
        text = member.read_bytes().decode(request.encoding or "utf-8-sig").strip()
    except (UnicodeError, LookupError):
        raise InputError(f"'{member}' is not {request.encoding or 'UTF-8'} text. See --encoding.") from None
    if not member.name.endswith(".json"):
        return text or None
    try:
        record = json.loads(text)
    except ValueError:
        return None
    if not isinstance(record, dict):
        return str(record)
    return next((str(record[key]) for key in _label_keys(request) or LABEL_NAMES if key in record), None)


def _class_folders(images: list[_Member], request: ReadRequest, path: Path, may_split: bool = True) -> Source:
    folders = [image.name.split("/")[:-1] for image in images]
    depth = len(commonprefix(folders))
    names = [parts[depth] for parts in folders if len(parts) > depth]
    if may_split and names and all(name.lower() in SPLITS for name in names):
        split = request.choose_split(names, path)
        inside = [image for image, parts in zip(images, folders, strict=True) if parts[depth : depth + 1] == [split]]
        return _class_folders(inside, request, path, may_split=False)
    if may_split and request.split not in (folders[0][:depth] if folders else []):
        request.require_no_split(path)
    if names and len(names) < len(images):
        raise InputError(f"'{path}' has class folders, and also images in no class. Remove those.")
    return sample_files(images, **named_labels(names), named_by_folder=True) if names else sample_files(images)
