"""The output error that each layer's weights and each activation tensor cause when they alone are rounded.

Small independent errors add in power, so these figures predict the noise of any plan.
"""

import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modeltool.core.examples import Arrays
from modeltool.core.messages import progress
from modeltool.data.dataset import Data
from modeltool.onnxfile.graph import Builder, graph_inputs, key, set_operand
from modeltool.quantization.calibrated import Calibrated
from modeltool.quantization.layers import Layer
from modeltool.quantization.plan import Plan
from modeltool.quantization.qdq.dynamic import row_steps
from modeltool.quantization.qdq.emit import float_bias
from modeltool.quantization.qdq.placement import Placement
from modeltool.quantization.samples import finite_inputs
from modeltool.runners.graph_runner import fixed_batch, graph_feeds
from modeltool.runners.segments import Segments

_SAMPLES, _BATCH = 16, 4


@dataclass(frozen=True)
class Sensitivity:
    """Noise power over signal power, summed over the model's outputs."""

    weights: dict[tuple[ir.Node, int], float]  # by layer and bits
    tensors: dict[ir.Value, float]  # by the owner of a grid
    rows: dict[ir.Value, float]  # by the input of dynamic layers
    owners: dict[ir.Value, ir.Value]

    def of_plan(self, plan: Plan, placement: Placement) -> float:
        weights = sum(self.weights[layer.node, plan.layers[layer.name].bits or 8] for layer in placement.layers)
        tensors = sum(self.tensors[owner] for owner in dict.fromkeys(self.owners[value] for value in placement.grids))
        return (
            weights + tensors + sum(self.rows[value] for value in dict.fromkeys(one.input for one in placement.dynamic))
        )


def measure_sensitivity(calibrated: Calibrated, data: Data, other_bits: Collection[int] = ()) -> Sensitivity:
    plan, placement = calibrated.plan, calibrated.place(calibrated.plan)
    segments = Segments(calibrated.model, _batches(calibrated, data.at_most(_SAMPLES)))
    found = Sensitivity({}, {}, {}, placement.grids)
    for layer in progress(placement.layers, "Rounding each layer alone"):
        changed = [layer.node, *(layer.bias_slot or ())[:1]]
        for bits in {plan.layers[layer.name].bits or 8, *other_bits}:
            edit = functools.partial(
                _round_weights, calibrated, key(layer.node), bits, layer.node in placement.on_integers
            )
            found.weights[layer.node, bits] = _noise(segments.outputs, segments.variant(changed, edit))
    static = {owner: placement.rounded_uses(owner) for owner in placement.grids.values()}
    dynamic = {one.input: one for one in placement.dynamic}
    for value, uses in progress(static.items(), "Rounding each tensor alone", len(static)):
        edit = functools.partial(_round_tensor, calibrated, value.name or "")
        found.tensors[value] = (
            _noise(segments.outputs, segments.variant([use.node for use in uses], edit)) if uses else 0
        )
    for value in progress(dynamic, "Scaling each tensor alone"):
        readers = [layer.node for layer in placement.dynamic if layer.input is value]
        edit = functools.partial(_round_rows, list(map(key, readers)), calibrated.zero_point(dynamic[value]))
        found.rows[value] = _noise(segments.outputs, segments.variant(readers, edit))
    return found


def _batches(calibrated: Calibrated, data: Data) -> Iterator[Arrays]:
    specs = graph_inputs(calibrated.model.ir_model)
    size = fixed_batch(specs)
    for inputs in finite_inputs(data.in_batches_of(size or _BATCH)):
        filled = {name: np.resize(array, (size or len(array), *array.shape[1:])) for name, array in inputs.items()}
        yield graph_feeds(specs, filled, calibrated.model.label)


def _noise(expected: list[Arrays], found: list[Arrays]) -> float:
    total = 0.0
    for name in (name for name, array in expected[0].items() if array.dtype.kind == "f"):
        pairs = [
            (a[name].astype(np.float64), b[name])
            for a, b in zip(expected, found, strict=True)
            if a[name].shape == b[name].shape
        ]
        signal = sum(np.square(a[np.isfinite(a)]).sum() for a, _ in pairs)
        total += sum(np.square((a - b)[np.isfinite(a)]).sum() for a, b in pairs) / signal if signal else 0
    return float(total)


def _node(graph: ir.Graph, wanted: str) -> ir.Node:
    return next(node for node in graph if key(node) == wanted)


def _round_weights(calibrated: Calibrated, layer_key: str, bits: int, on_integers: bool, graph: ir.Graph) -> None:
    layer, builder = Layer(_node(graph, layer_key)), Builder(graph)
    solution = calibrated.solution(layer, bits, on_integers)
    float_bias(layer, solution, builder)
    set_operand(layer.node, 1, builder.constant("rounded", solution.integers * solution.broadcast_scale(layer)))


def _round_tensor(calibrated: Calibrated, name: str, graph: ir.Graph) -> None:
    """In float operators, since the runtime would make integer kernels of Q/DQ."""
    value, grid, builder = ir.convenience.create_value_mapping(graph)[name], calibrated.grids[name], Builder(graph)
    uses = calibrated.place(calibrated.plan, graph).rounded_uses(value)
    step, low, high = (
        builder.constant("grid", np.float32(one))
        for one in (grid.scale, -grid.zero_point, grid.levels - grid.zero_point)
    )
    codes = builder.node("Round", [builder.node("Div", [value, step], "units")], "codes")
    rounded = builder.node("Mul", [builder.node("Clip", [codes, low, high], "clipped"), step], "rounded")
    for use in uses:
        use.node.replace_input_with(use.idx, rounded)


def _round_rows(readers: list[str], zero_point: int, graph: ir.Graph) -> None:
    layers, builder = [Layer(_node(graph, one)) for one in readers], Builder(graph)
    steps = row_steps(layers[0].input, zero_point, builder)
    codes = builder.node("Round", [builder.node("Div", [layers[0].input, steps], "units")], "codes")
    rounded = builder.node("Mul", [codes, steps], "rounded")
    for layer in layers:
        set_operand(layer.node, 0, rounded)
