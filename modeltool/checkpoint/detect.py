"""Which architectures a checkpoint could belong to."""

from dataclasses import dataclass

from modeltool.checkpoint import index
from modeltool.checkpoint.read import Checkpoint
from modeltool.core.errors import InputError, some
from modeltool.core.manifest import Architecture
from modeltool.core.options import ModelOptions
from modeltool.core.usercode import label

LIBRARIES = ("torchvision:", "timm:", "transformers:")


@dataclass(frozen=True)
class Detection:
    candidates: tuple[Architecture, ...]
    evidence: str
    nearest: tuple[str, ...] = ()


def is_library(name: object) -> bool:
    return isinstance(name, str) and name.startswith(LIBRARIES)


def detect(checkpoint: Checkpoint) -> Detection:
    if checkpoint.manifest.architectures:
        return Detection(checkpoint.manifest.architectures, "the file's own record")
    checkpoint, found = _matches(checkpoint)
    if not found:
        return Detection((), "no match", tuple(index.nearest_names(checkpoint.shapes)))
    evidence = "keys and shapes"
    # state_dict() also lists the modules that hold no tensors, which is where most look-alikes differ.
    modules = index.digest(sorted(checkpoint.module_metadata))
    if same_modules := [match for match in found if match[0].modules == modules]:
        found, evidence = same_modules, "keys, shapes and module names"
    noted = {name.rpartition("/")[2].partition(".")[0].lower() for name in checkpoint.notes.model_names}
    if named := [match for match in found if match[0].name.partition(":")[2] in noted]:
        found, evidence = named, f"{evidence}, and the model's name in the file"
    return Detection(tuple(Architecture(entry.name, args) for entry, args in found), evidence)


def _matches(checkpoint: Checkpoint) -> tuple[Checkpoint, list[tuple[index.Entry, dict]]]:
    for view in checkpoint.without_prefixes():
        if found := index.matches(view.shapes):
            return view, found
    return checkpoint, []


def candidates(checkpoint: Checkpoint, options: ModelOptions) -> tuple[Architecture, ...]:
    """List the architectures to build: the user's choice, or else every one that fits."""
    if options.arch is not None:
        name = options.arch if is_library(options.arch) else label(options.arch)
        recorded = [one.args for one in checkpoint.manifest.architectures if one.name == name]
        fitting = [args for entry, args in _matches(checkpoint)[1] if entry.name == name.partition(".")[0]]
        return (Architecture(name, next(iter(recorded + fitting), {}) | options.arch_args),)
    detection = detect(checkpoint)
    if not detection.candidates:
        hint = f" The nearest are {some(detection.nearest)}." if detection.nearest else ""
        raise InputError(
            f"'{checkpoint.label}' matches no torchvision or timm architecture.{hint} Name the class or "
            "function that builds it: --arch path/file.py:Factory, with --arch-arg KEY=VALUE for its arguments."
        )
    if not all(is_library(one.name) for one in detection.candidates):
        raise InputError(
            f"'{checkpoint.label}' was made with your own architecture, and a model file never chooses code "
            f"to run. Name it again, with its path: --arch {detection.candidates[0].name}"
        )
    merged = [Architecture(one.name, one.args | options.arch_args) for one in detection.candidates]
    return tuple(one for position, one in enumerate(merged) if one not in merged[:position])


def as_flags(architecture: Architecture, among: tuple[Architecture, ...]) -> str:
    """The flags that pick one architecture out of several."""
    twins = [other for other in among if other.name == architecture.name]
    differing = {k: v for k, v in architecture.args.items() if any(twin.args.get(k) != v for twin in twins)}
    return f"--arch {architecture.name}" + "".join(f" --arch-arg {k}={v}" for k, v in differing.items())


def ambiguous(source: str, among: tuple[Architecture, ...], problem: str, other_fix: str = "") -> InputError:
    choices = some((as_flags(one, among) for one in among), 12)
    return InputError(f"'{source}' fits several architectures, and {problem}. Choose one: {choices}.{other_fix}")
