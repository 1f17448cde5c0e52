"""Measuring the corrections in a file from before the quantizer noted them.

In the quantized model, a rounding and its correction cancel. So the float model is given the same mean outputs.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.core.errors import InputError
from modeltool.core.messages import progress
from modeltool.load.data.dataset import Data
from modeltool.load.onnxfile.graph import Builder, attribute, constant, is_op, key, operand, tidy
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.quantization.qdq.corrections import are_all_noted, shift_bias
from modeltool.quantization.qdq.recentre import last_biases

_SAMPLES = 64


def remove_unnoted(floats: OnnxModel, quantized: OnnxModel, data: Data | None) -> None:
    """Change the biases of `floats` in place. Without data, refuse a file whose corrections can be large."""
    steps = [step for step in quantized.manifest.steps if step.name == "quantize"]
    if are_all_noted(quantized.ir_model) or not steps or steps[-1].settings.get("effort") == "fast":
        return
    corrected = set(_behind_drift(quantized.graph))
    if data is not None:
        _match_means(floats, quantized, corrected | set(last_biases(quantized.graph)), data)
    elif corrected:
        raise InputError(
            f"The biases of '{quantized.label}' make up for the rounding of its activations, and the earlier modeltool "
            "that wrote it did not note by how much. Pass --data with a few dozen samples to measure that on."
        )


def _behind_drift(graph: ir.Graph) -> list[str]:
    """The convolutions that come after a product of two rounded activations, or after a rounded linear Resize."""
    reached: set[ir.Value | None] = set()
    found = []
    for node in graph:
        is_reached = not reached.isdisjoint(node.inputs)
        if is_reached and is_op(node, "Conv") and operand(node, 2) is not None:
            found.append(key(node))
        if is_reached or _drifts(node):
            reached.update(node.outputs)
    return found


def _drifts(node: ir.Node) -> bool:
    if is_op(node, "Resize"):
        return attribute(node, "mode") == "linear" and _is_rounded_activation(node.inputs[0])
    return is_op(node, "Mul") and all(map(_is_rounded_activation, node.inputs))


def _is_rounded_activation(value: ir.Value | None) -> bool:
    maker = value.producer() if value else None
    return maker is not None and is_op(maker, "DequantizeLinear") and constant(maker.inputs[0]) is None


def _match_means(floats: OnnxModel, quantized: OnnxModel, names: set[str], data: Data) -> None:
    """Each shift changes what follows, so the layers go one by one."""
    nodes = [node for node in floats.graph if key(node) in names]
    data, builder = data.at_most(_SAMPLES).in_batches_of(1), Builder(floats.graph)
    wanted = _channel_means(quantized, nodes, data)
    for node in progress(nodes, "Measuring corrections"):
        shift_bias(node, wanted[node] - _channel_means(floats, [node], data)[node], builder)
    tidy(floats.ir_model)


def _channel_means(model: OnnxModel, nodes: Sequence[ir.Node], data: Data) -> dict[ir.Node, np.ndarray]:
    """Of the model's tensors that have the names of the nodes' outputs."""
    if not nodes:
        return {}
    runner = OnnxRunner(model, inner=map(key, nodes))
    means: dict[ir.Node, list[np.ndarray]] = {node: [] for node in nodes}
    for batch in data.batches():
        outputs = runner(batch.inputs)
        for node in nodes:
            channels_last = np.moveaxis(outputs[key(node)], 1 if is_op(node, "Conv") else -1, -1)
            means[node].append(channels_last.reshape(-1, channels_last.shape[-1]).mean(0))
    return {node: np.mean(rows, axis=0) for node, rows in means.items()}
