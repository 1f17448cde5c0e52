"""A transposed convolution as a plain one, which has an integer kernel.

With the stride s, output n·s + r is Σ_t x[n − t] · w[t·s + r]. So each of the s² phases r is a convolution with
⌈k / s⌉ taps, and DepthToSpace interleaves the phases.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from modeltool.load.onnxfile.graph import LAYER_KEY, attribute, is_op, redirect, sole_consumer
from modeltool.load.onnxfile.patterns import is_rectifier
from modeltool.quantization.layers import Layer, layers_of
from modeltool.quantization.plan import STATIC
from modeltool.quantization.qdq.placement import reaching_outputs
from modeltool.quantization.rewrites.rewrite import Draft, Skipped


def find(draft: Draft) -> Iterator[Layer | Skipped]:
    heads = reaching_outputs(draft.graph, draft.plan)
    for layer in layers_of(draft.model.graph) if draft.options.deployment.quantizes_outputs else ():
        node = layer.node
        if not is_op(node, "ConvTranspose") or draft.plan.layers[layer.name].mode != STATIC or node.outputs[0] in heads:
            continue
        step, *others = attribute(node, "strides", [1, 1])
        is_plain = attribute(node, "group", 1) == 1 and set(attribute(node, "dilations", [1])) == {1}
        is_explicit = attribute(node, "auto_pad", "NOTSET") == "NOTSET" and attribute(node, "output_shape") is None
        if layer.name in draft.stored_integers:
            yield Skipped(layer.name, "its integer weights keep their grid")
        elif layer.stored.ndim != 4 or others != [step] or not (is_plain and is_explicit) or min(_surplus(layer)) < 0:
            yield Skipped(layer.name, "it is not 2-D with one stride, one group, no dilation and explicit padding")
        else:
            yield layer


def _surplus(layer: Layer) -> np.ndarray:
    """The rows and columns that the interleaved phases have beyond the end of the layer's output."""
    filler = -np.array(layer.stored.shape[2:]) % attribute(layer.node, "strides", [1])[0]
    return filler + attribute(layer.node, "pads", [0] * 4)[2:] - attribute(layer.node, "output_padding", [0, 0])


def apply(layer: Layer, draft: Draft) -> None:
    node, weight, bias, builder = layer.node, layer.stored, layer.bias(), draft.builder
    step, pads = attribute(node, "strides", [1])[0], np.array(attribute(node, "pads", [0] * 4))
    kernel, surplus = np.array(weight.shape[2:]), _surplus(layer)
    taps = -(-kernel // step)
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
        operands = [builder.constant(f"{name}.slice", np.array(bound, np.int64)) for bound in bounds]
        value = builder.node("Slice", [value, *operands], f"{name}_cut", node)
    value.type = ir.TensorType(ir.DataType.FLOAT)
    redirect(end, value, builder)
