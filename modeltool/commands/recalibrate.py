"""`modeltool recalibrate-bn`."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from modeltool.batchnorm.observe import tracking_layers
from modeltool.batchnorm.recalibrate import Drift, recalibrate
from modeltool.checkpoint.assemble import TorchModel
from modeltool.checkpoint.open import labelled_module
from modeltool.checkpoint.roles import describe_tensors
from modeltool.commands.absorb import neutral_layers
from modeltool.commands.evaluate import EvalReport, eval_report
from modeltool.commands.opening import Job, open_job
from modeltool.commands.paths import is_onnx, output_path
from modeltool.commands.saving import after_step, save_model
from modeltool.commands.settings import Settings, parse_settings
from modeltool.core.errors import InputError
from modeltool.core.files import PathLike
from modeltool.core.filters import matches
from modeltool.core.messages import warn
from modeltool.core.ranks import ALONE, Ranks, join
from modeltool.core.report import NOT_IN_JSON, Report, with_warnings
from modeltool.measure.evaluate import evaluate
from modeltool.measure.paired import pair
from modeltool.runners.torch_runner import TorchRunner

_NO_DATA = "There is no data to recalibrate on. Pass --calib; it needs no labels."


@dataclass(frozen=True, kw_only=True)
class RecalibrateReport(Report):
    output: Path | None = None
    method: str
    samples: int
    passes: int
    preprocessing: str
    layers: tuple[Drift, ...]
    before: EvalReport | None = None
    after: EvalReport | None = None
    model: nn.Module | None = field(default=None, metadata=NOT_IN_JSON, repr=False)


@with_warnings
def recalibrate_bn(
    model: Any,
    calib: Any = None,
    *,
    data: Any = None,
    output: PathLike | None = None,
    device: str = "cpu",
    **options: Any,
) -> RecalibrateReport:
    """Re-estimate the BN statistics on `calib`. With `data`, also score the model before and after.

    A live module stays as it is, and the new one is the report's `model`. Under torchrun the ranks share the
    batches, and the first one writes.
    """
    settings = parse_settings(options, "data", "filter", "recalibrate", "score")
    if calib is None and not (settings.data.holdout or settings.data.calib_split):
        raise InputError(_NO_DATA)
    if is_onnx(model):
        raise InputError(f"'{model}' is an ONNX file. Recalibrate the checkpoint that it was exported from.")
    path = output_path(model, output, ".recalibrated.pth", [calib, data])
    ranks, device = join(device)
    result, report = recalibrate_job(open_job(model, settings, data, calib), settings, device, ranks)
    save_model(result, path if ranks.writes else None)
    return replace(report, output=path, model=labelled_module(result))


def recalibrate_job(
    job: Job, settings: Settings, device: str, ranks: Ranks = ALONE
) -> tuple[TorchModel, RecalibrateReport]:
    model, options = job.model, settings.recalibrate
    if not isinstance(model, TorchModel):
        raise InputError(f"'{model.label}' is an ONNX file, and only a checkpoint can be recalibrated.")
    if job.calib is None:
        raise InputError(_NO_DATA)
    if options.exact and options.momentum:
        raise InputError("--exact and --momentum are two methods. Choose one.")
    done = recalibrate(model, _layers(model, settings), job.calib, options, device, ranks)
    method = "exact" if options.exact else "momentum" if options.momentum else "pooled"
    checkpoint = after_step(
        done.model.checkpoint, model.checkpoint, "recalibrate-bn", method=method, samples=done.samples
    )
    result = replace(done.model, checkpoint=checkpoint)
    report = RecalibrateReport(
        method=method,
        samples=done.samples,
        passes=done.passes,
        preprocessing=job.calib.preprocessing(),
        layers=done.drift,
    )
    if job.data is None:
        return result, report
    before, after = (evaluate(TorchRunner(one, device), job.data, settings.score, ranks) for one in (model, result))
    paired, backend = pair(before, after), f"torch:{device}"
    if paired.drop > 0:
        warn(
            f"Recalibration made {paired.metric} worse: {before.value:.2f} before, {after.value:.2f} after. "
            "Healthy statistics are best left alone; otherwise try more data, --augment or --blend."
        )
    return result, replace(
        report, before=eval_report(model, backend, before), after=eval_report(result, backend, after, paired)
    )


def _layers(model: TorchModel, settings: Settings) -> list[str]:
    checkpoint = model.checkpoint
    neutral = neutral_layers(checkpoint.manifest, also_affine=False)
    names = [name for name in tracking_layers(model.module) if name not in neutral]
    if (neutral or checkpoint.manifest.edits) and not (settings.filter and names):
        rest = " To recalibrate only the layers that are left, choose them with --name." if names else ""
        raise InputError(f"'{checkpoint.label}' is folded. Recalibrate the original first, and fold after.{rest}")
    if not names:
        raise InputError(f"'{checkpoint.label}' has no BN layers with running statistics to recalibrate.")
    if settings.filter:
        chosen = {one.layer for one in describe_tensors(checkpoint, model.module) if matches(settings.filter, one)}
        if not (names := [name for name in names if name in chosen]):
            raise InputError("No BN layer passes the filters. See their names with: modeltool params --bn-view")
    return names
