"""What every kind of data becomes: numbered samples that are read on demand."""

import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from modeltool.core.errors import InputError, brief, nearest, some
from modeltool.core.files import note_inputs
from modeltool.core.spec import InputSpec
from modeltool.options.groups import DataOptions

# The last few of each kind need a plug-in. They count, so that they are refused by name and not passed over.
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".jpe", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm",
                  ".pbm", ".pnm", ".avif", ".jp2", ".tga", ".heic", ".heif", ".jxl", ".dcm")  # fmt: skip
SOUND_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".m4a", ".oga", ".aiff", ".aif", ".aifc", ".au", ".caf",
                  ".w64", ".sph", ".aac", ".wma", ".amr")  # fmt: skip
SAMPLE_SUFFIXES = IMAGE_SUFFIXES + SOUND_SUFFIXES
SPLITS = ("train", "training", "calib", "calibration", "val", "valid", "validation", "dev", "test", "testing")
LABEL_NAMES = ("label", "labels", "target", "targets", "y", "class", "classes", "class_id", "category",
               "fine_label", "mask", "masks", "annotation", "cls", "gt")  # fmt: skip
TRANSCRIPT_NAMES = ("text", "transcript", "transcription", "sentence")
NO_LABELS = "none"  # as a --label-key
GLIMPSED = 256  # samples that show what kind of values a column holds

Item = TypeVar("Item")


@dataclass(frozen=True)
class ReadRequest:
    """What the caller wants from a file that may hold more."""

    spec: InputSpec
    options: DataOptions
    role: str  # data or calib
    split: str | None
    output_names: Callable[[], Sequence[str]] = tuple  # it may have to run the model, so ask only in doubt

    @property
    def wants_no_labels(self) -> bool:
        return self.options.label_key == (NO_LABELS,)

    def label_keys(self, is_present: Callable[[str], bool]) -> tuple[str, ...]:
        """The columns that --label-key names. Calibration data need not have them."""
        keys = self.options.label_key
        is_optional = self.role == "calib" or self.wants_no_labels
        return () if is_optional and not all(map(is_present, keys)) else keys

    @property
    def model_inputs(self) -> list[str]:
        return [tensor.name for tensor in self.spec.tensors]

    @property
    def encoding(self) -> str | None:
        return self.options.encoding

    @property
    def split_flag(self) -> str:
        return "--split" if self.role == "data" else "--calib-split"

    def choose_split(self, available: Iterable[str], source: object) -> str:
        """Pick the split asked for, or else the held-out one to score and the training one to calibrate."""
        names = sorted(set(available))
        if self.split not in (None, *names):
            hint = nearest(str(self.split), names)
            raise InputError(f"'{source}' has no split '{self.split}'.{hint} It has: {some(names)}.")
        usual = [name for name in names if (name.lower() in SPLITS[:4]) == (self.role == "calib")]
        if self.split is None and len(names) > 1 and len(usual) != 1:
            raise InputError(f"'{source}' holds the splits {some(names)}. Choose one with {self.split_flag}.")
        return self.split or (usual or names)[0]

    def in_split(self, items: list[Item], splits: Sequence[str | None], source: object) -> list[Item]:
        """Keep the items of the chosen split, or all if any belongs to none."""
        if not splits or None in splits:
            self.require_no_split(source)
            return items
        chosen = self.choose_split(map(str, splits), source)
        return [item for item, split in zip(items, splits, strict=True) if split == chosen]

    def require_no_split(self, source: object) -> None:
        if self.split is not None:
            raise InputError(f"'{source}' has no splits. Leave out {self.split_flag}.")


@dataclass(frozen=True, eq=False)
class Pairs:
    """Two texts a sample. For an embedding model, sample n's inputs are those of its text n % 2."""

    texts: Sequence[Sequence[str]]
    task: str | None  # similarity or retrieval, where the table shows it
    other: Callable[[int], dict[str, Any]] | None  # for an embedding model, the inputs of the other text


