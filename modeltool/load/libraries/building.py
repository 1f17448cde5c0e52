"""Cheaper ways to build a module whose weights are about to be replaced."""

import gc
import importlib
import re
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from modeltool.load.libraries.index import Shapes, sorted_keys

_INITIALISERS = re.compile(r"(\w*(normal|uniform|fill|zero|erfinv|clamp|constant|orthogonal)\w*|mul|add)_")
# By module: the functions that return pretrained weights, or a file on the way to them.
_FETCHERS = {
    "torch.hub": ("load_state_dict_from_url",),
    "torch.utils.model_zoo": ("load_url",),
    "torchvision.models._api": ("load_state_dict_from_url",),
    "segmentation_models_pytorch.encoders": ("hf_hub_download", "load_file"),
}


class _SkipInitialisers(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else kwargs.get("tensor")
        if getattr(first, "is_meta", False) and _INITIALISERS.fullmatch(getattr(func, "__name__", "")):
            return first
        return func(*args, **kwargs)


@contextmanager
def without_memory() -> Iterator[None]:
    """Build modules with shapes but no values inside this block."""
    with torch.device("meta"), _SkipInitialisers():
        yield


def shapes_of(build: Callable[..., nn.Module], *arguments: Any) -> Shapes:
    """Those of a module's tensors, or none if it cannot be built with these arguments."""
    with suppress(Exception), warnings.catch_warnings(), without_memory():
        warnings.simplefilter("ignore")
        return {name: tuple(tensor.shape) for name, tensor in build(*arguments).state_dict().items()}
    return {}


def have_same_shapes(first: Shapes, second: Shapes) -> bool:
    return sorted_keys(first) == sorted_keys(second) and all(first[key] == second[key] for key in sorted_keys(first))


class _Unfetched(dict):
    """Stands for pretrained weights that were not downloaded."""


def without_downloads(build: Callable[[], Any]) -> Any:
    """Build a module, skipping the download of any pretrained weights that its checkpoint will replace.

    It is built again, with the downloads, if it keeps such weights outside its state dict or needs them to build.
    """
    importlib.import_module("torch.utils.model_zoo")
    skipped: list[weakref.ref] = []
    fetches: list[object] = []
    load = nn.Module.load_state_dict

    def fetch(*arguments: Any, **_: Any) -> _Unfetched:
        fetches.append(arguments)
        return _Unfetched()

    def skip(module: nn.Module, *_: Any, **__: Any) -> Any:
        skipped.extend(map(weakref.ref, module.parameters()))
        return nn.modules.module._IncompatibleKeys([], [])

    def load_unless_unfetched(module: nn.Module, state: Any, *arguments: Any, **options: Any) -> Any:
        is_unfetched = isinstance(state, _Unfetched) or (fetches and not state)  # code may filter the keys first
        return skip(module) if is_unfetched else load(module, state, *arguments, **options)

    with ExitStack() as patches:
        patches.enter_context(patch.object(nn.Module, "load_state_dict", load_unless_unfetched))
        if "timm" in sys.modules:
            patches.enter_context(patch("timm.models._builder.load_pretrained", skip))
        for home in _FETCHERS.keys() & sys.modules.keys():
            for name in _FETCHERS[home]:
                patches.enter_context(patch.object(sys.modules[home], name, fetch, create=True))
        try:
            module = build()
        except Exception:  # the code read the weights itself, or has a fault that the second build will show
            if not fetches:
                raise
            module = None
    if module is not None and not (skipped and _any_outside(skipped, module)):
        return module
    return build()


def _any_outside(parameters: list[weakref.ref], module: Any) -> bool:
    """Whether any of the parameters is still in use, and not among those that a checkpoint fills."""
    gc.collect()
    own = {id(parameter) for parameter in nn.Module.parameters(module)} if isinstance(module, nn.Module) else set()
    return any(parameter() is not None and id(parameter()) not in own for parameter in parameters)
