"""`modeltool dequantize`."""

from dataclasses import replace
from pathlib import Path
from typing import Unpack

from modeltool.core.errors import InputError
from modeltool.core.files import PathLike
from modeltool.core.report import with_warnings
from modeltool.driver.drive import Command, drive
from modeltool.driver.publish import claim_output, require_output
from modeltool.formats.base import Basis
from modeltool.formats.table import (
    PLAIN,
    basis_of,
    require_changeable,
)
from modeltool.load.checkpoint.assemble import Weights
from modeltool.load.checkpoint.open import open_checkpoint
from modeltool.load.paths import is_file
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
    require_changeable(model)
    kind = PLAIN[basis_of(model)]
    is_graph = kind.basis is Basis.GRAPH
    suffix = kind.suffix if is_graph else Path(model).suffix or kind.suffix
    path = require_output(claim_output(kind, model, output, f".dequantized{suffix}"))
    job = open_job(model, settings, data, scores=False) if is_graph else None
    source = job.model if job else Weights(open_checkpoint(model, settings.model))
    artifact = Artifact(source, source, data=job.data if job else None)
    limits = replace(limits_of(settings).on_outputs(), never_scores=True)
    command = Command([dequantize_stage(artifact)], settings, kind, path, limits)
    with drive(artifact, command) as outcome:
        return outcome.publish(replace(outcome.report("dequantize"), size_bytes=outcome.size_bytes()))
