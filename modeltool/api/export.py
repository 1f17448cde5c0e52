"""`modeltool export`."""

from typing import Unpack

from modeltool.core.errors import InputError
from modeltool.core.files import PathLike
from modeltool.core.report import with_warnings
from modeltool.driver.drive import Command, drive, start
from modeltool.driver.floors import Limits
from modeltool.driver.publish import output_path, require_output
from modeltool.exporter.export import TOLERANCE
from modeltool.load.paths import is_onnx, is_program
from modeltool.options.keywords import ExportKeywords
from modeltool.options.settings import parse_settings
from modeltool.options.sources import DataSource, ModelSource
from modeltool.stages.export import ExportReport
from modeltool.stages.export import export as export_stage
from modeltool.stages.source.job import open_job


@with_warnings
def export(
    model: ModelSource,
    *,
    output: PathLike | None = None,
    data: DataSource | None = None,
    **options: Unpack[ExportKeywords],
) -> ExportReport:
    """Export to ONNX, and give the file its name only if it matches torch on new inputs and other batch sizes.

    `data` gives the input shape and real inputs for that check, and tells look-alike architectures apart.
    """
    settings = parse_settings(options, ExportKeywords)
    if is_onnx(model) and not is_program(model):
        raise InputError(f"'{model}' is an ONNX file already. To check it, run: modeltool compare")
    path = require_output(output_path(model, output, ".onnx", [data]))
    job, stages = open_job(model, settings, data, converts=False), [export_stage(settings.export)]
    with drive(start(job, settings, stages), Command(stages, settings, path, Limits(tolerance=TOLERANCE))) as outcome:
        return outcome.publish(outcome.report("export").saved_as(outcome.artifact.model.path))
