"""What a format states about itself, and what it is told about a command."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from modeltool.core.model import Model
from modeltool.load.data.dataset import Data
from modeltool.options.settings import Settings
from modeltool.options.sources import ModelSource


class Basis(Enum):
    """The kind of model that a format holds. Each kind has its own stages, which all its formats share."""

    MODULE = auto()  # the weights of a torch module
    GRAPH = auto()  # a graph that gives its outputs in one call
    DECODER = auto()  # a graph with a cache, which generates token by token


@dataclass(frozen=True)
class Request:
    """What is known of a command before it opens anything."""

    source: ModelSource
    settings: Settings
    named: str | None  # the format that --format or the suffix of -o names
    starts_from: Basis
    has_output: bool = False
    has_calib: bool = False
    has_data: bool = False


@dataclass(frozen=True)
class Made:
    """What the stages have made, for a format to finish."""

    model: Model
    floating: Model  # before it was quantized
    original: Model
    sets: Sequence[Data]  # those of the user's data that show what the model takes and gives
    settings: Settings


def file_size(path: Path) -> int:
    return path.stat().st_size


@dataclass(frozen=True, kw_only=True)
class Format:
    """A row of the table of formats. Importing a row does not import torch."""

    name: str  # as --format, reports and STEM.model.json spell it
    title: str  # for messages, with its article
    short_title: str  # for tables
    basis: Basis
    suffixes: tuple[str, ...] = ()  # of a file; the first is the usual one
    files: tuple[str, ...] = ()  # of a folder, which has no suffix: those that it is sure to hold
    target: str | None = None  # the --target that its suffix stands for
    is_final: bool = False  # it can be run and inspected, and no other model can be made from it
    has_free_batch: bool = True
    is_described: bool = False  # it gets a STEM.model.json

    # Making a model, in the order of the calls.
    is_wanted: Callable[[Request], bool]  # the first row that says so is written
    check: Callable[[Request], None] = lambda request: None  # refuses options, before anything is opened
    # These two give the user's model the inputs that the format needs, or refuse it: before its data is opened, and
    # once the data has shown what it can.
    prepare: Callable[[Model, Settings], Model] = lambda model, settings: model
    settle: Callable[[Model], Model] = lambda model: model
    convert: Callable[[Model], Model] | None = None  # the same graph, for a runtime that does not read ONNX
    finish: Callable[[Made], Model] | None = None  # the last stage

    # Opening one.
    holds: Callable[[Path], bool]  # by the content, whatever the name says
    read: Callable[[Path, str], Model]  # as it is stored, under a label
    with_options: Callable[[Model, Settings], Model] = lambda model, settings: model  # such as --outputs and --mean
    size: Callable[[Path], int] = file_size  # in bytes, as reports and --max-size count it
    data_files: Callable[[Path], set[Path]] = lambda path: set()  # beside the file, with its weights
    is_ours: Callable[[Model], bool] = lambda model: bool(model.manifest.steps)  # modeltool was the last to write it

    @property
    def suffix(self) -> str:
        return self.suffixes[0] if self.suffixes else ""

    @property
    def is_folder(self) -> bool:
        return bool(self.files)

    @property
    def generates(self) -> bool:
        return self.basis is Basis.DECODER
