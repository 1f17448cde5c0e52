"""The attention layers of the builder's graph: reading their windows, and giving them the original's settings."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

_WINDOW, _NO_WINDOW = "local_window_size", -1


def attention_nodes(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in graph if node.op_type == "GroupQueryAttention"]


def graph_windows(graph: ir.Graph, context_length: int) -> list[int | None]:
    """How many tokens each layer sees, the newest included. None stands for the whole context."""
    sizes = (node.attributes.get_int(_WINDOW, _NO_WINDOW) for node in attention_nodes(graph))
    return [size if 0 < size < context_length else None for size in sizes]


def set_windows(graph: ir.Graph, windows: Sequence[int | None]) -> None:
    """The builder gives a window only to layers that `layer_types` names, and Mistral and Phi-3 have no such list."""
    for node, window in zip(attention_nodes(graph), windows, strict=True):
        node.attributes.add(ir.AttrInt64(_WINDOW, window or _NO_WINDOW))


def stop_rotation(node: ir.Node) -> None:
    node.attributes.add(ir.AttrInt64("do_rotary", 0))


def clip_projections(node: ir.Node, limit: float) -> None:
    """Hold a layer's queries, keys and values within ±limit."""
    bounds = [ir.node("Constant", [], {"value": ir.tensor(np.array(end, np.float32))}) for end in (-limit, limit)]
    node.prepend(bounds)
    for at, projection in enumerate(node.inputs[:3]):
        if projection is not None and projection.name:
            clip = ir.node("Clip", [projection, *(bound.outputs[0] for bound in bounds)])
            node.prepend(clip)
            node.replace_input_with(at, clip.outputs[0])
