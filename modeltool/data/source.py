"""What every kind of data becomes: numbered samples that are read on demand."""

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from modeltool.core.errors import InputError, nearest, some

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".avif")
SPLITS = ("train", "training", "calib", "calibration", "val", "valid", "validation", "dev", "test", "testing")
LABEL_NAMES = ("label", "labels", "target", "targets", "y", "class", "classes", "class_id", "category",
               "fine_label", "mask", "masks", "annotation", "cls", "gt")  # fmt: skip


@dataclass(frozen=True)
class Encoded:
    """An image file's bytes."""

    data: bytes


@dataclass(frozen=True)
class ReadRequest:
    """What the caller wants from a file that may hold more."""

    role: str = "data"  # or calib
    split: str | None = None
    input_keys: tuple[str, ...] = ()
    label_key: str | None = None
    labels_file: str | None = None
    model_inputs: tuple[str, ...] = ()

    @property
    def split_flag(self) -> str:
        return "--split" if self.role == "data" else "--calib-split"


@dataclass(frozen=True, eq=False)
class Source:
    size: int
    inputs: Callable[[int], dict[str, Any]]  # each value an array or `Encoded`
    name: Callable[[int], str] = str
    labels: np.ndarray | None = None  # where they are small enough to hold
    target: Callable[[int], Any] | None = None  # masks and other large targets
    class_names: tuple[str, ...] | None = None  # then `labels` are positions in this
    index_names: tuple[str, ...] | None = None  # what the file itself calls the label values 0, 1, ...
    named_by_folder: bool = False
    coco: dict[str, Any] | None = None


def is_image_name(name: str) -> bool:
    parts = name.replace("\\", "/").split("/")
    hidden = parts[-1].startswith(".") or "__MACOSX" in parts
    return name.lower().endswith(IMAGE_SUFFIXES) and not hidden


def image_files(paths: Sequence[Path], **more: Any) -> Source:
    return Source(len(paths), lambda at: {"image": read_file(paths[at])}, lambda at: str(paths[at]), **more)


def read_file(path: Path) -> Encoded:
    return Encoded(path.read_bytes())


def named_labels(names: Sequence[str], every_name: Iterable[str] = ()) -> dict[str, Any]:
    classes = tuple(sorted({*names, *every_name}))
    position = {name: at for at, name in enumerate(classes)}
    return {"labels": np.array([position[name] for name in names], np.int64), "class_names": classes}


def choose_split(available: Iterable[str], request: ReadRequest, source: object) -> str:
    """Scoring takes the one held-out split, and calibration the training split, unless told otherwise."""
    names = sorted(set(available))
    if request.split is not None:
        if request.split not in names:
            raise InputError(
                f"'{source}' has no split '{request.split}'.{nearest(request.split, names)} It has: {some(names)}."
            )
        return request.split
    fitting = [name for name in names if name.lower() in SPLITS[:4]]
    usual = fitting if request.role == "calib" else [name for name in names if name not in fitting]
    if len(names) > 1 and len(usual) != 1:
        raise InputError(f"'{source}' holds the splits {some(names)}. Choose one with {request.split_flag}.")
    return (usual or names)[0]


def require_no_split(request: ReadRequest, source: object) -> None:
    if request.split is not None:
        raise InputError(f"'{source}' has no splits. Leave out {request.split_flag}.")


class ByteRanges:
    """Thread-safe reads from an open file. Unlike a memory map, they do not pile up in memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._lock = file, threading.Lock()
        weakref.finalize(self, file.close)

    def read(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)
