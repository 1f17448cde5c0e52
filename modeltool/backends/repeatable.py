"""Making a graph's random operators draw the same numbers on every run, in every runtime, and in every copy of it."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from modeltool.load.onnxfile.graph import Builder, attribute, copy_of, is_op, redirect, tidy
from modeltool.load.onnxfile.model import OnnxModel

_RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli")
_DRAWS = 65_521  # a prime, so that the rows of a larger tensor do not repeat each other


def repeatable(model: OnnxModel) -> OnnxModel:
    """The model with each random operator reading a fixed table. With a seed, the draws would move on each run."""
    if not any(is_op(node, *_RANDOM) for node in model.graph) or model.ir_model.opset_imports.get("", 0) < 11:
        return model
    ir_model = copy_of(model.ir_model)
    builder = Builder(ir_model.graph)
    for number, node in enumerate([node for node in ir_model.graph if is_op(node, *_RANDOM)]):
        redirect(node.outputs[0], _looked_up(node, number, builder), builder)
    tidy(ir_model)
    return replace(model, ir_model=ir_model, path=None)


def _looked_up(node: ir.Node, number: int, builder: Builder) -> ir.Value:
    def add(op_type: str, *operands: ir.Value | np.ndarray | int, **attributes: int) -> ir.Value:
        values = [part if isinstance(part, ir.Value) else builder.constant("drawn", part) for part in operands]
        return builder.node(op_type, values, "drawn", node, **attributes)

    random, like = np.random.default_rng(number), node.inputs[0] if node.inputs else None
    if "Normal" in node.op_type:
        table = random.normal(attribute(node, "mean", 0), attribute(node, "scale", 1), _DRAWS)
    else:
        table = random.uniform(attribute(node, "low", 0), attribute(node, "high", 1), _DRAWS)
    shape = add("Shape", like) if like else np.array(attribute(node, "shape"))
    places = add("Mod", add("Range", 0, add("ReduceProd", shape, keepdims=0), 1), _DRAWS)
    drawn = add("Reshape", add("Gather", table.astype(np.float32), places), shape)
    if like and is_op(node, "Bernoulli"):
        drawn = add("Less", drawn, add("Cast", like, to=ir.DataType.FLOAT))
    return add("Cast", drawn, to=attribute(node, "dtype", (like and like.dtype) or ir.DataType.FLOAT))
