"""Deciding what folds where, from dataflow alone.

A BN in eval mode is y = a·x + b, with one a and b a channel. To see where that can go, every element of its
input is labelled with its channel, and the labels are pushed through the graph: backward to the layers that
made the input, or forward to those that read the output. A layer can take the fold if each of its own
channels ends up with one label. Labels follow elements, so reshapes, transposes and slices need no rules.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from math import prod

import torch

from modeltool.batchnorm.flow import Flow, FlowLayer, Norm, Op, Value

UNTOUCHED = -1


class _Blocked(Exception):
    pass


@dataclass(frozen=True)
class FoldSite:
    """A layer, or another BN, that takes a fold."""

    target: FlowLayer | Norm
    channels: tuple[int, ...]  # for each of its channels, the BN's channel, or UNTOUCHED
    takes_shift: bool = True  # of two summands, only one does


@dataclass(frozen=True)
class Fold:
    norm: Norm
    direction: str  # backward or forward
    sites: tuple[FoldSite, ...]


@dataclass(frozen=True)
class FoldPlan:
    folds: tuple[Fold, ...]  # in the order in which they apply
    kept: dict[str, str]


@dataclass(frozen=True)
class Rules:
    keep_layers: bool = False  # the module tree must stay as it is, so no tensor can be added
    statistics_only: bool = False
    on_grid: Collection[str] = ()  # integer weights: only whole rows can be rescaled
    excluded: Mapping[str, str] = field(default_factory=dict)
    chosen: Collection[str] | None = None  # by the filters: a fold needs its BN, or all its targets, in here
    barred: Collection[str] = ()  # layers that the filters exclude
    not_positive: Collection[str] = ()  # BN layers with a negative scale, which would turn a max into a min


def plan_folds(flow: Flow, rules: Rules) -> FoldPlan:
    norms = [op for op in flow.ops if op.norm]
    kept = {op.norm.name: op.obstacle for op in norms if op.norm and op.obstacle}
    kept |= {**flow.idle, **rules.excluded}
    ready = [(op, op.norm) for op in norms if op.norm and op.norm.name not in kept]
    folds: list[Fold] = []
    gone: set[Op] = set()  # now identities, so later folds pass through them
    for op, norm in ready:
        try:
            if op.output is not None and not op.output.uses:
                raise _Blocked("its output is dropped")
            sites = tuple(_backward(op.inputs[0], _labels(op), op, _Walk(rules, gone, norm), True))
            _require_chosen(norm, sites, rules)
        except _Blocked as blocked:
            kept[norm.name] = str(blocked)
            continue
        folds.append(Fold(norm, "backward", sites))
        if not rules.statistics_only and (not rules.keep_layers or _all_have_bias(sites)):
            gone.add(op)
    for op, norm in reversed(ready):
        if norm.name not in kept or rules.statistics_only or op.output is None or not op.output.uses:
            continue
        try:
            if op.input_changes_later:
                raise _Blocked("its input is later changed in place")
            sites = tuple(_forward(op.output, _labels(op), _Walk(rules, gone, norm)))
            _require_chosen(norm, sites, rules)
        except _Blocked as blocked:
            kept[norm.name] += "" if kept[norm.name] == str(blocked) else f"; {blocked}"
            continue
        folds.append(Fold(norm, "forward", sites))
        gone.add(op)
        del kept[norm.name]
    return FoldPlan(tuple(folds), kept)


def _require_chosen(norm: Norm, sites: tuple[FoldSite, ...], rules: Rules) -> None:
    targets = [site.target.name for site in sites]
    is_chosen = rules.chosen is None or norm.name in rules.chosen or all(name in rules.chosen for name in targets)
    if not is_chosen or any(name in rules.barred for name in (norm.name, *targets)):
        raise _Blocked("the filters leave it out")


def _all_have_bias(sites: tuple[FoldSite, ...]) -> bool:
    return all(has_bias(site.target) for site in sites if site.takes_shift)


def has_bias(target: FlowLayer | Norm) -> bool:
    return target.has_bias if isinstance(target, FlowLayer) else target.has_affine


@dataclass(frozen=True)
class _Walk:
    rules: Rules
    gone: set[Op]
    norm: Norm


def _labels(op: Op) -> torch.Tensor:
    shape = op.inputs[0].shape
    return torch.arange(shape[1]).view(1, -1, *[1] * (len(shape) - 2)).expand(shape)


def _backward(value: Value, labels: torch.Tensor, reader: Op, walk: _Walk, shift: bool) -> Iterator[FoldSite]:
    op = value.producer
    if op is None:
        raise _Blocked("no layer comes before it")
    if op.kind == "other":
        raise _Blocked(f"its input comes from {op.title}")
    if len(value.uses) > 1:
        other = next((use.title for use in value.uses if use is not reader), f"{reader.title} twice")
        raise _Blocked(f"the output of {op.title} also feeds {other}")
    if op in walk.gone:
        yield from _backward(op.inputs[0], labels, op, walk, shift)
    elif target := op.layer or op.norm:
        _require_free(op, target, walk, along_rows=op.layer is None or op.layer.layout == "out_in")
        if isinstance(target, Norm) and not target.has_affine and walk.rules.keep_layers:
            raise _Blocked(f"{op.title} before it has no scale to take the fold")
        axis = op.layer.channel_axis if op.layer else 1
        yield FoldSite(target, _by_channel(labels, axis, op, "the output", skip_untouched=True), shift)
    elif op.kind == "concat":
        parts = labels.split([part.shape[op.axes[0]] for part in op.inputs], op.axes[0])
        for part, its_labels in zip(op.inputs, parts, strict=True):
            yield from _backward(part, its_labels, op, walk, shift)
    elif op.kind == "add":
        for position, part in enumerate(op.inputs):
            yield from _backward(part, labels, op, walk, shift and position == 0)
    elif op.move:
        shape = op.inputs[0].shape
        origins, flat = op.move(torch.arange(prod(shape)).view(shape)).flatten(), labels.flatten()
        origins, flat = origins[flat != UNTOUCHED], flat[flat != UNTOUCHED]
        before = torch.full((prod(shape),), UNTOUCHED).index_put_((origins,), flat)
        if not torch.equal(before[origins], flat):
            raise _Blocked(f"{op.title} copies one value into several of its channels")
        yield from _backward(op.inputs[0], before.view(shape), op, walk, shift)
    else:
        yield from _backward(op.inputs[0], _through_pool(op, labels, op.inputs[0].shape, walk), op, walk, shift)


def _forward(value: Value, labels: torch.Tensor, walk: _Walk) -> Iterator[FoldSite]:
    for op in value.uses:
        if op.output is None or value not in op.inputs or op.kind in ("other", "add"):
            raise _Blocked(f"its output feeds {op.title}")
        if op.layer:
            _require_free(op, op.layer, walk, along_rows=False)
            if not op.layer.sees_whole_kernel:
                raise _Blocked(f"{op.title} after it pads with zeros or is transposed")
            if not op.layer.has_bias and walk.rules.keep_layers:
                raise _Blocked(f"{op.title} after it has no bias to take the shift")
            yield FoldSite(op.layer, _by_channel(labels, op.layer.channel_axis, op, "the input", skip_untouched=False))
        elif op.kind == "concat" and op.inputs.count(value) == 1:
            parts = [labels if part is value else torch.full(part.shape, UNTOUCHED) for part in op.inputs]
            yield from _forward(op.output, torch.cat(parts, op.axes[0]), walk)
        elif op in walk.gone or op.move:
            yield from _forward(op.output, op.move(labels.contiguous()) if op.move else labels, walk)
        elif op.kind in ("average", "maximum"):
            yield from _forward(op.output, _through_pool(op, labels, op.output.shape, walk), walk)
        else:
            raise _Blocked(f"its output feeds {op.title}")


def _require_free(op: Op, target: FlowLayer | Norm, walk: _Walk, along_rows: bool) -> None:
    if obstacle := op.obstacle or (isinstance(target, Norm) and walk.rules.excluded.get(target.name)):
        raise _Blocked(f"{op.title} cannot change: {obstacle}")
    if target.weight in walk.rules.on_grid and not along_rows:
        raise _Blocked(f"the fold would move the integer weights of {op.title} off their grid")


def _by_channel(labels: torch.Tensor, axis: int, op: Op, side: str, skip_untouched: bool) -> tuple[int, ...]:
    compact = labels[tuple(slice(0, 1) if not step and at != axis % labels.ndim else slice(None)
                           for at, step in enumerate(labels.stride()))]  # fmt: skip
    rows = compact.movedim(axis, 0).reshape(labels.shape[axis], -1)
    chosen = rows.amax(1, keepdim=True)
    if not ((rows == chosen) | ((rows == UNTOUCHED) & skip_untouched)).all():
        raise _Blocked(f"it normalises another axis than the channels of {side} of {op.title}")
    return tuple(chosen.flatten().tolist())


def _through_pool(op: Op, labels: torch.Tensor, shape: tuple[int, ...], walk: _Walk) -> torch.Tensor:
    """The labels on the other side of a pooling, whose shape is `shape`."""
    if op.kind == "maximum" and walk.norm.name in walk.rules.not_positive:
        raise _Blocked(f"its negative scales cannot cross {op.title}")
    rank = len(op.inputs[0].shape)
    for axis in op.axes if labels.ndim < rank else ():  # a mean that dropped its axes
        labels = labels.unsqueeze(axis)
    first = labels[tuple(slice(0, 1) if axis in op.axes else slice(None) for axis in range(rank))]
    if not (labels == first).all():
        raise _Blocked(f"{op.title} mixes its channels")
    return first.reshape(shape) if len(shape) < rank else first.expand(shape)


def agreed(plans: list[FoldPlan]) -> dict[str, str]:
    """The BN layers that do not fold in the same way on every observed run, with the reason."""
    doubts = {}
    for plan in plans:
        for fold in plan.folds:
            for other in plans:
                if fold not in other.folds:
                    reason = other.kept.get(fold.norm.name, "it folds differently")
                    doubts[fold.norm.name] = f"the dataflow depends on the input; on one run, {reason}"
    return doubts
