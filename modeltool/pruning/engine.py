"""Pruning a model to a speed, or as far as its limits allow."""

import functools
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

from modeltool.backends.costs import Costs
from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.core.errors import InputError
from modeltool.core.messages import logger, progress
from modeltool.core.search import Demands, search
from modeltool.load.data.dataset import Data
from modeltool.load.onnxfile.graph import key
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.options.regime import FinetuneOptions, PruneOptions
from modeltool.pruning.distillation import TrainedGraph, with_hints
from modeltool.pruning.graphs import Graph
from modeltool.pruning.rounds import STEP, Rounds, Rung, most_speedup
from modeltool.training.batches import Batches
from modeltool.training.loop import Training, TrainingContext, train
from modeltool.verify.judging.decide import decide
from modeltool.verify.judging.limits import Limits
from modeltool.verify.judging.measurements import Measurements
from modeltool.verify.judging.reference import Reference
from modeltool.verify.parity import measure

# The rounds get this share of the time. They are sized for two cores that do so much work a second, and not by a clock.
_SHARE_FOR_ROUNDS, _WORK_A_SECOND = 0.25, 9e10
_USUAL_ROUNDS = 8  # where no speed is asked
_MOST_STEPS, _MOST_EPOCHS, _FEWEST_STEPS = 6000, 100, 300
_EXACT_DB = 45  # a graph that comes this near has nothing to learn
_WON_BACK = 0.6  # of the refitted graph's loss, by training; only to choose which graph to train first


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


@dataclass(frozen=True)
class Task:
    """All that stays the same while one model is pruned."""

    original: Graph
    data: Data
    held: Data
    reference: Reference  # the original's outputs on `held`
    batches: Batches
    options: PruneOptions
    limits: Limits
    costs: Costs
    context: TrainingContext


@dataclass(frozen=True)
class _Result:
    rung: Rung
    found: Measurements
    training: Training | None = None

    @property
    def point(self) -> Point:
        lost = max((loss.points for loss in self.found.figures.losses), default=None)
        is_trained = self.training is not None and self.training.best_step > 0
        return Point(self.rung.speedup, lost, self.found.figures.part_fidelity_db, is_trained)


def prune(task: Task) -> tuple[OnnxModel, Pruning]:
    asked, original = task.options.speedup, task.original
    _require_reachable(task)
    count = math.ceil(math.log(asked, STEP)) if asked else _USUAL_ROUNDS
    work = _SHARE_FOR_ROUNDS * 60 * task.options.minutes * _WORK_A_SECOND
    rounds = Rounds(original, task.data, task.held, task.batches, task.costs, work, count)
    tried: list[_Result] = []
    for rung in progress(rounds.climb(asked or math.inf), "Pruning", count if asked else None):
        tried.append(_measured(rung, task))
        logger.info("%.2f times as fast, by the cost model", rung.speedup)
        if not asked and not _keeps_limits(tried[-1], task, share=1 - _WON_BACK):
            break
        if asked:  # only the last graph is needed, and each holds its weights
            tried[:-1] = [replace(one, rung=replace(one.rung, graph=original)) for one in tried[:-1]]
    result = _finished(tried[-1].rung, rounds, task, 1) if asked else _fastest(tried, rounds, task)
    graph = result.rung.graph
    return graph.model, Pruning(
        asked_speedup=asked,
        estimated_speedup=result.rung.speedup,
        weights_before=sum(layer.stored.size for layer in original.layers),
        weights_after=sum(layer.stored.size for layer in graph.layers),
        layers=tuple(_widths(original, graph)),
        points=(*(one.point for one in tried), result.point),
        training=result.training,
    )


