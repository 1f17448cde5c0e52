"""Re-estimating BN statistics on data."""

import functools
import operator
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from modeltool.backends.torch.runner import TorchRunner
from modeltool.batchnorm.moments import Moments
from modeltool.batchnorm.observe import observing, pooling_into, store, store_all, tracking_layers
from modeltool.batchnorm.trace import trace
from modeltool.core.errors import InputError, some
from modeltool.core.messages import progress, warn
from modeltool.core.ranks import Ranks
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.load.checkpoint.calling import joined
from modeltool.load.checkpoint.safe_construction import clone
from modeltool.load.data.dataset import Data
from modeltool.load.data.source import Source
from modeltool.options.groups import RecalibrateOptions

_MOST_REPEATS = 50
_SETTLED = 1e-6


@dataclass(frozen=True)
class Drift:
    name: str
    mean_shift: float  # in old standard deviations; the root mean square over channels
    std_ratio: float  # new over old; the geometric mean over channels


@dataclass(frozen=True)
class Recalibrated:
    model: TorchModel
    drift: tuple[Drift, ...]
    samples: int
    passes: int


class _Enough(BaseException):
    """Ends a forward pass once the layers of interest have run."""


@dataclass
class _Job:
    runner: TorchRunner
    data: Data
    options: RecalibrateOptions
    ranks: Ranks
    samples: int = 0
    passes: int = 0

    def sweep(self) -> Iterator[None]:
        """Run all batches, and pause before each."""
        self.passes += 1
        count = 0
        # In eval mode, neither the order nor the batch size matters. Batches that the user made stay as they are.
        shuffle = not self.options.exact and not (isinstance(self.data.source, Source) and self.data.source.batch_size)
        batches = self.data.batches(shuffle=shuffle, augment=self.options.augment, ranks=self.ranks)
        for batch in progress(batches, f"Recalibrating, pass {self.passes}", self.data.batch_count):
            count += len(batch.ids)
            yield
            try:
                self.runner(batch.inputs)
            except _Enough:
                continue
        self.samples = sum(self.ranks.gather(count))

    def pooled(self, found: dict[str, Moments]) -> dict[str, Moments]:
        parts = self.ranks.gather(found)
        names = dict.fromkeys(name for part in parts for name in part)
        return {name: functools.reduce(operator.add, (p[name] for p in parts if name in p)) for name in names}


def recalibrate(
    model: TorchModel, names: Collection[str], data: Data, options: RecalibrateOptions, device: str, ranks: Ranks
) -> Recalibrated:
    if options.batches:
        data = data.at_most(options.batches * data.batch_size)
    result = replace(model, module=clone(model.module))
    job = _Job(TorchRunner(result, device), data, options, ranks)
    layers = {name: layer for name, layer in tracking_layers(job.runner.module).items() if name in names}
    old = tracking_layers(model.module)
    if options.exact:
        updated = _exact(job, layers, _stages(model.module, layers, data))
    else:
        updated = _with_momentum(job, layers) if options.momentum else _one_pass(job, layers)
    if not updated:
        raise InputError("No BN layer saw more than one value a channel. Give more calibration samples.")
    if idle := [name for name in layers if name not in updated]:
        warn(f"These BN layers did not run, and keep their statistics: {some(idle)}.")

    drift, stored = [], dict(model.checkpoint.tensors)
    state: Any = result.module.state_dict(keep_vars=True)
    for name in (name for name in layers if name in updated):
        for part in ("running_mean", "running_var"):
            own = getattr(result.module.get_submodule(name), part)
            value = torch.lerp(getattr(layers[name], part).cpu(), getattr(old[name], part), options.blend)
            keys = [key for key, tensor in state.items() if tensor is own and key in stored]
            value = value.to(stored[keys[0]].dtype) if keys else value
            if not value.isfinite().all():
                raise InputError(
                    f"The new '{joined(name, part)}' is not finite in {value.dtype}. Check the calibration "
                    "data for NaN, and its preprocessing."
                )
            own.data.copy_(value)
            stored.update(dict.fromkeys(keys, value))
        drift.append(_drift(name, old[name], result.module.get_submodule(name)))
    checkpoint = replace(model.checkpoint, tensors=stored)
    return Recalibrated(replace(result, checkpoint=checkpoint), tuple(drift), job.samples, job.passes)


