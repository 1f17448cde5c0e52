"""What every step before or after a model has in common."""

import re
from dataclasses import dataclass
from typing import Any, Protocol

from modeltool.core.report import plain

Values = dict[str, Any]  # by name: arrays when a step runs, and a graph's values when it emits nodes


class Emit(Protocol):
    def __call__(self, op_type: str, *inputs: Any, **attributes: Any) -> Any:
        """Add an ONNX node, and return its output. An input that is a number, a list or an array is a constant."""


@dataclass(frozen=True)
class Step:
    """A small value that can `run` in NumPy, `emit` the nodes that do the same, and describe itself."""

    def emit(self, op: Emit, values: Values) -> Values:
        """Add the step's nodes, and return the values that it makes."""
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        return {"step": step_name(type(self)), **plain(self)}


def step_name(kind: type[Step]) -> str:
    """What a description calls this kind of step."""
    return re.sub(r"\B([A-Z])", r"_\1", kind.__name__).lower()
