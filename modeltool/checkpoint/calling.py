"""Calling any module in one way: tensors in, named tensors out."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn


def call(module: nn.Module, names: Sequence[str], inputs: Sequence[Any]) -> dict[str, torch.Tensor]:
    """Run the module. Inputs go by keyword if `forward` has all their names, and otherwise by position."""
    parameters = inspect.signature(module.forward).parameters
    if len(inputs) > 1 and len(names) == len(inputs) and all(name in parameters for name in names):
        return named_outputs(module(**dict(zip(names, inputs, strict=True))))
    return named_outputs(module(*inputs))


@contextmanager
def hooked(modules: Collection[nn.Module], enter: Callable, leave: Callable = lambda *_: None) -> Iterator[None]:
    """Call `enter` before and `leave` after each module's forward, inside any hooks of the user's own."""
    with ExitStack() as hooks:
        for part in modules:
            hooks.enter_context(part.register_forward_pre_hook(enter))
            hooks.enter_context(part.register_forward_hook(leave, prepend=True, always_call=True))
        yield


def joined(module: str, name: str) -> str:
    return f"{module}.{name}" if module else name


def named_outputs(result: Any) -> dict[str, torch.Tensor]:
    """Name a result's tensors: 'output' for a lone one, 'output_0' and on for a tuple, and a dict's own keys."""
    named = {}
    for path, tensor in _leaves(result, ()):
        named["_".join(path if path and not path[0].isdigit() else ("output", *path))] = tensor
    return named


def _leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, list | tuple) and not hasattr(value, "_asdict"):
        for position, item in enumerate(value):
            yield from _leaves(item, path if len(value) == 1 else (*path, str(position)))
    else:
        if hasattr(value, "_asdict"):
            value = value._asdict()
        elif dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        for key, item in value.items() if isinstance(value, Mapping) else ():
            yield from _leaves(item, (*path, str(key)))
