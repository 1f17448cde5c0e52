"""What pruning did, for the reports."""

from collections.abc import Iterable
from dataclasses import dataclass

from modeltool.load.onnxfile.graph import key
from modeltool.pruning.graphs import Graph
from modeltool.training.loop import Training


@dataclass(frozen=True)
class LayerWidth:
    name: str
    before: int
    after: int
    reason: str | None = None  # why it cannot be narrower


@dataclass(frozen=True)
class Point:
    """One graph on the way, on the samples that were held back for choosing."""

    speedup: float  # by the cost model
    lost_points: float | None  # estimated, on the worst output
    part_fidelity_db: float | None
    is_trained: bool


@dataclass(frozen=True, kw_only=True)
class Pruning:
    """What pruning did."""

    asked_speedup: float | None
    estimated_speedup: float
    weights_before: int
    weights_after: int
    layers: tuple[LayerWidth, ...]
    points: tuple[Point, ...]  # the result is the last
    training: Training | None  # None where the refit needed none


def widths_of(original: Graph, graph: Graph) -> Iterable[LayerWidth]:
    after = {key(layer.node): layer.stored.shape[layer.output_axis] for layer in graph.layers}
    for layer in original.layers:
        before = layer.stored.shape[layer.output_axis]
        yield LayerWidth(layer.name, before, after.get(key(layer.node), 0), original.coupling.reasons.get(layer.node))
