"""Simulating float16 on a CPU, whose runtime would compute in float32 throughout and so never overflow."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from modeltool.load.onnxfile.graph import Builder, constant, copy_of, is_op, redirect, tidy
from modeltool.load.onnxfile.model import OnnxModel

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16


def with_simulated_float16(model: OnnxModel) -> OnnxModel:
    """A copy whose operators compute in float32, and round each float16 result as the model would."""
    ir_model = copy_of(model.ir_model)
    ShapeInferencePass(check_type=False, strict_mode=False)(ir_model)
    graph, builder = ir_model.graph, Builder(ir_model.graph)
    for value in [value for value in graph.initializers.values() if value.dtype == _HALF]:
        redirect(value, builder.constant(f"{value.name}.float32", np.asarray(constant(value), np.float32)), builder)
    for value in [output for node in graph for output in node.outputs if output.dtype == _HALF]:
        half = value
        if not is_op(value.producer(), "Cast"):
            value.type = ir.TensorType(_FLOAT)  # a new one, since the copy shares its types with the model
            half = builder.node("Cast", [value], f"{value.name}_rounded", to=int(_HALF))
        rounded = builder.node("Cast", [half], f"{value.name}_float32", to=int(_FLOAT))
        redirect(value, rounded, builder, spare=(rounded if half is value else half).producer())
    tidy(ir_model)
    return replace(model, ir_model=ir_model, path=None)