def _require_reachable(task: Task) -> None:
    original, label = task.original, task.original.model.label
    most, reasons = most_speedup(original, task.costs), original.coupling.reasons
    if most > max(1.01, task.options.speedup or 0):
        return
    cause = ""
    if whole := [layer for layer in original.layers if layer.node in reasons]:
        largest = max(whole, key=lambda layer: layer.stored.size)
        cause = f" Its largest layer that keeps its width is '{largest.name}': {reasons[largest.node]}."
    if most <= 1.01:
        raise InputError(f"Pruning cannot make '{label}' faster.{cause} Use quantize.")
    raise InputError(
        f"Pruning can make '{label}' at most {math.floor(100 * most) / 100:g} times as fast, with every layer as "
        f"narrow as it can be.{cause} Ask for a lower --speedup."
    )


def _measured(rung: Rung, task: Task, training: Training | None = None) -> _Result:
    runner = OnnxRunner(rung.graph.model)
    found = measure(task.reference, [runner(seen.inputs) for seen in task.reference.batches])
    return _Result(rung, found.of_a_pruned_model(), training)


def _keeps_limits(result: _Result, task: Task, share: float = 1) -> bool:
    """Whether the judge would pass it without the benefit of the doubt, if this share of its loss remained."""
    losses = tuple(replace(loss, points=share * loss.points, error=0) for loss in result.found.figures.losses)
    return decide(replace(result.found, figures=replace(result.found.figures, losses=losses)), task.limits).passed


def _finished(rung: Rung, rounds: Rounds, task: Task, share_of_time: float) -> _Result:
    """Refit a graph on more samples and train it. Training keeps the state that does best on the held-back samples."""
    graph = rounds.polished(rung.graph)
    refitted = _measured(replace(rung, graph=graph), task)
    if (refitted.found.figures.part_fidelity_db or 0) > _EXACT_DB:
        return refitted
    batches, context = with_hints(task.batches, graph, task.original), task.context
    if context.deadline is not None:
        now = time.monotonic()
        context = replace(context, deadline=now + share_of_time * (context.deadline - now))
    usual_steps = min(_MOST_STEPS, max(_FEWEST_STEPS, _MOST_EPOCHS * task.data.batch_count))
    regime = FinetuneOptions(steps=task.options.steps or usual_steps, lr=task.options.lr)
    module = TrainedGraph(graph, batches, task.data.first(graph.fixed_batch or 16).inputs)
    training = train(module.student(), batches, task.data, task.held, regime, context)
    return _measured(replace(rung, graph=module.result()), task, training)


@dataclass(frozen=True)
class _Ladder:
    """The rounds' graphs as a space: it starts from the fastest, and its one change goes back a round."""

    start: int

    @property
    def changes(self) -> range:
        return range(self.start - 1, -1, -1)

    def changed(self, plan: int, change: int) -> int | None:
        return change if change == plan - 1 else None

    def noise(self, plan: int) -> float:
        return plan

    def affected_by(self, change: int) -> Iterable[int]:
        return [change - 1]


def _fastest(tried: list[_Result], rounds: Rounds, task: Task) -> _Result:
    """The fastest of the rounds' graphs that keeps the limits, trained if it needs that. Or else the slowest."""
    # A graph that keeps the limits after a wider one has broken them was only lucky on the held-back samples.
    first_broken = next((at for at, result in enumerate(tried) if not _keeps_limits(result, task)), len(tried))
    safe = max(0, first_broken - 1)

    @functools.cache
    def finished(at: int) -> _Result:
        return _finished(tried[at].rung, rounds, task, 1 if at <= safe else 0.6)

    def is_enough(at: int) -> bool:
        return at <= safe or _keeps_limits(finished(at), task)

    found = search(_Ladder(max(safe, len(tried) - 2)), Demands(is_enough), lambda at: 1 / tried[at].rung.speedup)
    return finished(found.plan)


def _widths(original: Graph, graph: Graph) -> Iterable[LayerWidth]:
    after = {key(layer.node): layer.stored.shape[layer.output_axis] for layer in graph.layers}
    for layer in original.layers:
        before = layer.stored.shape[layer.output_axis]
        yield LayerWidth(layer.name, before, after[key(layer.node)], original.coupling.reasons.get(layer.node))
