"""How much each unit matters, and how the channels that stay can stand in for those that go.

A layer can make up for the part of a removed channel that its other inputs predict. So a unit's saliency is the Fisher
information of the rest. With P the inverse covariance of a layer's centred inputs a, and B the unit's channels, that
rest is (aP)_B · (P_BB)⁻¹.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from modeltool.core.examples import Arrays
from modeltool.load.onnxfile.graph import key
from modeltool.pruning.gradients import Weigh, at_inputs
from modeltool.pruning.graphs import Graph
from modeltool.quantization.channels.groups import Group
from modeltool.quantization.layers import Layer
from modeltool.quantization.trainable.interpreter import Place

_WIDEST = 4096  # inputs; beyond, only the mean stands in for a channel
_UPDATES = 128  # a wider group loses several units between two updates
_MOST_ROWS = 4096  # of one batch, for the covariance
_LEAST_RIDGE, _RIDGE_IF_SQUARE = 1e-3, 0.1  # of the mean variance; the second with as many rows as channels


@dataclass(frozen=True, eq=False)
class Moments:
    """Of a layer's inputs, where each position counts by how much the outputs depend on it."""

    mean: Tensor
    covariance: Tensor | None  # with a ridge, so that it has an inverse

    def of(self, channels: Tensor) -> "Moments":
        covariance = None if self.covariance is None else self.covariance[channels][:, channels]
        return Moments(self.mean[channels], covariance)


