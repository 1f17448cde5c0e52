"""Shifts of biases that only make up for the rounding of activations, and so must go when that rounding goes.

The quantizer notes each shift on its node. The shift that makes up for a layer's own rounded weights is not among them.
"""

import base64

import numpy as np
import onnx_ir as ir

from modeltool.load.onnxfile.graph import Builder, constant, is_op, key, operand, set_operand

_NOTE = "modeltool.correction"  # on a node: a step, and a signed byte for each channel
_ALL_NOTED = "modeltool.corrections"  # on the model: a node without a note has no correction
_LARGEST_CODE = 127


def note_correction(node: ir.Node, shift: np.ndarray) -> None:
    """Record that the bias of a Conv, Gemm or Add was raised by `shift`."""
    total = (shift + _noted(node)).ravel()
    if step := float(f"{np.abs(total).max() / _LARGEST_CODE:.6g}"):
        codes = (total / step).round().astype(np.int8)
        node.metadata_props[_NOTE] = f"{step} {base64.b64encode(codes.tobytes()).decode()}"


def declare_all_noted(ir_model: ir.Model) -> None:
    ir_model.metadata_props[_ALL_NOTED] = "noted"


def are_all_noted(ir_model: ir.Model) -> bool:
    return _ALL_NOTED in ir_model.metadata_props


def _noted(node: ir.Node) -> np.ndarray:
    step, _, codes = node.metadata_props.get(_NOTE, "").partition(" ")
    return float(step) * np.frombuffer(base64.b64decode(codes), np.int8) if codes else np.zeros(1)


def remove_noted(ir_model: ir.Model, builder: Builder) -> None:
    """From a graph whose biases are floats again."""
    for node in [node for node in ir_model.graph if _NOTE in node.metadata_props]:
        shift_bias(node, -_noted(node), builder)
    forget_notes(ir_model)


def forget_notes(ir_model: ir.Model) -> None:
    for node in ir_model.graph:
        node.metadata_props.pop(_NOTE, None)
    ir_model.metadata_props.pop(_ALL_NOTED, None)


def shift_bias(node: ir.Node, shift: np.ndarray, builder: Builder) -> None:
    position = 1 if is_op(node, "Add") else 2
    bias = constant(operand(node, position))
    if bias is not None and bias.size == shift.size:
        shifted = (bias + shift.reshape(bias.shape)).astype(bias.dtype)
        set_operand(node, position, builder.constant(f"{key(node)}.bias", shifted))
