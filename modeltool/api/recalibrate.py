"""`modeltool recalibrate-bn`."""

from dataclasses import replace
from typing import Unpack

from modeltool.core.errors import InputError
from modeltool.core.files import PathLike
from modeltool.core.ranks import join
from modeltool.core.report import with_warnings
from modeltool.driver.drive import Command, drive, start
from modeltool.driver.publish import claim_output
from modeltool.formats.base import Basis
from modeltool.formats.table import (
    PLAIN,
    basis_of,
)
from modeltool.options.keywords import RecalibrateKeywords
from modeltool.options.settings import parse_settings
from modeltool.options.sources import DataSource, ModelSource
from modeltool.stages.artifact import module_of
from modeltool.stages.recalibrate import NO_DATA, RecalibrateReport, recalibrate
from modeltool.stages.score import eval_report
from modeltool.stages.source.job import open_job
from modeltool.verify.judging.limits import limits_of


@with_warnings
def recalibrate_bn(
    model: ModelSource,
    calib: DataSource | None = None,
    *,
    data: DataSource | None = None,
    output: PathLike | None = None,
    device: str = "cpu",
    **options: Unpack[RecalibrateKeywords],
) -> RecalibrateReport:
    """Re-estimate the BN statistics on `calib`. A result that is worse on labelled `data` is rejected.

    A live module stays as it is, and the new one is the report's `model`. Under torchrun the ranks share the
    batches, and the first one writes.
    """
    settings = parse_settings(options, RecalibrateKeywords)
    if calib is None and not (settings.data.holdout or settings.data.calib_split):
        raise InputError(NO_DATA)
    if basis_of(model) is not Basis.MODULE:
        raise InputError(f"'{model}' is a graph, whose layers cannot be edited. Recalibrate its checkpoint.")
    kind = PLAIN[Basis.MODULE]
    path = claim_output(kind, model, output, f".recalibrated{kind.suffix}", [calib, data])
    ranks, device = join(device)
    job, stages = open_job(model, settings, data, calib, recalibrates=True), [recalibrate(settings, device, ranks)]
    with drive(
        start(job, stages), Command(stages, settings, kind, path, limits_of(settings).on_outputs(), device, ranks)
    ) as outcome:
        judgement, before = outcome.judgement, outcome.judgement.scores.get("original")
        report = replace(
            outcome.report("recalibrate"),
            agreement=judgement.figures()["agreement"],
            before=before and eval_report(job.model, f"torch:{device}", before),
            after=judgement.evaluation,
            model=module_of(outcome.artifact.model),
        )
        return outcome.publish(report)
