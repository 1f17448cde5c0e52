"""What modeltool must know of a library to take its checkpoints."""

import importlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from modeltool.core.errors import DeviceError, InputError, brief
from modeltool.core.manifest import Architecture, Manifest
from modeltool.core.spec import InputSpec
from modeltool.load.checkpoint.read import Checkpoint
from modeltool.load.stated import Statements

Args = Mapping[str, Any]
_FETCHES = re.compile(r"pretrained|checkpoint|weights|cache|path|file|url|hub")
_LARGEST_ARGUMENT = 2**22


def is_plain(value: Any) -> bool:
    """Whether a value is a modest number, a word, or a short list of those."""
    if isinstance(value, list | tuple):
        return len(value) <= 256 and all(map(is_plain, value))
    if isinstance(value, str):
        return re.fullmatch(r"[\w-]{0,40}", value) is not None
    return value is None or (isinstance(value, int | float) and abs(value) <= _LARGEST_ARGUMENT)


def unsafe_argument(args: Args) -> str | None:
    return next((key for key, value in args.items() if _FETCHES.search(key) or not is_plain(value)), None)


@dataclass(frozen=True)
class Family:
    prefix: str  # of its names, as in --arch PREFIX:NAME
    build: Callable[[str, dict[str, Any]], nn.Module]
    # The first of a file's recorded arguments that could fetch or run something.
    unsafe: Callable[[Args], str | None] = unsafe_argument
    default_inputs: Callable[[str, Args, Any], InputSpec] = lambda name, args, module: InputSpec()
    # The architecture and inputs, where the file or the config.json beside it states them.
    describe: Callable[[Checkpoint, Args], Manifest | None] = lambda checkpoint, config: None
    # The architectures that these keys and shapes fit, for a library that the index does not cover. The
    # user's own arguments, and the `name` in --arch, narrow the search.
    match: Callable[[Checkpoint, Args], list[Architecture]] = lambda checkpoint, known: []
    # The architecture with what a checkpoint's entries say of the arguments that no tensor's shape shows. The
    # user's own arguments are not looked up.
    as_stated: Callable[[Architecture, Statements, Args], Architecture] = lambda architecture, stated, own: architecture
    # Which of a file's several sets of weights the library itself would load.
    preferred_key: Callable[[Args], str | None] = lambda states: None
    # Switches a module, in place, to the outputs that are deployed.
    deploy: Callable[[Any], None] = lambda module: None


def simple_name(name: str) -> str:
    """A model's name as people vary it: ResNet-18, timm/resnet18.a1_in1k and models.resnet18 give resnet18."""
    name = re.sub(r"^(torchvision\.|models\.|timm[._]|smp\.)+", "", re.split("[/:]", name.lower())[-1])
    return re.sub(r"[\s_-]", "", name.partition(".")[0].replace("+", "plus"))


def stated_arguments(stated: Statements, own: Args, keys: Mapping[str, tuple[str, Callable[[Any], Any]]]) -> Args:
    """For each argument that the user has not set: the keys that may state it, and a check of their value."""
    found = {name: stated.setting(name, *row) for name, row in keys.items() if name not in own}
    return {name: fact.value for name, fact in found.items() if fact is not None}


def among(*choices: object) -> Callable[[Any], Any]:
    return lambda value: value if isinstance(value, str | int) and value in choices else None


def installed(module: str, package: str) -> Any:
    """Import a library that modeltool does not depend on."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise DeviceError(
            f"This model is built by {package} ({brief(error, 80)}). Run: pip install {package}"
        ) from None


def refused_argument(architecture: Architecture, key: str, source: str) -> InputError:
    return InputError(
        f"'{source}' records the argument '{key}', which a file may not choose. If you trust it, pass "
        f"--arch {architecture.name} with that --arch-arg yourself, or --trust-pickle for a pickled module."
    )
