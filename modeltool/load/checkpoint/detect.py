"""Which architectures a checkpoint could belong to."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from modeltool.core.errors import DeviceError, InputError, some
from modeltool.core.manifest import Architecture
from modeltool.core.messages import warn
from modeltool.core.usercode import label
from modeltool.load.checkpoint.architectures import saved_arguments
from modeltool.load.checkpoint.files.reparametrised import plain_weights
from modeltool.load.checkpoint.read import Checkpoint
from modeltool.load.libraries import index
from modeltool.load.libraries.family import simple_name
from modeltool.load.libraries.table import FAMILIES, family_of, is_library
from modeltool.options.groups import ModelOptions


@dataclass(frozen=True)
class Detection:
    candidates: tuple[Architecture, ...]
    evidence: str
    nearest: tuple[str, ...] = ()


def detect(checkpoint: Checkpoint) -> Detection:
    if checkpoint.manifest.architectures:
        return Detection(checkpoint.manifest.architectures, "the file's own record")
    checkpoint, found = _matches(checkpoint)
    if not found:
        try:
            if others := tuple(found for family in FAMILIES for found in family.match(checkpoint, {})):
                return _narrowed(others, "keys and shapes", checkpoint)
        except DeviceError as error:  # the library is not installed
            warn(str(error))
        return Detection((), "no match", tuple(index.nearest_names(checkpoint.shapes)))
    evidence = "keys and shapes"
    # state_dict() also lists the modules that hold no tensors, which is where most look-alikes differ.
    modules = index.digest(sorted(checkpoint.module_metadata))
    if same_modules := [match for match in found if match[0].modules == modules]:
        found, evidence = same_modules, "keys, shapes and module names"
    return _narrowed([Architecture(entry.name, args) for entry, args in found], evidence, checkpoint)


def _narrowed(found: Sequence[Architecture], evidence: str, checkpoint: Checkpoint) -> Detection:
    """Keep the architectures that the file names, if it names any of them, and of those the encoders."""
    noted, kept = set(map(simple_name, checkpoint.notes.stated.model_names())), list(found)
    by_name = [one for one in kept if simple_name(one.name) in noted]
    by_encoder = [one for one in by_name or kept if simple_name(str(one.args.get("encoder_name"))) in noted]
    if by_name or by_encoder:
        kept, evidence = by_encoder or by_name, f"{evidence}, and the model's name in the file"
    return Detection(tuple(kept), evidence)


def _matches(checkpoint: Checkpoint) -> tuple[Checkpoint, list[tuple[index.Entry, dict]]]:
    for view in replace(checkpoint, tensors=plain_weights(checkpoint.tensors)).without_prefixes():
        if found := index.matches(view.shapes):
            return view, found
    return checkpoint, []


def candidates(checkpoint: Checkpoint, options: ModelOptions) -> tuple[Architecture, ...]:
    """List the architectures to build: the user's choice, or else every one that fits."""
    if options.arch is not None:
        name = str(options.arch) if is_library(options.arch) else label(options.arch)
        recorded = [
            architecture.args for architecture in checkpoint.manifest.architectures if architecture.name == name
        ]
        fitting = [args for entry, args in _matches(checkpoint)[1] if entry.name == name.partition(".")[0]]
        if (family := family_of(name)) is None:
            fitting = [saved_arguments(options.arch, checkpoint.notes)]
        elif not recorded and not fitting:
            known = options.arch_args | {"name": name.partition(":")[2]}
            if matching := family.match(checkpoint, known):
                return _with_arguments(matching, checkpoint, options)
        return _with_arguments([Architecture(name, next(iter(recorded + fitting), {}))], checkpoint, options)
    if checkpoint.outline and not checkpoint.manifest.architectures:  # its layers may differ from any that fit
        raise InputError(
            f"'{checkpoint.label}' holds a whole pickled module ({checkpoint.outline[''].origin}), and building it "
            "runs code from the file. Name its class with --arch, or pass --trust-pickle if you trust the file."
        )
    detection = detect(checkpoint)
    if not detection.candidates:
        hint = f" The nearest are {some(detection.nearest)}." if detection.nearest else ""
        raise InputError(
            f"'{checkpoint.label}' matches no torchvision or timm architecture.{hint} Name the class or "
            "function that builds it: --arch path/file.py:Factory, with --arch-arg KEY=VALUE for its arguments."
        )
    if not all(is_library(candidate.name) for candidate in detection.candidates):
        raise InputError(
            f"'{checkpoint.label}' was made with your own architecture, and a model file never chooses code "
            f"to run. Name it again, with its path: --arch {detection.candidates[0].name}"
        )
    return _with_arguments(detection.candidates, checkpoint, options)


def _with_arguments(
    found: Iterable[Architecture], checkpoint: Checkpoint, options: ModelOptions
) -> tuple[Architecture, ...]:
    """Add what the file states of arguments that no shape shows, and then the user's own."""
    merged = []
    for candidate in found:
        if (family := family_of(candidate.name)) and not checkpoint.manifest.architectures:
            candidate = family.as_stated(candidate, checkpoint.notes.stated, options.arch_args)
        merged.append(Architecture(candidate.name, candidate.args | options.arch_args))
    return tuple(candidate for position, candidate in enumerate(merged) if candidate not in merged[:position])


def as_flags(architecture: Architecture, among: tuple[Architecture, ...]) -> str:
    """The flags that pick one architecture out of several."""
    twins = [other for other in among if other.name == architecture.name]
    differing = {k: v for k, v in architecture.args.items() if any(twin.args.get(k) != v for twin in twins)}
    return f"--arch {architecture.name}" + "".join(f" --arch-arg {k}={v}" for k, v in differing.items())


def ambiguous(source: str, among: tuple[Architecture, ...], problem: str, other_fix: str = "") -> InputError:
    choices = some((as_flags(candidate, among) for candidate in among), 12)
    return InputError(f"'{source}' fits several architectures, and {problem}. Choose one: {choices}.{other_fix}")
