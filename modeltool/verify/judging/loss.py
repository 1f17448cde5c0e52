"""Estimating, without labels, how many points of its task's metric a model loses against its reference.

One law serves every kind of output. The reference has an error of its own on the task, r. The other model departs from
the reference by c, in a way that has nothing to do with the labels. Independent errors add in quadrature, and it loses

    √(r² + c²) − r.

A reference that is always right loses all that changes, and one that is often wrong loses little, since as many
decisions flip to right as to wrong. So each kind of output gives two numbers: what changed, and the reference's own
error, which its close calls show.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from modeltool.core.output_spec import OutputSpec
from modeltool.verify.decisions.base import Decoder, Seen
from modeltool.verify.decisions.custom import as_boxes
from modeltool.verify.decisions.detections import overlaps_of_found
from modeltool.verify.decisions.scores import as_logits, yes_margin
from modeltool.verify.intervals import Z
from modeltool.verify.judging.agreement import Agreement, Basis, score_of
from modeltool.verify.judging.margins import CLOSE_CALL, Margins
from modeltool.verify.judging.parts import PartFidelity

# The share by which the reference's own error may be off: where close calls show it, and where labels do. The second
# stands for the law's own inexactness.
_OFF_IF_ESTIMATED, _OFF_IF_KNOWN = 0.35, 0.25
# The own error of outputs that have no close calls, in percent of their spread. A regressor is taken to explain 94 % of
# its labels' variance. Embeddings feed a further step, which averages over their many numbers.
_OF_A_REGRESSOR, _OF_OTHER_NUMBERS, _OF_EMBEDDINGS = 25.0, 50.0, 100.0
_MOST_OF_A_REGRESSOR = 32  # numbers for each sample
_OF_OTHER_DECISIONS = 15.0
_USUAL_CLOSE_CALLS, _MOST_ERRORS_A_CLOSE_CALL = 14.0, 1.4  # the first is in percent
_WRONG_IN_A_MAP = 0.3  # of its close calls, which mostly lie along the right borders
_SAMPLES_FOR_CLOSE_CALLS = 32
_LEAST_CHANCE = 1e-3  # a smaller probability may be rounded to 0, which is no large error
_OF_A_PRUNED_MODEL = 0.8  # of its changes, the share that counts as noise; from pruned classifiers with known labels
_POINTS_AN_OVERLAP = 200.0
_OF_USUAL_BOXES = 25.0  # an IoU of 0.875 with the right box, where the scores do not tell it
_NEPER_DB = 20 / math.log(10)


@dataclass(frozen=True)
class Loss:
    """The estimated loss on one output, or on several that are read together. All figures are in points."""

    outputs: tuple[str, ...]
    points: float
    error: float  # the standard error of `points`
    metric: str | None  # the one that the points are of, where the kind of output has one
    changed: float  # the decisions that changed; for numbers, the error in percent of their spread
    changed_error: float
    own_error: float  # of the reference on its task
    surely_lost: float  # decisions that changed although the reference was confident
    samples: int
    point: float = 1.0  # the size of one point in the metric's own units
    is_of_decisions: bool = True  # or else of how far boxes moved, where labels do not give the reference's own error

    @property
    def output(self) -> str:
        return ", ".join(self.outputs)

    def given(self, own_error: float, off: float = _OFF_IF_KNOWN) -> "Loss":
        """The loss of a reference with this error of its own."""
        total = math.hypot(own_error, self.changed)
        points = total - own_error
        if self.surely_lost > points:
            error = math.sqrt(100 * self.surely_lost / self.samples)
            return replace(self, points=self.surely_lost, error=error, own_error=own_error)
        # The derivatives of the law: c / total by c, and −points / total by r.
        error = math.hypot(self.changed * self.changed_error, points * own_error * off) / total if total else 0.0
        return replace(self, points=points, error=error, own_error=own_error)

    def after_distillation(self) -> "Loss":
        """The loss of a model that was pruned and refitted. Part of what it changes was the reference's own noise."""
        if self.metric != "top1":  # the share is only known for classifiers
            return self
        kept = replace(
            self, changed=_OF_A_PRUNED_MODEL * self.changed, changed_error=_OF_A_PRUNED_MODEL * self.changed_error
        )
        return kept.given(self.own_error, _OFF_IF_ESTIMATED)

    def luck(self, samples: int) -> float:
        """The standard error of a drop that is measured on so many labelled samples: each change is won or lost."""
        return math.sqrt((self.changed**2 + self.samples * self.changed_error**2) / samples)


