"""The few operators that an NPU runs on integers. Others are respelled with these, or refused before calibration."""

from collections.abc import Collection
from dataclasses import replace

import onnx_ir as ir

from modeltool.backends.graph_runner import fixed_batch
from modeltool.backends.onnxruntime.operators import MOVES
from modeltool.core.errors import InputError, some
from modeltool.core.spec import FREE
from modeltool.load.onnxfile.graph import (
    LAYER_TYPES,
    attribute,
    copy_of,
    is_constant,
    is_op,
    layer_name,
)
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.onnxfile.patterns import norm_terms, scalar_operand
from modeltool.quantization.layers import is_layer, obstacle
from modeltool.quantization.qdq.placement import activations, is_product
from modeltool.quantization.simplification.respellings import respell

# The rewrites spell these with the runtime's own operators.
_RESPELLED_LATER = ("HardSwish", "HardSigmoid", "PRelu", "BatchNormalization")


def at_fixed_shapes(model: OnnxModel) -> OnnxModel:
    """A copy for one sample, or for as many as a fixed batch holds. An NPU's compiler plans for one shape."""
    ir_model, batch, specs = copy_of(model.ir_model), fixed_batch(model.input_specs) or 1, []
    for value, spec in zip(ir_model.graph.inputs, model.inputs.tensors or model.input_specs, strict=True):
        if FREE in spec.sample_shape:
            raise InputError(
                f"An NPU takes fixed shapes, and '{model.label}' takes {spec}. Choose the sizes with --input-shape, "
                "or for images with --resize."
            )
        shape = tuple(batch if axis == spec.batch_axis else size for axis, size in enumerate(spec.shape))
        value.shape = ir.Shape(shape)
        specs.append(replace(spec, shape=shape))
    for node in ir_model.graph:
        for value in node.outputs:
            value.shape = None
    return replace(model, ir_model=ir_model, path=None).with_inputs(replace(model.inputs, tensors=tuple(specs)))


def bring_into_integer_forms(ir_model: ir.Model, operators: Collection[str], label: str) -> None:
    """Respell a simplified graph of fixed shapes in place. Refuses one that needs more than these `operators`."""
    respell(ir_model, operators)
    refused: dict[str, str] = {}
    for node in ir_model.graph:
        if (reason := _why_not(node, operators)) is not None:
            refused.setdefault(node.op_type, f"{node.op_type} (node '{node.name or layer_name(node)}'{reason})")
    if refused:
        raise InputError(
            f"'{label}' cannot run on integers alone, since this target has no integer form of "
            f"{some(refused.values())}. Leave that part out of the model, as with --outputs, or choose a --target "
            "that also computes in float, such as litert or arm."
        )


def _why_not(node: ir.Node, operators: Collection[str]) -> str | None:
    """None if the node has an integer form. Otherwise any reason beyond its type, as the end of a sentence."""
    if not is_op(node, *operators, *_RESPELLED_LATER):
        return ""
    if is_op(node, *LAYER_TYPES):
        return None if is_layer(node) or is_product(node) else f", as {obstacle(node)}"
    computed = [value for value in node.inputs if value and not is_constant(value)]
    if computed != activations(node):
        return ", as its indices or settings are computed"
    if any(value.dtype not in (None, ir.DataType.FLOAT) for value in computed):
        return ", as it does not work on floats"
    if is_op(node, "BatchNormalization") and norm_terms(node) is None:
        return ", as its statistics are not fixed"
    if is_op(node, "Pow") and scalar_operand(node, "Pow") != -0.5:
        return ", as its exponent is not 2, 3 or −0.5"
    if is_op(node, "Elu") and attribute(node, "alpha", 1) != 1:
        return ", as its alpha is not 1"
    if is_op(node, *MOVES) and attribute(node, "mode") == "cubic":
        return ", as it is cubic"
    return None
