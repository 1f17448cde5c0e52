"""A float graph with its statistics, from which any plan can be built."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir
import torch

from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.core.devices import float32_precision
from modeltool.core.messages import progress
from modeltool.load.data.dataset import Data
from modeltool.load.onnxfile.graph import Builder, constant, copy_of, key, layer_name, tidy
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.options.groups import QuantizeOptions
from modeltool.quantization.efforts import COARSE_BLOCK, COARSE_PATCHES, EFFORTS
from modeltool.quantization.layers import Layer, layers_of
from modeltool.quantization.numerics.ranges import ActivationGrid
from modeltool.quantization.numerics.rounding import WeightLimits
from modeltool.quantization.plan import Plan
from modeltool.quantization.policy import Choices
from modeltool.quantization.qdq import embeddings, recurrent
from modeltool.quantization.qdq.corrections import declare_all_noted, note_correction
from modeltool.quantization.qdq.drift import bias_shifts, drifting_tensors, measure_drift, sources_of
from modeltool.quantization.qdq.dynamic import usual_zero_point
from modeltool.quantization.qdq.emit import write_qdq
from modeltool.quantization.qdq.placement import Placement, place, respells
from modeltool.quantization.qdq.scales import choose_grids, choose_wide_grids, never_seen
from modeltool.quantization.qdq.solve import Solution, Wanted, limits_for, on_stored_grid, solve
from modeltool.quantization.qdq.statistics import CalibrationStatistics, gather, in_small_runs, needed_tensors
from modeltool.quantization.qdq.transformer_forms import takes_transformer_forms, write_transformer_forms
from modeltool.quantization.qdq.whole_emit import write_whole
from modeltool.quantization.qdq.whole_placement import place_whole
from modeltool.quantization.rewrites.padding import joins_channels
from modeltool.quantization.rewrites.prepare import run_rewrites
from modeltool.quantization.rewrites.rewrite import Draft, RewriteRecord
from modeltool.quantization.samples import finite_inputs


@dataclass(frozen=True, eq=False)
class Calibrated:
    """Builds the model of `plan`, or of any plan that differs from it in bits or leaves more in float."""

    model: OnnxModel
    plan: Plan
    options: QuantizeOptions
    stored_integers: Mapping[str, torch.Tensor]  # the integers of an integer checkpoint, by layer; they keep their grid
    device: torch.device
    statistics: CalibrationStatistics = field(default_factory=CalibrationStatistics)
    grids: dict[str, ActivationGrid] = field(default_factory=dict)
    zero_points: dict[str, int] = field(default_factory=dict)
    smoothed: int = 0
    rewrites: tuple[RewriteRecord, ...] = ()
    drift: dict[str, np.ndarray] = field(default_factory=dict)  # the mean rounding error of tensors, by channel
    widths: dict[str, int] = field(default_factory=dict)  # the channels of the tensors that are joined with those
    # For a target that has nothing but integers: the grids of 16 bits, and the tensors that lose nothing at 8.
    wide_grids: dict[str, ActivationGrid] = field(default_factory=dict)
    exact: Collection[str] = ()
    trained: Mapping[str, Solution] = field(default_factory=dict)  # by the layer's key; these replace the solved ones
    refitted: Mapping[tuple[str, int, bool], Solution] = field(default_factory=dict)  # for one plan
    _solved: dict[tuple[str, int, bool], Solution] = field(default_factory=dict, init=False)

    def place(self, plan: Plan, graph: ir.Graph | None = None) -> Placement:
        graph = self.model.graph if graph is None else graph
        return _place(graph, plan, self.options, self.exact)

    def shape(self, value: ir.Value) -> tuple[int, ...]:
        """Of a constant, or of a tensor in the first run of calibration. Empty if that did not show it."""
        return (
            array.shape if (array := constant(value)) is not None else self.statistics.shapes.get(value.name or "", ())
        )

    def zero_point(self, layer: Layer) -> int:
        return self.zero_points.get(key(layer.node)) or usual_zero_point(layer.input)

    def limits(self, layer: Layer, bits: int, on_integers: bool, device: torch.device) -> WeightLimits:
        # With 16-bit activations the runtime has no integer kernel that could saturate.
        may_saturate = on_integers and self.options.activation_bits == 8
        return limits_for(layer, bits, self.options.deployment, may_saturate, device)

    def solution(self, layer: Layer, bits: int, on_integers: bool) -> Solution:
        if (case := (key(layer.node), bits, on_integers)) not in self._solved:
            self._solved[case] = self.refitted.get(case) or self.solved(layer, bits, on_integers)
        return self._solved[case]

    def solved(self, layer: Layer, bits: int, on_integers: bool, wanted: Wanted | None = None) -> Solution:
        # The finer grid bounds the bias, so that one solution serves both.
        grid = (self.wide_grids or self.grids).get(layer.input.name or "") if on_integers else None
        limits = self.limits(layer, bits, on_integers, self.device)
        scale, stored_integers = grid.scale if grid else None, self.stored_integers.get(layer.name)
        if stored_integers is None and self.plan.has_fixed_weights(layer.node):  # such as the steps of a ramp
            stored_integers = layer.matrix().round()
        on_cpu = replace(limits, partners=None if limits.partners is None else limits.partners.cpu())
        kept = None if stored_integers is None else on_stored_grid(layer, stored_integers, scale or np.inf, on_cpu)
        if kept is not None and np.abs(kept.integers).max() > limits.largest:
            kept = None
        with float32_precision():
            seen, effort = self.statistics.inputs.get(key(layer.node)), EFFORTS[self.options.effort]
            return replace(kept or solve(layer, seen, scale, limits, effort, self.device, wanted), bits=bits)

    def solutions(self, graph: ir.Graph, placement: Placement, plan: Plan) -> dict[ir.Node, Solution]:
        if self.trained:
            return {layer.node: self.trained[key(layer.node)] for layer in placement.layers}
        solutions = {
            layer.node: self.solution(layer, plan.layers[layer.name].bits or 8, layer.node in placement.on_integers)
            for layer in progress(placement.layers, "Rounding")
        }
        for node, shift in bias_shifts(graph, placement, self.drift, self.widths).items():
            if solution := solutions.get(node):
                solutions[node] = replace(solution, bias=(0 if solution.bias is None else solution.bias) - shift)
        return solutions

    def build(self, plan: Plan) -> OnnxModel:
        ir_model = copy_of(self.model.ir_model)
        placement, builder = self.place(plan, ir_model.graph), Builder(ir_model.graph)
        solutions = self.solutions(ir_model.graph, placement, plan)
        shifts = bias_shifts(ir_model.graph, placement, self.drift, self.widths)
        grids = {value: self.grids[value.name or ""] for value in placement.grids}
        zero_points = {layer.node: self.zero_point(layer) for layer in placement.dynamic}
        if self.options.deployment.has_only_integers:
            widths = self.grids, self.wide_grids
            write_whole(placement, widths, solutions, self.shape, self.options.deployment, builder)
        else:
            write_qdq(placement, grids, zero_points, solutions, self.options, builder)
        if takes_transformer_forms(placement, self.options):
            write_transformer_forms(builder, self.shape)
        for node in embeddings.lookups(ir_model.graph):
            if bits := plan.layers[layer_name(node)].bits:
                embeddings.quantize_lookup(node, bits, self.options.deployment, builder)
        for node in recurrent.cells(ir_model.graph):
            if (precision := plan.layers[layer_name(node)]).bits:
                recurrent.quantize_cell(node, precision, self.options.deployment, builder)
        tidy(ir_model)
        for node, shift in shifts.items():
            if node in solutions:
                note_correction(node, -shift)
        declare_all_noted(ir_model)
        return replace(self.model, ir_model=ir_model, path=None)


def _place(graph: ir.Graph, plan: Plan, options: QuantizeOptions, exact: Collection[str]) -> Placement:
    if options.deployment.has_only_integers:
        return place_whole(graph, plan, options.deployment, exact)
    return place(graph, plan, options)


def calibrate(
    model: OnnxModel,
    choices: Choices,
    data: Data | None,
    options: QuantizeOptions,
    stored_integers: Mapping[str, torch.Tensor],
    device: torch.device,
) -> Calibrated:
    """Rewrite the simplified `model` in place, and gather its statistics and grids on `data`."""
    if data is None:
        return Calibrated(model, choices.plan, options, stored_integers, device)
    effort = EFFORTS[options.effort]
    if effort.patches and (options.weight_bits < 8 or options.has_budget or choices.plan.searched_for == "budget"):
        effort = replace(effort, block=max(effort.block, COARSE_BLOCK), patches=max(effort.patches, COARSE_PATCHES))
    layers = choices.plan, choices.pinned, choices.open_modes, stored_integers
    draft = Draft(model, Builder(model.graph), *layers, data, options)
    for layer in () if all(array.size for array in data.first().inputs.values()) else layers_of(model.graph):
        if 0 in draft.shape(layer.input):
            raise never_seen(layer.input)
    records = run_rewrites(draft)
    placement = _place(model.graph, draft.plan, options, draft.grids)
    runner = OnnxRunner(model, inner=needed_tensors(model.graph, placement))
    runs, count = in_small_runs(runner, finite_inputs(data, "Calibrating")), data.size
    with float32_precision():
        statistics = gather(runs, count, placement, effort, device, data.options.seed)
    owners = {value.name or "": owner.name or "" for value, owner in placement.grids.items()}
    statistics.shapes = {name: statistics.shapes.get(owner, ()) for name, owner in owners.items()} | statistics.shapes
    grids = choose_grids(placement, statistics, draft.grids, options)
    drift, widths = {}, {}
    if effort.centring_samples and respells(options) and (watched := drifting_tensors(placement, options.deployment)):
        sources = {source.name or "": None for value in watched for source in sources_of(value, placement)}
        runner = OnnxRunner(model, inner=sources)
        runs = in_small_runs(runner, finite_inputs(data.at_most(effort.centring_samples)))
        drift = measure_drift((arrays for _, arrays in runs), watched, placement, grids, options.deployment.signed)
        joined = (value for node in placement.integer if joins_channels(node, draft) for value in node.inputs if value)
        widths = {value.name or "": draft.shape(value)[1] for value in joined}
    found = statistics, grids, draft.zero_points, draft.smoothed, records, drift, widths
    calibrated = Calibrated(model, draft.plan, options, stored_integers, device, *found)
    if options.deployment.has_only_integers:
        wide_grids = choose_wide_grids(placement, statistics, options.deployment)
        return replace(calibrated, wide_grids=wide_grids, exact=tuple(draft.grids))
    return calibrated
