"""The one judge: every model that a command writes is held to the user's original by these rules."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from modeltool.backends.base import Runner
from modeltool.backends.deployed import runner_as_deployed
from modeltool.core.errors import InputError
from modeltool.core.examples import Arrays
from modeltool.core.messages import warn
from modeltool.core.model import narrowed
from modeltool.core.ranks import ALONE, Ranks
from modeltool.driver.cache import StageCache
from modeltool.driver.floors import (
    Limits,
    advised,
    excused_by_labels,
    of_generation,
    of_outputs,
    of_weights,
    on_labels,
    on_statistics,
)
from modeltool.load.checkpoint.assemble import checkpoint_of
from modeltool.load.data.dataset import Data
from modeltool.load.data.passages import passages_of
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.options.settings import Settings
from modeltool.stages.answers import compare_answers
from modeltool.stages.artifact import Artifact, Stage, can_run
from modeltool.stages.reference_outputs import DEFAULT_SAMPLES, ReferenceOutputs, run_reference
from modeltool.stages.score import EvalReport, eval_report
from modeltool.stages.source.generative import generator_for
from modeltool.stages.source.job import Job, as_taken_by, runner_for
from modeltool.verify.decisions.facts import facts_of
from modeltool.verify.evaluate import Evaluation, evaluate, has_metric
from modeltool.verify.generation.compare import Generation, compare_generation, score_generation
from modeltool.verify.judging.floors import warn_about_doubt
from modeltool.verify.judging.reference import Figures
from modeltool.verify.paired import floor_on_metrics, pair
from modeltool.verify.parity import Comparison, ParityLimits, usual_limits
from modeltool.verify.verdict import Verdict, at_most

_ABOUT_STEPS = "Its steps differ from its library's. State them with --resize, --crop and --interpolation."
_FEW_SAMPLES = 32  # for a result that must compute the same


@dataclass(frozen=True)
class Step:
    """A stage that has run."""

    stage: Stage
    model: Any
    report: Any


@dataclass(frozen=True)
class Judgement:
    verdicts: tuple[Verdict, ...] = ()
    judged_on: str | None = None
    comparison: Comparison | None = None  # of the result with the original
    expected: ReferenceOutputs | None = None  # the original's outputs
    outputs: Sequence[Arrays] = ()  # the result's
    runner: Runner | None = None  # of the result
    scores: dict[str, Evaluation] = field(default_factory=dict)  # of the "original", the "changed" one, the "result"
    evaluation: EvalReport | None = None  # of the result, paired with the original
    generation: Generation | None = None  # for a generative model, in place of the figures above

    @property
    def passed(self) -> bool:
        return all(verdict.passed for verdict in self.verdicts)

    def figures(self) -> dict[str, Any]:
        return (self.comparison or Figures()).figures()

    def failure(self) -> str:
        """Why the model failed, and what to try."""
        failed = [verdict for verdict in self.verdicts if not verdict.passed]
        return f"{'; '.join(map(str, failed))}. {failed[0].advice}"


class _Remembering:
    """A runner that keeps the outputs on the verdict's samples, so that scoring need not run those again."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.backend, self.precision = runner, runner.backend, runner.precision
        self.kept, self.keeps = dict[bytes, Arrays](), True

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        parts = (part for array in inputs.values() for part in (str(array.shape).encode(), array.tobytes()))
        key = hashlib.sha256(b"".join(parts)).digest()
        if not self.keeps:
            return self.kept.pop(key, None) or self.runner(inputs)
        self.kept[key] = self.runner(inputs)
        return self.kept[key]


def runner_of(model: Any, device: str) -> Runner:
    """A checkpoint runs on the device, and any other model as it will be deployed."""
    return runner_for(model, device) if not model.is_exported else runner_as_deployed(model, device=device)


@dataclass(frozen=True)
class Setup:
    """How and where the judge measures."""

    settings: Settings
    device: str = "cpu"
    ranks: Ranks = ALONE
    cache: StageCache | None = None


