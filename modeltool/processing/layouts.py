"""Where the channels lie in a file's inputs and outputs of four axes, as its graph shows."""

from typing import Literal

import onnx_ir as ir

from modeltool.load.onnxfile.graph import attribute, is_op
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.tflite import TO_CHANNELS_FIRST, LiteRtModel

Layout = Literal["NCHW", "NHWC"]
_AT_A_WINDOW: dict[tuple[int, ...], Layout] = {(0, 1, 2, 3): "NCHW", TO_CHANNELS_FIRST: "NHWC"}
_WINDOWS = ("Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "MaxPool", "AveragePool", "GlobalAveragePool")
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Shape", "Einsum", "Gather")
_LITERT_WINDOWS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "MAX_POOL_2D", "AVERAGE_POOL_2D")
_LITERT_MOVES = ("TRANSPOSE", "RESHAPE", "SQUEEZE", "EXPAND_DIMS", "SHAPE", "GATHER")


def layouts_of(model: OnnxModel | LiteRtModel) -> dict[str, Layout]:
    """By name, for each input or output that meets a convolution or a pooling without being reshaped."""
    return _in_onnx(model.graph) if isinstance(model, OnnxModel) else _in_litert(model)


def _in_onnx(graph: ir.Graph) -> dict[str, Layout]:
    found = {value.name: _layout(value, forwards=True) for value in graph.inputs}
    found |= {value.name: _layout(value, forwards=False) for value in graph.outputs}
    return {name: layout for name, layout in found.items() if name and layout}


def _layout(port: ir.Value, forwards: bool) -> Layout | None:
    """Follow the port's axes through the graph to the nearest window, which in ONNX has its channels first."""
    # Each tensor on the way, with the port's axis that lies on each of its own.
    pending: list[tuple[ir.Value, tuple[int, ...]]] = [(port, (0, 1, 2, 3))]
    seen = {port}
    for value, axes in pending:
        for node in value.consumers() if forwards else filter(None, [value.producer()]):
            if is_op(node, *_WINDOWS):
                return _AT_A_WINDOW.get(axes)
            order = list(attribute(node, "perm", ())) if is_op(node, "Transpose") else [0, 1, 2, 3]
            if is_op(node, *_RESHAPES) or len(order) != 4:
                continue
            moved = tuple(axes[order[axis] if forwards else order.index(axis)] for axis in range(4))
            further = [other for other in (node.outputs if forwards else node.inputs) if other and other not in seen]
            seen.update(further)
            pending += [(other, moved) for other in further]
    return None


def _in_litert(model: LiteRtModel) -> dict[str, Layout]:
    """LiteRT's convolutions have their channels last, and so has every tensor that was turned for them."""
    operators = model.operators
    ahead: set[int] = set()  # the tensors that reach a window unmoved
    behind: set[int] = set()  # and those that come from one
    for name, operator in reversed(operators):
        if name in _LITERT_WINDOWS or (name not in _LITERT_MOVES and not ahead.isdisjoint(operator.outputs)):
            ahead.update(operator.inputs)
    for name, operator in operators:
        if name in _LITERT_WINDOWS or (name not in _LITERT_MOVES and not behind.isdisjoint(operator.inputs)):
            behind.update(operator.outputs)
    layouts: dict[str, Layout] = {}
    for ports, unmoved in zip(model.ports, (ahead, behind), strict=True):
        layouts |= {port.stored.name: "NHWC" for port in ports if port.is_turned or port.index in unmoved}
    return layouts
