"""Changes to the float graph that keep its function and make it quantize better."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import onnx_ir as ir
import torch

from modeltool.core.targets import Target
from modeltool.data.dataset import Data
from modeltool.onnxfile.graph import Builder, is_op, key, tidy
from modeltool.onnxfile.model import OnnxModel
from modeltool.quantization.layers import Layer, layers_of
from modeltool.quantization.numerics.ranges import ActivationGrid
from modeltool.quantization.plan import DYNAMIC, STATIC, Plan, Precision
from modeltool.quantization.policy import Choices
from modeltool.quantization.qdq.placement import reaching_outputs
from modeltool.quantization.qdq.statistics import in_small_runs
from modeltool.quantization.rewrites import equalise, smoothing, stem
from modeltool.quantization.rewrites.transposed import as_convolution
from modeltool.quantization.samples import finite_inputs, set_aside
from modeltool.runners.onnx_runner import OnnxRunner

_GRID_SAMPLES, _SMOOTHING_SAMPLES = 32, 24


@dataclass(frozen=True)
class Prepared:
    plan: Plan
    grids: dict[str, ActivationGrid]  # of the tensors that need no calibration
    zero_points: dict[str, int]  # for dynamic scaling, by the layer's key
    smoothed: int  # tensors


def prepare(
    model: OnnxModel, choices: Choices, data: Data, target: Target, stored_integers: Collection[str], equalises: bool
) -> Prepared:
    """Changes the graph in place. The layers named in `stored_integers` must keep their weights."""
    ir_model, grids = model.ir_model, {}
    builder, heads = Builder(ir_model.graph), reaching_outputs(ir_model.graph)
    for layer in layers_of(ir_model.graph):
        if (
            choices.plan.layers[layer.name].mode != STATIC
            or layer.name in stored_integers
            or layer.node.outputs[0] in heads
        ):
            continue
        if is_op(layer.node, "ConvTranspose") and target.quantizes_outputs:
            as_convolution(layer, builder)
        elif stem.is_stem(layer) and not target.symmetric:
            position = list(ir_model.graph.inputs).index(layer.input)
            few = finite_inputs(data.at_most(_GRID_SAMPLES))
            if grid := stem.find_pixel_grid(list(inputs.values())[position] for inputs in few):
                grids[stem.feed_pixels(layer, grid, builder)] = ActivationGrid(1.0, 0)
    tidy(ir_model)
    sites, plan, zero_points = _sites(ir_model.graph, choices, stored_integers), choices.plan, dict[str, int]()
    # Coarse weights have no precision to spare for the activations.
    free = [name for name, one in plan.layers.items() if one == Precision(8, STATIC) and name not in stored_integers]
    links = equalise.links(ir_model.graph, free) if equalises else []
    gains = equalise.choose_gains(links, *_two_parts(model, [one.value for one in links], data)) if links else []
    found = smoothing.choose(sites, *_two_parts(model, [one.value for one in sites], data)) if sites else []
    for link, gain in zip(links, gains, strict=True):
        if gain is not None:
            equalise.apply_gain(link, gain, builder)
    for site, choice in zip(sites, found, strict=True):
        smoothing.apply(site, choice.form, builder)
        zero_points |= {key(layer.node): choice.zero_point for layer in site.layers}
        names = [layer.name for layer in site.layers if layer.name in choices.open_modes]
        plan = plan.changed({name: replace(plan.layers[name], mode=choice.mode) for name in names})
    tidy(ir_model)
    smoothed = sum(one.form.gain is not None or one.form.shift is not None for one in found)
    return Prepared(plan, grids, zero_points, smoothed + sum(gain is not None for gain in gains))


def _sites(graph: ir.Graph, choices: Choices, stored_integers: Collection[str]) -> list[smoothing.SharedInput]:
    readers: dict[ir.Value, list[Layer]] = {}
    for layer in layers_of(graph):
        if layer.is_dense and choices.plan.layers[layer.name].on_integers:
            readers.setdefault(layer.input, []).append(layer)
    sites = []
    for value, layers in readers.items():
        is_open = all(layer.name in choices.open_modes for layer in layers)
        modes = (STATIC, DYNAMIC) if is_open else (choices.plan.layers[layers[0].name].mode,)
        sites.append(
            smoothing.SharedInput(value, layers, modes, all(layer.name not in stored_integers for layer in layers))
        )
    return sites


def _two_parts(model: OnnxModel, values: list[ir.Value], data: Data) -> list[Iterator[smoothing.Tensors]]:
    """The tensors on a few samples, and on a few others."""
    runner = OnnxRunner(model, inner=[value.name or "" for value in values])

    def tensors(part: Data) -> Iterator[smoothing.Tensors]:
        for _, arrays in in_small_runs(runner, finite_inputs(part)):
            yield {name: torch.from_numpy(array) for name, array in arrays.items()}

    return list(map(tensors, set_aside(data.at_most(_SMOOTHING_SAMPLES), 1 / 3, _SMOOTHING_SAMPLES // 3)))
