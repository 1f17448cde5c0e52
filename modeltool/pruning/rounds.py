"""Pruning in rounds: each ranks the units, removes the least needed, and refits the layers."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

from modeltool.backends.costs import Costs
from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.core.examples import Arrays
from modeltool.load.data.dataset import Data
from modeltool.load.onnxfile.graph import key
from modeltool.pruning import saliency
from modeltool.pruning.distillation import PruningObjective
from modeltool.pruning.graphs import Graph
from modeltool.pruning.prices import Prices
from modeltool.pruning.refit import refitted
from modeltool.pruning.widths import narrowest, units_to_remove
from modeltool.training.batches import Batches
from modeltool.training.shuffling import shuffled
from modeltool.verify.judging.reference import Reference

STEP = 1.18  # the speed that one round gains, at most
_MOST_OVER = 1.15  # of the speed that was asked
_FEWEST_SAMPLES, _MOST_SAMPLES, _MORE_AT_THE_END = 32, 512, 3
_PASSES_A_ROUND = 3.2  # over each sample, counted in those of the original
_MOST_BYTES, _TENSORS_HELD = 2**31, 5  # a refit holds about so many of the largest tensor for each sample
_BATCH_BYTES = 2**24  # of the largest tensor


@dataclass(frozen=True)
class Rung:
    graph: Graph
    speedup: float  # over the original, by the cost model
    moments: Mapping[str, saliency.Moments] = field(default_factory=dict)  # of its readers' inputs, if they are known


class Rounds:
    """`work` is what all rounds together may take, in the cost model's units. It sets how many samples they see."""

    def __init__(
        self, start: Rung, data: Data, held: Reference, batches: Batches, costs: Costs, work: float, count: int
    ) -> None:
        assert isinstance(batches.objective, PruningObjective)
        original = self._original = start.graph
        self._held, self._batches, self._costs, self._weigh = held, batches, costs, batches.objective.weigh
        self._random = torch.Generator().manual_seed(data.options.seed)
        samples = original.fixed_batch or 1
        largest = 4 * max(math.prod(original.shape(node.outputs[0])) for node in original.model.graph) // samples
        time = Prices(original, costs.float_rates).time()
        affordable = work * samples / (time * _PASSES_A_ROUND * (count + _MORE_AT_THE_END))
        self._samples = int(np.clip(affordable, _FEWEST_SAMPLES, _MOST_SAMPLES))
        self._most = max(_FEWEST_SAMPLES, _MOST_BYTES // (_TENSORS_HELD * largest))
        if not batches.augmentation:
            self._most = min(self._most, data.size)
        self._data = data.in_batches_of(original.fixed_batch or int(np.clip(_BATCH_BYTES // largest, 2, 32)))
        self._stream = self._endless()

    def _endless(self) -> Iterator[Arrays]:
        seed, size = self._data.options.seed, self._original.fixed_batch
        for epoch in itertools.count():
            for number, batch in enumerate(shuffled(self._data, epoch)):
                inputs = self._batches.of(batch, [seed, epoch, number, 1]).inputs
                yield {name: np.resize(a, (size, *a.shape[1:])) for name, a in inputs.items()} if size else inputs

    def draw(self, count: int) -> list[Arrays]:
        """The next batches, with about so many samples."""
        batches, missing = [], min(count, self._most)
        while missing > 0:
            batches.append(next(self._stream))
            missing -= len(next(iter(batches[-1].values())))
        return batches

    def narrower(self, rung: Rung, speedup: float = math.inf) -> Rung | None:
        """The next round on the way to this speed. None if the graph has that speed, or cannot be narrower."""
        graph, costs, weigh, random = rung.graph, self._costs, self._weigh, self._random
        if not graph.coupling.groups or (missing := speedup / rung.speedup) <= 1:
            return None
        step = STEP if missing == math.inf else missing ** (1 / math.ceil(math.log(missing, STEP)))
        moments = rung.moments
        # At the start no reader has moments. A grouped convolution becomes a reader when one group is left.
        if any(key(layer.node) not in moments for layer in graph.readers()):
            moments = saliency.measure(graph, self.draw(self._samples // 2), {}, weigh, random).moments
        found = saliency.measure(graph, self.draw(self._samples // 2), moments, weigh, random)
        ranking, prices = functools.partial(saliency.in_turn, graph, found), Prices(graph, costs.float_rates)
        most_time = prices.time() / step * (1 - 1e-9)
        choose = functools.partial(
            units_to_remove, graph.coupling.groups, ranking, prices, most_time, costs.vector_width
        )
        gone = choose(prices.time() / missing / _MOST_OVER)
        if not len(gone):  # only a large branch is left, and too fast is nearer to the request than too slow
            gone = choose(0)
        if not len(gone):
            return None
        graph, moments = saliency.without(graph, gone, found.moments)
        graph = self._refitted(graph, self._samples)
        return Rung(graph, rung.speedup * prices.time() / Prices(graph, costs.float_rates).time(), moments)

    def loss(self, graph: Graph) -> float:
        """On the held-back samples."""
        runner, losses = OnnxRunner(graph.model), []
        for seen in self._held.batches:
            found = {name: torch.tensor(array) for name, array in runner(seen.inputs).items()}
            losses.append(float(self._batches.objective.distillation(found, seen.outputs)))
        return float(np.average(losses, weights=[seen.count for seen in self._held.batches]))

    def polished(self, graph: Graph) -> Graph:
        """Refit once more, on more samples."""
        return self._refitted(graph, _MORE_AT_THE_END * self._samples)

    def _refitted(self, graph: Graph, samples: int) -> Graph:
        """The refit counts only if the held-back samples gain by it."""
        other = refitted(graph, self._original, self.draw(samples), self._weigh, self._random)
        return min((graph, other), key=self.loss)


def gain(before: Graph, after: Graph, costs: Costs) -> float:
    """How many times as fast the second graph is, by the cost model."""
    return Prices(before, costs.float_rates).time() / Prices(after, costs.float_rates).time()


def most_speedup(graph: Graph, costs: Costs) -> float:
    """With every group as narrow as it can be, and without the branches that can go."""
    prices, bare = Prices(graph, costs.float_rates), graph
    if graph.branches:  # only the graph itself shows what is left of their operators
        bare = graph.changed({}, np.concatenate([group.units for group in graph.branches]))
    return prices.time() / Prices(bare, costs.float_rates).time(narrowest(bare.coupling.groups, costs.vector_width))
