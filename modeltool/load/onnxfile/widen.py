"""Turning a float16 graph into one that computes in float32, and still takes and returns float16."""

import numpy as np
import onnx_ir as ir

from modeltool.load.onnxfile.graph import Builder, redirect, tidy

_HALF, _FULL = ir.DataType.FLOAT16, ir.DataType.FLOAT


def widen(ir_model: ir.Model) -> None:
    """Widen every float16 tensor inside the graph, in place. Integer kernels start from float32."""
    main = ir_model.graph
    inputs, outputs = ([value for value in side if value.dtype == _HALF] for side in (main.inputs, main.outputs))
    for graph in ir_model.graphs():
        made = [value for node in graph for value in node.outputs]
        for value in (*graph.initializers.values(), *made, *(graph.inputs if graph is not main else ())):
            if value.const_value is not None and value.const_value.dtype == _HALF:
                value.const_value = _wide(value.const_value)
            if value.dtype == _HALF:
                value.type = ir.TensorType(_FULL)
        for node in graph:
            _widen_attributes(node)
    builder = Builder(main)
    for value in inputs:
        wide = builder.node("Cast", [value], f"{value.name}_float32", to=_FULL)
        wide.type, wide.shape = ir.TensorType(_FULL), value.shape
        for use in [use for use in value.uses() if use.node is not wide.producer()]:
            use.node.replace_input_with(use.idx, wide)
    for value in (output for output in outputs if output not in inputs):
        narrow = builder.node("Cast", [value], f"{value.name}_float16", to=_HALF)
        readers = list(value.uses())
        redirect(value, narrow, builder, spare=narrow.producer())
        narrow.type = ir.TensorType(_HALF)
        for use in readers:  # only the caller gets the narrow copy
            use.node.replace_input_with(use.idx, value)
    tidy(ir_model)


def _wide(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name)


def _widen_attributes(node: ir.Node) -> None:
    for name, attribute in list(node.attributes.items()):
        if attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == _HALF:
            node.attributes[name] = ir.AttrTensor(name, _wide(attribute.value))
        elif name in ("to", "dtype") and attribute.value == _HALF:
            node.attributes[name] = ir.AttrInt64(name, _FULL)
