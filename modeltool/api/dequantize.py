"""`modeltool dequantize`."""

from dataclasses import replace
from pathlib import Path
from typing import Unpack

from modeltool.core.errors import InputError
from modeltool.core.files import PathLike
from modeltool.core.report import with_warnings
from modeltool.driver.drive import Command, drive
from modeltool.driver.publish import output_path, require_output
from modeltool.load.checkpoint.assemble import Weights
from modeltool.load.checkpoint.open import open_checkpoint
from modeltool.load.paths import is_file, is_onnx
from modeltool.options.keywords import DequantizeKeywords
from modeltool.options.settings import parse_settings
from modeltool.options.sources import DataSource
from modeltool.stages.artifact import Artifact
from modeltool.stages.dequantize import DequantizeReport
from modeltool.stages.dequantize import dequantize as dequantize_stage
from modeltool.stages.source.job import open_job
from modeltool.verify.judging.limits import limits_of


@with_warnings
def dequantize(
    model: PathLike,
    *,
    output: PathLike | None = None,
    data: DataSource | None = None,
    **options: Unpack[DequantizeKeywords],
) -> DequantizeReport:
    """Turn an integer checkpoint into a plain state dict, or a QDQ ONNX file into a float one.

    With `data`, an ONNX file is judged on it. A checkpoint's values stay exactly as they are.
    """
    settings = parse_settings(options, DequantizeKeywords)
    if not is_file(model):
        raise InputError("dequantize takes the file that quantize wrote. A loaded module is in float already.")
    suffix = ".onnx" if is_onnx(model) else Path(model).suffix or ".pth"
    path = require_output(output_path(model, output, f".dequantized{suffix}"))
    job = open_job(model, settings, data) if is_onnx(model) else None
    source = job.model if job else Weights(open_checkpoint(model, settings.model))
    artifact = Artifact(source, source, data=job.data if job else None)
    with drive(
        artifact, Command([dequantize_stage(artifact)], settings, path, limits_of(settings).on_outputs())
    ) as outcome:
        return outcome.publish(replace(outcome.report("dequantize"), size_bytes=outcome.size_bytes()))
