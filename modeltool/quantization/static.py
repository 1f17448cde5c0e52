"""Quantizing the weights and activations of an ONNX model on calibration data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
import torch

from modeltool.core.devices import float32_precision
from modeltool.core.errors import InputError
from modeltool.core.examples import Arrays
from modeltool.core.filters import matches
from modeltool.core.messages import progress
from modeltool.core.options import Filter, QuantizeOptions
from modeltool.data.dataset import Batch, Data
from modeltool.onnxfile.describe import node_tensors
from modeltool.onnxfile.graph import is_op
from modeltool.onnxfile.read import OnnxModel, layer_name
from modeltool.quantization import stem
from modeltool.quantization.covariance import TUNE
from modeltool.quantization.layers import LAYER_TYPES, Layer
from modeltool.quantization.placement import Placement, place
from modeltool.quantization.ranges import ActivationGrid
from modeltool.quantization.rewrite import rewrite
from modeltool.quantization.rounding import Limits
from modeltool.quantization.settings import EFFORTS, TARGETS
from modeltool.quantization.simplify import simplified
from modeltool.quantization.solve import limits_for, on_given_grid, solve
from modeltool.quantization.statistics import gather, needed_tensors
from modeltool.runners.onnx_runner import OnnxRunner

_STREAM_GUESS = 256  # samples, for spreading the patches over a stream of unknown length
_GRID_SAMPLES = 32


@dataclass(frozen=True)
class FloatLayer:
    name: str
    reason: str


@dataclass(frozen=True)
class Quantized:
    model: OnnxModel
    integer_layers: tuple[str, ...]
    float_layers: tuple[FloatLayer, ...]


def quantize_graph(
    model: OnnxModel,
    calibration: Data,
    options: QuantizeOptions,
    chosen: Filter,
    given: Mapping[str, torch.Tensor],
    device: torch.device,
) -> Quantized:
    """`given` holds, by layer, the integers of an integer checkpoint. Those weights keep their grid."""
    target, effort = TARGETS[options.target], EFFORTS[options.effort]
    proto = simplified(model, target.least_opset)
    placement = _placed(proto.graph, chosen, given)
    fixed = {}
    for layer in placement.layers:
        if stem.is_stem(layer) and layer.node in placement.integer and layer_name(layer.node) not in given:
            position = list(proto.graph.inputs).index(layer.input)
            few = calibration.at_most(_GRID_SAMPLES).batches()
            if grid := stem.find_pixel_grid(list(batch.inputs.values())[position] for batch in few):
                fixed[stem.feed_pixels(proto, layer, grid)] = ActivationGrid(1.0, 0)
    placement = _placed(proto.graph, chosen, given)
    if not placement.layers:
        raise InputError(f"'{model.label}' has no layer that can be quantized. Check the filters, if any.")

    runner = OnnxRunner(replace(model, proto=proto, path=None), inner=needed_tensors(placement))
    batches = progress(calibration.batches(), "Calibrating", calibration.batch_count)
    samples = calibration.size or calibration.limit or _STREAM_GUESS
    with float32_precision():
        inputs = (_finite(batch, calibration) for batch in batches)
        statistics = gather(runner, inputs, samples, placement, effort, device, calibration.options.seed)
        del runner
        by_owner = {
            owner: fixed.get(owner.name or "") or found.best_grid() for owner, found in statistics.histograms.items()
        }
        grids = {value: by_owner[owner] for value, owner in placement.grids.items()}
        solutions = {}
        for layer in progress(placement.layers, "Rounding"):
            is_integer, name = layer.node in placement.integer, layer_name(layer.node)
            scale, limits = (
                grids[layer.input].scale if is_integer else None,
                limits_for(layer, target, is_integer, device),
            )
            kept = on_given_grid(layer, given[name], scale or np.inf, limits) if name in given else None
            solutions[layer.node] = kept or solve(
                layer, statistics.inputs.pop(layer.node, None), scale, limits, effort, device
            )
    integer_layers = tuple(layer_name(layer.node) for layer in placement.layers if layer.node in placement.integer)
    float_layers = tuple(FloatLayer(layer_name(node), reason) for node, reason in placement.reasons.items())
    rewrite(proto, placement, grids, solutions)
    return Quantized(replace(model, proto=proto, path=None), integer_layers, float_layers)


def _finite(batch: Batch, data: Data) -> Arrays:
    for array in batch.inputs.values():
        if not (is_finite := np.isfinite(array).reshape(len(array), -1).all(1)).all():
            raise InputError(
                f"Calibration sample '{data.name(batch.ids[is_finite.argmin()])}' holds NaN or infinity. Remove it."
            )
    return batch.inputs


def _placed(graph: ir.Graph, chosen: Filter, given: Mapping[str, torch.Tensor]) -> Placement:
    untouched = {}
    layers = place(graph, {}, {}).layers
    for layer in layers:
        name = layer_name(layer.node)
        if not matches(chosen, node_tensors(layer.node)[0][0]):
            untouched[layer.node] = "the filters leave it out"
        elif name in given and on_given_grid(layer, given[name], np.inf, Limits(127)) is None:
            untouched[layer.node] = "its integer weights have a grid that no integer kernel takes"
    return place(graph, _small_classifiers(layers), untouched)


def _small_classifiers(layers: list[Layer]) -> dict[ir.Node, str]:
    """Pooling averages the rounding noise away, and rounding the pooled vector would put it back."""
    last = layers[-1].node if layers else None
    if last is None or not is_op(last, "Gemm") or not TUNE["head"]:
        return {}
    producer = layers[-1].input.producer()
    while producer is not None and is_op(producer, "Reshape", "Flatten", "Squeeze") and producer.inputs[0]:
        producer = producer.inputs[0].producer()
    reason = "it reads pooled features, where float is more faithful and costs little"
    return {last: reason} if is_op(producer, "GlobalAveragePool") and is_op(last, *LAYER_TYPES) else {}
