"""Finding the module that uses an operator which the exporters cannot translate."""

import contextlib
import re
from typing import Any

from torch import nn
from torch.jit import ScriptModule
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from modeltool.core.examples import Arrays
from modeltool.load.checkpoint.calling import hooked
from modeltool.load.checkpoint.example import run

_OPERATOR = re.compile(r"(?:op='|operator '?)(\w+)(?:\.|::)(\w+)")


def blame(module: nn.Module, inputs: Arrays, failures: list[str]) -> str | None:
    """Say which module runs an operator that the exporters complained of. None if they named no such operator."""
    operators = [match for text in failures for match in _OPERATOR.findall(text)]
    users = _first_users(module, inputs) if operators and not isinstance(module, ScriptModule) else {}
    for space, name in operators:
        if (user := users.get(name.strip("_"))) is not None:
            kind = type(module.get_submodule(user)).__name__
            where = f"the module '{user}' ({kind})" if user else "the model's own forward"
            return f"The operator {space}::{name} comes from {where}. Rewrite that step, or try a newer --opset."
    return None


def _first_users(module: nn.Module, inputs: Arrays) -> dict[str, str]:
    names, running, users = {part: name for name, part in module.named_modules()}, [""], dict[str, str]()

    def note(_self: Any, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        users.setdefault(getattr(function, "__name__", "").partition(".")[0].strip("_"), running[-1])
        return function(*args, **kwargs or {})

    def leave(*_: Any) -> None:
        running.pop()

    # An exporter may name the function that was called, or one of the operators that it is made of.
    called = type("Called", (TorchFunctionMode,), {"__torch_function__": note})
    dispatched = type("Dispatched", (TorchDispatchMode,), {"__torch_dispatch__": note})
    watching = hooked(names, lambda part, _: running.append(names[part]), leave)
    with watching, contextlib.suppress(Exception), called(), dispatched():  # the export's error must still be shown
        run(module, inputs)
    return users
