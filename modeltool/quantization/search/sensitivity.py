"""The output error that each layer's weights and each activation tensor cause when they alone are rounded.

Small independent errors add in power, so these figures predict the noise of any plan.
"""

import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modeltool.backends.base import Runner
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
_FEWEST_SAMPLES, _FEWEST_TENSORS = 2, 10  # however few runs are allowed
_NORM = 4


@dataclass(frozen=True)
class Sensitivity:
    """Each entry holds noise power over signal power: first for the whole outputs, and then for each of their parts."""

    weights: dict[tuple[ir.Node, int], np.ndarray]  # by layer and bits
    tensors: dict[ir.Value, np.ndarray]  # by the owner of a grid
    rows: dict[ir.Value, np.ndarray]  # by the input of dynamic layers
    owners: dict[ir.Value, ir.Value]
    nothing: np.ndarray
    rest: np.ndarray  # of all the weights together, where they were not rounded one by one

    def by_part(self, plan: Plan, placement: Placement) -> np.ndarray:
        weights = [self.weights[layer.node, plan.layers[layer.name].bits or 8] for layer in placement.layers]
        coarse = (self.owners[value] for value in placement.grids if not placement.keeps_16_bits(value))
        tensors = [self.tensors[owner] for owner in dict.fromkeys(coarse)]
        rows = [self.rows[value] for value in dict.fromkeys(layer.input for layer in placement.dynamic)]
        return np.add.reduce([self.rest, *weights, *tensors, *rows])

    def of_plan(self, plan: Plan, placement: Placement) -> float:
        """The noise of the worst part, as a norm over all, so that the next worst still counts."""
        return float(np.linalg.norm(self.by_part(plan, placement), _NORM))


def measure_sensitivity(
    calibrated: Calibrated,
    data: Data,
    meaning: Meaning,
    *,
    other_bits: Collection[int] = (),
    may_be_dynamic: Collection[str] = (),
    weights_only: Runner | None = None,
    most_runs: int | None = None,
) -> Sensitivity:
    """Round each part of the calibrated plan alone, also at the `other_bits`, and by row in layers that may be dynamic.

    Given a model with `weights_only` rounded, its noise stands for all weights. To stay near `most_runs` runs of one
    sample, fewer samples are used, and then only the tensors whose grids are coarsest for their values are tried.
    """
    plan, placement = calibrated.plan, calibrated.place(calibrated.plan)
    if most_runs is not None:
        data = data.at_most(max(_FEWEST_SAMPLES, most_runs // len(plan.layers)))
    batches = list(_batches(calibrated, data.at_most(_SAMPLES), meaning))
    specs, label = graph_inputs(calibrated.model.ir_model), calibrated.model.label
    segments = Segments(calibrated.model, (graph_feeds(specs, batch, label) for batch in batches))
    reference = Reference([Seen(*pair) for pair in zip(batches, segments.outputs, strict=True)], meaning)
    nothing = reference.noise_ratios(segments.outputs)
    rest = nothing if weights_only is None else reference.noise_ratios([weights_only(batch) for batch in batches])
    found = Sensitivity({}, {}, {}, placement.grids, nothing, rest)

    def noise(changed: list[ir.Node], edit: Callable[[ir.Graph], None]) -> np.ndarray:
        return reference.noise_ratios(segments.variant(changed, edit)) if changed else found.nothing

    for layer in progress(placement.layers, "Rounding each layer alone"):
        changed, on_integers = [layer.node, *(layer.bias_slot or ())[:1]], layer.node in placement.on_integers
        for bits in {plan.layers[layer.name].bits or 8, *other_bits}:
            edit = functools.partial(_round_weights, calibrated, layer, bits, on_integers)
            found.weights[layer.node, bits] = noise(changed if weights_only is None else [], edit)
    owners = (owner for value, owner in placement.grids.items() if not placement.keeps_16_bits(value))
    static = {owner: placement.rounded_uses(owner) for owner in owners}
    dynamic = {layer.input: layer for layer in placement.dynamic}
    histograms = calibrated.statistics.histograms
    steps = {
        value: histograms[value.name or ""].spread() / calibrated.grids[value.name or ""].scale for value in static
    }
    most_tensors = None if most_runs is None else max(_FEWEST_TENSORS, 2 * most_runs // reference.samples)
    tried = {*[*sorted(static, key=steps.__getitem__), *dynamic][:most_tensors]}
    for value, uses in progress(static.items(), "Rounding each tensor alone", len(static)):
        edit = functools.partial(_round_tensor, calibrated, value.name or "", {(key(node), at) for node, at in uses})
        found.tensors[value] = noise([use.node for use in uses if value in tried], edit)
        if value.is_graph_output() and calibrated.options.deployment.has_only_integers:
            tried.add(value)
            rounded = [_with_rounded(outputs, value.name or "", calibrated) for outputs in segments.outputs]
            found.tensors[value] = found.tensors[value] + reference.noise_ratios(rounded)
    by_row = [layer for layer in placement.layers if layer in placement.dynamic or layer.name in may_be_dynamic]
    for value, layer in progress({layer.input: layer for layer in by_row}.items(), "Scaling each tensor alone"):
        readers = [other.node for other in by_row if other.input is value]
        edit = functools.partial(
            _round_rows, list(map(key, readers)), calibrated.zero_point(layer), lowest_value(value)
        )
        found.rows[value] = noise(readers if placement.grids.get(value, value) in tried else [], edit)
    # A tensor that was not tried counts as the mildest that was. With no noise at all, no search would ever upgrade it.
    measured = [ratios for ratios in (*found.tensors.values(), *found.rows.values()) if ratios.any()]
    mildest = min(measured, key=np.sum, default=nothing)
    for kind in (found.tensors, found.rows):
        kind.update({value: mildest for value in kind if placement.grids.get(value, value) not in tried})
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


def _with_rounded(outputs: Arrays, name: str, calibrated: Calibrated) -> Arrays:
    grid = calibrated.grids[name]
    return {**outputs, name: ((outputs[name] / grid.scale).round() * grid.scale).clip(*grid.ends)}


def _round_rows(readers: list[str], zero_point: int, low: float | None, graph: ir.Graph) -> None:
    layers, builder = [Layer(_node(graph, reader)) for reader in readers], Builder(graph)
    steps = row_steps(layers[0].input, zero_point, low, builder)
    codes = builder.node("Round", [builder.node("Div", [layers[0].input, steps], "units")], "codes")
    rounded = builder.node("Mul", [codes, steps], "rounded")
    for layer in layers:
        set_operand(layer.node, 0, rounded)
