"""The one driver: it runs a list of stages, judges the result against the original, and publishes it."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar, cast

from modeltool.core.errors import VerificationError
from modeltool.core.messages import warn
from modeltool.core.model import Model
from modeltool.core.ranks import ALONE, Ranks
from modeltool.driver.cache import StageCache
from modeltool.driver.judge import Judgement, Setup, Step, judge
from modeltool.driver.publish import Draft, drafting
from modeltool.formats.base import Format
from modeltool.formats.table import (
    PLAIN,
)
from modeltool.load.data.roles import Samples, split_by_role
from modeltool.options.settings import Settings
from modeltool.stages.artifact import Artifact, Judged, Stage, require_plain
from modeltool.stages.package import described
from modeltool.stages.source.job import Job
from modeltool.verify.judging.limits import Limits
from modeltool.verify.timing import SpeedUp

Result = TypeVar("Result", bound=Judged)


@dataclass(frozen=True)
class Command:
    stages: Sequence[Stage]
    settings: Settings
    format: Format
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
    format: Format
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
        return self.format.size(self.draft.models[self.output][1])

    def with_verdict(self, report: Result) -> Result:
        """The report with the verdict, and with the name that the model will have."""
        judgement = self.judgement
        judged_on = judgement.judged_on or report.judged_on
        report = replace(report, output=self.name(), judged_on=judged_on, doubt=judgement.decision.doubt)
        return replace(report, passed=judgement.passed, budgets=judgement.verdicts)

    def publish(self, report: Result) -> Result:
        """Give a single command's model its name, and put the verdict into the report."""
        report = self.with_verdict(report)
        judgement, name = self.judgement, report.output
        self.draft.publish(judgement.passed)
        if not judgement.passed:
            place = f", and left as {name}" if name else ""
            warn(f"The model is rejected{place}. It fails {judgement.decision.failure()}")
        return report


def start(job: Job, stages: Sequence[Stage]) -> Artifact:
    """The artifact that the first stage gets. This is the only place where samples get their roles."""
    if job.calib is None:
        return Artifact(job.model, job.model, None, job.data)
    if not any(stage.holds_back for stage in stages):
        return Artifact(job.model, job.model, Samples(job.calib, job.calib, job.calib), job.data)
    share = max((stage.chooses_on for stage in stages if stage.chooses_on), default=None)
    can_spare = all(stage.can_spare for stage in stages if stage.holds_back)
    samples = split_by_role(job.calib, share, max(stage.most_held for stage in stages), can_spare)
    return Artifact(job.model, job.model, samples, job.data)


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
        if any(stage.gives_floating for stage in group):
            artifact = replace(artifact, floating=artifact.model)
        steps |= {stage.name: Step(stage, artifact.model, report) for stage, report in zip(group, reports, strict=True)}
    return artifact, steps


def drafted(model: Model, kind: Format, name: Path, artifact: Artifact, draft: Draft, settings: Settings) -> Model:
    """Write a model and its description into the draft. An exported one is judged as it is read back from there."""
    file = draft.add_model(name, described(model, artifact, settings.score) if kind.is_described else model)
    return kind.read(file, name.name) if model.is_exported else model


@contextlib.contextmanager
def drive(artifact: Artifact, command: Command) -> Iterator[Outcome]:
    """Make and judge a model. Nothing is visible until the caller publishes the outcome, and an error leaves nothing.

    A stage that proves its own result wrong raises a VerificationError, which is a rejection like any other.
    """
    kind, output = command.format, command.output
    require_plain(artifact.original)
    with drafting(output, command.ranks.writes) as draft:
        if command.cache:
            command.cache.work = draft.scratch
        try:
            artifact, steps = _made(replace(artifact, scratch=draft.scratch), command)
            if output is not None:
                written = drafted(artifact.model, kind, output, artifact, draft, command.settings)
                artifact = replace(artifact, model=written)
            setup = Setup(command.settings, command.device, command.ranks, command.cache, command.always_runs)
            judgement = judge(artifact, list(steps.values()), command.limits, setup)
            yield Outcome(artifact, steps, judgement, draft, kind, output)
        except VerificationError as error:
            if output is not None:
                fits_the_name = kind.suffix == PLAIN[kind.basis].suffix  # no stage's result is in a converted format
                draft.reject(output, cast(Model, error.model) if fits_the_name else None)
            raise
