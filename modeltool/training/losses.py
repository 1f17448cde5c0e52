"""The loss of a batch: against the teacher's outputs, against the labels, or a weighted sum of both.

Distillation follows the verdict: the mean noise ratio of the outputs' parts, and where classes compete, a share of the
Kullback-Leibler divergence, which weighs the scores that decide.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.nn import functional

from modeltool.backends.base import Runner
from modeltool.core.examples import Arrays
from modeltool.training.targets import Labels
from modeltool.verify.judging.reference import Reference

_SHARE_OF_DECISIONS = 0.05
_MASKED = 1e9  # scores beyond this, such as −∞, only forbid a class


@dataclass(eq=False)
class Objective:
    teacher: Runner
    reference: Reference  # the teacher's outputs on a few samples
    weights: Mapping[str, float]  # of each loss
    labels: Sequence[Labels] = ()  # for each output that has some; none where it only distils
    _of_values: dict[object, dict[str, torch.Tensor]] = field(default_factory=dict)

    def __call__(self, outputs: list[torch.Tensor], inputs: Arrays, targets: Sequence[np.ndarray]) -> torch.Tensor:
        """The mean over the samples."""
        named = dict(zip(self.reference.batches[0].outputs, outputs, strict=True))
        terms = []
        if "distill" in self.weights:
            taught = dict(zip(named, self.teacher(inputs).values(), strict=True))
            terms.append(self.weights["distill"] * self.distillation(named, taught))
        for labels, rows in zip(self.labels, targets, strict=False):
            scores = named[labels.output].float()
            scores = scores.movedim(labels.axis, 1) if scores.ndim > 1 else scores[:, None]
            wanted = torch.from_numpy(np.ascontiguousarray(rows)).to(scores.device)
            names = [labels.loss] if len(self.labels) > 1 else [name for name in self.weights if name in ON_LABELS]
            terms += [self.weights[name] / labels.scale * ON_LABELS[name](scores, wanted, labels) for name in names]
        return torch.stack(terms).sum()

    def value_weights(self, taught: Arrays, device: torch.device) -> dict[str, torch.Tensor]:
        """The weight of each value's squared error, for one sample."""
        shapes = {name: array.shape[1:] for name, array in taught.items()}
        if (key := (device, *shapes.values())) not in self._of_values:  # only the latest is kept: lengths may vary
            found = self.reference.parts.weights(shapes)
            self._of_values = {key: {name: torch.from_numpy(array).to(device) for name, array in found.items()}}
        return self._of_values[key]

    def distillation(self, outputs: dict[str, torch.Tensor], taught: Arrays) -> torch.Tensor:
        device, terms = next(iter(outputs.values())).device, []
        wanted = {name: torch.from_numpy(array).to(device) for name, array in taught.items()}
        weights = self.value_weights(taught, device)
        for name in (name for name, output in outputs.items() if output.is_floating_point()):
            error = torch.where(wanted[name].abs() >= _MASKED, 0, outputs[name].float() - wanted[name])
            terms.append((error.square() * weights[name]).sum() / len(error))
        for spec, decoder in self.reference.readings:
            if decoder.rule and decoder.rule.chooses and spec.is_certain and (spec.classes or 0) > 1:
                sides = (side[spec.outputs[0]].float() for side in (outputs, wanted))
                ours, theirs = (_log_chances(side, spec.scores == "probabilities", spec.axis) for side in sides)
                divergence = functional.kl_div(ours, theirs, reduction="none", log_target=True).nan_to_num(0, 0, 0)
                terms.append(_SHARE_OF_DECISIONS * divergence.sum(spec.axis).mean())
        return torch.stack(terms).sum()


def _log_chances(scores: torch.Tensor, are_probabilities: bool, axis: int) -> torch.Tensor:
    return scores.clamp(min=1e-12).log() if are_probabilities else scores.log_softmax(axis).clamp(min=-_MASKED)


def cross_entropy(scores: torch.Tensor, targets: torch.Tensor, labels: Labels) -> torch.Tensor:
    options, targets = labels.context.options, targets.nan_to_num()
    weights = scores.new_tensor(options.class_weights or [1.0]).view(-1, *[1] * (scores.ndim - 2))
    soft = targets.lerp(targets.mean(1, keepdim=True), options.label_smoothing)
    total = (weights * soft * _log_chances(scores, labels.are_probabilities, 1)).sum()
    return -total / (weights * targets).sum().clamp(min=1e-12)


def binary_cross_entropy(scores: torch.Tensor, targets: torch.Tensor, labels: Labels) -> torch.Tensor:
    logits, is_used = scores.logit(1e-7) if labels.are_probabilities else scores, ~targets.isnan()
    soft = targets[is_used] + labels.context.options.label_smoothing * (0.5 - targets[is_used])
    return functional.binary_cross_entropy_with_logits(logits[is_used], soft, reduction="sum") / max(1, len(soft))


def squared_error(scores: torch.Tensor, targets: torch.Tensor, _: Labels) -> torch.Tensor:
    is_used = ~targets.isnan()
    return (scores[is_used] - targets[is_used]).square().sum() / is_used.sum().clamp(min=1)


# Each takes scores and targets with their channels on axis 1. A target that is NaN is left out.
ON_LABELS = {"cross_entropy": cross_entropy, "bce": binary_cross_entropy, "mse": squared_error}
