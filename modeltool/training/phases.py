"""A phase of the regime as an optimizer with its schedule."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from timm.optim import Lars
from timm.scheduler import CosineLRScheduler, PolyLRScheduler, StepLRScheduler

from modeltool.core.errors import InputError
from modeltool.load.checkpoint.student import Student
from modeltool.options.filters import matches
from modeltool.options.regime import ONE_PHASE, FinetuneOptions, Group, Phase

_USUAL_STEPS = 2500

# How to make each, and its usual rate as a multiple of Adam's.
_OPTIMIZERS: dict[str, tuple[Callable[..., torch.optim.Optimizer], float]] = {
    "adam": (lambda groups, momentum: torch.optim.Adam(groups, betas=(momentum, 0.999), foreach=True), 1),
    "adamw": (lambda groups, momentum: torch.optim.AdamW(groups, betas=(momentum, 0.999), foreach=True), 1),
    "sgd": (lambda groups, momentum: torch.optim.SGD(groups, momentum=momentum), 10),
    "rmsprop": (lambda groups, momentum: torch.optim.RMSprop(groups, momentum=momentum), 0.1),
    "lars": (lambda groups, momentum: Lars(groups, momentum=momentum), 10),
}


def _constant(optimizer: Any, _steps: int, _phase: Phase, /, **warmup: Any) -> Any:
    return StepLRScheduler(optimizer, 1, 1.0, **warmup)


# Each takes the optimizer, the steps after the warm-up, and the phase.
_SCHEDULES: dict[str, Callable[..., Any]] = {
    "cosine": lambda optimizer, steps, _, **warmup: CosineLRScheduler(optimizer, steps, **warmup),
    "linear": lambda optimizer, steps, _, **warmup: PolyLRScheduler(optimizer, steps, 1, **warmup),
    "polynomial": lambda optimizer, steps, phase, **warmup: PolyLRScheduler(optimizer, steps, phase.power, **warmup),
    "step": lambda optimizer, steps, phase, **warmup: StepLRScheduler(
        optimizer, steps / (phase.decays + 1), phase.decay, **warmup
    ),
    "plateau": _constant,
    "constant": _constant,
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
        steps = math.ceil(phase.epochs * steps_an_epoch) if phase.epochs else phase.steps or _USUAL_STEPS
        found.append(replace(phase, steps=steps))
    return found


class Stepper:
    """The optimizer of one phase, and the rates that its schedule gives."""

    def __init__(self, phase: Phase, student: Student) -> None:
        make, factor = _OPTIMIZERS[phase.optimizer]
        self.peak, steps = phase.lr or factor * student.usual_rate, phase.steps or 1
        self.optimizer = make(_groups(phase, student, self.peak), phase.momentum)
        self._warmup = int(phase.warmup * steps)
        warmup = {"warmup_t": self._warmup, "warmup_prefix": True}
        self._schedule = _SCHEDULES[phase.schedule](self.optimizer, steps - self._warmup, phase, **warmup)
        self._plateau, self._is_warm = None, False
        if phase.schedule == "plateau":
            self._plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
                self.optimizer, factor=phase.decay, patience=phase.patience, eps=0
            )

    def go_to(self, position: float) -> float:
        """Set the rates for this many steps into the phase. Gives that of the tensors in no group."""
        if not (self._plateau and self._is_warm):  # from then on, only the held-back loss moves it
            self._schedule.step(position)
        self._is_warm = position >= self._warmup
        first = self.optimizer.param_groups[0]
        return self.peak * first["lr"] / first["initial_lr"]

    def hear(self, held_loss: float) -> None:
        if self._plateau and self._is_warm:
            self._plateau.step(held_loss)

    def state(self) -> dict[str, Any]:
        plateau = self._plateau.state_dict() if self._plateau else None
        return {"optimizer": self.optimizer.state_dict(), "plateau": plateau, "is_warm": self._is_warm}

    def restore(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        self._is_warm = state["is_warm"]
        if self._plateau:
            self._plateau.load_state_dict(state["plateau"])


def _groups(phase: Phase, student: Student, peak: float) -> list[dict[str, Any]]:
    for number, group in enumerate(phase.groups, 1):
        if not any(matches(group, tensor.info) for tensor in student.tensors):
            raise InputError(f"Group {number} of a phase matches no tensor. See their names with: modeltool params")
    members: dict[tuple[float, float], list[torch.Tensor]] = {}
    for tensor in student.tensors:
        group = next((group for group in phase.groups if matches(group, tensor.info)), Group())
        rate = peak if group.lr is None else group.lr
        decay = phase.weight_decay * tensor.info.decays if group.weight_decay is None else group.weight_decay
        if rate:
            members.setdefault((rate * tensor.rate, decay), []).append(tensor.parameter)
    if not members:
        raise InputError("A phase freezes every tensor. Give one of its groups a rate.")
    return [{"params": params, "lr": rate, "weight_decay": decay} for (rate, decay), params in members.items()]
