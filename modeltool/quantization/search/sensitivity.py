"""The output error that each layer's weights and each activation tensor cause when they alone are rounded.

Small independent errors add in power, so these figures predict the noise of any plan.
"""

import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modeltool.backends.graph_runner import fixed_batch, graph_feeds
from modeltool.backends.onnxruntime.segments import Segments
from modeltool.core.examples import Arrays
from modeltool.core.messages import progress
from modeltool.load.data.dataset import Data
from modeltool.load.onnxfile.graph import Builder, graph_inputs, key, set_operand
from modeltool.quantization.calibrated import Calibrated
from modeltool.quantization.layers import Layer
from modeltool.quantization.plan import Plan
from modeltool.quantization.qdq.dynamic import lowest_value, row_steps
from modeltool.quantization.qdq.emit import float_bias
from modeltool.quantization.qdq.placement import Placement
from modeltool.quantization.samples import finite_inputs
from modeltool.verify.decisions.base import Seen
from modeltool.verify.judging.meaning import Meaning
from modeltool.verify.judging.reference import Reference

_SAMPLES, _BATCH = 16, 4
_NORM = 4


@dataclass(frozen=True)
class Sensitivity:
    """Each entry holds noise power over signal power: first for the whole outputs, and then for each of their parts."""

    weights: dict[tuple[ir.Node, int], np.ndarray]  # by layer and bits
    tensors: dict[ir.Value, np.ndarray]  # by the owner of a grid
    rows: dict[ir.Value, np.ndarray]  # by the input of dynamic layers
    owners: dict[ir.Value, ir.Value]
    nothing: np.ndarray

    def by_part(self, plan: Plan, placement: Placement) -> np.ndarray:
        weights = [self.weights[layer.node, plan.layers[layer.name].bits or 8] for layer in placement.layers]
        tensors = [self.tensors[owner] for owner in dict.fromkeys(self.owners[value] for value in placement.grids)]
        rows = [self.rows[value] for value in dict.fromkeys(layer.input for layer in placement.dynamic)]
        return np.add.reduce([self.nothing, *weights, *tensors, *rows])

    def of_plan(self, plan: Plan, placement: Placement) -> float:
        """The noise of the worst part, as a norm over all, so that the next worst still counts."""
        return float(np.linalg.norm(self.by_part(plan, placement), _NORM))


def measure_sensitivity(
    calibrated: Calibrated,
    data: Data,
    meaning: Meaning,
    other_bits: Collection[int] = (),
    of_weights: bool = True,
    most_tensors: int | None = None,
) -> Sensitivity:
    """Given `most_tensors`, only those with the coarsest grids for their values are tried. The rest count as exact."""
    plan, placement = calibrated.plan, calibrated.place(calibrated.plan)
    batches = list(_batches(calibrated, data.at_most(_SAMPLES), meaning))
    specs, label = graph_inputs(calibrated.model.ir_model), calibrated.model.label
    segments = Segments(calibrated.model, (graph_feeds(specs, batch, label) for batch in batches))
    reference = Reference([Seen(*pair) for pair in zip(batches, segments.outputs, strict=True)], meaning)
    found = Sensitivity({}, {}, {}, placement.grids, reference.noise_ratios(segments.outputs))

    def noise(changed: list[ir.Node], edit: Callable[[ir.Graph], None]) -> np.ndarray:
        return reference.noise_ratios(segments.variant(changed, edit)) if changed else found.nothing

    for layer in progress(placement.layers, "Rounding each layer alone"):
        changed, on_integers = [layer.node, *(layer.bias_slot or ())[:1]], layer.node in placement.on_integers
        for bits in {plan.layers[layer.name].bits or 8, *other_bits}:
            edit = functools.partial(_round_weights, calibrated, layer, bits, on_integers)
            found.weights[layer.node, bits] = noise(changed if of_weights else [], edit)
    static = {owner: placement.rounded_uses(owner) for owner in placement.grids.values()}
    dynamic = {layer.input: layer for layer in placement.dynamic}
    histograms = calibrated.statistics.histograms
    steps = {
        value: histograms[value.name or ""].spread() / calibrated.grids[value.name or ""].scale for value in static
    }
    tried = {*[*sorted(static, key=steps.__getitem__), *dynamic][:most_tensors]}
    for value, uses in progress(static.items(), "Rounding each tensor alone", len(static)):
        edit = functools.partial(_round_tensor, calibrated, value.name or "", {(key(node), at) for node, at in uses})
        found.tensors[value] = noise([use.node for use in uses if value in tried], edit)
    for value in progress(dynamic, "Scaling each tensor alone"):
        readers = [layer.node for layer in placement.dynamic if layer.input is value]
        zero_point = calibrated.zero_point(dynamic[value])
        edit = functools.partial(_round_rows, list(map(key, readers)), zero_point, lowest_value(value))
        found.rows[value] = noise(readers if value in tried else [], edit)
    return found


def _batches(calibrated: Calibrated, data: Data, meaning: Meaning) -> Iterator[Arrays]:
    size = fixed_batch(graph_inputs(calibrated.model.ir_model))
    for inputs in meaning.batches(finite_inputs(data.in_batches_of(size or _BATCH))):
        yield {name: np.resize(array, (size or len(array), *array.shape[1:])) for name, array in inputs.items()}


def _node(graph: ir.Graph, wanted: str) -> ir.Node:
    return next(node for node in graph if key(node) == wanted)


def _round_weights(calibrated: Calibrated, original: Layer, bits: int, on_integers: bool, graph: ir.Graph) -> None:
    layer, builder = Layer(_node(graph, key(original.node))), Builder(graph)
    solution = calibrated.solution(original, bits, on_integers)  # it depends on nodes before the segment
    float_bias(layer, solution, builder)
    set_operand(layer.node, 1, builder.constant("rounded", solution.integers * solution.broadcast_scale(layer)))


def _round_tensor(calibrated: Calibrated, name: str, readers: set[tuple[str, int]], graph: ir.Graph) -> None:
    """In float operators, since the runtime would make integer kernels of Q/DQ."""
    value, grid, builder = ir.convenience.create_value_mapping(graph)[name], calibrated.grids[name], Builder(graph)
    uses = [use for use in value.uses() if (key(use.node), use.idx) in readers]
    numbers = grid.scale, -grid.zero_point, grid.levels - grid.zero_point
    step, low, high = (builder.constant("grid", np.float32(number)) for number in numbers)
    codes = builder.node("Round", [builder.node("Div", [value, step], "units")], "codes")
    rounded = builder.node("Mul", [builder.node("Clip", [codes, low, high], "clipped"), step], "rounded")
    for use in uses:
        use.node.replace_input_with(use.idx, rounded)


def _round_rows(readers: list[str], zero_point: int, low: float | None, graph: ir.Graph) -> None:
    layers, builder = [Layer(_node(graph, reader)) for reader in readers], Builder(graph)
    steps = row_steps(layers[0].input, zero_point, low, builder)
    codes = builder.node("Round", [builder.node("Div", [layers[0].input, steps], "units")], "codes")
    rounded = builder.node("Mul", [codes, steps], "rounded")
    for layer in layers:
        set_operand(layer.node, 0, rounded)
