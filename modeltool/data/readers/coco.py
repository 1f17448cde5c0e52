"""COCO annotations with their images."""

import json
from pathlib import Path

import numpy as np

from modeltool.core.errors import InputError, brief, some
from modeltool.core.files import read_text
from modeltool.data.source import ReadRequest, Source, image_files


def read_coco(path: Path, request: ReadRequest, images: Path | None = None) -> Source:
    try:
        document = json.loads(read_text(path))
        names = [str(image["file_name"]).replace("\\", "/") for image in document["images"]]
        ids = np.array([image["id"] for image in document["images"]])
        for position, note in enumerate(document["annotations"], 1):
            _, _, width, height = note["bbox"]
            note.update({"area": width * height, "iscrowd": 0} | note | {"id": position})
        document = {"info": {}, **document, "categories": document["categories"]}
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(
            f"'{path}' is not COCO JSON with images, annotations and categories ({brief(error, 80)})."
        ) from error
    split = path.stem.rpartition("_")[2]  # instances_val2017.json describes ../val2017
    near = [path.parent, path.parent / "images", path.parent.parent / split, path.parent.parent / "images"]
    base = images or next((folder for folder in near if names and (folder / names[0]).is_file()), path.parent)
    if missing := [name for name in names if not (base / name).is_file()]:
        raise InputError(
            f"'{path}' names images that are not in '{base}': {some(missing, 3)}. "
            f"Pass --data IMAGE_FOLDER --labels {path}"
        )
    return image_files([base / name for name in names], labels=ids, coco=document)
