"""Applying a plan to tensors, in float64.

With a = γ / √(var + ε) and b = β − a·mean:

    backward:  a·(W x + c) + b  =  (a·W) x + (a·c + b)
    forward:   W (a·x + b) + c  =  (W·a) x + (W b + c)
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from modeltool.batchnorm.flow import FlowLayer, Norm
from modeltool.batchnorm.plan import UNTOUCHED, Fold, FoldPlan, FoldSite, Rules, has_bias


@dataclass
class Folded:
    """New values by tensor name. `read` gives the original ones, or None for a tensor that is not there."""

    read: Callable[[str], torch.Tensor | None]
    values: dict[str, torch.Tensor] = field(default_factory=dict)
    row_factors: dict[str, torch.Tensor] = field(default_factory=dict)
    changed_by: dict[str, str] = field(default_factory=dict)  # the last BN that went into each tensor

    def get(self, name: str, default: torch.Tensor | None = None) -> torch.Tensor:
        found = self.values[name] if name in self.values else self.read(name)
        found = default if found is None else found
        assert found is not None
        return found.detach().double()

    def put(self, name: str, value: torch.Tensor, fold: Fold) -> None:
        self.values[name], self.changed_by[name] = value, fold.norm.name


def scale_and_shift(norm: Norm, tensors: Folded, statistics_only: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    mean = tensors.get(norm.mean)
    scale = (tensors.get(norm.var) + norm.eps).rsqrt()
    if statistics_only:
        return scale, -scale * mean
    scale = scale * tensors.get(norm.weight, torch.ones_like(mean))
    return scale, tensors.get(norm.bias, torch.zeros_like(mean)) - scale * mean


def apply_plan(plan: FoldPlan, rules: Rules, read: Callable[[str], torch.Tensor | None]) -> Folded:
    tensors = Folded(read)
    for fold in plan.folds:
        scale, shift = scale_and_shift(fold.norm, tensors, rules.statistics_only)
        moves_shift = not rules.keep_layers or all(has_bias(s.target) for s in fold.sites if s.takes_shift)
        for site in fold.sites:
            channels = torch.tensor(site.channels)
            its_scale = torch.where(channels == UNTOUCHED, 1, scale[channels])
            its_shift = torch.where(channels == UNTOUCHED, 0, shift[channels])
            if fold.direction == "forward":
                _into_input(site, its_scale, its_shift, tensors, fold)
            else:
                _into_output(site, its_scale, its_shift if moves_shift and site.takes_shift else None, tensors, fold)
        if rules.keep_layers:
            _neutralise(fold, torch.zeros_like(shift) if moves_shift else shift, tensors, rules)
    return tensors


def _grouped(weight: torch.Tensor, groups: int) -> torch.Tensor:
    """Reshape a weight to groups × first axis × second axis × taps."""
    return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)


def _into_output(site: FoldSite, scale: torch.Tensor, shift: torch.Tensor | None, tensors: Folded, fold: Fold) -> None:
    target = site.target
    weight = tensors.get(target.weight, torch.ones_like(scale))
    if isinstance(target, FlowLayer) and target.layout == "in_out":
        scaled = _grouped(weight, target.groups) * scale.view(target.groups, 1, -1, 1)
    else:
        scaled = weight.reshape(len(weight), -1) * scale[:, None]
        tensors.row_factors[target.weight] = tensors.row_factors.get(target.weight, 1) * scale
    tensors.put(target.weight, scaled.reshape(weight.shape), fold)
    if shift is not None or has_bias(target) or target.bias in tensors.values:
        bias = tensors.get(target.bias, torch.zeros_like(scale)) * scale
        tensors.put(target.bias, bias if shift is None else bias + shift, fold)


def _into_input(site: FoldSite, scale: torch.Tensor, shift: torch.Tensor, tensors: Folded, fold: Fold) -> None:
    layer = site.target
    assert isinstance(layer, FlowLayer)
    stored = tensors.get(layer.weight)
    weight = stored.T if layer.layout == "in_out" else stored  # only a matrix folds forward in that layout
    grouped = _grouped(weight, layer.groups)
    added = (grouped * shift.view(layer.groups, 1, -1, 1)).sum((2, 3)).flatten()
    scaled = (grouped * scale.view(layer.groups, 1, -1, 1)).reshape(weight.shape)
    tensors.put(layer.weight, scaled.T.contiguous() if layer.layout == "in_out" else scaled, fold)
    tensors.put(layer.bias, tensors.get(layer.bias, torch.zeros_like(added)) + added, fold)


def _neutralise(fold: Fold, shift: torch.Tensor, tensors: Folded, rules: Rules) -> None:
    """Leave the BN as x + shift; with `statistics_only`, as γ·(x + shift) + β."""
    norm, ones = fold.norm, torch.ones_like(shift)
    in_bias = norm.has_affine and not rules.statistics_only
    tensors.put(norm.var, ones - norm.eps, fold)
    tensors.put(norm.mean, torch.zeros_like(shift) if in_bias else -shift, fold)
    if in_bias:
        tensors.put(norm.weight, ones, fold)
        tensors.put(norm.bias, shift, fold)


def unstorable(tensors: Folded, dtype_of: Callable[[str], torch.dtype]) -> dict[str, str]:
    """The BN layers whose fold leaves values that overflow or vanish in the stored type."""
    faults = {}
    for name, value in tensors.values.items():
        dtype = dtype_of(name)
        stored = value.to(dtype).double()
        kind, text = torch.finfo(dtype), str(dtype).removeprefix("torch.")
        if not stored.isfinite().all():
            faults[tensors.changed_by[name]] = f"folding it would overflow {text} in '{name}'"
        elif dtype == torch.float16 and value.ndim > 1:
            # A row may lose its precision to underflow only if the row is negligible anyway.
            error, peak = (stored - value).flatten(1).abs().amax(1), value.flatten(1).abs().amax(1)
            if ((error > 4 * kind.eps * peak) & (peak > 1e-3 * peak.max())).any():
                faults[tensors.changed_by[name]] = f"folding it would underflow {text} in '{name}'"
    return faults
