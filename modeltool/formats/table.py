"""The formats, one row each. A new format is a file beside this one, and its name in `FORMATS`."""

from collections.abc import Collection, Mapping
from pathlib import Path

from modeltool.backends.table import runs, takes
from modeltool.core.errors import InputError
from modeltool.core.files import PathLike, existing
from modeltool.core.formats import PROGRAMS, sniff
from modeltool.core.manifest import Manifest
from modeltool.core.model import Model
from modeltool.formats.base import Basis, Format, Request
from modeltool.formats.checkpoint import CHECKPOINT
from modeltool.formats.end_to_end import END_TO_END
from modeltool.formats.genai import GENAI
from modeltool.formats.hub import HUB
from modeltool.formats.litert import LITERT
from modeltool.formats.onnx import ONNX
from modeltool.formats.qnn import QNN
from modeltool.load.paths import is_file
from modeltool.options.settings import Settings
from modeltool.options.sources import ModelSource

# A command writes the first that is wanted, so those that an option asks for come before those that are a default.
FORMATS = (GENAI, END_TO_END, LITERT, QNN, HUB, CHECKPOINT, ONNX)
# The format that holds each kind of model as the stages work on it.
PLAIN = {Basis.MODULE: CHECKPOINT, Basis.GRAPH: ONNX, Basis.DECODER: GENAI}


def format_named(name: str) -> Format:
    """Of those that share a name, it is the plainest."""
    return next(kind for kind in reversed(FORMATS) if kind.name == name)


def named_by(output: PathLike | None) -> Format | None:
    """The format that an output's suffix asks for. Of those that share a suffix, it is the plainest."""
    suffix = Path(output or "").suffix
    return next((kind for kind in reversed(FORMATS) if suffix in kind.suffixes), None)


def format_at(source: ModelSource | None) -> Format:
    """The format of what the user names. A hub name, a live module and a program count as checkpoints."""
    if not is_file(source):
        return CHECKPOINT
    path = existing(str(source), "The model")
    return next((kind for kind in FORMATS if kind.holds(path)), CHECKPOINT)


def is_program(source: ModelSource | None) -> bool:
    """Whether the source is a TorchScript or torch.export archive."""
    return is_file(source) and format_at(source) is CHECKPOINT and sniff(existing(str(source), "The model")) in PROGRAMS


def basis_of(source: ModelSource | None) -> Basis:
    """What a source opens as. A TorchScript or torch.export archive is converted to a graph."""
    return Basis.GRAPH if is_program(source) else format_at(source).basis


def any_generates(*sources: ModelSource | None) -> bool:
    return any(format_at(source).generates for source in sources)


def require_changeable(source: ModelSource) -> None:
    kind = format_at(source)
    if kind.is_final:
        raise InputError(
            f"'{source}' is {kind.title} already, which can only be run and measured. Pass the model it came from."
        )


def read_model(source: ModelSource) -> Model:
    """A file or a folder as it is stored."""
    path = existing(str(source), "The model")
    return format_at(source).read(path, str(path))


def own_manifest(source: ModelSource | None) -> Manifest | None:
    """The manifest of a model that modeltool wrote. Faults of the file are left for the command to report."""
    if source is None or not is_file(source) or is_program(source):
        return None
    if existing(str(source), "The model").is_dir() and not format_at(source).is_folder:
        return None
    try:
        manifest = read_model(source).manifest
    except InputError:
        return None
    return manifest if manifest.steps else None


def with_target_of(output: PathLike | None, options: Mapping[str, object]) -> dict[str, object]:
    """The options, with the target that the output's suffix stands for unless they name one."""
    kind = named_by(output)
    if kind is None or kind.target is None or options.get("target"):
        return dict(options)
    return {**options, "target": kind.target}


def request_for(
    source: ModelSource, settings: Settings, output: PathLike | None = None, calib: object = None, data: object = None
) -> Request:
    by_suffix = named_by(output)
    return Request(
        source,
        settings,
        named=settings.quantize.format or (by_suffix.name if by_suffix else None),
        starts_from=basis_of(source),
        has_output=output is not None,
        has_calib=calib is not None or bool(settings.data.holdout or settings.data.calib_split),
        has_data=data is not None,
    )


def format_for(request: Request, among: Collection[Basis] = tuple(Basis)) -> Format:
    """The format that a command writes, out of the kinds of model that it can make. It has checked the options."""
    kind = next(kind for kind in FORMATS if kind.basis in among and kind.is_wanted(request))
    kind.check(request)
    return kind


def for_backend(model: Model, backend: str) -> Model:
    """The model, or what an exported one converts to for a backend that reads another format."""
    if model.model_format == ONNX.name and not runs(backend, model):
        for kind in FORMATS:
            if kind.convert and takes(backend, kind.name):
                return kind.convert(model)
    return model
