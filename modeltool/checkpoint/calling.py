"""Calling any module in one way: tensors in, named tensors out."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn


def call(module: nn.Module, names: Sequence[str], inputs: Sequence[Any]) -> dict[str, torch.Tensor]:
    """Inputs go by keyword where their names are those of `forward`, and by position otherwise."""
    parameters = inspect.signature(module.forward).parameters
    if len(inputs) > 1 and len(names) == len(inputs) and all(name in parameters for name in names):
        return named_outputs(module(**dict(zip(names, inputs, strict=True))))
    return named_outputs(module(*inputs))


def named_outputs(result: Any) -> dict[str, torch.Tensor]:
    """A lone tensor is 'output', a tuple gives 'output_0' and so on, and a dict keeps its keys."""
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
