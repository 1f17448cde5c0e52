"""A transposed convolution as a plain one, which has an integer kernel.

With the stride s, output n·s + r is Σ_t x[n − t] · w[t·s + r]. So each of the s² phases r is a convolution with
⌈k / s⌉ taps, and DepthToSpace interleaves the phases.
"""

import numpy as np
import onnx_ir as ir

from modeltool.onnxfile.graph import LAYER_KEY, Builder, attribute, redirect, sole_consumer
from modeltool.quantization.layers import Layer
from modeltool.quantization.qdq.placement import is_rectifier


def as_convolution(layer: Layer, builder: Builder) -> None:
    """Leaves the forms alone that this cannot express."""
    node, weight, bias = layer.node, layer.stored, layer.bias()
    step, *others = attribute(node, "strides", [1, 1])
    is_plain = attribute(node, "group", 1) == 1 and set(attribute(node, "dilations", [1])) == {1}
    is_explicit = attribute(node, "auto_pad", "NOTSET") == "NOTSET" and attribute(node, "output_shape") is None
    if weight.ndim != 4 or others != [step] or not is_plain or not is_explicit:
        return
    pads, kernel = np.array(attribute(node, "pads", [0] * 4)), np.array(weight.shape[2:])
    taps = -(-kernel // step)
    surplus = taps * step - kernel + pads[2:] - attribute(node, "output_padding", [0, 0])
    if (surplus < 0).any():
        return
    weight = np.pad(weight, [(0, 0), (0, 0), *((0, n) for n in taps * step - kernel)])
    phases = weight.reshape(*weight.shape[:2], taps[0], step, taps[1], step)[:, :, ::-1, :, ::-1]
    weight = np.ascontiguousarray(phases.transpose(3, 5, 1, 0, 2, 4)).reshape(-1, len(weight), *taps)
    name, end = f"{layer.name}.phases", node.outputs[0]
    inputs = [layer.input, builder.constant(f"{name}.weight", weight)]
    inputs += [] if bias is None else [builder.constant(f"{name}.bias", np.tile(bias, step**2))]
    value = builder.node("Conv", inputs, name, node, pads=(taps - 1).tolist() * 2)
    value.producer().metadata_props[LAYER_KEY] = layer.name  # type: ignore[union-attr]
    if (after := sole_consumer(end)) is not None and is_rectifier(after):  # it fuses only straight after the Conv
        value, end = builder.node(after.op_type, [value, *after.inputs[1:]], f"{name}_active", after), after.outputs[0]
    if step > 1:
        value = builder.node("DepthToSpace", [value], f"{name}_woven", node, blocksize=step)
    if pads.any() or surplus.any():
        bounds = (pads[:2], np.where(surplus, -surplus, 2**31), [2, 3])
        operands = [builder.constant(f"{name}.slice", np.array(one, np.int64)) for one in bounds]
        value = builder.node("Slice", [value, *operands], f"{name}_cut", node)
    value.type = ir.TensorType(ir.DataType.FLOAT)
    redirect(end, value, builder)
