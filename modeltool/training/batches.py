"""What a student is to learn from each batch, and the loss that says how far it is from that.

Distillation follows the verdict: the mean noise ratio of the outputs' parts, and where classes compete, a share of the
Kullback-Leibler divergence, which weighs the scores that decide.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.nn import functional

from modeltool.backends.base import Runner
from modeltool.core.errors import InputError
from modeltool.core.examples import Arrays
from modeltool.core.output_spec import OutputSpec
from modeltool.core.spec import shape_text
from modeltool.load.data.dataset import Batch, Data
from modeltool.options.groups import ScoreOptions
from modeltool.options.regime import FinetuneOptions
from modeltool.training.augmenting import augmented, possible
from modeltool.verify.judging.reference import Reference
from modeltool.verify.tasks.base import Context

_SHARE_OF_DECISIONS = 0.05
_IGNORED_IN_MASKS = 255
_TINY = 1e-12


@dataclass(frozen=True)
class Lesson:
    inputs: Arrays
    targets: np.ndarray | None  # in the shape of the main output; all zero where a label is to be ignored

    def __len__(self) -> int:
        return len(next(iter(self.inputs.values())))

    def part(self, rows: slice) -> "Lesson":
        inputs = {name: array[rows] for name, array in self.inputs.items()}
        return Lesson(inputs, None if self.targets is None else self.targets[rows])


@dataclass(eq=False)
class Course:
    teacher: Runner
    reference: Reference  # the teacher's outputs on a few samples
    losses: Mapping[str, float]
    augmentation: tuple[str, ...]
    context: Context
    _weights: dict[object, dict[str, torch.Tensor]] = field(default_factory=dict)

    @property
    def _main(self) -> OutputSpec:
        return self.reference.meaning.specs[0]

    def lesson(self, batch: Batch, seed: list[int] | None = None) -> Lesson:
        """The batch with its targets. Given a seed, it is augmented."""
        targets = self._targets(batch) if self.losses.keys() - {"distill"} else None
        if seed is None or not self.augmentation:
            return Lesson(batch.inputs, targets)
        name, first = next(iter(batch.inputs.items()))
        first, targets = augmented(first, targets, self.augmentation, seed)
        return Lesson(batch.inputs | {name: first}, targets)

    def _targets(self, batch: Batch) -> np.ndarray:
        if batch.targets is None:
            raise InputError(f"'{self.context.data.label}' has no labels. Give it some, or use --loss distill.")
        shape = self.reference.batches[0].outputs[self._main.outputs[0]].shape[1:]
        labels = self.context.labels(batch, classes := shape[0] if shape else 1)
        if labels[0].size == np.prod(shape) and (labels.ndim > 1 or classes == 1):
            return labels.reshape(len(labels), *shape).astype(np.float32)
        if labels.dtype.kind not in "biu" or labels.shape[1:] != shape[1:]:
            raise InputError(
                f"Labels of {shape_text(labels.shape)} do not fit outputs of {shape_text((len(labels), *shape))}. "
                "cross_entropy and bce take a class, a row of labels or a mask for each sample."
            )
        ignored = self.context.options.ignore_index
        is_ignored = labels == (_IGNORED_IN_MASKS if ignored is None and labels.ndim > 1 else ignored)
        if ((labels < 0) | (labels >= classes))[~is_ignored].any():
            raise InputError(f"'{self.context.data.label}' has a label outside the model's {classes} classes.")
        hot = labels[:, None] == np.arange(classes).reshape(-1, *[1] * len(shape[1:]))
        return (hot & ~is_ignored[:, None]).astype(np.float32)

    def loss(self, outputs: list[torch.Tensor], lesson: Lesson) -> torch.Tensor:
        """The mean over the lesson's samples."""
        named = dict(zip(self.reference.batches[0].outputs, outputs, strict=True))
        main, smoothing = named[self._main.outputs[0]].float(), self.context.options.label_smoothing
        terms = []
        if "distill" in self.losses:
            terms.append(self.losses["distill"] * self._distillation(named, lesson))
        if lesson.targets is not None:
            targets = torch.from_numpy(np.ascontiguousarray(lesson.targets)).to(main.device)
            rows = {"cross_entropy": cross_entropy, "bce": binary_cross_entropy}
            terms += [w * rows[n](main, targets, self._main, smoothing) for n, w in self.losses.items() if n in rows]
        return torch.stack(terms).sum()

    def _distillation(self, outputs: dict[str, torch.Tensor], lesson: Lesson) -> torch.Tensor:
        device, terms = next(iter(outputs.values())).device, []
        taught = dict(zip(outputs, self.teacher(lesson.inputs).values(), strict=True))
        wanted = {name: torch.from_numpy(array).to(device) for name, array in taught.items()}
        shapes = {name: array.shape[1:] for name, array in taught.items()}
        if (key := (device, *shapes.values())) not in self._weights:  # only the latest is kept, since lengths may vary
            found = self.reference.parts.weights(shapes)
            self._weights = {key: {name: torch.from_numpy(one).to(device) for name, one in found.items()}}
        for name in (name for name, output in outputs.items() if output.is_floating_point()):
            error = torch.where(wanted[name].abs() < 1e9, outputs[name].float() - wanted[name], 0)  # −∞ masks a class
            terms.append((error.square() * self._weights[key][name]).sum() / len(lesson))
        for spec, decoder in self.reference.readings:
            if decoder.rule and decoder.rule.chooses and spec.is_certain and (spec.classes or 0) > 1:
                ours, theirs = (
                    _log_chances(side[spec.outputs[0]].float(), spec, spec.axis) for side in (outputs, wanted)
                )
                divergence = functional.kl_div(ours, theirs, reduction="none", log_target=True).nan_to_num(0, 0, 0)
                terms.append(_SHARE_OF_DECISIONS * divergence.sum(spec.axis).mean())
        return torch.stack(terms).sum()


