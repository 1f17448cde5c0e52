"""Boxes and scores in one output, brought to the same size before they share a grid.

Pixels reach into the hundreds, and scores stay below 1. So each column is divided by a factor before the Concat that
joins them, and multiplied by it again after the last integer. A YOLO model gets Ultralytics' own factors, which make
boxes shares of the picture.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from modeltool.core.yolo import yolo_task
from modeltool.load.onnxfile import units
from modeltool.load.onnxfile.graph import attribute, is_constant, is_op, redirect
from modeltool.load.onnxfile.patterns import constant_operand, source_of
from modeltool.load.tflite_yolo import BOXED_TASKS, to_pixels
from modeltool.quantization.rewrites.rewrite import Draft

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_PICKS = ("Split", "Slice", "Transpose", "Concat", *_RESHAPES)
_LARGEST_BESIDE_SCORES = 16  # up to here, 16 bits leave a score a thousand steps


def find(draft: Draft) -> Iterator[tuple[ir.Value, np.ndarray]]:
    for output in list(draft.graph.outputs):
        factors = _of_ultralytics(output, draft)
        if factors is None and _holds_scores(output):
            factors = _of_large_columns(output, draft)
        if factors is not None:
            yield output, factors


def _of_ultralytics(output: ir.Value, draft: Draft) -> np.ndarray | None:
    manifest = draft.model.manifest
    for architecture in manifest.architectures[:1]:
        if (task := yolo_task(architecture.name)) in BOXED_TASKS and manifest.inputs.classes:
            size = draft.shape(draft.graph.inputs[0])[2:]
            stated = {**architecture.args, "task": task, "names": manifest.inputs.classes, "imgsz": size}
            factors = to_pixels(stated, draft.shape(output), is_channels_last=True)
            return None if factors is None else factors[None]
    return None


def _holds_scores(value: ir.Value) -> bool:
    """Whether some of the elements come straight from a Sigmoid or a Softmax."""
    node = value.producer()
    if node is not None and is_op(node, *_PICKS):
        return any(_holds_scores(part) for part in node.inputs if part and not is_constant(part))
    return is_op(node, "Sigmoid", "Softmax")


def _of_large_columns(output: ir.Value, draft: Draft) -> np.ndarray | None:
    """A power of two for each large column. The columns lie along the axis on which the largest values differ most."""
    batches = draft.two_parts([output])[0]
    peaks = np.max([tensors[str(output.name)].abs().amax(0, keepdim=True).numpy() for tensors in batches], axis=0)
    if peaks.max() <= _LARGEST_BESIDE_SCORES:
        return None
    axes = range(peaks.ndim)
    along = [peaks.max(tuple(other for other in axes if other != axis), keepdims=True) for axis in axes]
    columns = min(along, key=np.min).clip(min=1)
    return np.where(columns > _LARGEST_BESIDE_SCORES, 2 ** np.ceil(np.log2(columns)), 1)


def apply(match: tuple[ir.Value, np.ndarray], draft: Draft) -> None:
    output, factors = match
    shares = _scaled(output, np.broadcast_to(1 / factors, draft.shape(output)), draft)
    restored = units.converted("Mul", shares, factors, draft.builder)
    redirect(output, restored, draft.builder, spare=shares.producer())


def _scaled(value: ir.Value, gains: np.ndarray, draft: Draft) -> ir.Value:
    """The value times a gain for each element, which is applied before any Concat on the way to it."""
    node, builder, name = value.producer(), draft.builder, f"{value.name}_shares"
    if (gains == 1).all():
        return value
    if node is not None and is_op(node, "Concat") and not any(map(is_constant, node.inputs)):
        axis, parts = attribute(node, "axis"), [part for part in node.inputs if part]
        ends = np.cumsum([draft.shape(part)[axis] for part in parts])
        pieces = zip(parts, np.split(gains, ends[:-1], axis), strict=True)
        return builder.node("Concat", [_scaled(part, own, draft) for part, own in pieces], name, node, axis=axis)
    if node is not None and is_op(node, *_RESHAPES):
        source = _scaled(source_of(node), gains.reshape(draft.shape(source_of(node))), draft)
        return builder.node("Reshape", [source, draft.integers(f"{name}.shape", gains.shape)], name, node)
    if node is not None and is_op(node, "Transpose"):
        order = list(attribute(node, "perm", range(gains.ndim)[::-1]))
        source = _scaled(source_of(node), gains.transpose(np.argsort(order)), draft)
        return builder.node("Transpose", [source], name, node, perm=order)
    if node is not None and (own := constant_operand(node, "Mul")) is not None:
        value, gains = source_of(node), gains * own
    if gains.shape == draft.shape(value):
        gains = _without_repeats(gains)
    return builder.node("Mul", [value, builder.constant(f"{name}.gains", gains.astype(np.float32))], name)


def _without_repeats(array: np.ndarray) -> np.ndarray:
    """The smallest array that broadcasts to this one."""
    for axis in range(array.ndim):
        first = array.take([0], axis)
        if (array == first).all():
            array = first
    return array
