"""Fitting each layer of a pruned graph, in order, to what the original's layer gives. It takes no training.

The fit is by least squares from the pruned graph's own inputs, so each layer also makes up for the errors before it.
A ridge pulls toward the weights that the layer has.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from modeltool.core.examples import Arrays
from modeltool.load.onnxfile.graph import is_op, key
from modeltool.pruning.gradients import Weigh, at_outputs
from modeltool.pruning.graphs import Graph
from modeltool.quantization.layers import Layer
from modeltool.quantization.numerics.least_squares import fitted
from modeltool.quantization.trainable.interpreter import Place, Run

_WIDEST = 8192  # columns; a larger system takes too long to solve
_ROWS_A_COLUMN, _FEWEST_ROWS, _MOST_ROWS = 16, 8192, 40_000
_LEAST_RIDGE, _RIDGE_IF_SQUARE = 1e-3, 0.3  # of the mean variance; the second with as many rows as columns


@torch.no_grad()
def refitted(graph: Graph, original: Graph, batches: Sequence[Arrays], weigh: Weigh, random: torch.Generator) -> Graph:
    """All batches go through both graphs together, one layer at a time."""
    layers = _layers_to_fit(graph, original)
    chosen = [_rows_that_matter(graph, layers, inputs, len(batches), weigh, random) for inputs in batches]
    operands: dict[Place, Tensor] = {}
    ours = [Run(graph.interpreter, graph.interpreter.tensors(inputs), operands) for inputs in batches]
    theirs = [Run(original.interpreter, original.interpreter.tensors(inputs), {}) for inputs in batches]
    values = ir.convenience.create_value_mapping(original.model.graph)
    for layer in layers:
        patches, targets = [], []
        for run, teacher, rows in zip(ours, theirs, chosen, strict=True):
            run.up_to(layer.node)
            wanted = _target(layer, graph, run, teacher, values)
            if len(rows[layer]):  # behind a saturated gate, no position matters
                patches.append(layer.patches_at(run.values[layer.input], rows[layer]))
                targets.append(layer.rows(wanted)[rows[layer]])
        if targets:
            operands |= _solved(layer, torch.cat(patches, 1), torch.cat(targets))
    return graph.changed({place: tensor.cpu().numpy() for place, tensor in operands.items()})


def _layers_to_fit(graph: Graph, original: Graph) -> list[Layer]:
    """Those whose inputs pruning has changed."""
    changed: set[ir.Value | None] = set()
    left = {key(node) for node in graph.model.graph}
    joins = {key(after) for node in original.model.graph if key(node) not in left for after in node.successors()}
    found, layers = [], {layer.node: layer for layer in graph.learned_layers}
    for node in graph.model.graph:
        layer = layers.get(node)
        is_narrowed = layer is not None and layer.groups == 1 and layer.input.name in graph.kept
        if is_narrowed or key(node) in joins or (not changed.isdisjoint(node.inputs) and not is_op(node, "Shape")):
            changed.update(node.outputs)
            if layer is not None and layer.has_patches and layer.columns <= _WIDEST:
                found.append(layer)
    return found


def _rows_that_matter(
    graph: Graph, layers: list[Layer], inputs: Arrays, batches: int, weigh: Weigh, random: torch.Generator
) -> dict[Layer, Tensor]:
    """Draw each layer's positions by how much the outputs depend on them: never padding, and seldom a background."""
    gradients, chosen = at_outputs(graph, inputs, weigh, random), {}
    for layer in layers:
        chances = layer.rows(gradients.pop(layer.node)).norm(dim=1).cpu()
        wanted = np.clip(_ROWS_A_COLUMN * layer.columns, _FEWEST_ROWS, _MOST_ROWS) // batches + 1
        races = chances / torch.empty_like(chances).exponential_(generator=random)  # draws without replacement
        rows = races.topk(min(int(wanted), int(chances.count_nonzero()))).indices
        chosen[layer] = rows.sort().values.to(graph.device)
    return chosen


def _target(layer: Layer, graph: Graph, run: Run, teacher: Run, originals: dict[str, ir.Value]) -> Tensor:
    """What the layer should add to its bias. Where a skip path joins it, that includes the path's error."""

    def narrowed(name: str | None, tensor: Tensor) -> Tensor:
        return graph.kept[name].of(tensor) if name and name in graph.kept else tensor

    node, skip = originals[key(layer.node)].producer(), layer.skip_path
    assert node is not None
    teacher.up_to(node)
    error: Tensor | float = 0.0
    if skip is not None and skip in run.values and graph.shape(skip) == graph.shape(layer.node.outputs[0]):
        error = narrowed(skip.name, teacher.values[originals[skip.name or ""]]) - run.values[skip]
    (wanted,) = teacher.step()
    if is_op(node, "MatMul") and (bias := Layer(node).bias()) is not None:
        wanted = wanted + torch.tensor(bias, device=wanted.device)
    return narrowed(key(layer.node), wanted) + error


def _solved(layer: Layer, patches: Tensor, targets: Tensor) -> dict[Place, Tensor]:
    """`patches` is groups × rows × columns, and `targets` rows × outputs."""
    ridge = _LEAST_RIDGE + _RIDGE_IF_SQUARE * layer.columns / len(targets)
    weights, bias = fitted(layer.matrix().to(patches.device), patches, targets, layer.bias_slot is not None, ridge)
    stored = torch.from_numpy(layer.as_stored(weights.cpu().numpy())).to(patches.device)
    if layer.bias_slot is None or bias is None:
        return {(layer.node, 1): stored}
    return {(layer.node, 1): stored, layer.bias_slot: bias}
