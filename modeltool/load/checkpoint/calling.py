"""Calling any module in one way: tensors in, named tensors out."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from modeltool.core.errors import InputError, some
from modeltool.core.examples import chosen_outputs
from modeltool.load.checkpoint.safe_construction import own_attributes

_PACKING, _KEPT = "_modeltool_packing", "_modeltool_outputs"  # notes on the module, so that copies have them too
# What code raises when it gets a tensor where it wants a container, or the wrong number of them.
_WRONG_PACKING = (TypeError, IndexError, KeyError, AttributeError)


def call(module: nn.Module, names: Sequence[str], inputs: Sequence[Any]) -> dict[str, torch.Tensor]:
    """Run the module, and name the tensors that it returns.

    Of several inputs, those that `forward` names go to those parameters, and the others fill the rest in order. If
    `forward` cannot take them so, it gets them in one dict, or else in one list.
    """
    with own_attributes(module):
        outputs = named_outputs(_forward(module, dict(zip(names, inputs, strict=True))))
    return chosen_outputs(outputs, vars(module).get(_KEPT, ()))


def keep_outputs(module: nn.Module, names: Sequence[str]) -> None:
    vars(module)[_KEPT] = tuple(names)


def _forward(module: nn.Module, inputs: dict[str, Any]) -> Any:
    if packing := vars(module).get(_PACKING):
        return module(packing(inputs))
    try:
        keywords = _as_keywords(module, inputs)
        return module(**keywords) if keywords else module(*inputs.values())
    except _WRONG_PACKING as error:
        failure = error
    for packing in (dict, _as_list):
        try:
            result = module(packing(inputs))
        except Exception as error:  # the user's own forward may raise anything
            if packing is dict and isinstance(error, KeyError) and error.args and isinstance(error.args[0], str):
                failure = KeyError(f"forward reads {error} from a dict; name that input, as {error.args[0]}=1x3x8x8")
            continue
        vars(module)[_PACKING] = packing
        return result
    raise failure


def _as_keywords(module: nn.Module, inputs: dict[str, Any]) -> dict[str, Any] | None:
    """The inputs by the parameters that take them, or None where they simply go by position."""
    if len(inputs) < 2 or isinstance(module, torch.jit.ScriptModule):  # whose forward has no Python signature
        return None
    parameters = inspect.signature(module.forward).parameters.values()
    named = {
        parameter.name: parameter
        for parameter in parameters
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
    strangers, free = [name for name in inputs if name not in named], [name for name in named if name not in inputs]
    if len(strangers) == len(inputs) or len(strangers) > len(free):
        return None
    places = dict(zip(strangers, free, strict=False))
    for name, place in (
        places.items() if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters) else ()
    ):
        if named[place].default is not inspect.Parameter.empty:
            raise InputError(
                f"The model's forward has no parameter '{name}', so that input could be meant for its '{place}' or "
                f"for its other keywords. Leave it out, or name it as one of {some(free)}."
            )
    return {places.get(name, name): value for name, value in inputs.items()}


def _as_list(inputs: dict[str, Any]) -> list[Any]:
    return list(inputs.values())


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
