"""Where the channels lie in a file's inputs and outputs of four axes, as its graph shows."""

from collections.abc import Iterator
from typing import Literal

import onnx_ir as ir

from modeltool.load.onnxfile.graph import attribute, is_op
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.tflite import TO_CHANNELS_FIRST, LiteRtModel

Layout = Literal["NCHW", "NHWC"]
_TO_CHANNELS_LAST = (0, 2, 3, 1)
_WINDOWS = ("Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "MaxPool", "AveragePool", "GlobalAveragePool")
_MOVES = ("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Shape", "Einsum", "Gather")
_LITERT_WINDOWS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "MAX_POOL_2D", "AVERAGE_POOL_2D")
_LITERT_MOVES = ("TRANSPOSE", "RESHAPE", "SQUEEZE", "EXPAND_DIMS", "SHAPE", "GATHER")


def layouts_of(model: OnnxModel | LiteRtModel) -> dict[str, Layout]:
    """By name, for each input or output that meets a convolution or a pooling with no other move of its axes."""
    return _in_onnx(model.graph) if isinstance(model, OnnxModel) else _in_litert(model)


def _in_onnx(graph: ir.Graph) -> dict[str, Layout]:
    """ONNX's convolutions have their channels first, so a tensor has them last only across a Transpose."""
    layouts: dict[str, Layout] = {}
    for values, turn, forwards in ((graph.inputs, TO_CHANNELS_FIRST, True), (graph.outputs, _TO_CHANNELS_LAST, False)):
        for value in values:
            nodes = list(_reached(value, forwards))
            if any(is_op(node, *_WINDOWS) for node in nodes):
                layouts[str(value.name)] = "NCHW"
                continue
            turns = [node for node in nodes if is_op(node, "Transpose") and tuple(attribute(node, "perm", ())) == turn]
            beyond = [node.outputs[0] if forwards else node.inputs[0] for node in turns]
            if any(is_op(node, *_WINDOWS) for start in beyond if start for node in _reached(start, forwards)):
                layouts[str(value.name)] = "NHWC"
    return layouts


def _reached(value: ir.Value, forwards: bool) -> Iterator[ir.Node]:
    """The nodes after or before a value, up to and with the first that move its axes or that slide a window."""
    pending = list(value.consumers()) if forwards else [node for node in [value.producer()] if node]
    seen = set(pending)
    for node in pending:
        yield node
        if not is_op(node, *_MOVES, *_WINDOWS):
            further = [other for other in (node.successors() if forwards else node.predecessors()) if other not in seen]
            seen.update(further)
            pending += further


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
