"""Folders of images: one folder a class, images beside masks, or flat."""

import os
from pathlib import Path

from modeltool.core.errors import InputError, some
from modeltool.data.source import Source, image_files, is_image_name, named_labels

_MASK_FOLDERS = ("masks", "labels", "annotations")


def subfolders(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if p.is_dir() and not p.name.startswith((".", "__")))


def images_below(folder: Path) -> list[Path]:
    found, visited = [], set()
    for root, folders, files in os.walk(folder, followlinks=True):
        real = os.path.realpath(root)
        folders[:] = [] if real in visited else [name for name in folders if not name.startswith((".", "__"))]
        found += [] if real in visited else [Path(root, name) for name in files if is_image_name(name)]
        visited.add(real)
    return sorted(found)


def read_folder(folder: Path) -> Source:
    children = {child.name: images_below(child) for child in subfolders(folder)}
    loose = sorted(path for path in folder.iterdir() if is_image_name(path.name) and path.is_file())
    masks = next((children[name] for name in _MASK_FOLDERS if children.get(name)), None)
    if masks and children.get("images"):
        return _with_masks(children["images"], masks, folder)
    paths = [path for images in children.values() for path in images]
    if not paths or (len(children) == 1 and next(iter(children)) in ("images", "data")):
        return image_files(loose + paths)
    if loose:
        raise InputError(
            f"'{folder}' has class folders, and also images in no class: {some(p.name for p in loose)}. "
            "Move those, or pass a label list."
        )
    names = [name for name, images in children.items() for _ in images]
    return image_files(paths, **named_labels(names, children), named_by_folder=True)


def _with_masks(images: list[Path], masks: list[Path], folder: Path) -> Source:
    by_stem = {mask.stem: mask for mask in masks}
    if missing := [image.name for image in images if image.stem not in by_stem]:
        raise InputError(f"In '{folder}', no mask has the name of {some(missing)}.")
    if len(by_stem) < len(masks):
        raise InputError(f"Masks in '{folder}' share names. Pass a list of image and mask paths instead.")
    return image_files(images, target=lambda at: by_stem[images[at].stem].read_bytes())
