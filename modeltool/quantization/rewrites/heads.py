"""The last layers of a model, whose output must stay float, in forms that cost less."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from modeltool.load.onnxfile.graph import LAYER_KEY, attribute
from modeltool.quantization.layers import Layer, layers_of
from modeltool.quantization.plan import DYNAMIC, Precision
from modeltool.quantization.policy import POOLED_FEATURES
from modeltool.quantization.qdq.placement import has_float_products, reaching_outputs
from modeltool.quantization.rewrites.moves import TO_CHANNELS_FIRST, TO_CHANNELS_LAST
from modeltool.quantization.rewrites.rewrite import Draft, Skipped

_LEAST_SHARE = 0.02  # of the time, for a classifier to run on integers
# XNNPACK scales each row before an integer product. That costs as much as a float product with this many outputs.
_NARROW_OUTPUTS = 48


def find_classifier(draft: Draft) -> Iterator[Layer | Skipped]:
    layers = layers_of(draft.graph)
    for layer in layers if draft.options.dynamic is None else ():
        if draft.plan.reasons.get(layer.name) == POOLED_FEATURES and layer.name not in draft.pinned:
            whole = sum(draft.costs.layer_time(other.node, draft.shape, on_integers=True) for other in layers)
            is_slow = draft.costs.layer_time(layer.node, draft.shape, on_integers=False) > _LEAST_SHARE * whole
            yield layer if is_slow else Skipped(layer.name, "it takes too little of the time")


def apply_classifier(layer: Layer, draft: Draft) -> None:
    """Scaling each sample's features at run time rounds them the least."""
    draft.plan = draft.plan.changed({layer.name: Precision(draft.plan.layers[layer.name].bits, DYNAMIC)})


def find_pointwise(draft: Draft) -> Iterator[Layer | Skipped]:
    heads = reaching_outputs(draft.graph, draft.plan)
    last = [node for node in draft.graph if node.outputs[0] in heads and draft.is_static(node)]
    for node in last if has_float_products(draft.options) else ():
        layer = draft.editable(node)
        if layer is None or layer.stored.shape[2:] != (1, 1) or layer.groups > 1 or layer.is_padded:
            continue
        if set(attribute(node, "strides", [1])) == {1} and layer.input not in heads:
            is_narrow = draft.options.deployment.scales_rows and len(layer.stored) <= _NARROW_OUTPUTS
            yield Skipped(layer.name, "with so few outputs it is as fast in float") if is_narrow else layer


def apply_pointwise(layer: Layer, draft: Draft) -> None:
    """A 1×1 convolution as a MatMul, whose integer kernel gives a float output."""
    builder, node, name = draft.builder, layer.node, f"{layer.name}.pointwise"
    weight = builder.constant(f"{name}.weight", np.ascontiguousarray(layer.stored[:, :, 0, 0].T))
    pixels = builder.node("Transpose", [layer.input], f"{name}_pixels", perm=TO_CHANNELS_LAST)
    product = builder.node("MatMul", [pixels, weight], f"{name}_product", node)
    value = builder.node("Add", [product, builder.constant(f"{name}.bias", layer.bias_or_zeros())], name)
    result = builder.node("Transpose", [value], f"{name}_planes", node, perm=TO_CHANNELS_FIRST)
    for made in (product, result):
        made.producer().metadata_props[LAYER_KEY] = layer.name  # type: ignore[union-attr]
    if (shape := node.outputs[0].shape) is not None:
        value.shape = ir.Shape([shape[axis] for axis in TO_CHANNELS_LAST])
    draft.unsmoothed.add(layer.name)
    draft.replace(node.outputs[0], result)
