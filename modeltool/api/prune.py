"""`modeltool prune`."""

from dataclasses import replace
from typing import Unpack

from modeltool.api.results import prune_report
from modeltool.core.errors import InputError
from modeltool.core.files import PathLike, beside, check_output
from modeltool.core.report import with_warnings
from modeltool.driver.drive import Command, drive, start
from modeltool.driver.publish import claim_output, companion, require_output
from modeltool.formats.base import Basis
from modeltool.formats.table import PLAIN, any_generates, format_for, request_for
from modeltool.options.keywords import PruneKeywords
from modeltool.options.settings import parse_settings
from modeltool.options.sources import DataSource, ModelSource
from modeltool.reports.html import prune_html
from modeltool.stages.pipeline import Pipeline
from modeltool.stages.prune import PruneReport
from modeltool.stages.train import timed_context
from modeltool.verify.judging.limits import limits_of


@with_warnings
def prune(
    model: ModelSource,
    calib: DataSource | None = None,
    *,
    data: DataSource | None = None,
    output: PathLike | None = None,
    device: str = "cpu",
    **options: Unpack[PruneKeywords],
) -> PruneReport:
    """Make a model `speedup` times as fast, by removing channels, attention heads and neurons. It needs no labels.

    Without `speedup`, the result is the fastest model that keeps `max_drop`. It is a float ONNX file with the source's
    inputs and outputs, which `quantize` takes next. Training that was killed resumes when it is started again.
    """
    settings = parse_settings(options, PruneKeywords)
    request = request_for(model, settings, output, calib, data)
    if not request.has_calib:
        raise InputError(
            "There is no data to prune on. Pass --calib: a thousand samples or more, which need no labels."
        )
    if any_generates(model):
        raise InputError(f"'{model}' generates text with a cache, and cannot be pruned. Use quantize --bits 4.")
    kind = format_for(request, [Basis.GRAPH]) if settings.export.end_to_end else PLAIN[Basis.GRAPH]
    path = require_output(claim_output(kind, model, output, f".pruned{kind.suffix}", [calib, data]))
    page = companion(path, ".report.html")
    context = timed_context(settings.prune.minutes, device, check_output(beside(path, ".training.state")))
    pipeline = Pipeline(settings, kind, device, pruning=context, quantizes=False)
    job = pipeline.open(model, data, calib)
    stages = pipeline.stages(job)
    command = Command(stages, settings, kind, path, limits_of(settings).on_outputs(), device)
    with drive(start(job, stages), command) as outcome:
        report = replace(prune_report(outcome), page=page)
        outcome.draft.add_text(page, prune_html(outcome.with_verdict(report)))
        report = outcome.publish(report)
    if context.state_file:
        context.state_file.unlink(missing_ok=True)
    return report
