"""`modeltool export`."""

from dataclasses import replace
from typing import Literal, Unpack

from modeltool.backends.table import require
from modeltool.core.errors import InputError
from modeltool.core.files import PathLike
from modeltool.core.model import as_shipped, narrowed
from modeltool.core.report import with_warnings
from modeltool.driver.drive import Command, drive, start
from modeltool.driver.publish import output_path, require_output
from modeltool.load.onnxfile.describe import summarise
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.paths import format_of, is_onnx, is_program
from modeltool.load.tflite import LiteRtModel
from modeltool.options.groups import QuantizeOptions
from modeltool.options.keywords import ExportKeywords
from modeltool.options.settings import Settings, parse_settings
from modeltool.options.sources import DataSource, ModelSource
from modeltool.stages.end_to_end import end_to_end
from modeltool.stages.export import ExportReport, require_float
from modeltool.stages.export import export as export_stage
from modeltool.stages.litert import write_litert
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
    settings = parse_settings(options, ExportKeywords)
    if target not in (None, "litert"):
        raise InputError(f"export has no target '{target}'. Leave it out for ONNX, or pass litert.")
    if target or format_of(output) == "tflite":
        return _to_litert(model, output, data, replace(settings, quantize=QuantizeOptions(target="litert")))
    if is_onnx(model) and not is_program(model) and not settings.export.end_to_end:
        raise InputError(f"'{model}' is an ONNX file already. To check it, run: modeltool compare")
    path = require_output(
        output_path(model, output, ".end-to-end.onnx" if is_onnx(model) and not is_program(model) else ".onnx", [data])
    )
    stages = [export_stage(settings.export), *end_to_end(settings)]
    job = open_job(model, settings, data, converts=False)
    with drive(start(job, stages), Command(stages, settings, path, limits_of(settings).on_outputs())) as outcome:
        written = narrowed(as_shipped(outcome.artifact.model), OnnxModel)
        ends = summarise(written.ir_model)
        report = outcome.report("export") or ExportReport(
            exporter="the ONNX file", opset=ends.opset, inputs=(), outputs=(), preprocessing=None, max_relative_error=0
        )
        return outcome.publish(replace(report, inputs=ends.inputs, outputs=ends.outputs).saved_as(written))


def _to_litert(
    model: ModelSource, output: PathLike | None, data: DataSource | None, settings: Settings
) -> ExportReport:
    end_to_end(settings)  # which refuses
    require("litert:cpu")
    path = require_output(output_path(model, output, ".tflite", [data]))
    job, stages = open_job(model, settings, data, converts=False), [export_stage(settings.export), write_litert()]
    require_float(job.model)
    command = Command(stages, settings, path, limits_of(settings).on_outputs(), always_runs=True)
    with drive(start(job, stages), command) as outcome:
        written, exported, found = (
            narrowed(outcome.artifact.model, LiteRtModel),
            outcome.report("export"),
            outcome.judgement.comparison,
        )
        assert found is not None
        inputs, outputs = (tuple(port.stored for port in side) for side in written.ports)
        report = ExportReport(
            exporter=exported.exporter if exported else "the ONNX file",
            opset=None,
            inputs=inputs,
            outputs=outputs,
            preprocessing=str(written.inputs.preprocess) if written.inputs.preprocess else None,
            max_relative_error=worst_error(found.outputs),
        )
        return outcome.publish(report.saved_as(written))
