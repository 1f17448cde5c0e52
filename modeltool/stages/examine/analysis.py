"""How much of the quantization noise each layer causes."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modeltool.load.onnxfile.graph import is_constant
from modeltool.quantization.calibrated import Calibrated
from modeltool.quantization.layers import Layer
from modeltool.quantization.plan import FLOAT
from modeltool.quantization.qdq.placement import Placement
from modeltool.quantization.search.sensitivity import Sensitivity
from modeltool.verify.difference import decibels


@dataclass(frozen=True)
class LayerError:
    name: str
    operator: str
    precision: str
    share: float  # percent of the noise in the worst part of the outputs
    weights_db: float  # the fidelity if only these weights were rounded
    activations_db: float | None  # the same for the tensors that belong to the layer
    gain_db: float  # of the worst part, estimated, from leaving the layer in float
    weight_outliers: float  # the largest weight of a channel over its RMS, at worst
    activation_range: tuple[float, float] | None  # of the noisiest of its tensors
    activation_outliers: float | None  # that tensor's largest magnitude over its 99.9th percentile


def layer_errors(calibrated: Calibrated, sensitivity: Sensitivity) -> list[LayerError]:
    plan, placement = calibrated.plan, calibrated.place(calibrated.plan)
    total = sensitivity.by_part(plan, placement)
    worst = int(total.argmax())
    weights = defaultdict[str, np.ndarray](lambda: sensitivity.nothing)
    tensors: dict[str, list[tuple[np.ndarray, ir.Value]]] = {}
    for (node, _), noise in sensitivity.weights.items():
        weights[Layer(node).name] = weights[Layer(node).name] + noise
    for value, noise in (*sensitivity.tensors.items(), *sensitivity.rows.items()):
        tensors.setdefault(_owner(value, placement), []).append((noise, value))
    rows = []
    for name, layer in {layer.name: layer for layer in placement.layers}.items():
        own, without = tensors.get(name, []), plan.changed({name: FLOAT})
        of_tensors = sum((noise for noise, _ in own), sensitivity.nothing)
        histogram = (
            calibrated.statistics.histograms[max(own, key=lambda pair: pair[0][worst])[1].name or ""] if own else None
        )
        matrix = layer.matrix().flatten(0, 1)
        ratios = matrix.abs().amax(1) / matrix.square().mean(1).sqrt()
        rows.append(
            LayerError(
                name=name,
                operator=layer.node.op_type,
                precision=str(plan.layers[name]),
                share=float(100 * (weights[name] + of_tensors)[worst] / total[worst]) if total[worst] else 0.0,
                weights_db=decibels(1, weights[name][0]),
                activations_db=decibels(1, of_tensors[0]) if own else None,
                gain_db=decibels(total[worst], sensitivity.by_part(without, calibrated.place(without)).max()),
                weight_outliers=float(np.nan_to_num(ratios.numpy()).max()),
                activation_range=(histogram.low, histogram.high) if histogram else None,
                activation_outliers=histogram.outlier_ratio() if histogram else None,
            )
        )
    return rows


def _owner(value: ir.Value, placement: Placement) -> str:
    """The layer that a tensor's noise is charged to: the integer layer that makes it, or else its next reader."""
    layers = {layer.node: layer.name for layer in placement.layers}
    maker = value.producer()
    while (
        maker is not None
        and maker not in layers
        and sum(not is_constant(value) for value in maker.inputs if value) == 1
    ):
        maker = next(value for value in maker.inputs if value and not is_constant(value)).producer()
    if maker in layers and value in placement.made_by_integers:
        return layers[maker]
    reached = [value]
    for tensor in reached:
        for use in tensor.uses():
            if use.node in layers:
                return layers[use.node]
            reached += [output for output in use.node.outputs if output not in reached]
    return placement.layers[-1].name
