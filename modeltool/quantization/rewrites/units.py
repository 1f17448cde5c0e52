"""Bringing the features of a table to one scale, before the first layer rounds them.

One feature in grams beside another in tonnes leaves the second no steps of the input's grid, and the first no steps of
the weights' grid. Smoothing cannot mend that, since it takes a channel that is so much smaller for a dead one. Here
each feature is divided by its spread, and the weights are multiplied by it.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
import torch

from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.load.onnxfile.graph import LAYER_TYPES, is_op
from modeltool.quantization.layers import Layer, layers_of
from modeltool.quantization.rewrites.rewrite import Draft
from modeltool.quantization.rewrites.smoothing import Form, SharedInput, apply_form
from modeltool.quantization.samples import finite_inputs

_SAMPLES = 256
_LEAST_BENEFIT = 16  # times less noise from rounding the input, to be worth two more passes over it
_LEAST_EFFECT = 1 / 8  # of the mean feature's effect on the outputs. One with less may vary more in other samples


def find(draft: Draft) -> Iterator[tuple[SharedInput, Form]]:
    for value, layers in _first_layers(draft).items():
        runner = OnnxRunner(draft.model, inner=[value.name or ""])
        batches = [runner(inputs)[value.name or ""] for inputs in finite_inputs(draft.data.at_most(_SAMPLES))]
        rows = np.concatenate(batches).astype(np.float64)
        strengths = np.linalg.norm(np.concatenate([layer.matrix()[0].numpy() for layer in layers]), axis=0)
        shift = rows.mean(0) if all(layer.bias_slot for layer in layers) else None
        centred = rows if shift is None else rows - shift
        spreads = np.sqrt(np.square(centred).mean(0))
        if not (spreads @ strengths > 0 and np.isfinite(rows).all()):
            continue
        least = _LEAST_EFFECT * np.mean(spreads * strengths) / strengths.clip(min=1e-30)
        gains = np.maximum(spreads, np.minimum(least, spreads.max()))
        if _noise(rows, strengths) > _LEAST_BENEFIT * _noise(centred / gains, strengths * gains):
            form = Form(torch.tensor(gains).float(), None if shift is None else torch.tensor(shift).float())
            yield SharedInput(value, layers, (), may_change_weights=True), form


def _first_layers(draft: Draft) -> dict[ir.Value, list[Layer]]:
    """The dense layers that are to be rounded and have no layer before them, by the table that they read."""
    behind_a_layer = set[ir.Value | None]()
    for node in draft.graph:
        if is_op(node, *LAYER_TYPES) or not behind_a_layer.isdisjoint(node.inputs):
            behind_a_layer.update(node.outputs)
    readers: dict[ir.Value, list[Layer]] = {}
    for layer in layers_of(draft.graph):
        may_change = draft.plan.layers[layer.name].bits and layer.name not in draft.stored_integers
        if layer.is_dense and may_change and layer.input not in behind_a_layer and _rank(layer.input, draft) == 2:
            readers.setdefault(layer.input, []).append(layer)
    return readers


def _rank(value: ir.Value, draft: Draft) -> int:
    return len(draft.shape(value) if value.shape is None else value.shape)


def _noise(rows: np.ndarray, strengths: np.ndarray) -> float:
    """In proportion to what reaches the layers' outputs when all the rows share one grid."""
    span = max(rows.max(), 0) - min(rows.min(), 0)
    return float(span**2 * np.square(strengths).sum())


def apply(match: tuple[SharedInput, Form], draft: Draft) -> None:
    apply_form(*match, draft)