class LossEstimator:
    """Reads one kind of output of a reference once, to estimate the loss of any number of other models."""

    def __init__(self, spec: OutputSpec, decoder: Decoder, batches: Sequence[Seen], decided: Sequence[Any]) -> None:
        self._spec, self._decoder, self._batches = spec, decoder, batches
        self._samples = sum(seen.count for seen in batches)
        self._basis = decoder.rule.basis if decoder.rule else None
        self._margins, self._own_error = None, _OF_OTHER_DECISIONS
        if self._basis is Basis.ONE_CLASS and spec.scores:
            self._margins = Margins(self._logits(decided))
            self._own_error = _own_error_from(100 * self._margins.close_calls)
        elif self._basis is Basis.BOXES:
            self._boxes = _as_rows(decided)
            self._own_error = _doubt_about_boxes(self._boxes, spec)
        elif self._basis in (Basis.CLASS_MAP, Basis.THRESHOLD) and spec.scores:
            self._own_error = _own_error_from(self._at_stake_in_close_calls(decided[:_SAMPLES_FOR_CLOSE_CALLS]))
            if decoder.rule and decoder.rule.has_regions:
                self._own_error *= _WRONG_IN_A_MAP

    def estimate(
        self, decided: Sequence[Any], agreement: Agreement | None, parts: Sequence[PartFidelity]
    ) -> Loss | None:
        """The other model's loss, from its decisions, its agreement and its parts. None if the samples show nothing."""
        own_parts = [part for part in parts if part.outputs == self._spec.outputs and not part.is_broken]
        if self._basis is None:
            return self._of_numbers(own_parts, self._own_error_as_numbers())
        if self._basis is Basis.NEARNESS:
            found = [self._of_numbers(own_parts, _OF_EMBEDDINGS)]
        elif self._margins is not None:
            flips = self._margins.flips(self._logits(decided))
            found = [self._loss(100 * flips.share, 100 * flips.error, self._own_error, 100 * flips.of_confident)]
        else:
            found = [self._of_agreement(agreement)]
        if self._basis is Basis.BOXES:
            found.append(self._of_moved_boxes(overlaps_of_found(self._boxes, _as_rows(decided), self._spec)))
        if not self._spec.is_certain:  # they may be plain numbers after all, and a guess may only be stricter
            found.append(self._of_numbers(own_parts, self._own_error_as_numbers()))
        return max(filter(None, found), key=lambda loss: loss.points, default=None)

    def _own_error_as_numbers(self) -> float:
        """A few numbers are likely an answer in themselves, and many a picture or the input of a further step."""
        is_few = self._batches[0].rows(self._spec.outputs[0])[0].size <= _MOST_OF_A_REGRESSOR
        is_regressor = self._decoder.name == "numbers" and self._spec.is_certain
        return _OF_A_REGRESSOR if is_few or is_regressor else _OF_OTHER_NUMBERS

    def _loss(self, changed: float, error: float, own_error: float, surely_lost: float = 0) -> Loss:
        metric = self._decoder.rule.metric if self._decoder.rule else None
        loss = Loss(self._spec.outputs, 0, 0, metric, changed, error, own_error, surely_lost, self._samples)
        return loss.given(own_error, _OFF_IF_ESTIMATED)

    def _of_agreement(self, agreement: Agreement | None) -> Loss | None:
        if agreement is None:
            return None
        share = agreement.rare if self._basis is Basis.RANKS else agreement.overall
        if share is None:
            return None
        low, high = share.interval
        return self._loss(100 - share.value, (high - low) / (2 * Z), self._own_error)

    def _of_moved_boxes(self, overlaps: np.ndarray) -> Loss | None:
        """Agreement forgives a move that leaves an IoU of 0.95, but the reference's own error may be as small.

        mAP has a tenth of its points at each step of 0.05 in IoU. The median leaves out the boxes that NMS exchanged.
        """
        if not len(overlaps):
            return None
        moved = _POINTS_AN_OVERLAP * (1 - float(np.median(overlaps)))
        own_error = self._own_error if self._decoder.scores_overlap else max(self._own_error, _OF_USUAL_BOXES)
        return replace(self._loss(moved, moved / math.sqrt(len(overlaps)), own_error), is_of_decisions=False)

    def _of_numbers(self, parts: Sequence[PartFidelity], own_error: float) -> Loss | None:
        """Each part counts alike, whatever its units."""
        if not parts:
            return None
        changed = 100 * math.sqrt(np.mean([10 ** (-part.fidelity_db / 10) for part in parts]))
        interval = min(parts, key=lambda part: part.fidelity_db).interval
        share_off = (interval[1] - interval[0]) / (2 * Z) / _NEPER_DB if interval else 1.0
        loss = replace(self._loss(changed, changed * share_off, own_error), metric=None)
        if self._decoder.name == "images":  # PSNR falls by 20·log10(1 + points / own error)
            return replace(loss, metric="psnr", point=_NEPER_DB / own_error)
        if self._decoder.name == "numbers" and self._spec.is_certain:
            return replace(loss, metric="mae", point=self._mean_deviation() / 100 or 1.0)
        return loss

    def _mean_deviation(self) -> float:
        """The mean absolute error of a model that always gives the reference's mean."""
        arrays = [seen.rows(self._spec.outputs[0]) for seen in self._batches]
        has_one_shape = len({array.shape[1:] for array in arrays}) == 1
        values = np.concatenate(arrays if has_one_shape else [array.ravel() for array in arrays])
        values = np.where(np.isfinite(values), values, 0)
        return float(np.abs(values - values.mean(0)).mean())

    def _logits(self, decided: Sequence[np.ndarray]) -> list[np.ndarray]:
        if self._spec.scores == "probabilities":
            decided = [scores.clip(_LEAST_CHANCE, 1 - _LEAST_CHANCE) for scores in decided]
        return [as_logits(scores, self._spec) for scores in decided]

    def _at_stake_in_close_calls(self, decided: Sequence[np.ndarray]) -> float:
        """How far the reference would disagree with itself if each close call went the other way."""
        assert self._decoder.match and self._decoder.rule
        if self._basis is Basis.THRESHOLD:
            logits = [yes_margin(scores, self._spec) for scores in decided]
            reach = CLOSE_CALL * float(np.mean([np.abs(margins).mean() for margins in logits]))
            reversed_calls = [margins - reach * np.sign(margins) for margins in logits]
        else:
            logits = self._logits(decided)
            margins = [np.diff(np.partition(scores, -2)[..., -2:]) for scores in logits]
            reach = CLOSE_CALL * float(np.mean([np.nan_to_num(margin, posinf=0).mean() for margin in margins]))
            reversed_calls = [scores - reach * (scores == scores.max(-1, keepdims=True)) for scores in logits]
        spec = replace(self._spec, scores="logits", threshold=None)
        return 100 - score_of(list(self._decoder.match(logits, reversed_calls, spec)), self._decoder.rule)


def _own_error_from(close_calls: float) -> float:
    """A usual model errs as often as it has close calls. One with few has its classes apart, and wins most of them."""
    return close_calls * min(close_calls / _USUAL_CLOSE_CALLS, _MOST_ERRORS_A_CLOSE_CALL)


def _as_rows(decided: Sequence[np.ndarray]) -> list[np.ndarray]:
    """A user's own decoder may give no scores or classes, and masks or key points may follow those."""
    return [as_boxes(boxes[..., :6]) for boxes in decided]


def _doubt_about_boxes(decided: Sequence[np.ndarray], spec: OutputSpec) -> float:
    """A detector's scores are trained to be the chance that a box is right, or its overlap with the right one."""
    scores = np.concatenate([boxes[:, 4] for boxes in decided])
    scores = scores[scores >= (spec.threshold or 0)]
    return 100 * (1 - float(scores.clip(0, 1).mean())) if len(scores) else _OF_OTHER_DECISIONS
