"""The one driver: it runs a list of stages, judges the result against the original, and publishes it."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from modeltool.core.errors import InputError, VerificationError
from modeltool.core.messages import warn
from modeltool.core.ranks import ALONE, Ranks
from modeltool.driver.cache import StageCache
from modeltool.driver.judge import Judgement, Setup, Step, judge
from modeltool.driver.publish import Draft, drafting
from modeltool.load.data.roles import Samples, split_by_role
from modeltool.load.generative import read_genai
from modeltool.load.onnxfile.inner import inner_model
from modeltool.load.onnxfile.read import read_onnx
from modeltool.load.tflite import read_tflite
from modeltool.options.settings import Settings
from modeltool.processing.shipping import require_pictures
from modeltool.stages.artifact import Artifact, Judged, Stage
from modeltool.stages.end_to_end import described
from modeltool.stages.hub import read_hub_folder
from modeltool.stages.source.job import Job
from modeltool.stages.source.saving import size_of
from modeltool.verify.judging.limits import Limits
from modeltool.verify.timing import SpeedUp

Result = TypeVar("Result", bound=Judged)

# A model of these formats is judged as it is read back from its file.
READERS: dict[str, Callable[[Path], Any]] = {
    "onnx": read_onnx,
    "tflite": read_tflite,
    "hub": read_hub_folder,
    "genai": read_genai,
}


@dataclass(frozen=True)
class Command:
    stages: Sequence[Stage]
    settings: Settings
    output: Path | None  # the deployable name; None for a live module, whose result is only returned
    limits: Limits = field(default_factory=Limits)
    device: str = "cpu"
    ranks: Ranks = ALONE
    cache: StageCache | None = None
    always_runs: bool = False  # measure in full even a result that its stages have checked


@dataclass(frozen=True)
class Outcome:
    """A judged model that waits in a draft for its name."""

    artifact: Artifact
    steps: dict[str, Step]
    judgement: Judgement
    draft: Draft
    output: Path | None

    def report(self, stage: str) -> Any:
        return self.steps[stage].report if stage in self.steps else None

    def with_speed(self, speed: SpeedUp | None, integer_share: float | None = None) -> "Outcome":
        """The outcome with the verdict on any limits of speed, which a report measures after the outputs."""
        return replace(self, judgement=self.judgement.with_speed(speed.ratio if speed else None, integer_share))

    def name(self) -> Path | None:
        """What the model will be called, given its verdict."""
        return self.output and self.draft.name_of(self.output, self.judgement.passed)

    def size_bytes(self) -> int:
        assert self.output is not None
        return size_of(self.draft.models[self.output][1])

    def publish(self, report: Result) -> Result:
        """Give a single command's model its name, and put the verdict into the report."""
        judgement, name = self.judgement, self.name()
        self.draft.publish(judgement.passed)
        if not judgement.passed:
            place = f", and left as {name}" if name else ""
            warn(f"The model is rejected{place}. It fails {judgement.decision.failure()}")
        judged_on = judgement.judged_on or report.judged_on
        report = replace(report, output=name, judged_on=judged_on, doubt=judgement.decision.doubt)
        return replace(report, passed=judgement.passed, budgets=judgement.verdicts)


def start(job: Job, stages: Sequence[Stage]) -> Artifact:
    """The artifact that the first stage gets. This is the only place where samples get their roles."""
    if job.calib is None:
        return Artifact(job.model, job.model, None, job.data)
    if not any(stage.holds_back for stage in stages):
        return Artifact(job.model, job.model, Samples(job.calib, job.calib, job.calib), job.data)
    share = max((stage.chooses_on for stage in stages if stage.chooses_on), default=None)
    return Artifact(job.model, job.model, split_by_role(job.calib, share), job.data)


def run_stages(artifact: Artifact, stages: Sequence[Stage]) -> tuple[Artifact, list[Any]]:
    reports = []
    for stage in stages:
        result, report = stage.run(artifact)
        artifact = replace(result, original=artifact.original, samples=artifact.samples, data=artifact.data)
        reports.append(report)
    return artifact, reports


def _made(artifact: Artifact, command: Command) -> tuple[Artifact, dict[str, Step]]:
    """Run the stages, through the cache if there is one. Those that share an entry give one model."""
    steps: dict[str, Step] = {}
    for name, members in itertools.groupby(command.stages, lambda stage: stage.cached_with or stage.name):
        group = list(members)
        artifact, reports = (
            command.cache.stages(name, artifact, group, run_stages) if command.cache else run_stages(artifact, group)
        )
        steps |= {stage.name: Step(stage, artifact.model, report) for stage, report in zip(group, reports, strict=True)}
    return artifact, steps


def drafted(model: Any, name: Path, artifact: Artifact, draft: Draft, settings: Settings) -> Any:
    """Write a model and its description into the draft, and read it back. Of an end-to-end file, give the inner one."""
    file = draft.add_model(name, described(model, artifact, settings.score))
    if (read := READERS.get(model.model_format)) is None:
        return model
    written = replace(read(file), label=name.name)
    if model.model_format == "genai" or written.manifest.inner is None:
        return written
    inner_model(written).save(inner := draft.scratch / f"inner-{name.name}")
    return replace(read_onnx(inner), label=name.name, whole=written)


@contextlib.contextmanager
def drive(artifact: Artifact, command: Command) -> Iterator[Outcome]:
    """Make and judge a model. Nothing is visible until the caller publishes the outcome, and an error leaves nothing.

    A stage that proves its own result wrong raises a VerificationError, which is a rejection like any other.
    """
    output = command.output
    if artifact.original.whole:
        raise InputError(
            f"'{artifact.original.label}' is an end-to-end file. Start from the model that it was made from."
        )
    if command.settings.export.end_to_end and artifact.original.inputs.tensors:
        require_pictures(artifact.original)
    with drafting(output, command.ranks.writes) as draft:
        if command.cache:
            command.cache.work = draft.scratch
        try:
            artifact, steps = _made(artifact, command)
            if output is not None:
                artifact = replace(artifact, model=drafted(artifact.model, output, artifact, draft, command.settings))
            setup = Setup(command.settings, command.device, command.ranks, command.cache, command.always_runs)
            yield Outcome(artifact, steps, judge(artifact, list(steps.values()), command.limits, setup), draft, output)
        except VerificationError as error:
            if output is not None:
                draft.reject(output, error.model)
            raise
