"""Pruning in rounds: each ranks the units, removes the least needed, and refits the layers."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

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
from modeltool.training.loop import loss_of

STEP = 1.18  # the speed that one round gains, at most
_FEWEST_SAMPLES, _MOST_SAMPLES, _MORE_AT_THE_END = 32, 384, 4
_PASSES_A_ROUND = 3.2  # over each sample, counted in those of the original
_MOST_BYTES, _TENSORS_HELD = 2**31, 5  # a refit holds about so many of the largest tensor for each sample
_BATCH_BYTES = 2**24  # of the largest tensor


@dataclass(frozen=True)
class Rung:
    graph: Graph
    speedup: float  # over the original, by the cost model


class Rounds:
    """`work` is what all rounds together may take, in the cost model's units. It sets how many samples they see."""

    def __init__(
        self, original: Graph, data: Data, held: Data, batches: Batches, costs: Costs, work: float, count: int
    ) -> None:
        assert isinstance(batches.objective, PruningObjective)
        self._original, self._batches, self._costs, self._weigh = original, batches, costs, batches.objective.weigh
        self._held = held
        self._time = Prices(original, costs.float_rates).time()
        self._random = torch.Generator().manual_seed(data.options.seed)
        samples = original.fixed_batch or 1
        largest = 4 * max(math.prod(original.shape(node.outputs[0])) for node in original.model.graph) // samples
        affordable = work * samples / (self._time * _PASSES_A_ROUND * (count + _MORE_AT_THE_END))
        self._samples = int(np.clip(affordable, _FEWEST_SAMPLES, _MOST_SAMPLES))
        self._most = max(_FEWEST_SAMPLES, _MOST_BYTES // (_TENSORS_HELD * largest))
        if not batches.augmentation:
            self._most = min(self._most, data.size)
        self._data = data.in_batches_of(original.fixed_batch or int(np.clip(_BATCH_BYTES // largest, 2, 32)))
        self._stream = self._endless()

    def _endless(self) -> Iterator[Arrays]:
        seed, size = self._data.options.seed, self._original.fixed_batch
        for epoch in itertools.count():
            order = replace(self._data, options=replace(self._data.options, seed=seed + epoch))
            for number, batch in enumerate(order.batches(shuffle=True)):
                inputs = self._batches.of(batch, [seed, epoch, number, 1]).inputs
                yield {name: np.resize(a, (size, *a.shape[1:])) for name, a in inputs.items()} if size else inputs

    def draw(self, count: int) -> list[Arrays]:
        """The next batches, with about so many samples."""
        return list(itertools.islice(self._stream, math.ceil(min(count, self._most) / self._data.batch_size)))

    def climb(self, speedup: float) -> Iterator[Rung]:
        """Yield the graph after each round, until it is so many times as fast or cannot be narrower."""
        graph, costs, weigh, random = self._original, self._costs, self._weigh, self._random
        moments: dict[str, saliency.Moments] = {}
        while graph.coupling.groups:
            prices = Prices(graph, costs.float_rates)
            if (missing := speedup * prices.time() / self._time) <= 1:
                return
            step = STEP if missing == math.inf else missing ** (1 / math.ceil(math.log(missing, STEP)))
            # At the start no reader has moments. A grouped convolution becomes a reader when one group is left.
            if any(key(layer.node) not in moments for layer in graph.readers()):
                moments = saliency.measure(graph, self.draw(self._samples // 2), {}, weigh, random).moments
            found = saliency.measure(graph, self.draw(self._samples // 2), moments, weigh, random)
            ranking = functools.partial(saliency.in_turn, graph, found)
            most_time = prices.time() / step * (1 - 1e-9)
            gone = units_to_remove(graph.coupling.groups, ranking, prices, most_time, costs.vector_width)
            if not len(gone):
                return
            graph, moments = saliency.without(graph, gone, found.moments)
            graph = self._refitted(graph, self._samples)
            yield Rung(graph.without_memory(), self._time / Prices(graph, costs.float_rates).time())

    def polished(self, graph: Graph) -> Graph:
        """Refit once more, on more samples."""
        return self._refitted(graph, _MORE_AT_THE_END * self._samples)

    def _refitted(self, graph: Graph, samples: int) -> Graph:
        """The refit counts only if the held-back samples gain by it."""
        other = refitted(graph, self._original, self.draw(samples), self._weigh, self._random)
        return min((graph, other), key=lambda one: loss_of(OnnxRunner(one.model), self._batches, self._held))


def most_speedup(graph: Graph, costs: Costs) -> float:
    """With every group as narrow as it can be."""
    prices = Prices(graph, costs.float_rates)
    return prices.time() / prices.time(narrowest(graph.coupling.groups, costs.vector_width))
