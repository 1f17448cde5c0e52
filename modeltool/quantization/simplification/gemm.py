"""Gemm nodes with alpha, beta or a row of biases, brought into the plain form that has an integer kernel."""

import numpy as np
import onnx_ir as ir

from modeltool.load.onnxfile.graph import Builder, attribute, constant, is_op, layer_name, operand, set_operand, tidy


def make_gemms_plain(ir_model: ir.Model) -> set[str]:
    """Move alpha into the weight and beta into a vector of biases. Returns the names of the layers that changed."""
    builder, changed = Builder(ir_model.graph), set()
    for node in [node for node in ir_model.graph if is_op(node, "Gemm")]:
        weight, bias, name = constant(node.inputs[1]), constant(operand(node, 2)), layer_name(node)
        if weight is None or weight.dtype != np.float32 or (bias is None and operand(node, 2) is not None):
            continue
        row = (1, weight.shape[0 if attribute(node, "transB", 0) else 1])
        alpha, beta = attribute(node, "alpha", 1.0), attribute(node, "beta", 1.0)
        is_plain = alpha == beta == 1 and (bias is None or bias.shape == row[1:])
        if is_plain or (bias is not None and np.broadcast_shapes(bias.shape, row) != row):
            continue
        set_operand(node, 1, builder.constant(f"{name}.weight", weight * np.float32(alpha)))
        if bias is not None:
            set_operand(node, 2, builder.constant(f"{name}.bias", np.broadcast_to(bias, row)[0] * np.float32(beta)))
        node.attributes.pop("alpha", None)
        node.attributes.pop("beta", None)
        changed.add(name)
    if changed:
        tidy(ir_model)
    return changed
