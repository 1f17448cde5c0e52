"""Building an architecture, from a family or from the user's own code."""

import functools
import inspect
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from modeltool.core.errors import InputError
from modeltool.core.manifest import Architecture
from modeltool.core.provenance import Source
from modeltool.core.spec import InputSpec, Preprocess
from modeltool.core.usercode import import_callable, user_code
from modeltool.load.checkpoint.files.notes import Notes
from modeltool.load.checkpoint.safe_construction import tame
from modeltool.load.libraries.building import without_downloads
from modeltool.load.libraries.family import refused_argument
from modeltool.load.libraries.table import family_of, is_library
from modeltool.load.libraries.torchvision import detector_inputs


class _Fields(dict):
    """A recorded dict whose keys are attributes too, since it may have been saved from a Namespace."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def build(architecture: Architecture, factory: Any = None) -> nn.Module:
    """Build the module with fresh weights. Only `factory`, the user's own --arch, is ever imported."""
    family = family_of(architecture.name) if factory is None or is_library(factory) else None
    with user_code(f"Building {architecture.name}"), warnings.catch_warnings(), torch.random.fork_rng([]):
        warnings.simplefilter("ignore")
        if family is None:
            args = {key: _Fields(item) if type(item) is dict else item for key, item in architecture.args.items()}
            module = without_downloads(functools.partial(_own_factory(factory), **args))
        else:
            module = without_downloads(
                lambda: family.build(architecture.name.partition(":")[2], dict(architecture.args))
            )
            family.deploy(module)
    if not isinstance(module, nn.Module):
        raise InputError(f"{architecture.name} returned a {type(module).__name__}, not a torch.nn.Module.")
    return tame(module)


def _own_factory(factory: Any) -> Any:
    if isinstance(factory, str) and ":" not in factory:
        raise InputError(
            f"--arch '{factory}' does not say where it comes from. Write torchvision:{factory}, "
            f"timm:{factory} or path/file.py:Factory."
        )
    return import_callable(factory, "--arch")


def saved_arguments(factory: Any, notes: Notes) -> dict[str, Any]:
    """Pick those of Lightning's saved hyper-parameters that the user's factory takes."""
    if not notes.arguments:
        return {}
    parameters: Mapping[str, inspect.Parameter] = inspect.signature(_own_factory(factory)).parameters
    named = [
        name
        for name, parameter in parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    ]
    if notes.arguments_name in named:  # they were all passed as one object
        return {str(notes.arguments_name): notes.arguments}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    is_lightning = hasattr(_own_factory(factory), "save_hyperparameters")  # a bare network would choke on `lr`
    return {name: item for name, item in notes.arguments.items() if name in named or (takes_any and is_lightning)}


def check_recorded(architecture: Architecture, source: str) -> None:
    """Refuse recorded arguments that could make a library fetch or run something."""
    family = family_of(architecture.name)
    if family is not None and (key := family.unsafe(architecture.args)) is not None:
        raise refused_argument(architecture, key, source)


def completed(own: Preprocess | None, defaults: Preprocess | None) -> Preprocess | None:
    """Fill what a file leaves open, its size or its normalisation, from the defaults of the architecture."""
    if own is None or defaults is None or own.function:
        return own or defaults
    origin = f"{own.origin} and {defaults.origin}"
    if own.source is Source.GUESSED and not own.mean and defaults.mean and defaults.origin not in own.origin:
        return replace(own, mean=defaults.mean, std=defaults.std, source=defaults.source, origin=origin)
    if not (own.resize or own.crop) and defaults.size and defaults.origin not in own.origin:
        colours = {name: getattr(own, name) for name in ("color", "pixel_max", "mean", "std", "source")}
        return replace(defaults, origin=origin, **colours)
    return own


def default_inputs(architecture: Architecture, module: nn.Module) -> InputSpec:
    """Say how the library's own weights for this architecture expect their input."""
    if (family := family_of(architecture.name)) is None:
        return detector_inputs(module)
    return family.default_inputs(architecture.name.partition(":")[2], architecture.args, module)
