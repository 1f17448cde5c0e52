"""The one publisher: it gives a model its name only if it passed, and touches no file that modeltool did not write."""

import contextlib
import itertools
import json
import os
import signal
import tempfile
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from modeltool.core.errors import InputError
from modeltool.core.files import (
    PathLike,
    beside,
    can_be_moved,
    cannot_write,
    check_output,
    is_scratch,
    is_stream,
    move_into_place,
    replace_in_folder,
    scratch_folder,
    sole_publisher,
    why_no_room,
)
from modeltool.core.model import Model
from modeltool.driver.ownership import LISTING, described_format, is_ours, listed_in, require_ours, write_listing
from modeltool.formats.base import Basis, Format
from modeltool.formats.table import (
    PLAIN,
    named_by,
)
from modeltool.load.paths import is_file, is_named, stem
from modeltool.options.sources import ModelSource

DESCRIPTION = ".model.json"


def claim_output(
    kind: Format, source: ModelSource, output: PathLike | None, ending: str, other_inputs: Iterable[object] = ()
) -> Path | None:
    """Claim the result's name before any work: `output`, or else the model's stem and `ending`, beside the model.

    A live module has no name, so without `output` this gives None.
    """
    if output is None and not is_named(source):
        return None
    place = Path(str(source)).expanduser() if is_file(source) else None
    usual = (place.parent if place else Path()) / f"{stem(source)}{ending}"
    path = usual if output is None else Path(output).expanduser()
    if kind.is_folder:
        return claim_folder(path, kind.files)
    if (named := named_by(path)) and named.suffix != kind.suffix:
        raise InputError(f"The result is {kind.title}, so it cannot be named '{path.name}'. Give -o another suffix.")
    inside = list(place.iterdir()) if place and place.is_dir() else []
    check_output(path, [source, *inside, *other_inputs])
    check_output(beside(path, f".rejected{path.suffix}"))
    if kind.is_described:
        companion(path, DESCRIPTION)
    return require_ours(path) if output is None else path


def claim_folder(folder: Path, names: Iterable[str]) -> Path:
    """Claim a folder for a model of several files. `names` are those that it is sure to have."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"The result is a folder, and '{folder}' is a file. Give -o another name.")
    with sole_publisher():
        for name in (*names, LISTING):
            require_ours(check_output(folder / name), listed_in(folder))
    return folder


def companion(output: Path, suffix: str) -> Path:
    """Claim the name of a file that goes with a model."""
    return require_ours(check_output(beside(output, suffix)))


def require_output(path: Path | None) -> Path:
    if path is None:
        raise InputError("A live module has no file name to go by. Pass output='model.onnx'.")
    return path


def marked(path: Path, mark: str, is_folder: bool = False) -> Path:
    """STEM.mark.SUFFIX, or STEM.2.mark.SUFFIX and so on where somebody else's file has that name."""
    name, suffix = (path.absolute().name, "") if is_folder else (path.stem, path.suffix)
    numbers = itertools.chain([""], (f".{number}" for number in itertools.count(2)))
    names = ((path if path.name else path.absolute()).with_name(f"{name}{number}.{mark}{suffix}") for number in numbers)
    return next(name for name in names if not os.path.lexists(name) or is_ours(name))


def set_aside(path: Path) -> None:
    """Take the deployable name from a model of ours. It stays as STEM.previous.SUFFIX."""
    with sole_publisher():
        if not is_ours(path):
            return
        previous = marked(path, "previous", path.is_dir())
        if path.is_dir():
            replace_in_folder(previous, listed_in(previous), _listed_files(path))
            _remove(path)
            return
        _remove(previous, keeps_data=True)
        path.replace(previous)
        for description in _descriptions(path):
            if not (kept := previous.with_suffix(DESCRIPTION)).exists() or is_ours(kept):
                description.replace(kept)


def _listed_files(folder: Path) -> dict[str, Path]:
    return {name: folder / name for name in listed_in(folder) if (folder / name).exists()}


def _remove(path: Path, keeps_data: bool = False) -> None:
    if not is_ours(path):
        return
    if path.is_dir():
        replace_in_folder(path, listed_in(path), {})
        return
    if not keeps_data and is_ours(data := path.with_name(f"{path.name}.data")):
        data.unlink()
    for file in (path, *_descriptions(path)):
        file.unlink()


def _descriptions(model: Path) -> list[Path]:
    """The files that describe this model, and not one of another format that has its stem."""
    own = named_by(model) or PLAIN[Basis.GRAPH]
    names = model.with_suffix(DESCRIPTION), model.with_name(model.name + DESCRIPTION)
    return [name for name in dict.fromkeys(names) if described_format(name) is own]


def _make_way_for_description(model: Path) -> None:
    """Of two formats with one stem, the later has STEM.model.json, and the earlier STEM.SUFFIX.model.json."""
    for stale in _descriptions(model):
        stale.unlink()
    usual = model.with_suffix(DESCRIPTION)
    if (other := described_format(usual)) and (twin := model.with_suffix(other.suffix)).exists():
        moved = twin.with_name(twin.name + DESCRIPTION)
        if not moved.exists() or is_ours(moved):
            usual.replace(moved)


