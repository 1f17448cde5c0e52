"""What a rule gets to see of an ONNX node."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from modeltool.backends.litert.views import View
from modeltool.load.onnxfile.graph import attribute, operand


class NoLiteRtForm(Exception):
    """A rule cannot write this use of its operator. The message says what is special about it."""


@dataclass(frozen=True)
class Call:
    node: ir.Node
    views: Sequence[View | None]
    constants: Sequence[np.ndarray | None]  # the inputs that do not depend on the data, once shapes are fixed
    shapes: Sequence[tuple[int, ...]]  # of the outputs
    dtype: np.dtype  # of the first output

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shapes[0]

    @property
    def operands(self) -> list[View]:
        return [view for view in self.views if view]

    @property
    def x(self) -> View:
        return self.operands[0]

    def view(self, position: int) -> View | None:
        return self.views[position] if position < len(self.views) else None

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    def axis(self, default: int = 0) -> int:
        return self.attribute("axis", default) % self.x.rank

    def is_constant(self, position: int) -> bool:
        return self.constants[position] is not None

    def constant(self, position: int, default: Any = None) -> Any:
        """An input that LiteRT must know when it loads the file."""
        if (value := operand(self.node, position)) is None:
            return default
        if not self.is_constant(position):
            raise NoLiteRtForm(f"its input '{value.name}' depends on the data")
        return self.constants[position]


Rule = Callable[[Call], View | Sequence[View]]
