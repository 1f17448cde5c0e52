"""A phase of the regime as an optimizer with its schedule."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from timm.optim import Lars

from modeltool.core.errors import InputError
from modeltool.load.checkpoint.student import Student
from modeltool.options.filters import matches
from modeltool.options.regime import ONE_PHASE, FinetuneOptions, Group, Phase
from modeltool.training.soap import Soap

_USUAL_STEPS = 2500

# How to make each, and its usual rate as a multiple of Adam's.
_OPTIMIZERS: dict[str, tuple[Callable[..., torch.optim.Optimizer], float]] = {
    "adam": (lambda groups, momentum: torch.optim.Adam(groups, betas=(momentum, 0.999), foreach=True), 1),
    "adamw": (lambda groups, momentum: torch.optim.AdamW(groups, betas=(momentum, 0.999), foreach=True), 1),
    "sgd": (lambda groups, momentum: torch.optim.SGD(groups, momentum=momentum), 10),
    "rmsprop": (lambda groups, momentum: torch.optim.RMSprop(groups, momentum=momentum), 0.1),
    "lars": (lambda groups, momentum: Lars(groups, momentum=momentum), 300),
    "soap": (Soap, 2),
}


_SGD_BESIDE_LARS = 1 / 30  # of its rate, for the tensors that are no weights: their norm says nothing, and may be 0

# The share of the peak rate, given the share of the steps after the warm-up that are done; and the keys that it reads.
_SCHEDULES: dict[str, tuple[Callable[[float, Phase], float], tuple[str, ...]]] = {
    "cosine": (lambda done, _: (1 + math.cos(math.pi * done)) / 2, ()),
    "linear": (lambda done, _: 1 - done, ()),
    "polynomial": (lambda done, phase: (1 - done) ** phase.power, ("power",)),
    "step": (lambda done, phase: phase.decay ** int(done * (phase.decays + 1)), ("decay", "decays")),
    "plateau": (lambda *_: 1, ("decay", "patience")),
    "constant": (lambda *_: 1, ()),
}


def phases_of(options: FinetuneOptions, steps_an_epoch: float) -> list[Phase]:
    """The regime, with the length of every phase in steps."""
    own = {name: value for name in ONE_PHASE if (value := getattr(options, name)) is not None}
    if own and options.phases:
        raise InputError(f"'{min(own)}' stands for one phase, so it does not go with phases. Put it into each of them.")
    found = []
    for phase in options.phases or [Phase(**own)]:
        if phase.epochs and phase.steps:
            raise InputError("A phase has both epochs and steps. Leave one out.")
        for key in {"power", "decay", "decays", "patience"} - set(_SCHEDULES[phase.schedule][1]):
            if getattr(phase, key) != getattr(Phase, key):
                raise InputError(f"'{key}' does not apply to the schedule {phase.schedule}. Leave it out.")
        steps = math.ceil(phase.epochs * steps_an_epoch) if phase.epochs else phase.steps or _USUAL_STEPS
        found.append(replace(phase, steps=steps))
    return found


class Stepper:
    """The optimizer of one phase, and the rates that its schedule gives."""

    def __init__(self, phase: Phase, student: Student) -> None:
        make, factor = _OPTIMIZERS[phase.optimizer]
        self.phase, self.peak = phase, phase.lr or factor * student.usual_rate
        self.optimizer = make(_groups(phase, student, self.peak), phase.momentum)
        self._plateau = {"factor": 1.0, "best": math.inf, "waited": 0}
        self._is_warm = False

    def go_to(self, position: float) -> float:
        """Set the rates for this many steps into the phase. Gives that of the tensors in no group."""
        steps = self.phase.steps or 1
        warmup, schedule = int(self.phase.warmup * steps), _SCHEDULES[self.phase.schedule][0]
        self._is_warm = position >= warmup
        share = schedule((position - warmup) / (steps - warmup), self.phase) if self._is_warm else position / warmup
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * share * self._plateau["factor"]
        return self.peak * share * self._plateau["factor"]

    def hear(self, held_loss: float) -> None:
        """Lower a plateau's rate once the held-back loss has not fallen for longer than its patience."""
        if self.phase.schedule == "plateau" and self._is_warm:
            factor, best, waited = self._plateau.values()
            waited = 0 if held_loss < best else waited + 1
            factor, waited = (factor * self.phase.decay, 0) if waited > self.phase.patience else (factor, waited)
            self._plateau = {"factor": factor, "best": min(best, held_loss), "waited": waited}

    def state(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), "plateau": self._plateau}

    def restore(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        self._plateau = state["plateau"]


def _groups(phase: Phase, student: Student, peak: float) -> list[dict[str, Any]]:
    for number, group in enumerate(phase.groups, 1):
        if not any(matches(group, tensor.info) for tensor in student.tensors):
            raise InputError(f"Group {number} of a phase matches no tensor. See their names with: modeltool params")
    members: dict[tuple[float, float, bool], list[torch.Tensor]] = {}
    for tensor in student.tensors:
        group = next((group for group in phase.groups if matches(group, tensor.info)), Group())
        rate = peak if group.lr is None else group.lr
        decay = phase.weight_decay * tensor.info.decays if group.weight_decay is None else group.weight_decay
        adapts = phase.optimizer == "lars" and tensor.info.decays  # then a step is a share of the weight's norm
        rate *= 1 if adapts else tensor.rate * (_SGD_BESIDE_LARS if phase.optimizer == "lars" else 1)
        if rate:
            members.setdefault((rate, decay, adapts), []).append(tensor.parameter)
    if not members:
        raise InputError("A phase freezes every tensor. Give one of its groups a rate.")
    return [
        {"params": parameters, "lr": rate, "peak": rate, "weight_decay": decay, "always_adapt": adapts}
        for (rate, decay, adapts), parameters in members.items()
    ]
