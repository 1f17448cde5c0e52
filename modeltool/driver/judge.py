"""Measuring a new model against the user's original, for `decide`. Every command that writes a model comes here."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from modeltool.backends.base import Runner
from modeltool.backends.deployed import runner_as_deployed
from modeltool.core.errors import InputError
from modeltool.core.examples import Arrays
from modeltool.core.messages import warn
from modeltool.core.model import Model
from modeltool.core.ranks import ALONE, Ranks
from modeltool.driver.cache import StageCache
from modeltool.exporter.export import TOLERANCE
from modeltool.load.checkpoint.assemble import TorchModel, checkpoint_of
from modeltool.load.data.dataset import Data
from modeltool.load.data.passages import passages_of
from modeltool.options.settings import Settings
from modeltool.stages.answers import check_answers
from modeltool.stages.application import check_application
from modeltool.stages.artifact import Artifact, Stage, can_run
from modeltool.stages.measure import Remembering, in_verdict_order, is_scored, with_scores
from modeltool.stages.reference_outputs import DEFAULT_SAMPLES, ReferenceOutputs, run_reference
from modeltool.stages.score import EvalReport, eval_report, held_to
from modeltool.stages.source.generative import generator_for
from modeltool.stages.source.job import Job, as_taken_by, runner_for
from modeltool.verify import bn_fit
from modeltool.verify.decisions.facts import facts_of
from modeltool.verify.evaluate import Evaluation, evaluate
from modeltool.verify.generation.compare import Generation, compare_generation, score_generation
from modeltool.verify.generation.measurements import measurements_of
from modeltool.verify.judging.decide import Decision, decide
from modeltool.verify.judging.doubts import warn_about
from modeltool.verify.judging.emulation import Run, on_device
from modeltool.verify.judging.limits import Limits
from modeltool.verify.judging.measurements import Intent, Measurements
from modeltool.verify.parity import Comparison, comparison_of, measure
from modeltool.verify.verdict import Verdict
from modeltool.verify.weights import floors_on_weights

_FEW_SAMPLES = 32  # for a result that must compute the same
_LAST_REMEDY = "See modeltool compare --layers."


@dataclass(frozen=True)
class Step:
    """A stage that has run."""

    stage: Stage
    model: Model
    report: Any


@dataclass(frozen=True)
class Setup:
    """How and where the judge measures."""

    settings: Settings
    device: str = "cpu"
    ranks: Ranks = ALONE
    cache: StageCache | None = None
    always_runs: bool = False  # measure in full even a result that its stages have checked


@dataclass(frozen=True)
class Judgement:
    """The measurements and the limits, with what reports need of the way to them."""

    found: Measurements
    limits: Limits
    judged_on: str | None = None
    comparison: Comparison | None = None  # of the result with the original
    expected: ReferenceOutputs | None = None  # the original's outputs
    outputs: Sequence[Arrays] = ()  # the result's
    runner: Runner | None = None  # of the result
    scores: dict[str, Evaluation] = field(default_factory=dict)  # of the "original", the "changed" one, the "result"
    evaluation: EvalReport | None = None  # of the result, paired with the original
    generation: Generation | None = None  # for a generative model, in place of the figures above

    @functools.cached_property
    def decision(self) -> Decision:
        return decide(self.found, self.limits)

    @property
    def verdicts(self) -> tuple[Verdict, ...]:
        return self.decision.verdicts

    @property
    def passed(self) -> bool:
        return self.decision.passed

    def figures(self) -> dict[str, Any]:
        return self.found.figures.figures()

    def with_speed(self, speedup: float | None, integer_share: float | None = None) -> "Judgement":
        """Add what is only measured for the report, after the outputs. Until then, a limit on it fails."""
        return replace(self, found=replace(self.found, speedup=speedup, integer_share=integer_share))


def runner_of(model: Model, device: str) -> Runner:
    """A checkpoint runs on the device, and any other model as it will be deployed."""
    return runner_as_deployed(model, device=device) if model.is_exported else runner_for(model, device)


def judge(artifact: Artifact, steps: Sequence[Step], limits: Limits, setup: Setup) -> Judgement:
    """Measure the artifact's model, as far as it can be run, against the original."""
    stages = [step.stage for step in steps]
    intent = _intent_of(stages)
    remedy = next((stage.advice for stage in stages[::-1] if stage.advice), _LAST_REMEDY)
    if artifact.model.generates:
        judgement = _of_generation(artifact, intent, limits, setup.device)
    elif artifact.judged is None and intent is Intent.SAME and not setup.always_runs:
        judgement = Judgement(Measurements(intent=intent), limits.without_outputs())  # the stages checked themselves
    elif artifact.judged is None and not can_run(artifact.original):
        floors = floors_on_weights(checkpoint_of(artifact.original), checkpoint_of(artifact.model))
        judgement = Judgement(Measurements(checks=floors), limits, "the weights alone, since the model cannot be run")
    elif artifact.normalisations and artifact.judged and artifact.judged.is_preprocessed():
        judgement = _under_each_normalisation(artifact, steps, limits, setup, remedy)
    else:
        judgement = _of_outputs(artifact, steps, limits, setup, remedy)
    found = replace(judgement.found, size_mb=artifact.model.size_bytes / 1e6, remedy=judgement.found.remedy or remedy)
    if judgement.expected:
        expected, npu = judgement.expected, setup.settings.quantize.npu
        run = Run([inputs for _, inputs in expected.inputs], judgement.outputs, expected.reference)
        found = on_device(found, artifact.model, run, limits, npu)
    if artifact.model.is_exported and decide(found, limits.without_speed()).passed:
        changed = _changed_on_purpose(steps)
        if artifact.model.whole:
            intended = changed.model if changed else artifact.original
            faults, checks = check_answers(intended, artifact.model, artifact.judged, limits)
        else:
            faults, checks = check_application(artifact.original, artifact.model, artifact.judged), []
        found = replace(found, checks=(*found.checks, *checks), faults=tuple(faults))
    judgement = replace(judgement, found=found)
    warn_about(judgement.decision, found)
    return judgement


