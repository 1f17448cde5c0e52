"""`modeltool recalibrate-bn`."""

from dataclasses import replace
from typing import Unpack

from modeltool.core.errors import InputError
from modeltool.core.files import PathLike
from modeltool.core.ranks import join
from modeltool.core.report import with_warnings
from modeltool.load.checkpoint.open import labelled_module
from modeltool.load.paths import is_onnx, output_path
from modeltool.options.keywords import RecalibrateKeywords
from modeltool.options.settings import parse_settings
from modeltool.options.sources import DataSource, ModelSource
from modeltool.stages.recalibrate import NO_DATA, RecalibrateReport, recalibrate_job
from modeltool.stages.source.job import open_job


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
    """Re-estimate the BN statistics on `calib`. With `data`, also score the model before and after.

    A live module stays as it is, and the new one is the report's `model`. Under torchrun the ranks share the
    batches, and the first one writes.
    """
    settings = parse_settings(options, RecalibrateKeywords)
    if calib is None and not (settings.data.holdout or settings.data.calib_split):
        raise InputError(NO_DATA)
    if is_onnx(model):
        raise InputError(f"'{model}' is a graph, whose layers cannot be edited. Recalibrate its checkpoint.")
    path = output_path(model, output, ".recalibrated.pth", [calib, data])
    ranks, device = join(device)
    result, report = recalibrate_job(open_job(model, settings, data, calib), settings, device, ranks)
    if path and ranks.writes:
        result.save(path)
    return replace(report, output=path, model=labelled_module(result))