@dataclass(frozen=True, eq=False)
class LabelColumns:
    """The columns, arrays or batch keys beside the inputs. Any of them may be labels, and is read only if it is."""

    names: tuple[str, ...]
    chosen: tuple[str, ...]  # by --label-key, in its order, or else by a usual name
    are_stated: bool  # by --label-key
    read: Callable[[Sequence[str]], dict[str, Any]]  # the source's fields, with these columns as its labels
    glimpse: Callable[[str], np.ndarray]  # a column's values for some samples from across the data


@dataclass(frozen=True, eq=False)
class Source:
    size: int
    inputs: Callable[[int], dict[str, Any]]  # each value is an array, or the bytes of an image or sound file
    name: Callable[[int], str] = str
    labels: np.ndarray | None = None  # where they are small enough to hold
    target: Callable[[int], Any] | None = None  # masks and other large targets
    class_names: tuple[str, ...] | None = None  # then `labels` are positions in this
    index_names: tuple[str, ...] | None = None  # what the file itself calls the label values 0, 1, ...
    columns: LabelColumns | None = None  # the fields above are filled from these when the data is opened
    column_names: tuple[str, ...] | None = None  # where a sample's labels are a row, from these columns
    named_by_folder: bool = False
    coco: dict[str, Any] | None = None
    has_pictures: bool = False  # each target is an image that the output should look like
    batch_size: int | None = None  # of a stream that came in batches
    pairs: Pairs | None = None
    has_sound: bool = False  # where the samples' names do not tell
    calib_split: str | None = None  # another split of the same data set, fit to calibrate on
    raw: Callable[[int], Any] | None = None  # the texts or the sound file that a sample's inputs were made from
    preparation: str | None = None  # how the inputs were made, where that is not `Preprocess`
    spec: InputSpec | None = None  # the model's inputs, where the data adds to what is known of them


def is_sample_name(name: str, suffixes: tuple[str, ...] = SAMPLE_SUFFIXES) -> bool:
    parts = name.replace("\\", "/").split("/")
    hidden = parts[-1].startswith(".") or "__MACOSX" in parts
    return name.lower().endswith(suffixes) and not hidden


def is_image_name(name: str) -> bool:
    return is_sample_name(name, IMAGE_SUFFIXES)


def is_sound_name(name: str) -> bool:
    return is_sample_name(name, SOUND_SUFFIXES)


def listed_file(folder: Path, name: str) -> Path | None:
    """Find the file that a list names, though it was written with Windows' slashes or macOS's accents."""
    name = name.replace("\\", "/")
    spellings = (name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD")))
    return next((folder / spelling for spelling in spellings if os.path.isfile(folder / spelling)), None)


def sample_files(paths: Sequence[Any], targets: Sequence[Path] = (), **more: Any) -> Source:
    """A source of image or sound files: paths, or anything else that has `read_bytes`."""
    note_inputs(path for path in (*paths, *targets) if isinstance(path, Path))
    return Source(len(paths), lambda at: {"image": paths[at].read_bytes()}, lambda at: str(paths[at]), **more)


def named_labels(names: Sequence[str], every_name: Iterable[str] = ()) -> dict[str, Any]:
    classes = tuple(sorted({*names, *every_name}))
    position = {name: at for at, name in enumerate(classes)}
    return {"labels": np.array([position[name] for name in names], np.int64), "class_names": classes}


def spread(size: int, count: int = GLIMPSED) -> np.ndarray:
    """Up to `count` positions from across this many samples. Evenly spaced ones could all meet the same class."""
    return np.sort(np.random.default_rng(0).choice(size, min(size, count), replace=False))


def split_among(words: Iterable[str]) -> str | None:
    return next((word for word in words if word.lower() in SPLITS), None)


@contextmanager
def damaged_if(errors: tuple[type[Exception], ...], path: Path) -> Iterator[None]:
    """Report these errors of a format's library as damage to the file."""
    try:
        yield
    except errors as error:
        raise InputError(f"'{path}' is cut off or damaged ({brief(error, 120)}). Save or copy it again.") from error