def _log_chances(scores: torch.Tensor, spec: OutputSpec, axis: int) -> torch.Tensor:
    return scores.clamp(min=_TINY).log() if spec.scores == "probabilities" else scores.log_softmax(axis)


def cross_entropy(scores: torch.Tensor, targets: torch.Tensor, spec: OutputSpec, smoothing: float) -> torch.Tensor:
    counted = targets.sum(1, keepdim=True)
    soft = (1 - smoothing) * targets + smoothing * counted / targets.shape[1]
    return -(soft * _log_chances(scores, spec, 1)).sum(1).mean()


def binary_cross_entropy(
    scores: torch.Tensor, targets: torch.Tensor, spec: OutputSpec, smoothing: float
) -> torch.Tensor:
    logits = scores.logit(1e-7) if spec.scores == "probabilities" else scores
    return functional.binary_cross_entropy_with_logits(logits, (1 - smoothing) * targets + smoothing / 2)


def course_for(
    teacher: Runner, reference: Reference, data: Data, options: FinetuneOptions, scoring: ScoreOptions
) -> Course:
    if reference.varying or (reference.meaning.runs_singly and _lacks_rows(reference)):
        raise InputError(
            "The model cannot be trained: it has an output without a row for each sample, as boxes after NMS are. "
            "Keep only its raw scores and boxes, with --outputs."
        )
    losses, names = options.losses or {"distill": 1.0}, options.augmentation
    if names is None:  # a teacher answers for any picture, but a mirror or a blend can make a label wrong
        usual = ("crop", "flip", "mixup", "cutmix") if losses.keys() == {"distill"} else ("crop",)
        inputs = reference.batches[0].inputs
        names = tuple(name for name in usual if name in possible(next(iter(inputs.values()))) and len(inputs) == 1)  # type: ignore[misc]
    return Course(teacher, reference, dict(losses.items()), tuple(set(names) - {"none"}), Context(data, scoring))


def _lacks_rows(reference: Reference) -> bool:
    return any(array.shape[:1] != (1,) for array in reference.batches[0].outputs.values())