def _intent_of(stages: Sequence[Stage]) -> Intent:
    changing = [stage for stage in stages if stage.changes]
    if changing:
        return Intent.REFITTED if all(stage.refits_statistics for stage in changing) else Intent.TRAINED
    return Intent.NEAR if any(stage.approximates for stage in stages) else Intent.SAME


def _changed_on_purpose(steps: Sequence[Step]) -> Step | None:
    """The last float model on the way that is meant to compute something else than the original."""
    return next((step for step in steps[::-1] if step.stage.changes and not step.stage.approximates), None)


def _under_each_normalisation(
    artifact: Artifact, steps: Sequence[Step], limits: Limits, setup: Setup, remedy: str
) -> Judgement:
    """The judgement under the first normalisation that the model fails under, or else under the guessed one."""
    guessed = None
    for preprocess in artifact.normalisations:
        advice = f"That is with pixels of {preprocess.normalisation}. Pass the --mean and --std of training. {remedy}"
        judgement = _of_outputs(artifact.under(preprocess), steps, limits, setup, advice)
        if not decide(judgement.found, limits.on_outputs()).passed:
            return judgement
        guessed = guessed or judgement
    assert guessed is not None
    return guessed


def _of_outputs(artifact: Artifact, steps: Sequence[Step], limits: Limits, setup: Setup, remedy: str) -> Judgement:
    original, result = artifact.original, artifact.model
    intent = _intent_of([step.stage for step in steps])
    is_thorough = intent is not Intent.SAME or setup.always_runs or limits.needs_labels
    runner = runner_of(result, setup.device)
    runners = {"original": Remembering(runner_for(original, "cpu")), "result": Remembering(runner)}
    most = DEFAULT_SAMPLES if is_thorough else _FEW_SAMPLES
    expected = _expected(runners["original"], original, artifact, setup, most)
    outputs = expected.outputs_of(runners["result"])
    tolerance = max(TOLERANCE, expected.tolerance) if intent is Intent.SAME else None
    found = replace(expected.measure(runner, tolerance, outputs=outputs), intent=intent, remedy=remedy)
    if result.manifest.prunings > original.manifest.prunings:
        found = found.of_a_pruned_model()

    models, changed = {"original": original, "result": result}, _changed_on_purpose(steps)
    if changed is not None and changed is not steps[-1]:
        models["changed"] = changed.model
    scores = {}
    if is_thorough and not found.is_broken:
        scores = _scores(models, runners, artifact, intent.is_change, setup)
    if scores:
        found = with_scores(found, scores["original"], scores["result"])
    if changed is not None and not found.is_broken:
        found = _in_steps(found, artifact, steps, changed, expected, runner, scores, setup)

    comparison = comparison_of(expected.title, result.label, runner.backend, found, limits.on_outputs())
    evaluation = None
    if scores:
        evaluation = eval_report(result, runner.backend, scores["result"], [score.paired for score in found.scores])
        evaluation = held_to(evaluation, found.scores, limits)
    judged_on = _described(expected, artifact)
    return Judgement(found, limits, judged_on, comparison, expected, outputs, runner, scores, evaluation)