def _drift(name: str, old: Any, new: Any) -> Drift:
    eps = getattr(old, "eps", 1e-5)
    shift = (new.running_mean - old.running_mean) / (old.running_var + eps).sqrt()
    ratio = ((new.running_var + eps) / (old.running_var + eps)).log().mean() / 2
    return Drift(name, float(shift.square().mean().sqrt()), float(ratio.exp()))


def _one_pass(job: _Job, layers: Mapping[str, Any]) -> set[str]:
    found: dict[str, Moments] = {}
    with observing(layers, pooling_into(found), by_batch=True):
        for _ in job.sweep():
            pass
    return store_all(layers, job.pooled(found))


def _with_momentum(job: _Job, layers: Mapping[str, Any]) -> set[str]:
    """Update the old statistics batch by batch, as training does. A short batch counts for less."""
    history: list[list[tuple[str, Moments]]] = []
    with observing(layers, lambda name, moments: history[-1].append((name, moments)), by_batch=True):
        for _ in job.sweep():
            history.append([])
    parts = job.ranks.gather(history)
    turns = range(max(map(len, parts)))
    steps = [step for turn in turns for part in parts for batch in part[turn : turn + 1] for step in batch]
    full: dict[str, int] = {}
    for name, moments in steps:
        full[name] = max(moments.count, full.get(name, 0))
    for name, moments in steps:
        if moments.count > 1:
            weight = 1 - (1 - (job.options.momentum or 0)) ** (moments.count / full[name])
            mean, variance = layers[name].running_mean.cpu().double(), layers[name].running_var.cpu().double()
            store(layers[name], mean.lerp(moments.mean, weight), variance.lerp(moments.variance, weight))
    return {name for name, count in full.items() if count > 1}


def _stages(module: nn.Module, layers: Collection[str], data: Data) -> list[list[str]]:
    """Group the BN layers so that each group depends only on earlier ones. With a cycle, one group repeats."""
    found = trace(module, data.first(2).inputs)
    depths: dict[int, int] = {}  # by storage, so that views and writes in place carry it too
    stage_of: dict[str, int] = {}
    runs: dict[str, set[int]] = {}
    for call in found.calls:
        depth = max((depths.get(seen.storage, 0) for seen in call.reads), default=0)
        if call.modules and (name := call.modules[-1][0]) in layers:
            number = call.modules[-1][1]
            source = found.entered[number][1]
            if number not in runs.setdefault(name, set()):
                runs[name].add(number)
                stage_of[name] = max(depths.get(source.storage, 0) if source else depth, stage_of.get(name, 0))
            depth = stage_of[name] + 1
        depths.update(dict.fromkeys([*call.overwrites, *(seen.storage for seen in call.results)], depth))
    if any(len(numbers) > 1 for numbers in runs.values()) or len(stage_of) < len(layers):
        return [list(layers)] * (len(layers) + _MOST_REPEATS)
    return [[name for name in stage_of if stage_of[name] == stage] for stage in sorted(set(stage_of.values()))]


def _exact(job: _Job, layers: Mapping[str, Any], stages: list[list[str]]) -> set[str]:
    """Measure each group in eval mode, once the earlier ones are final. A cycle repeats until it settles."""
    updated: set[str] = set()
    repeats = len(stages) > len(layers)
    for stage in stages:
        found: dict[str, Moments] = {}
        waiting: set[str] = set()
        see = functools.partial(_see_until_done, pooling_into(found), waiting, not repeats)
        with observing({name: layers[name] for name in stage}, see, by_batch=False):
            for _ in job.sweep():
                waiting.update(stage)
        pooled = job.pooled(found)
        moved = max((_distance(layers[name], moments) for name, moments in pooled.items()), default=0)
        updated |= store_all(layers, pooled)
        if repeats and moved < _SETTLED:
            return updated
    if repeats:
        raise InputError(f"A BN layer feeds itself, and has not settled after {job.passes} passes. Leave out --exact.")
    return updated


def _see_until_done(see: Any, waiting: set[str], may_stop: bool, name: str, moments: Moments) -> None:
    see(name, moments)
    waiting.discard(name)
    if may_stop and not waiting:
        raise _Enough


def _distance(layer: Any, moments: Moments) -> float:
    spread = moments.variance + 1e-5
    mean_gap = (layer.running_mean.cpu() - moments.mean).abs() / (spread.sqrt() + moments.mean.abs())
    return float(torch.maximum(mean_gap, (layer.running_var.cpu() - moments.variance).abs() / spread).max())
