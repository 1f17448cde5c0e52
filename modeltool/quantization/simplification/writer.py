"""Spelling one node with others, and several as one."""

from typing import Any

import numpy as np
import onnx_ir as ir

from modeltool.load.onnxfile.graph import LAYER_KEY, LAYER_TYPES, Builder, attribute, layer_name, operand, redirect
from modeltool.load.onnxfile.patterns import spelled_gelus


class Writer:
    """Writes the nodes that replace one node. Numbers become float32 constants, and lists int64 ones."""

    def __init__(self, node: ir.Node, builder: Builder, shapes: list[Any]) -> None:
        self.node, self.builder, self.name, self.shapes = node, builder, layer_name(node), shapes

    def __call__(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        operands = [
            given
            if given is None or isinstance(given, ir.Value)
            else self.builder.constant(self.name, np.array(given, np.int64 if isinstance(given, list) else np.float32))
            for given in inputs
        ]
        value = self.builder.node(op_type, operands, self.name, **attributes)
        if op_type in LAYER_TYPES and operands[1] is self.node.inputs[1]:
            value.producer().metadata_props[LAYER_KEY] = self.name  # type: ignore[union-attr]
        return value

    def inputs(self, count: int) -> list[ir.Value | None]:
        return [operand(self.node, position) for position in range(count)]

    def setting(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    def sum(self, *values: ir.Value | None) -> ir.Value:
        total, *others = (value for value in values if value is not None)
        for value in others:
            total = self("Add", total, value)
        return total


def replace_value(old: ir.Value, new: ir.Value, builder: Builder) -> None:
    """Make all that reads `old` read `new`, which takes its type and its shape."""
    new.type, new.shape = old.type, old.shape
    redirect(old, new, builder)


def join_gelus(builder: Builder) -> None:
    """Write each GELU in pieces as the one operator."""
    for x, result in list(spelled_gelus(builder.graph)):
        replace_value(result, builder.node("Gelu", [x], f"{result.name}_gelu", result.producer()), builder)
