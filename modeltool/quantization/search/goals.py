"""Whether a plan meets the budgets on the choose samples, with a margin for their luck and for the verdict's."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from modeltool.backends.base import Runner
from modeltool.backends.deployed import runner_as_deployed
from modeltool.backends.litert.convert import to_litert
from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.core.errors import ModeltoolError
from modeltool.core.examples import Arrays
from modeltool.core.messages import logger, warn
from modeltool.load.data.dataset import Data
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.options.groups import QuantizeOptions, ScoreOptions
from modeltool.quantization.calibrated import Calibrated
from modeltool.quantization.plan import Plan
from modeltool.quantization.samples import finite_inputs
from modeltool.quantization.search.flips import fidelity_for_drop
from modeltool.verify.decisions import classes, numbers
from modeltool.verify.decisions.base import Seen
from modeltool.verify.decisions.facts import facts_of
from modeltool.verify.difference import Difference, decibels, worst_fidelity
from modeltool.verify.evaluate import Evaluation, evaluate
from modeltool.verify.intervals import of_decibels
from modeltool.verify.judging.floors import floors_of
from modeltool.verify.judging.meaning import Meaning
from modeltool.verify.judging.reference import Figures, Reference
from modeltool.verify.paired import Collapse, pair

# A few samples hold few close calls. Errors made half as large again, in either direction, show more of them.
_GAINS = (1.5, -1.5)
# Of the decisions that change, the reference often had them wrong too, so a metric falls by only a share of that.
_LOST_SHARE = 1 / 4
_HARMLESS_DB = 35
_SLACK_DB = 0.25
_ERROR_MARGIN = 1.15


@dataclass(frozen=True)
class Trial:
    runner: Runner
    outputs: Sequence[Arrays]
    differences: tuple[Difference, ...]
    figures: Figures


Goal = Callable[[Trial], bool]


class Trials:
    """Builds plans, and runs them on the choose samples."""

    def __init__(self, calibrated: Calibrated, data: Data, meaning: Meaning, scoring: ScoreOptions | None = None):
        self.calibrated, self.data, self._scoring = calibrated, data, scoring
        self._float = OnnxRunner(calibrated.model)
        batches = meaning.batches(finite_inputs(data.in_batches_of(8)))
        self.reference = Reference([Seen(batch, self._float(batch)) for batch in batches], meaning)

    def run(self, plan: Plan) -> Trial:
        return self.measure(self.calibrated.build(plan))

    def measure(self, model: OnnxModel) -> Trial:
        target = self.calibrated.options.deployment  # LiteRT rounds the rows of a dense layer, which the graph omits
        runner = runner_as_deployed(to_litert(model) if target.model_format == "tflite" else model, target)
        outputs = [runner(seen.inputs) for seen in self.reference.batches]
        trial = Trial(runner, outputs, *self.reference.measure(outputs))
        logger.info("Trying a plan: %.1f dB", worst_fidelity(trial.differences))
        return trial

    def amplified(self, trial: Trial, gain: float) -> Figures:
        """The figures if each error were `gain` times as large. Lists of varying length have no such errors."""
        if gain == 1 or self.reference.varying or any(output.fault for output in trial.differences):
            return trial.figures
        pairs = zip(self.reference.batches, trial.outputs, strict=True)
        louder = [{n: _amplified(seen.outputs[n], a, gain) for n, a in ours.items()} for seen, ours in pairs]
        return self.reference.measure(louder)[1]

    def holds_floors(self, trial: Trial, gain: float) -> bool:
        verdicts = floors_of(self.amplified(trial, gain))
        return all(verdict.passed for verdict in verdicts) and not any(output.fault for output in trial.differences)

    def metric_loss(self, trial: Trial) -> Collapse | None:
        """The metric that lost the most, if the samples have labels and the outputs are noisy enough to matter."""
        if (trial.figures.part_fidelity_db or 0) > _HARMLESS_DB or self._baseline is None:
            return None
        return pair(self._baseline, self._score(trial.runner)).collapse

    @functools.cached_property
    def _baseline(self) -> Evaluation | None:
        try:
            return self._score(self._float) if self._scoring and self.data.first().targets is not None else None
        except ModeltoolError:  # calibration needs no labels, so those that it has need not suit the model
            return None

    def _score(self, runner: Runner) -> Evaluation:
        return evaluate(runner, self.data, self._scoring or ScoreOptions(), facts=facts_of(self.calibrated.model))

    def sure_agreement(self, trial: Trial) -> float:
        louder = np.mean([self.amplified(trial, gain).agreement or 0 for gain in _GAINS])
        return min(trial.figures.agreement or 0, float(louder))

    def sure_fidelity(self, trial: Trial, name: str) -> float:
        signal, noise = self.reference.energies(name, self.reference.as_seen(trial.outputs))
        return _sure(decibels(signal.sum(), noise.sum()), of_decibels(signal, noise))


def _amplified(reference: np.ndarray, found: np.ndarray, gain: float) -> np.ndarray:
    if reference.dtype.kind != "f":
        return found
    with np.errstate(invalid="ignore"):
        return np.where(np.isfinite(reference), reference + gain * (found - reference), reference)


def _sure(value: float | None, interval: tuple[float, float] | None) -> float:
    return interval[0] if interval else np.inf if value is None else value


def goals_for(trials: Trials, options: QuantizeOptions, scored: int | None) -> list[Goal]:
    """A goal for each budget on quality. `scored` counts the samples on which a drop will be judged."""
    goals: list[Goal] = []
    if (whole := options.min_fidelity) is not None:
        goals.append(lambda trial: _sure(worst_fidelity(trial.differences), trial.figures.fidelity_interval) >= whole)
    if (part := options.min_part_fidelity) is not None:
        goals.append(lambda trial: all(_sure(p.fidelity_db, p.interval) >= part for p in trial.figures.parts))
    if (agreement := options.min_agreement) is not None:
        goals.append(lambda trial: trials.sure_agreement(trial) >= agreement)
    if options.max_drop is not None:
        goals.append(_for_drop(trials, options.max_drop, scored))
    if goals:  # the verdict holds the floors too
        goals.append(lambda trial: all(v.passed for v in floors_of(trial.figures, agreement, part)))
    return goals


def _for_drop(trials: Trials, max_drop: float, scored: int | None) -> Goal:
    """Turn a drop of the labelled metric into a goal that needs no labels, by what the main output means.

    A small test set makes the measured drop noisy. Guarding against that may cost up to the usual plan.
    """
    (spec, decoder), batches = trials.reference.readings[0], trials.reference.batches
    name, usual = spec.outputs[0], trials.run(trials.calibrated.plan)
    if decoder is numbers.DECODER:  # the mean absolute error rises by at most the mean absolute change

        def change(trial: Trial) -> float:
            pairs = zip(batches, trial.outputs, strict=True)
            return float(np.mean(np.concatenate([np.abs(a.outputs[name] - b[name]).ravel() for a, b in pairs])))

        return lambda trial: _ERROR_MARGIN * change(trial) <= max_drop
    if decoder is classes.DECODER and (spec.classes or 0) > 1:
        rows = np.concatenate([seen.rows(name).reshape(seen.count, -1) for seen in batches])
        expected, likely = fidelity_for_drop(rows, max_drop, scored)
        wanted = max(expected, min(likely, trials.sure_fidelity(usual, name) - _SLACK_DB))
        return lambda trial: trials.sure_fidelity(trial, name) >= wanted
    worst = usual.figures.part_fidelity_db or 0

    def is_as_good(trial: Trial) -> bool:
        return (trial.figures.part_fidelity_db or 0) >= worst - _SLACK_DB

    if usual.figures.agreement is None:
        warn(f"No decisions in '{name}' predict the drop, so --max-drop only judges the result.")
        return is_as_good
    return lambda trial: (
        trials.sure_agreement(trial) >= 100 - max_drop
        or (is_as_good(trial) and (trial.figures.agreement or 0) >= 100 - max_drop / _LOST_SHARE)
    )
