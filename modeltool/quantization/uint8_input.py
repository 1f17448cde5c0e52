"""Moving the normalisation into the model, so that it takes images as they are decoded."""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from modeltool.core.errors import InputError
from modeltool.core.spec import Preprocess, TensorSpec, unknown_normalisation
from modeltool.core.targets import Target
from modeltool.load.data.settings import image_shape, is_channels_last
from modeltool.load.onnxfile.graph import Builder, redirect, tidy
from modeltool.load.onnxfile.model import OnnxModel


def require_image_input(model: OnnxModel) -> tuple[TensorSpec, Preprocess]:
    spec, settings = model.inputs.tensors[0], model.inputs.preprocess
    if image_shape(spec) is None or spec.dtype != "float32" or settings is None or settings.function:
        raise InputError("--uint8-input needs a float image input whose normalisation is a --mean and a --std.")
    if not settings.source.is_usable:
        raise unknown_normalisation(model.label, "--uint8-input")
    return spec, settings


def with_uint8_input(model: OnnxModel, target: Target) -> OnnxModel:
    """The first input becomes uint8, as samples × height × width × channels. Changes the graph in place."""
    spec, settings = require_image_input(model)
    graph, builder = model.graph, Builder(model.graph)
    old, order = graph.inputs[0], (0, 1, 2, 3) if is_channels_last(spec) else (0, 2, 3, 1)
    old.name = builder.name(f"{spec.name}_float")
    shape = old.shape and ir.Shape([old.shape[axis] for axis in order])
    value = pixels = ir.Value(name=spec.name, shape=shape, type=ir.TensorType(ir.DataType.UINT8))
    steps: list[tuple[str, dict[str, Any]]] = [("Cast", {"to": int(ir.DataType.FLOAT)})]
    if not is_channels_last(spec):  # bytes move faster than floats, so this comes first where it may
        steps.insert(int(target.strict_integers), ("Transpose", {"perm": [0, 3, 1, 2]}))
    for op_type, attributes in steps:
        value = builder.node(op_type, [value], f"{spec.name}_{op_type.lower()}", **attributes)
    mean, std = np.array(settings.mean or [0]), np.array(settings.std or [1])
    for op_type, numbers in (("Mul", settings.pixel_max / 255 / std), ("Add", -mean / std)):
        array = numbers.astype(np.float32).reshape((-1,) if is_channels_last(spec) else (-1, 1, 1))
        name = f"{spec.name}_{op_type.lower()}"
        value = builder.node(op_type, [value, builder.constant(f"{name}.numbers", array)], name)
    redirect(old, value, builder)
    graph.inputs[0] = pixels
    tidy(model.ir_model)
    raw = TensorSpec(spec.name, tuple(spec.shape[axis] for axis in order), "uint8")
    return model.with_inputs(replace(model.inputs, tensors=(raw, *model.inputs.tensors[1:])))
