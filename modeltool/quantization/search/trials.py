"""Whether a plan keeps the limits: the judge's own decision, on the choose samples, with a margin for their luck."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from modeltool.backends.deployed import runner_as_deployed
from modeltool.backends.litert.convert import to_litert
from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.core.examples import Arrays
from modeltool.core.messages import logger
from modeltool.load.data.dataset import Data
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.quantization.calibrated import Calibrated
from modeltool.quantization.plan import Plan, Precision
from modeltool.quantization.samples import finite_inputs
from modeltool.verify.decisions.base import Seen
from modeltool.verify.difference import Difference, differences, worst_fidelity
from modeltool.verify.judging.decide import decide
from modeltool.verify.judging.limits import Limits
from modeltool.verify.judging.loss import Loss
from modeltool.verify.judging.meaning import Meaning
from modeltool.verify.judging.measurements import Measurements
from modeltool.verify.judging.reference import Figures, Reference
from modeltool.verify.verdict import Verdict

# The floors must hold with errors that are larger by this share, or by _LUCK over the number of samples if that is
# more: on two samples, a part's fidelity is off by 8 dB either way.
_FLOOR_MARGIN, _LUCK = 0.2, 3
# A few samples hold few close calls. Errors made half as large again, in either direction, show more of them.
_AGREEMENT_GAINS = (1.5, -1.5)
# Times the loss. A larger standard error only says that the samples are few, and no upgrade would make it smaller.
_MOST_ERROR = 1.5


@dataclass(frozen=True)
class Trial:
    figures: Figures
    # The limits that the plan is expected to miss. Unlike a verdict, this gives it no benefit of the doubt.
    misses: list[Verdict]
    near_misses: list[Verdict]  # if there are none, those that it would miss on less lucky samples


@dataclass(frozen=True, eq=False)
class Trials:
    """Builds plans and runs them, each only once.

    A few samples tell the size of the errors, but hold too few close calls to tell the loss. So more can be `lent` by
    the calibration. The rounding was fitted to those, so their errors are raised to the size of the others'.
    """

    calibrated: Calibrated
    data: Data
    meaning: Meaning
    limits: Limits
    scored: int | None = None  # how many labelled samples will judge --max-drop
    lent: Data | None = None
    _trials: dict[tuple[Precision, ...], Trial] = field(default_factory=dict, init=False)

    @functools.cached_property
    def _seen(self) -> tuple[list[Seen], list[Seen]]:
        """The float model on the choose samples, and on the lent ones."""
        runner = OnnxRunner(self.calibrated.model)

        def seen(data: Data | None) -> list[Seen]:
            batches = self.meaning.batches(finite_inputs(data.in_batches_of(8))) if data else ()
            return [Seen(batch, runner(batch)) for batch in batches]

        return seen(self.data), seen(self.lent)

    @functools.cached_property
    def _reference(self) -> Reference:
        own, lent = self._seen
        return Reference([*own, *lent], self.meaning)

    def of(self, plan: Plan, model: OnnxModel | None = None) -> Trial:
        """The plan's trial. Pass its `model`, if that is built already."""
        if (known := tuple(plan.layers.values())) not in self._trials:
            model, target = model or self.calibrated.build(plan), self.calibrated.options.deployment
            # LiteRT rounds the rows of a dense layer, which the graph omits.
            runner = runner_as_deployed(to_litert(model) if target.scales_rows else model, target)
            self._trials[known] = self._judged([runner(seen.inputs) for seen in self._reference.batches])
        return self._trials[known]

    def is_enough(self, plan: Plan) -> bool:
        """Whether the plan is likely to pass on other samples too."""
        return not self.of(plan).misses and not self.of(plan).near_misses

    def output_bytes(self) -> int:
        """Of one sample."""
        seen = self._seen[0][0]
        return max(1, sum(array.nbytes for array in seen.outputs.values()) // seen.count)

    def _judged(self, outputs: list[Arrays]) -> Trial:
        outputs = self._unflattered(outputs)
        found, figures = self._reference.measure(outputs)
        logger.info("Trying a plan: %.1f dB", worst_fidelity(found))
        limits = self._limits_for(figures.losses)
        expected = replace(figures, losses=tuple(replace(loss, error=0) for loss in figures.losses))
        if misses := _failures(found, expected, limits):
            return Trial(figures, misses, [])
        if figures.fidelity_interval is not None:
            lowest = figures.fidelity_interval[0]
            found = tuple(replace(one, fidelity_db=min(one.fidelity_db, lowest)) for one in found)
        return Trial(figures, [], _failures(found, self._unlucky(outputs, figures, limits), limits))

    def _unflattered(self, outputs: list[Arrays]) -> list[Arrays]:
        own, lent = self._seen
        if not lent or self._reference.varying:
            return outputs
        first, second = outputs[: len(own)], outputs[len(own) :]
        gap_db = _worst_fidelity(lent, second) - _worst_fidelity(own, first)
        return [*first, *_louder(lent, second, 10 ** (gap_db / 20))] if 0 < gap_db < math.inf else outputs

    def _limits_for(self, losses: Sequence[Loss]) -> Limits:
        """A drop that the samples cannot show is left to the judge. A limit on labelled metrics counts as points."""
        limits = self.limits.on_outputs()
        if not losses:
            return replace(limits, max_drop=None)
        if limits.max_drop is None and limits.max_metric_loss is not None:
            return replace(limits, max_drop=limits.max_metric_loss * losses[0].point)
        return limits

    def _unlucky(self, outputs: Sequence[Arrays], figures: Figures, limits: Limits) -> Figures:
        """The figures that other samples may well give."""

        def amplified(gain: float) -> Figures:
            if self._reference.varying:  # lists of varying length have no errors to amplify
                return figures
            return self._reference.measure(_louder(self._reference.batches, outputs, gain))[1]

        agreement = figures.agreement
        if limits.min_agreement and agreement is not None:
            agreement = min(agreement, float(np.mean([amplified(gain).agreement or 0 for gain in _AGREEMENT_GAINS])))
        ends = [part.interval[0] if part.interval else part.fidelity_db for part in figures.parts]
        return replace(
            amplified(1 + max(_FLOOR_MARGIN, _LUCK / self._reference.samples)),
            agreement=agreement,
            part_fidelity_db=min(ends, default=None),
            losses=tuple(self._unlucky_loss(loss, limits) for loss in figures.losses),
        )

    def _unlucky_loss(self, loss: Loss, limits: Limits) -> Loss:
        """The loss and one standard error. A small test set adds its own, but may claim only half of the limit."""
        luck = 0.0
        if self.scored and limits.max_drop is not None:
            if loss.metric == "mae":  # no output tells a regressor's own error, and an exact one loses all that changes
                loss = loss.given(0)
            luck = min(loss.luck(self.scored), limits.max_drop / loss.point / 2)
        # People may calibrate on training samples, of which a classifier is too sure. On ImageNet, unseen pictures
        # have about twice as many close calls, and so lose as much again to the same noise.
        unseen = loss.points if loss.metric == "top1" else 0
        error = min(loss.error, _MOST_ERROR * loss.points)
        return replace(loss, points=loss.points + math.hypot(error, luck, unseen), error=0)


def _worst_fidelity(batches: Sequence[Seen], outputs: Sequence[Arrays]) -> float:
    return worst_fidelity(differences(zip((seen.outputs for seen in batches), outputs, strict=True), ()))


def _louder(batches: Sequence[Seen], outputs: Sequence[Arrays], gain: float) -> list[Arrays]:
    return [
        {name: _amplified(seen.outputs[name], array, gain) for name, array in found.items()}
        for seen, found in zip(batches, outputs, strict=True)
    ]


def _failures(found: tuple[Difference, ...], figures: Figures, limits: Limits) -> list[Verdict]:
    decision = decide(Measurements(differences=found, figures=figures), limits)
    return [verdict for verdict in decision.verdicts if not verdict.passed]


def _amplified(reference: np.ndarray, found: np.ndarray, gain: float) -> np.ndarray:
    if reference.dtype.kind != "f":
        return found
    with np.errstate(invalid="ignore"):
        return np.where(np.isfinite(reference), reference + gain * (found - reference), reference)
