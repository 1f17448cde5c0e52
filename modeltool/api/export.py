"""`modeltool export`."""

from dataclasses import replace
from typing import Literal, Unpack

from modeltool.core.errors import InputError
from modeltool.core.files import PathLike
from modeltool.core.model import as_shipped
from modeltool.core.report import with_warnings
from modeltool.driver.drive import Command, drive, start
from modeltool.driver.publish import claim_output, require_output
from modeltool.formats.base import Basis
from modeltool.formats.table import (
    FORMATS,
    format_at,
    format_for,
    request_for,
    with_target_of,
)
from modeltool.options.declare import pick
from modeltool.options.groups import QuantizeOptions
from modeltool.options.keywords import ExportKeywords
from modeltool.options.settings import parse_settings
from modeltool.options.sources import DataSource, ModelSource
from modeltool.stages.export import ExportReport, export_report, require_float
from modeltool.stages.pipeline import Pipeline
from modeltool.stages.source.job import open_job
from modeltool.verify.difference import worst_error
from modeltool.verify.judging.limits import limits_of


@with_warnings
def export(
    model: ModelSource,
    *,
    output: PathLike | None = None,
    data: DataSource | None = None,
    target: Literal["litert"] | None = None,
    **options: Unpack[ExportKeywords],
) -> ExportReport:
    """Export to ONNX, and give the file its name only if it matches torch on new inputs and other batch sizes.

    `data` gives the input shape and real inputs for that check, and tells look-alike architectures apart. With
    `target`, or an output that ends in .tflite, the result is a float LiteRT file, and the source may be ONNX too.
    """
    if target is not None and target not in (known := [kind.target for kind in FORMATS if kind.target]):
        raise InputError(f"export has no target '{target}'. Leave it out, or pass {' or '.join(known)}.")
    deployment = pick(QuantizeOptions, with_target_of(output, {"target": target}))
    settings = replace(parse_settings(options, ExportKeywords), quantize=deployment)
    kind, source = format_for(request_for(model, settings, output, data=data), [Basis.GRAPH]), format_at(model)
    if source.basis is Basis.GRAPH and not kind.finish:
        raise InputError(f"'{model}' is {source.title} already. To check it, run: modeltool compare")
    ending = f".{kind.name}{kind.suffix}" if source.suffix == kind.suffix else kind.suffix
    path = require_output(claim_output(kind, model, output, ending, [data]))
    job = open_job(model, settings, data, into=kind, converts=False, scores=False)
    is_converted = kind.convert is not None  # no stage has checked that step, so the verdict runs it in full
    if is_converted:
        require_float(job.model)
    stages = Pipeline(settings, kind, folding=None, quantizes=False).stages(job)
    command = Command(stages, settings, kind, path, limits_of(settings).on_outputs(), always_runs=is_converted)
    with drive(start(job, stages), command) as outcome:
        found = outcome.judgement.comparison
        error = worst_error(found.outputs) if found and is_converted else None
        return outcome.publish(export_report(as_shipped(outcome.artifact.model), outcome.report("export"), error))