def _in_steps(
    found: Measurements,
    artifact: Artifact,
    steps: Sequence[Step],
    changed: Step,
    expected: ReferenceOutputs,
    runner: Runner,
    scores: dict[str, Evaluation],
    setup: Setup,
) -> Measurements:
    """Measure a change that was made on purpose apart from any rounding after it. Labels excuse only the change."""
    at = steps.index(changed) + 1
    intent, later = (_intent_of([step.stage for step in part]) for part in (steps[:at], steps[at:]))
    # Without labels, nothing but the fit of the BN statistics can speak for a change.
    has_no_other_judge = intent is Intent.REFITTED or not scores
    fits = has_no_other_judge and _fits_data_better(artifact.original, changed.model, artifact.judged)
    remedy = changed.stage.advice or found.remedy
    if later is Intent.SAME:
        return replace(found, fits_data_better=fits, remedy=remedy)
    intended = outputs_of(changed.model, artifact, setup)
    change = measure(expected.reference, [seen.outputs for seen in intended.reference.batches])
    change = replace(change, intent=intent, fits_data_better=fits, remedy=remedy)
    rounding = replace(measure(intended.reference, intended.outputs_of(runner)), intent=later, remedy=found.remedy)
    if scores:
        change = with_scores(change, scores["original"], scores["changed"])
        rounding = with_scores(rounding, scores["changed"], scores["result"])
    return replace(found, steps=(change, rounding))


def _fits_data_better(original: Model, changed: Model, data: Data | None) -> bool:
    if data is None or not isinstance(original, TorchModel) or not isinstance(changed, TorchModel):
        return False
    inputs = data.first(bn_fit.SAMPLES).inputs
    old, new = (bn_fit.mismatches(model, inputs) for model in (original, changed))
    return not old or bool(np.mean(new or np.inf) < np.mean(old))


def _of_generation(artifact: Artifact, intent: Intent, limits: Limits, device: str) -> Judgement:
    """A generative model is measured on passages. One that no stage has changed has only its own score."""
    assert artifact.judged
    passages, result = passages_of(artifact.judged), generator_for(artifact.model, device)
    if intent is Intent.SAME:
        found = score_generation(result, passages)
    else:
        found = compare_generation(generator_for(artifact.original, device), result, passages)
    judged_on = f"{len(passages)} passages of {artifact.judged.label}"
    if not artifact.data:
        judged_on += ", held back from calibration"
    return Judgement(measurements_of(found), limits, judged_on, generation=found)


def outputs_of(model: Model, artifact: Artifact, setup: Setup) -> ReferenceOutputs:
    """What a model on the way to the artifact's gives on the verdict's samples."""
    return _expected(runner_for(model, "cpu"), model, artifact, setup, DEFAULT_SAMPLES)


def _expected(runner: Runner, model: Model, artifact: Artifact, setup: Setup, most: int) -> ReferenceOutputs:
    data, labelled = artifact.judged, artifact.data or (artifact.samples.calibrate if artifact.samples else None)
    result = Job(artifact.model, data and as_taken_by(data, artifact.model), None)
    return run_reference(runner, Job(model, data, None), result, setup.settings, labelled, most)


def _described(expected: ReferenceOutputs, artifact: Artifact) -> str:
    text, samples = expected.samples_text, artifact.samples
    if artifact.data or not samples:
        return text
    return f"{text}, {'held back from calibration' if samples.held_back else 'the same that it was calibrated on'}"


def _scores(
    models: dict[str, Model], runners: dict[str, Remembering], artifact: Artifact, is_changed: bool, setup: Setup
) -> dict[str, Evaluation]:
    """Each model's score, where there are labels. Those of the calibration data count only for a deliberate change."""
    given, held = artifact.data, artifact.samples.judge if artifact.samples and is_changed else None
    data = next((data for data in (given, held) if data and is_scored(data, setup.settings.score)), None)
    if data is None:
        return {}
    scores, ordered = {}, in_verdict_order(data)
    for remembering in runners.values():
        remembering.keeps = False
    for role, model in models.items():
        is_known = role in runners and (role == "result" or model.is_exported or setup.device == "cpu")
        runner = runners[role] if is_known else runner_of(model, setup.device)
        try:
            scores[role] = score(role, model, runner, ordered, artifact.original, setup)
        except InputError as error:
            if data is given or role != "original":
                raise
            warn(f"The labels of '{data.label}' cannot judge the result. {error}")
            return {}
    return scores


def score(role: str, model: Model, runner: Runner, data: Data, original: Model, setup: Setup) -> Evaluation:
    data = as_taken_by(data, model)

    def compute() -> Evaluation:
        return evaluate(runner, data, setup.settings.score, setup.ranks, facts_of(model, original))

    return setup.cache.score(role, model, data, compute) if setup.cache else compute()