def judge(artifact: Artifact, steps: Sequence[Step], limits: Limits, setup: Setup) -> Judgement:
    """Judge the artifact's model. An end-to-end file must then also give the right answers from pictures."""
    judgement = _of_model(artifact, steps, limits, setup)
    if not judgement.passed or not artifact.model.whole:
        return judgement
    checkpoints = (step.model for step in steps if step.stage.changes and not step.stage.approximates)
    found = compare_answers(
        (artifact.original, *checkpoints)[-1],
        narrowed(artifact.model, OnnxModel),
        artifact.judged,
        limits.min_agreement,
    )
    verdicts = advised(*of_outputs(found, limits), limits, _ABOUT_STEPS)
    return replace(judgement, verdicts=(*judgement.verdicts, *verdicts))


def _of_model(artifact: Artifact, steps: Sequence[Step], limits: Limits, setup: Setup) -> Judgement:
    """Hold the artifact's model to the limits that were given, and to the floors.

    Where a stage changed the model on purpose, labels decide on that change. The floors then hold the result to the
    changed model, and the user's limits still speak of the original.
    """
    original, result = artifact.original, artifact.model
    if result.generates:
        return _of_generation(artifact, approximates=bool(steps), limits=limits, device=setup.device)
    approximates, learns = (
        any(getattr(step.stage, effect) for step in steps) for effect in ("approximates", "changes")
    )
    advice = next((step.stage.advice for step in steps[::-1] if step.stage.advice), "See modeltool compare --layers.")
    size = at_most("max_size", result.size_bytes / 1e6, limits.max_size)
    if approximates and artifact.judged is None and not can_run(original):
        floors = of_weights(checkpoint_of(original), checkpoint_of(result))
        return Judgement(advised(size, floors, limits, advice), "the weights alone, since the model cannot be run")
    is_thorough = approximates or learns or limits.always_runs
    if not is_thorough and artifact.judged is None:  # each stage has checked itself on noise
        return Judgement()

    runner = runner_of(result, setup.device)
    runners = {"original": _Remembering(runner_for(original, "cpu")), "result": _Remembering(runner)}
    expected = _expected(
        runners["original"], original, artifact, setup, DEFAULT_SAMPLES if is_thorough else _FEW_SAMPLES
    )
    outputs = expected.outputs_of(runners["result"])
    found = _compared(expected, result.label, runner, outputs, limits, approximates)
    asked, floors = of_outputs(found, limits)

    models = {"original": original, "result": result}
    changed = next((step.model for step in steps[::-1] if step.stage.changes and not step.stage.approximates), None)
    if changed is not None and changed is not steps[-1].model:
        models["changed"] = changed
    is_broken = any(output.fault for output in found.outputs)
    scores = _scores(models, runners, artifact, learns, setup) if is_thorough and not is_broken else {}
    paired = pair(scores["original"], scores["result"]) if scores else None

    if changed is not None and scores:
        floors = on_labels(pair(scores["original"], scores.get("changed", scores["result"])), limits)
        cause = next(step.stage for step in steps if step.model is changed)
        floors = [floor if floor.passed else replace(floor, advice=cause.advice) for floor in floors]
    elif changed is not None:
        floors = on_statistics(original, changed, artifact.judged, floors)
    elif not approximates or (paired and excused_by_labels(paired, learns)):
        # A floor without a value is a fault in some use of the file, which no score excuses.
        floors = [floor for floor in floors if approximates and (floor.passed or floor.value is None)]
    if approximates and "changed" in models:
        intended = outputs_of(changed, artifact, setup)
        later = _compared(intended, result.label, runner, intended.outputs_of(runner), Limits(), approximates)
        floors += [floor for floor in of_outputs(later, Limits())[1] if getattr(limits, floor.name, None) is None]
    (floors if limits.max_metric_loss is None else asked).extend(floor_on_metrics(paired, limits.max_metric_loss))
    if limits.max_drop is not None:
        asked += at_most("max_drop", paired.largest_drop if paired else None, limits.max_drop, "it needs labelled data")

    verdicts = advised([*asked, *size], floors, limits, advice)
    if approximates:
        warn_about_doubt(found, verdicts)
    evaluation = eval_report(result, runner.backend, scores["result"], paired, limits.max_drop) if scores else None
    judged_on = _described(expected, artifact)
    return Judgement(verdicts, judged_on, found, expected, outputs, runner, scores, evaluation)