class _Sums:
    def __init__(self, width: int, device: torch.device) -> None:
        self.weight = self.squared_weight = 1e-30
        self.origin: Tensor | None = None  # near the mean, so that float32 keeps the variance of large values
        self.first = torch.zeros(width, device=device)
        self.second = torch.zeros(width, width, device=device) if width <= _WIDEST else None

    def add(self, rows: Tensor, weights: Tensor) -> None:
        used = weights.nonzero().flatten()
        used = used[:: (len(used) // _MOST_ROWS) | 1]
        rows, weights = rows[used], weights[used]
        if self.origin is None and len(rows):
            self.origin = rows.mean(0)
        rows = rows if self.origin is None else rows - self.origin
        self.weight += float(weights.sum())
        self.squared_weight += float(weights.square().sum())
        self.first += weights @ rows
        if self.second is not None:
            self.second.addmm_(rows.T * weights, rows)

    def moments(self) -> Moments:
        shift = self.first / self.weight
        mean = shift if self.origin is None else self.origin + shift
        if self.second is None:
            return Moments(mean, None)
        covariance = self.second / self.weight - torch.outer(shift, shift)
        rows = max(1.0, self.weight**2 / self.squared_weight)
        ridge = _LEAST_RIDGE + _RIDGE_IF_SQUARE * min(len(mean) / rows, 10)
        covariance.diagonal().add_(ridge * covariance.diagonal().mean().clamp(min=1e-20))
        return Moments(mean, covariance)


@dataclass(frozen=True, eq=False)
class Saliency:
    of_units: Tensor  # the expected loss if one unit goes alone
    # For each reader, and each channel that it reads: the loss that a variance of 1 in the channel's rest would cause.
    sensitivities: dict[Layer, Tensor]
    moments: dict[str, Moments]  # of each reader's inputs


def measure(
    graph: Graph, batches: Iterable[Arrays], earlier: Mapping[str, Moments], weigh: Weigh, random: torch.Generator
) -> Saliency:
    """Predictions come from the `earlier` moments, so they are tried on samples that they were not fitted to."""
    readers, tensors, device = graph.readers(), graph.coupling.tensors, graph.device
    units = {layer: torch.from_numpy(tensors[layer.input].units).to(device) for layer in readers}
    sums = {layer: _Sums(len(units[layer]), device) for layer in readers}
    known = {layer: earlier[key(layer.node)] for layer in readers if key(layer.node) in earlier}
    to_rests = {layer: _unpredictable(moments, units[layer]) for layer, moments in known.items()}
    losses, energies = ({layer: torch.zeros(len(units[layer]), device=device) for layer in known} for _ in range(2))
    of_units = torch.zeros(1 + max(int(channels.units.max()) for channels in tensors.values()), device=device)
    totals = dict.fromkeys(known, 1e-30)
    for inputs in batches:
        found, count = at_inputs(graph, inputs, weigh, random), len(next(iter(inputs.values())))
        effects = torch.zeros(count, len(of_units), device=device)
        for layer in readers:
            rows, gradients = map(layer.rows, found.pop(layer.node))
            sums[layer].add(rows, weights := gradients.norm(dim=1))
            if layer not in known:
                continue
            to_rest, centred = to_rests[layer], rows - known[layer].mean
            rests = centred if to_rest is None else centred @ to_rest
            samples = torch.arange(len(rows), device=device) * count // len(rows)
            by_sample = torch.zeros(count, rows.shape[1], device=device).index_add_(0, samples, rests * gradients)
            effects.index_add_(1, units[layer], by_sample)
            losses[layer] += by_sample.square().sum(0)
            energies[layer] += weights @ rests.square()
            totals[layer] += float(weights.sum())
        of_units += effects.square().sum(0)
    sensitivities = {layer: losses[layer] * totals[layer] / energies[layer].clamp(min=1e-30) for layer in known}
    return Saliency(of_units, sensitivities, {key(layer.node): sums[layer].moments() for layer in readers})


def in_turn(graph: Graph, saliency: Saliency, group: Group, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The `count` units of a group that matter least, in the order in which to remove them, and the loss of each.

    Of two channels that predict each other, either can go, but not both. So after each removal, the variance of every
    other channel's rest, 1 / P_ii, is worked out anew.
    """
    units, views = torch.from_numpy(group.units).to(graph.device), []
    for layer, sensitivity in saliency.sensitivities.items():
        read = torch.from_numpy(graph.coupling.tensors[layer.input].units).to(graph.device)
        own, covariance = torch.isin(read, units).nonzero().flatten(), saliency.moments[key(layer.node)].covariance
        if not len(own):
            continue
        if len(own) > len(units) or covariance is None:  # such as heads, of which few go at a time
            losses, order = saliency.of_units[units].sort(stable=True)
            return group.units[order[:count].cpu().numpy()], losses[:count].cpu().numpy()
        own = own[read[own].argsort()][units.argsort().argsort()]
        views.append((sensitivity[own].double(), _inverse(covariance)[own][:, own]))
    is_gone, chosen, lost = torch.zeros(len(units), dtype=torch.bool, device=graph.device), [], []
    while (left := count - int(is_gone.sum())) > 0:
        each = torch.stack([sensitivity / inverse.diagonal() for sensitivity, inverse in views]).sum(0)
        losses, order = each.masked_fill(is_gone, torch.inf).sort(stable=True)
        next_ones = order[: min(left, 1 + len(units) // _UPDATES)]
        for _, inverse in views:
            inverse -= inverse[:, next_ones] @ torch.linalg.solve(inverse[next_ones][:, next_ones], inverse[next_ones])
        is_gone[next_ones] = True
        chosen += next_ones.tolist()
        lost += losses[: len(next_ones)].tolist()
    return group.units[chosen], np.array(lost)


def _inverse(covariance: Tensor) -> Tensor:
    return torch.cholesky_inverse(torch.linalg.cholesky(covariance.double()))


def _unpredictable(moments: Moments, units: Tensor) -> Tensor | None:
    """The matrix that takes centred inputs to the part of each unit that the other units do not predict."""
    if moments.covariance is None:
        return None
    inverse = _inverse(moments.covariance).float()
    result, (found, counts) = inverse / inverse.diagonal(), units.unique(return_counts=True)
    for unit in found[counts > 1]:
        own = (units == unit).nonzero().flatten()
        result[:, own] = torch.linalg.solve(inverse[own][:, own], inverse[own]).T
    return result


def without(graph: Graph, gone: np.ndarray, moments: Mapping[str, Moments]) -> tuple[Graph, dict[str, Moments]]:
    """Remove these units, and let each reader use its other inputs in their place. The moments lose them too."""
    operands, left = dict[Place, np.ndarray](), {}
    for layer in graph.readers():
        goes = torch.from_numpy(np.isin(graph.coupling.tensors[layer.input].units, gone)).to(graph.device)
        left[key(layer.node)] = moments[key(layer.node)].of(~goes)
        if goes.any():
            operands |= _standing_in(layer, goes, moments[key(layer.node)])
    return graph.changed(operands, gone), left


def _standing_in(layer: Layer, goes: Tensor, moments: Moments) -> dict[Place, np.ndarray]:
    """With x_gone ≈ m + x_kept·A, the weights of the kept channels gain A times those of the others."""
    input_axis, stays = 1 - layer.output_axis, ~goes
    weights = torch.tensor(layer.stored, device=goes.device).movedim(input_axis, 0).clone()  # inputs × outputs × taps…
    offset = moments.mean[goes]
    if moments.covariance is not None:
        rows = moments.covariance[stays].double()
        slopes = torch.cholesky_solve(rows[:, goes], torch.linalg.cholesky(rows[:, stays])).float()
        weights[stays] += torch.tensordot(slopes, weights[goes], 1)
        offset = offset - moments.mean[stays] @ slopes
    operands = {(layer.node, 1): weights.movedim(0, input_axis).cpu().numpy()}
    if layer.has_patches and layer.bias_slot is not None:
        shift = torch.tensordot(offset, weights[goes], 1)
        operands[layer.bias_slot] = layer.bias_or_zeros() + shift.reshape(len(shift), -1).sum(1).cpu().numpy()
    return operands
