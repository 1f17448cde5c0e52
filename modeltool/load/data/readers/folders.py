"""Folders of images or sounds: one folder a class, images beside masks or beside their targets, or flat."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from modeltool.core.errors import InputError, some
from modeltool.load.data.audio import takes_sound
from modeltool.load.data.images import decode_picture
from modeltool.load.data.source import (
    ReadRequest,
    Source,
    is_image_name,
    is_sound_name,
    named_labels,
    sample_files,
)

_MASK_FOLDERS = ("masks", "labels", "annotations")
# Pairs such as noisy and clean are left out, since they may as well be two classes.
_PAIRED_FOLDERS = (
    ("input", "target"),
    ("inputs", "targets"),
    ("input", "gt"),
    ("lr", "hr"),
    ("lq", "gt"),
    ("lq", "hq"),
)


def subfolders(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if p.is_dir() and not p.name.startswith((".", "__")))


def files_below(folder: Path, is_wanted: Callable[[str], bool]) -> list[Path]:
    def refuse(error: OSError) -> NoReturn:
        raise error

    found, visited = [], set()
    for root, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        real = os.path.realpath(root)
        folders[:] = [] if real in visited else [name for name in folders if not name.startswith((".", "__"))]
        found += [] if real in visited else [Path(root, name) for name in files if is_wanted(name)]
        visited.add(real)
    return sorted(found)


def read_folder(folder: Path, request: ReadRequest) -> Source:
    """Read the sounds for a model that takes sound or where there are no images, and otherwise the images."""
    if not takes_sound(request.spec) and (images := _read(folder, is_image_name)).size:
        return images
    return _read(folder, is_sound_name)


def _read(folder: Path, is_wanted: Callable[[str], bool]) -> Source:
    children = {child.name: files_below(child, is_wanted) for child in subfolders(folder)}
    loose = sorted(path for path in folder.iterdir() if is_wanted(path.name) and not path.is_dir())
    masks = next((children[name] for name in _MASK_FOLDERS if children.get(name)), None)
    if masks and children.get("images"):
        masks = _partners(children["images"], masks, folder)
        return sample_files(children["images"], masks, target=lambda at: masks[at].read_bytes())
    lowered = {name.lower(): name for name in children}
    for pair in _PAIRED_FOLDERS:
        if lowered.keys() == set(pair) and is_wanted is is_image_name:
            return read_pairs(*(folder / lowered[name] for name in pair))
    paths = [path for files in children.values() for path in files]
    if not paths or (len(children) == 1 and next(iter(children)) in ("images", "data")):
        return sample_files(loose + paths)
    if loose:
        raise InputError(
            f"'{folder}' has class folders, and also samples in no class: {some(p.name for p in loose)}. "
            "Move those, or pass a label list."
        )
    names = [name for name, files in children.items() for _ in files]
    return sample_files(paths, **named_labels(names, children), named_by_folder=True)


def read_pairs(inputs: Path, targets: Path) -> Source:
    """Images, each with the image of the same name that the model should make of it."""
    images = files_below(inputs, is_image_name)
    wanted = _partners(images, files_below(targets, is_image_name), targets)
    return sample_files(images, wanted, target=lambda at: decode_picture(wanted[at].read_bytes()), has_pictures=True)


def _partners(images: list[Path], targets: list[Path], folder: Path) -> list[Path]:
    """Each image's target: the file with its stem, or with that stem less a scale, as 0801 is for 0801x4."""
    by_stem = {target.stem: target for target in targets}
    if len(by_stem) < len(targets):
        raise InputError(f"Targets in '{folder}' share names. Rename them, or list image and mask paths in a file.")
    found = [by_stem.get(image.stem) or by_stem.get(re.sub(r"_?x\d$", "", image.stem)) for image in images]
    if missing := [image.name for image, target in zip(images, found, strict=True) if target is None]:
        raise InputError(f"In '{folder}', no mask or target has the name of {some(missing)}.")
    return [target for target in found if target]
