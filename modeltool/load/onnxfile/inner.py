"""Finding the model inside an end-to-end graph, for the commands that measure tensors."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from modeltool.core.errors import InputError
from modeltool.core.spec import FREE, TensorSpec
from modeltool.load.onnxfile.graph import copy_of, tidy
from modeltool.load.onnxfile.model import OnnxModel

INNER_PREFIX = "model/"


def inner_model(whole: OnnxModel) -> OnnxModel:
    """The graph between the steps, with the file as its `whole`. Any other model is returned as it is."""
    if (inner := whole.manifest.inner) is None:
        return whole
    graph = (ir_model := copy_of(whole.ir_model)).graph
    values = ir.convenience.create_value_mapping(graph)
    if any(INNER_PREFIX + spec.name not in values for spec in (*inner.inputs, *inner.outputs)):
        raise InputError(f"'{whole.label}' has been edited, so the model between its steps cannot be found.")
    graph.outputs.clear()
    graph.outputs.extend(values[INNER_PREFIX + spec.name] for spec in inner.outputs)
    graph.inputs[0] = start = ir.Value()
    values[INNER_PREFIX + inner.inputs[0].name].replace_all_uses_with(start)
    tidy(ir_model)
    for value, spec in zip((start, *graph.outputs), (*inner.inputs, *inner.outputs), strict=True):
        _declare(value, spec)
    manifest = replace(whole.manifest, inputs=replace(whole.inputs, tensors=inner.recorded), inner=None)
    return replace(whole, ir_model=ir_model, manifest=manifest, path=None, whole=whole)


def _declare(value: ir.Value, spec: TensorSpec) -> None:
    value.name, value.dtype = spec.name, ir.DataType.from_numpy(np.dtype(spec.dtype))
    value.shape = ir.Shape([None if size == FREE else size for size in spec.shape]) if spec.shape else None
