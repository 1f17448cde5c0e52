"""Proving the surgery on a graph before any work rests on it.

Cutting a unit out must give what zeroing the weights that read it gives. Graphs compute their sizes in many ways, and a
group for which that does not hold keeps its width.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.core.errors import ModeltoolError
from modeltool.load.onnxfile.graph import key
from modeltool.pruning.graphs import Graph
from modeltool.quantization.channels.flow import along
from modeltool.quantization.channels.groups import Group
from modeltool.verify.difference import differences, worst_fidelity

_SAME_DB = 60
_REASON = "the graph computes its size in a way that modeltool cannot edit"


def proved(graph: Graph) -> Graph:
    """The graph, with the groups fixed that cannot be cut."""
    failed = _failing(graph, graph.coupling.groups)
    fixed = {key(layer.node): _REASON for group in failed for layer in group.makers}
    return replace(graph, fixed={**graph.fixed, **fixed}) if fixed else graph


def silenced(graph: Graph, units: np.ndarray) -> Graph:
    """The graph in which no layer reads these units."""
    weights = {}
    for layer in graph.readers():
        stays = ~np.isin(graph.coupling.tensors[layer.input].units, units)
        weights[layer.node, 1] = layer.stored * along(stays, 1 - layer.output_axis, layer.stored.ndim)
    return graph.changed(weights)


def _failing(graph: Graph, groups: Sequence[Group]) -> list[Group]:
    if not groups or _can_cut(graph, groups):
        return []
    if len(groups) == 1:
        return list(groups)
    half = len(groups) // 2
    return _failing(graph, groups[:half]) + _failing(graph, groups[half:]) or list(groups)


def _can_cut(graph: Graph, groups: Sequence[Group]) -> bool:
    # Each group loses another number of units, so that no size is right only because two groups are alike.
    gone = np.concatenate([group.units[: 1 + at % min(3, len(group.units) - 1)] for at, group in enumerate(groups)])
    wanted, batches = OnnxRunner(silenced(graph, gone).model), [graph.batch_of(count) for count in (1, 3)]
    try:
        found = OnnxRunner(graph.changed({}, gone).model)
        return worst_fidelity(differences((wanted(batch), found(batch)) for batch in batches)) >= _SAME_DB
    except ModeltoolError:  # the runtime refuses the shapes
        return False
