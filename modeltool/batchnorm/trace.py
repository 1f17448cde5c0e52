"""Recording which operator reads which tensor during one real forward pass."""

import gc
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from modeltool.load.checkpoint.calling import hooked
from modeltool.load.checkpoint.example import run

# These read a tensor's description and never its values.
_DESCRIBING = re.compile(
    r"shape|size|dim|ndim|ndimension|numel|nelement|dtype|device|layout|stride|requires_grad|grad_fn|_version"
    r"|is_(?!nonzero)\w+|__len__|__hash__|(zeros|ones|empty|full)_like|new_(zeros|ones|empty|full)"
)
# These take only the shape or the type of their second tensor.
_LIKE_ANOTHER = frozenset(("view_as", "reshape_as", "expand_as", "type_as"))
# These return their input itself when there is nothing to convert.
_CONVERTING = frozenset(("to", "float", "contiguous", "type", "type_as", "cpu", "flatten", "expand_as"))


@dataclass(frozen=True, eq=False)
class Seen:
    """One state of a tensor. An operator that works in place starts a new one."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    storage: int
    name: str | None = None  # of a parameter or buffer


@dataclass(frozen=True, eq=False)
class Call:
    name: str
    function: Any
    args: tuple[Any, ...]  # with `Seen` in the place of tensors
    kwargs: dict[str, Any]
    reads: list[Seen]
    results: list[Seen]
    overwrites: list[int]  # storages
    modules: tuple[tuple[str, int], ...]  # the running modules, outermost first, each with its call's number

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


@dataclass
class Trace:
    calls: list[Call] = field(default_factory=list)
    entered: list[tuple[str, Seen | None]] = field(default_factory=list)  # each module call, with its input
    returned: list[Seen] = field(default_factory=list)
    retained: list[Seen] = field(default_factory=list)  # still referenced after the pass, as by a hook


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class _Recorder(TorchFunctionMode):
    def __init__(self, names: Mapping[int, str]) -> None:
        super().__init__()
        self.trace, self.names = Trace(), names
        self.states = WeakIdKeyDictionary()
        self.modules: list[tuple[str, int]] = []
        self.is_inside_call = False

    def seen(self, tensor: torch.Tensor) -> Seen:
        return self.states.get(tensor) or self.fresh(tensor, self.names.get(id(tensor)))

    def fresh(self, tensor: torch.Tensor, name: str | None = None) -> Seen:
        shape = () if tensor.is_nested else tuple(tensor.shape)
        self.states[tensor] = Seen(shape, tensor.dtype, _storage(tensor), name)
        return self.states[tensor]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", name) if name == "__get__" else name
        if _DESCRIBING.fullmatch(name) or self.is_inside_call:
            return func(*args, **(kwargs or {}))
        return self.record(name, func, args, kwargs or {})

    def record(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.is_inside_call = True
        try:
            tensors = _tensors(args[:1] if name in _LIKE_ANOTHER else (args, kwargs))
            frozen_args, frozen_kwargs = tree_map_only(torch.Tensor, self.seen, (tuple(args), kwargs))
            reads, versions = ([self.seen(tensor) for tensor in tensors], [tensor._version for tensor in tensors])
            result = func(*args, **kwargs)
            changed = [read.storage for read, t, v in zip(reads, tensors, versions, strict=True) if t._version != v]
            is_same = not changed and any(result is tensor for tensor in tensors[:1])
            if is_same and _does_nothing(name, args, kwargs):
                return result
            # Any other call that hands back its input unchanged counts as a use, and the tensor lives on.
            results = [] if is_same else [self.fresh(tensor) for tensor in _tensors(result)]
            call = Call(name, func, frozen_args, frozen_kwargs, reads, results, changed, tuple(self.modules))
            self.trace.calls.append(call)
            return result
        finally:
            self.is_inside_call = False


def _does_nothing(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if "dropout" in name:
        return not kwargs.get("training", args[2] if len(args) > 2 else False) or not kwargs.get("p", 1)
    return name in _CONVERTING


class _Hidden(TorchDispatchMode):
    """Catches operators that no Python call announces: those inside scripted functions and extensions."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.recorder.is_inside_call:
            return func(*args, **(kwargs or {}))
        return self.recorder.record("compiled code", func, args, kwargs or {})


def trace(module: nn.Module, inputs: Mapping[str, Any]) -> Trace:
    named = [*module.named_parameters(), *module.named_buffers()]
    recorder = _Recorder({id(tensor): name for name, tensor in named})
    with _watching_modules(module, recorder), recorder, _Hidden(recorder):
        outputs = run(module, inputs)
    recorder.trace.returned = [recorder.seen(tensor) for tensor in outputs.values()]
    del outputs  # whatever is alive now, the model has stored somewhere
    gc.collect(0)
    recorder.trace.retained = list(recorder.states.values())
    return recorder.trace


def _watching_modules(root: nn.Module, recorder: _Recorder) -> Any:
    names = {part: name for name, part in root.named_modules() if not isinstance(part, torch.jit.ScriptModule)}

    def enter(part: nn.Module, arguments: tuple[Any, ...]) -> None:
        recorder.modules.append((names[part], len(recorder.trace.entered)))
        recorder.is_inside_call, before = True, recorder.is_inside_call
        first = recorder.seen(arguments[0]) if arguments and isinstance(arguments[0], torch.Tensor) else None
        recorder.is_inside_call = before
        recorder.trace.entered.append((names[part], first))

    def leave(*_: Any) -> None:
        recorder.modules.pop()

    return hooked(names, enter, leave)
