"""Narrow groups of a convolution, merged into wider ones with zeros between them.

The runtime multiplies each group by itself, 16 outputs at a time, so a narrower group wastes the rest of that work.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from modeltool.backends.onnxruntime.cost import DIRECT_WIDTH
from modeltool.quantization.layers import Layer
from modeltool.quantization.rewrites.rewrite import Draft, Skipped

_WIDEST = 3 * DIRECT_WIDTH  # beyond this, the zeros cost more than the fuller kernel gains


def find(draft: Draft) -> Iterator[tuple[Layer, int] | Skipped]:
    for node in draft.graph:
        layer = draft.editable(node)
        if not layer or not draft.is_static(node) or layer.groups == 1 or layer.is_depthwise:
            continue
        if (width := len(layer.stored) // layer.groups) < DIRECT_WIDTH:
            counts = (n for n in range(2, _WIDEST // width + 1) if layer.groups % n == 0 and n * width >= DIRECT_WIDTH)
            count = next(counts, None)
            yield (layer, count) if count else Skipped(layer.name, "its groups do not divide into wider ones")


def apply(match: tuple[Layer, int], draft: Draft) -> None:
    layer, count = match
    (outputs, inputs, *kernel), groups = layer.stored.shape, layer.groups // count
    blocks = layer.stored.reshape(groups, count, -1, 1, inputs, *kernel)
    diagonal = np.eye(count, dtype=np.float32).reshape(count, 1, count, *[1] * (1 + len(kernel)))
    draft.set_weights(layer, (blocks * diagonal).reshape(outputs, count * inputs, *kernel))
    layer.node.attributes["group"] = ir.AttrInt64("group", groups)