def _of_generation(artifact: Artifact, approximates: bool, limits: Limits, device: str) -> Judgement:
    """A generative model is measured in onnxruntime-genai. One that no stage made has only its own score."""
    assert artifact.judged
    passages, result = passages_of(artifact.judged), generator_for(artifact.model, device)
    if approximates:
        found = compare_generation(generator_for(artifact.original, device), result, passages)
    else:
        found = score_generation(result, passages)
    asked = at_most("max_size", artifact.model.size_bytes / 1e6, limits.max_size)
    asked += at_most("max_drop", found.drop, limits.max_drop, "it needs the original model")
    for unknown in ("min_fidelity", "min_agreement", "min_part_fidelity", "max_metric_loss"):
        asked += at_most(unknown, None, getattr(limits, unknown), "a generative model takes max_kl")
    held = "" if artifact.data else ", held back from calibration"
    judged_on = f"{len(passages)} passages of {artifact.judged.label}{held}"
    return Judgement(of_generation(found, limits, *asked), judged_on, generation=found)


def outputs_of(model: Any, artifact: Artifact, setup: Setup) -> ReferenceOutputs:
    """What a model on the way to the artifact's gives on the verdict's samples."""
    return _expected(runner_for(model, "cpu"), model, artifact, setup, DEFAULT_SAMPLES)


def _expected(runner: Runner, model: Any, artifact: Artifact, setup: Setup, most: int) -> ReferenceOutputs:
    data, labelled = artifact.judged, artifact.data or (artifact.samples.calibrate if artifact.samples else None)
    result = Job(artifact.model, data and as_taken_by(data, artifact.model), None)
    return run_reference(runner, Job(model, data, None), result, setup.settings, labelled, most)


def _compared(
    expected: ReferenceOutputs, name: str, runner: Runner, outputs: list[Arrays], limits: Limits, approximates: bool
) -> Comparison:
    least = usual_limits(["quantized"], 0, expected.has_real_inputs).min_fidelity if approximates else None
    tolerance = limits.tolerance and max(limits.tolerance, expected.tolerance)
    fidelity = least if limits.min_fidelity is None else limits.min_fidelity
    parity = ParityLimits(tolerance, fidelity, limits.min_agreement, limits.min_part_fidelity)
    return expected.judge(runner, name, parity, outputs=outputs)


def _described(expected: ReferenceOutputs, artifact: Artifact) -> str:
    text, samples = expected.described.partition(";")[0], artifact.samples
    if artifact.data or not samples:
        return text
    return f"{text}, {'held back from calibration' if samples.held_back else 'the same that it was calibrated on'}"


def _scores(
    models: dict[str, Any], runners: dict[str, _Remembering], artifact: Artifact, uses_labels: bool, setup: Setup
) -> dict[str, Evaluation]:
    """Each model's score, where there are labels. Those of the calibration data count only for a deliberate change."""
    given, held = artifact.data, artifact.samples.judge if artifact.samples else None
    settings, device = setup.settings, setup.device
    data = next((data for data in (given, held if uses_labels else None) if data and _is_scored(data, settings)), None)
    if data is None:
        return {}
    first = data.at_most(DEFAULT_SAMPLES).indices  # in the verdict's own batches, whose outputs are known
    data = replace(data, indices=np.concatenate([first, np.setdiff1d(data.indices, first)]))
    scores = {}
    for role, model in models.items():
        runner: Runner = runners[role] if role in runners else runner_of(model, device)
        if role in runners:
            runners[role].keeps = False
        if role == "original" and not model.is_exported and device != "cpu":
            runner = runner_for(model, device)
        try:
            scores[role] = score(role, model, runner, data, artifact.original, setup)
        except InputError as error:
            if data.source is (given and given.source) or role != "original":
                raise
            warn(f"The labels of '{data.label}' cannot judge the result. {error}")
            return {}
    return scores


def _is_scored(data: Data, settings: Settings) -> bool:
    return has_metric(settings.score) and (settings.score.metric is not None or data.first().targets is not None)


def score(role: str, model: Any, runner: Runner, data: Data, original: Any, setup: Setup) -> Evaluation:
    data = as_taken_by(data, model)

    def compute() -> Evaluation:
        return evaluate(runner, data, setup.settings.score, setup.ranks, facts_of(model, original))

    return setup.cache.score(role, model, data, compute) if setup.cache else compute()
