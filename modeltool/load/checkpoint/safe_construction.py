"""Making research code behave as an `nn.Module` should, without changing what it computes."""

import contextlib
import copy
import inspect
from collections.abc import Iterator
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from modeltool.core.usercode import user_code

_HIDDEN = "_modeltool_hidden"
_METHODS = frozenset(name for name, _ in inspect.getmembers(nn.Module, inspect.isfunction) if name[0] != "_") - {
    "forward"
}
_REGISTRIES = ("_modules", "_parameters", "_buffers")


def tame(root: nn.Module) -> nn.Module:
    """Give every submodule nn.Module's own methods back, in place.

    An attribute that shadows one, such as a list named `modules`, is put aside; `own_attributes` brings it back. A
    `train` or `eval` that is a training loop, and no switch of modes, is never called.
    """
    hidden = list(vars(root).get(_HIDDEN, ()))
    for _, part in nn.Module.named_modules(root):
        own = vars(part)
        hidden += [(part, name, own.pop(name)) for name in _METHODS & own.keys() if not callable(own[name])]
        for name, parameters in (("train", ["mode"]), ("eval", [])):
            method = getattr(type(part), name)
            if method is not getattr(nn.Module, name) and not _switches_modes(method, parameters):
                own[name] = MethodType(getattr(nn.Module, name), part)
    if hidden:
        vars(root)[_HIDDEN] = hidden
    return root


def _switches_modes(method: Any, usual: list[str]) -> bool:
    parameters = list(inspect.signature(method).parameters.values())[1:]
    if (
        any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
        or [parameter.name for parameter in parameters] == usual
    ):
        return True
    has_switch = not usual or any(isinstance(parameter.default, bool) for parameter in parameters[:1])
    return has_switch and all(parameter.default is not parameter.empty for parameter in parameters)


@contextlib.contextmanager
def own_attributes(root: nn.Module) -> Iterator[None]:
    """Let the model's code see the attributes that `tame` put aside."""
    hidden = vars(root).get(_HIDDEN, ())
    for part, name, value in hidden:
        vars(part)[name] = value
    try:
        yield
    finally:
        for part, name, _ in hidden:
            vars(part).pop(name, None)


def untame(root: nn.Module) -> nn.Module:
    """Put those attributes back for good, before the module goes to the user."""
    for part, name, value in vars(root).pop(_HIDDEN, ()):
        vars(part)[name] = value
    return root


def _attributes(root: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    for _, part in nn.Module.named_modules(root):
        yield from ((vars(part), name) for name in list(vars(part)) if name not in _REGISTRIES)


def clone(module: nn.Module) -> nn.Module:
    """Copy a module deeply. What cannot be copied, such as a lock or a Python module, is shared."""
    values = [own[name] for own, name in _attributes(module)]
    # deepcopy refuses a computed tensor, which the old weight_norm and pruning keep.
    known: dict[int, Any] = {id(v): v.detach().clone() for v in values if isinstance(v, torch.Tensor) and not v.is_leaf}
    with contextlib.suppress(Exception):  # any attribute may refuse, with any exception
        return copy.deepcopy(module, dict(known))
    parts = {id(part): part for _, part in nn.Module.named_modules(module)}
    known |= {id(item): item for value in values for item in _uncopyable(value, parts | known)}
    with user_code(f"Copying {type(module).__name__}"):
        return copy.deepcopy(module, known)


def _uncopyable(value: Any, skipped: dict[int, Any]) -> list[Any]:
    try:
        copy.deepcopy(value, dict(skipped))
    except Exception:
        if not isinstance(value, dict | list | tuple):
            return [value]
        skipped[id(value)] = value  # it may contain itself
        return [
            found
            for item in (value.values() if isinstance(value, dict) else value)
            for found in _uncopyable(item, skipped)
        ]
    return []


def moved(module: nn.Module, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """Copy the module to a device and a float type, with the plain tensor attributes that `to` leaves behind."""
    result = clone(module).to(device, dtype)

    def move(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(device, dtype if tensor.is_floating_point() else None)

    for own, name in _attributes(result):
        if isinstance(own[name], torch.Tensor) or (type(own[name]) in (list, tuple, dict) and name[0] != "_"):
            own[name] = tree_map_only(torch.Tensor, move, own[name])
    return result