def _require_room(source: Path, destination: Path) -> None:
    """Refuse a name that only the work has brought up, if somebody else's file has it."""
    if source.is_dir():
        listed = listed_in(destination)
        for name in listed_in(source):
            if name not in listed:
                require_ours(destination / name)
    elif destination.suffix == ".data":
        require_ours(destination)


def _move(source: Path, destination: Path) -> None:
    if source.is_dir():
        replace_in_folder(destination, listed_in(destination), _listed_files(source))
    else:
        destination.parent.mkdir(parents=True, exist_ok=True)
        move_into_place(source, destination)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C and SIGTERM until the block, which only renames, is through."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    caught: list[int] = []
    before = {number: signal.signal(number, lambda number, _: caught.append(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
        for caught_number in caught[:1]:
            signal.raise_signal(caught_number)


@dataclass
class Draft:
    """Files that wait in a scratch folder near their places, so that publishing them is only renaming."""

    scratch: Path
    writes: bool  # under torchrun, only the first rank does
    models: dict[Path, tuple[Model, Path]] = field(default_factory=dict)  # by deployable name: the model, and its file
    texts: dict[Path, Path] = field(default_factory=dict)
    descriptions: dict[Path, Path] = field(default_factory=dict)  # by their model's name; only a pass publishes them

    def add_model(self, name: Path, model: Model) -> Path:
        file = Path(tempfile.mkdtemp(dir=self.scratch), name.absolute().name)
        model.save(file)
        if file.is_dir():
            write_listing(file)
        elif (description := model.manifest.description) and not is_stream(name):
            self.descriptions[name] = self._written(json.dumps(description, indent=2) + "\n", name.stem + DESCRIPTION)
        self.models[name] = model, file
        return file

    def _written(self, text: str, name: str) -> Path:
        (file := Path(tempfile.mkdtemp(dir=self.scratch), name)).write_text(text, encoding="utf-8", newline="")
        return file

    def add_text(self, name: Path, text: str) -> Path:
        self.texts[name] = self._written(text, name.name)
        return name

    def name_of(self, name: Path, passed: bool) -> Path:
        if passed:
            return name
        return Path(os.devnull) if is_stream(name) else marked(name, "rejected", self.models[name][1].is_dir())

    def files(self, passed: bool) -> dict[Path, Path]:
        """Where each file goes, in order. A model comes after all that belongs to it, and the first model last."""
        moves = {file: name for name, file in self.texts.items()}
        moves |= {file: name.with_suffix(DESCRIPTION) for name, file in self.descriptions.items() if passed}
        for name, (model, file) in reversed(list(self.models.items())):
            final = self.name_of(name, passed)
            has_data = len(list(file.parent.iterdir())) > 1
            if has_data and is_stream(name):
                raise InputError(f"The result is several files, so it cannot go to '{name}'. Name a file.")
            if has_data and file.name != final.name:  # it refers to its data by name
                model.save(file := Path(tempfile.mkdtemp(dir=self.scratch), final.name))
                self.models[name] = model, file
            moves |= {data: final.with_name(data.name) for data in file.parent.iterdir() if data != file}
            moves[file] = final
        return moves

    def publish(self, passed: bool) -> None:
        """Move everything into place. A rejection also takes the deployable names from the earlier models."""
        if not self.writes:
            return
        moves = self.files(passed)
        with sole_publisher():
            for source, destination in moves.items():
                _require_room(source, destination)
            with uninterrupted():
                for name in self.models:
                    if not passed:
                        set_aside(name)
                    elif name in self.descriptions:
                        _make_way_for_description(name)
                for source, destination in moves.items():
                    _move(source, destination)
                if passed:
                    self._remove_earlier_attempts()

    def _remove_earlier_attempts(self) -> None:
        for name in self.models:
            if not is_stream(name):
                _remove(marked(name, "rejected", name.is_dir()))
                _remove(marked(name, "previous", name.is_dir()))

    def reject(self, name: Path, model: Model | None) -> None:
        """End with a model that is known to be wrong, or with none."""
        self.texts.clear()
        if model is not None and name not in self.models:
            self.add_model(name, model)
        if name in self.models:
            self.publish(passed=False)
        elif self.writes:
            set_aside(name)


@contextlib.contextmanager
def drafting(output: Path | None, writes: bool) -> Iterator[Draft]:
    """A draft on the output's own disk. It makes no folder, so a command that stops on an error leaves no trace."""
    try:
        with scratch_folder(_place_for_draft(output)) as scratch:
            yield Draft(scratch, writes)
    except Exception as error:
        if output is not None and (cause := _fault_of_writing(error)):
            raise cannot_write(output, cause) from error
        raise


def _place_for_draft(output: Path | None) -> Path:
    if output is None or is_stream(output):
        return Path(tempfile.gettempdir())
    if output.is_dir():
        folder = output.resolve()
        return folder.parent if can_be_moved(folder) else folder
    return next(parent for parent in output.absolute().parents if parent.exists())


def _fault_of_writing(error: Exception) -> OSError | None:
    """The failed write behind an error, unless it is that of another file, which the error then names."""
    if isinstance(error, OSError) and error.filename is not None:
        is_in_draft = any(is_scratch(name) for name in (error.filename, error.filename2))
        return error if is_in_draft else None
    return why_no_room(error) or (error if isinstance(error, OSError) else None)
