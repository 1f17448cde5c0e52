"""Changes of units at the ends of a graph that runs on integers alone.

Such a graph takes and gives what the float model does. Its integers may stand for other numbers: pixels in place of
normalised values, and boxes as shares of the picture. A marked Mul or Add converts between the two, in float.
"""

import numpy as np
import onnx_ir as ir

from modeltool.load.onnxfile.graph import Builder, is_op, redirect, sole_consumer, tidy
from modeltool.load.onnxfile.patterns import constant_operand, source_of

_KEY = "modeltool.units"

Units = tuple[np.ndarray, np.ndarray]  # the model's value is the integers' value times the first, plus the second


def converted(op_type: str, value: ir.Value, numbers: np.ndarray, builder: Builder) -> ir.Value:
    """The value after a marked Mul or Add. The numbers have as many axes as it has."""
    name = f"{value.name}_units"
    result = builder.node(op_type, [value, builder.constant(f"{name}.numbers", numbers.astype(np.float32))], name)
    node = result.producer()
    assert node is not None
    node.metadata_props[_KEY] = "converts"
    return result


def converts_units(node: ir.Node | None) -> bool:
    return node is not None and _KEY in node.metadata_props


def take_off_units(ir_model: ir.Model) -> dict[str, Units]:
    """Remove the marked nodes in place. Gives what they did, by the name of the input or the output."""
    units: dict[str, Units] = {}
    builder = Builder(ir_model.graph)
    for value in ir_model.graph.inputs:
        end, gain, shift = value, np.ones(1), np.zeros(1)
        while (node := sole_consumer(end)) and converts_units(node):
            numbers, end = np.asarray(constant_operand(node, "Mul", "Add"), np.float64), node.outputs[0]
            gain, shift = (gain * numbers, shift * numbers) if is_op(node, "Mul") else (gain, shift + numbers)
        if end is not value:
            redirect(end, value, builder)
            units[str(value.name)] = 1 / gain, -shift / gain
    for value in list(ir_model.graph.outputs):
        if (node := value.producer()) and converts_units(node):
            factors = np.asarray(constant_operand(node, "Mul"), np.float64)
            units[str(value.name)] = factors, np.zeros_like(factors)
            redirect(value, source_of(node), builder)
    tidy(ir_model)
    return units
