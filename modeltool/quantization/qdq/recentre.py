"""Taking the mean error out of a quantized model's last layers.

Each layer's own mean error is corrected when it is rounded. But noise that passes a ReLU gains a mean of its own,
which only running the whole model shows.
"""

import numpy as np
import onnx_ir as ir

from modeltool.backends.deployed import runner_as_deployed
from modeltool.backends.onnxruntime.runner import OnnxRunner, exposing
from modeltool.core.targets import Target
from modeltool.load.data.dataset import Data
from modeltool.load.onnxfile.graph import LAYER_TYPES, Builder, constant, is_op, key, operand, set_operand, tidy
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.quantization.qdq.corrections import note_correction
from modeltool.quantization.samples import finite_inputs


def recentre(model: OnnxModel, reference: OnnxModel, data: Data, target: Target) -> None:
    """Shift the last biases of `model`, in place, by its mean difference from `reference`."""
    known = ir.convenience.create_value_mapping(reference.graph)
    slots = {name: slot for name, slot in last_biases(model.graph).items() if name in known}
    if not slots:
        return
    expected, found = OnnxRunner(reference, inner=slots), runner_as_deployed(exposing(model, slots), target)
    errors: dict[str, list[np.ndarray]] = {name: [] for name in slots}
    for inputs in finite_inputs(data.in_batches_of(4), "Centring the error"):
        ours, theirs = expected(inputs), found(inputs)
        for name, (node, _) in slots.items():
            if ours[name].shape == theirs[name].shape:
                error = np.moveaxis(ours[name] - theirs[name], 1 if is_op(node, "Conv") else -1, -1)
                errors[name].append(error.reshape(len(error), -1, error.shape[-1]).mean(1))
    builder = Builder(model.graph)
    for name, (node, position) in slots.items():
        rows, bias = np.concatenate(errors[name] or [np.zeros((1, 1))]), np.asarray(constant(node.inputs[position]))
        mean = rows.mean(0)
        if len(rows) > 1 and mean.any() and mean.size == bias.size:
            trust = max(0, 1 - rows.var(0, ddof=1).sum() / len(rows) / np.square(mean).sum())  # James and Stein
            set_operand(node, position, builder.constant(f"{name}.bias", (bias + trust * mean).astype(np.float32)))
            note_correction(node, trust * mean)
    tidy(model.ir_model)


def last_biases(graph: ir.Graph) -> dict[str, tuple[ir.Node, int]]:
    """The float biases with no layer and no other such bias behind them, by the tensor that they go into."""
    slots, blocked = {}, set[ir.Value | None]()
    for node in reversed(graph):
        is_blocked = not blocked.isdisjoint(node.outputs)
        position = 2 if is_op(node, "Conv", "Gemm") else 1 if is_op(node, "Add") else None
        bias = None if position is None else constant(operand(node, position))
        is_vector = bias is not None and bias.shape[-1:] == (bias.size,) and bias.dtype == np.float32
        if not is_blocked and position and is_vector:
            slots[key(node)], is_blocked = (node, position), True
        if is_blocked or is_op(node, *LAYER_TYPES, "MatMulInteger"):
            blocked.update(node.inputs)
    return slots
