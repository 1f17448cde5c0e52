"""Regularizers, one row each. They work on the gradients and the real values of the tensors that pass their filter."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from modeltool.core.errors import InputError
from modeltool.load.checkpoint.student import Trained
from modeltool.options.filters import matches
from modeltool.options.regime import Regularizer

# The derivative of each penalty by the real value w, which started at w₀: Σ|w|, Σw²/2 and Σ(w − w₀)²/2.
_SLOPES: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "l1": lambda value, _: value.sign(),
    "l2": lambda value, _: value,
    "pull": lambda value, start: value - start,
}


class Regularizers:
    def __init__(self, chosen: Sequence[Regularizer], tensors: Sequence[Trained]) -> None:
        self._rules = [(rule, _members(rule, tensors)) for rule in chosen]
        pulled = (member for rule, members in self._rules if rule.kind == "pull" for member in members)
        self._starts = {member: member.parameter.detach() * member.unit for member in pulled}
        self.norms: dict[int, float] = {}  # the running norm of each rule that smooths

    @contextmanager
    def dropping(self, seed: Sequence[int]) -> Iterator[None]:
        """DropConnect: inside the block, some weights are zero and the others larger. Gradients follow on leaving."""
        random, changed = torch.Generator().manual_seed(hash(tuple(seed)) % 2**63), []
        for rule, members in self._rules:
            for member in members if rule.kind == "dropconnect" else ():
                kept = torch.rand(member.parameter.shape, generator=random) >= rule.strength
                factors = (kept / (1 - rule.strength)).to(member.parameter.device)
                changed.append((member.parameter, member.parameter.detach().clone(), factors))
                member.parameter.data.mul_(factors)
        yield
        for parameter, before, factors in reversed(changed):
            parameter.data.copy_(before)
            if parameter.grad is not None:
                parameter.grad.mul_(factors)

    @torch.no_grad()
    def before_step(self) -> None:
        for number, (rule, members) in enumerate(self._rules):
            reached = {member: member.parameter.grad for member in members if member.parameter.grad is not None}
            for member, gradient in reached.items() if rule.kind in _SLOPES else ():
                value = member.parameter * member.unit
                gradient += rule.strength * member.unit * _SLOPES[rule.kind](value, self._starts.get(member, value))
            parameters = [member.parameter for member in reached]
            if rule.kind == "clip":
                torch.nn.utils.clip_grad_norm_(parameters, rule.strength)
            elif rule.kind == "smooth":  # no gradient may be longer than the running mean of their lengths
                norm = float(torch.nn.utils.get_total_norm(list(reached.values())))
                self.norms[number] = rule.strength * self.norms.get(number, norm) + (1 - rule.strength) * norm
                torch.nn.utils.clip_grad_norm_(parameters, self.norms[number])

    @torch.no_grad()
    def after_step(self) -> None:
        for rule, members in self._rules:
            for member in members if rule.kind == "max-norm" else ():
                rows = (member.parameter * member.unit).reshape(len(member.parameter), -1)
                factors = (rule.strength / rows.norm(dim=1)).clamp(max=1)
                member.parameter.mul_(factors.view(-1, *[1] * (member.parameter.ndim - 1)))


def _members(rule: Regularizer, tensors: Sequence[Trained]) -> list[Trained]:
    """Without a filter, clipping and smoothing take every tensor, and the others only the weights."""
    takes_all = bool(rule.has_conditions or rule.kind in ("clip", "smooth"))
    found = [tensor for tensor in tensors if tensor.parameter.ndim and (takes_all or tensor.info.decays)]
    found = [member for member in found if matches(rule, member.info)]
    if not found:
        raise InputError(f"The regularizer {rule.kind} matches no tensor. See their names with: modeltool params")
    return found
