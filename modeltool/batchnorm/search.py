"""Folding as much as survives a check of the outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import torch

from modeltool.batchnorm.algebra import Folded, apply_plan, scale_and_shift, unstorable
from modeltool.batchnorm.flow import Flow
from modeltool.batchnorm.plan import FoldPlan, Rules, agreed, plan_folds
from modeltool.core.errors import VerificationError
from modeltool.verify.difference import Difference, describe_worst, worst_error

Model = TypeVar("Model")
TOLERANCE = 1e-4


@dataclass(frozen=True)
class FoldCheck:
    error: float  # the largest difference, as a share of the largest output
    fault: str | None

    @classmethod
    def of(cls, found: Sequence[Difference], limit: float) -> "FoldCheck":
        return cls(worst_error(found), describe_worst(found) if worst_error(found) > limit else None)


@dataclass(frozen=True)
class Subject(Generic[Model]):
    """What folding needs to know of a torch module or an ONNX graph."""

    flows: list[Flow]
    read: Callable[[str], torch.Tensor | None]
    dtype_of: Callable[[str], torch.dtype]
    build: Callable[[FoldPlan, Folded], Model]
    check: Callable[[Model], FoldCheck]


@dataclass(frozen=True)
class Outcome(Generic[Model]):
    model: Model
    plan: FoldPlan
    error: float


def fold_verified(subject: Subject[Model], rules: Rules) -> Outcome[Model]:
    rules = _with_signs(subject, rules)
    while True:
        plan, tensors, rules = _settle(subject, rules)
        model = subject.build(plan, tensors)
        check = subject.check(model)
        if check.fault is None:
            return Outcome(model, plan, check.error)
        if not plan.folds:
            raise VerificationError(
                f"The model does not repeat its own outputs, so no fold can be checked: {check.fault}. "
                "Remove randomness and state from its forward pass in eval mode."
            )
        rules = _excluding(rules, _first_at_fault(subject, rules, plan, check.fault))


def _excluding(rules: Rules, reasons: dict[str, str]) -> Rules:
    return replace(rules, excluded={**reasons, **rules.excluded})


def _with_signs(subject: Subject[Model], rules: Rules) -> Rules:
    norms = [op.norm for flow in subject.flows for op in flow.ops if op.norm and not op.obstacle]
    scales = {norm.name: scale_and_shift(norm, Folded(subject.read), rules.statistics_only)[0] for norm in norms}
    too_wide = {norm.name: "its eps of 1 or more allows no identity" for norm in norms if norm.eps >= 1}
    rules = _excluding(rules, too_wide if rules.keep_layers else {})
    return replace(rules, not_positive={name for name, scale in scales.items() if (scale < 0).any()})


def _settle(subject: Subject[Model], rules: Rules) -> tuple[FoldPlan, Folded, Rules]:
    """Find a plan that every observed run supports, and whose results fit the stored types."""
    while True:
        plans = [plan_folds(flow, rules) for flow in subject.flows]
        if not (faults := agreed(plans)):
            tensors = apply_plan(plans[0], rules, subject.read)
            if not (faults := unstorable(tensors, subject.dtype_of)):
                return plans[0], tensors, rules
        rules = _excluding(rules, faults)


def _first_at_fault(subject: Subject[Model], rules: Rules, plan: FoldPlan, fault: str) -> dict[str, str]:
    """Bisect for the shortest run of folds that fails. Its last fold is the one to keep."""
    passing, failing = 0, len(plan.folds)
    while failing - passing > 1:
        middle = (passing + failing) // 2
        part = replace(plan, folds=plan.folds[:middle])
        found = subject.check(subject.build(part, apply_plan(part, rules, subject.read))).fault
        passing, failing, fault = (middle, failing, fault) if found is None else (passing, middle, found)
    return {plan.folds[failing - 1].norm.name: f"the check failed with it folded: {fault}"}
