"""Pruning a model to a speed, or as far as its limits allow."""

import itertools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from modeltool.backends.costs import Costs
from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.core.errors import InputError
from modeltool.core.messages import logger, progress
from modeltool.load.data.dataset import Data
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.options.regime import FinetuneOptions, PruneOptions
from modeltool.pruning.distillation import TrainedGraph, objective_for, optimizer_for
from modeltool.pruning.graphs import Graph
from modeltool.pruning.report import Point, Pruning, widths_of
from modeltool.pruning.resuming import Progress, packed, unpacked
from modeltool.pruning.rounds import STEP, Rounds, Rung, most_speedup
from modeltool.training.batches import Batches
from modeltool.training.loop import Training, TrainingContext, train
from modeltool.training.state import key_of, read_state
from modeltool.verify.judging.decide import decide
from modeltool.verify.judging.limits import Limits
from modeltool.verify.judging.measurements import Measurements
from modeltool.verify.judging.reference import Reference
from modeltool.verify.parity import measure

# The rounds get this share of the time. They are sized for two cores that do so much work a second, and not by a clock.
_SHARE_FOR_ROUNDS, _WORK_A_SECOND = 0.2, 9e10
_USUAL_ROUNDS = 8  # where no speed is asked
_MOST_STEPS, _MOST_EPOCHS, _FEWEST_STEPS = 20_000, 400, 300
_EXACT_DB = 45  # a graph that comes this near has nothing to learn
_TRAININGS = (0.15, 1)  # the shares of the steps, or of the time that is left, with which a graph is mended in turn
_MARGIN = 1.25  # the last graph to pass was partly lucky on the held-back samples


@dataclass(frozen=True)
class Task:
    """All that stays the same while one model is pruned."""

    start: Rung  # the original, after the rewrites that are exact
    data: Data
    held: Data
    reference: Reference  # the original's outputs on `held`
    batches: Batches
    options: PruneOptions
    limits: Limits
    costs: Costs
    context: TrainingContext

    @property
    def original(self) -> Graph:
        return self.start.graph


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
    rounds = Rounds(task.start, task.data, task.reference, task.batches, task.costs, work, count)
    result, points = _at_speed(asked, count, rounds, task) if asked else _fastest(rounds, task)
    graph = result.rung.graph
    return graph.model, Pruning(
        asked_speedup=asked,
        estimated_speedup=result.rung.speedup,
        weights_before=sum(layer.stored.size for layer in original.layers),
        weights_after=sum(layer.stored.size for layer in graph.layers),
        layers=tuple(widths_of(original, graph)),
        points=(*points, result.point),
        training=result.training,
    )


def _require_reachable(task: Task) -> None:
    original, label = task.original, task.original.model.label
    most, reasons = task.start.speedup * most_speedup(original, task.costs), original.coupling.reasons
    if most > max(1.01, task.options.speedup or 0):
        return
    cause = ""
    if whole := [layer for layer in original.layers if layer.node in reasons]:
        largest = max(whole, key=lambda layer: layer.stored.size)
        cause = f" Its largest layer that keeps its width is '{largest.name}': {reasons[largest.node]}."
    if most <= 1.01:
        if original.coupling.groups:
            cause = f" Its time does not go to the channels that could be removed.{cause}"
        raise InputError(f"Pruning cannot make '{label}' faster.{cause} Use quantize.")
    raise InputError(
        f"Pruning can make '{label}' at most {math.floor(100 * most) / 100:g} times as fast, with every layer as "
        f"narrow as it can be.{cause} Ask for a lower --speedup."
    )


def _measured(rung: Rung, task: Task, training: Training | None = None) -> _Result:
    runner = OnnxRunner(rung.graph.model)
    found = measure(task.reference, [runner(seen.inputs) for seen in task.reference.batches])
    return _Result(rung, found.of_a_pruned_model(), training)


def _at_speed(speedup: float, count: int, rounds: Rounds, task: Task) -> tuple[_Result, Sequence[Point]]:
    """All the rounds, and then all the training."""
    rung, points = task.start, []
    for _ in progress(itertools.count(), "Pruning", count):
        if (narrower := rounds.narrower(rung, speedup)) is None:
            break
        rung = narrower
        points.append(_measured(rung, task).point)
        logger.info("%.2f times as fast, by the cost model", rung.speedup)
    return _trained(_measured(replace(rung, graph=rounds.polished(rung.graph)), task), rounds, task, 1), points


def _fastest(rounds: Rounds, task: Task) -> tuple[_Result, Sequence[Point]]:
    """Go on from each graph that keeps the limits, after training it if it needs that. So no training is lost.

    A graph that a short training does not mend gets all the time that is left. If none keeps them, the first is given.
    """
    key, saved = _key_of(task), read_state(task.context.state_file) or {}
    at = unpacked(saved.get("search"), key, task.original) or Progress(rounds.narrower(task.start) or task.start)
    while True:
        result = _measured(at.trying, task, at.training)
        while at.trainings < len(_TRAININGS) and not _keeps_limits(result, task) and _has_time(task):
            saving = replace(task, context=replace(task.context, search=packed(at, key)))
            result = _trained(result, rounds, saving, _TRAININGS[at.trainings])
            at = replace(at, trying=result.rung, trainings=at.trainings + 1)
        points = (*at.points, result.point)
        logger.info("%.2f times as fast, by the cost model", result.rung.speedup)
        if not _keeps_limits(result, task):
            return _measured(at.passed, task, at.training) if at.passed else result, points
        if not _has_time(task) or (narrower := rounds.narrower(result.rung)) is None:
            return result, points
        at = Progress(narrower, 0, result.rung, result.training, points)


def _key_of(task: Task) -> str:
    settings = replace(task.options, minutes=1), task.data.options.seed, task.data.batch_size  # any time limit resumes
    return key_of(settings, (layer.stored for layer in task.original.layers), (task.data, task.held))


def _has_time(task: Task) -> bool:
    return task.context.deadline is None or time.monotonic() < task.context.deadline


def _keeps_limits(result: _Result, task: Task) -> bool:
    """Whether the judge would pass it with a margin, and without the benefit of the doubt."""
    losses = tuple(replace(loss, points=_MARGIN * loss.points, error=0) for loss in result.found.figures.losses)
    return decide(replace(result.found, figures=replace(result.found.figures, losses=losses)), task.limits).passed


def _trained(result: _Result, rounds: Rounds, task: Task, share: float) -> _Result:
    """Train for this share of the steps, or of the time that is left. The state that does best on `held` is kept."""
    if (result.found.figures.part_fidelity_db or 0) > _EXACT_DB:
        return result
    graph, context = result.rung.graph, task.context
    if context.deadline is not None:
        now = time.monotonic()
        context = replace(context, deadline=now + share * (context.deadline - now))
    probe = task.data.first(graph.fixed_batch or 16).inputs
    objective = objective_for(graph, task.original, task.batches.objective, probe, rounds.loss(graph))
    usual_steps = min(_MOST_STEPS, max(_FEWEST_STEPS, _MOST_EPOCHS * task.data.batch_count))
    optimizer = optimizer_for(graph, task.original, task.data.batch_size)
    regime = FinetuneOptions(
        steps=math.ceil(share * (task.options.steps or usual_steps)),
        optimizer=optimizer,
        lr=task.options.lr,
        mixed_precision=objective.in_bfloat16,
    )
    module = TrainedGraph(graph, list(objective.hints), probe)
    batches = replace(task.batches, objective=objective, augments_held=True)
    training = train(module.student(optimizer), batches, task.data, task.held, regime, context)
    return _measured(Rung(module.result(), result.rung.speedup), task, training)
