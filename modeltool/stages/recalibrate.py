"""Re-estimating a model's BN statistics, and scoring what that changed."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import nn

from modeltool.backends.torch.runner import TorchRunner
from modeltool.batchnorm.observe import tracking_layers
from modeltool.batchnorm.recalibrate import Drift, recalibrate
from modeltool.core.errors import InputError
from modeltool.core.messages import warn
from modeltool.core.ranks import ALONE, Ranks
from modeltool.core.report import NOT_IN_JSON, Report
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.options.filters import matches
from modeltool.options.settings import Settings
from modeltool.stages.fold import neutral_layers
from modeltool.stages.score import EvalReport, eval_report
from modeltool.stages.source.job import Job
from modeltool.stages.source.saving import after_step
from modeltool.verify.evaluate import evaluate
from modeltool.verify.paired import pair

NO_DATA = "There is no data to recalibrate on. Pass --calib; it needs no labels."


@dataclass(frozen=True, kw_only=True)
class RecalibrateReport(Report):
    """How far each BN layer's statistics moved, and what that did to the score."""

    output: Path | None = None
    method: str
    samples: int
    passes: int
    preprocessing: str
    layers: tuple[Drift, ...]
    before: EvalReport | None = None
    after: EvalReport | None = None
    model: nn.Module | None = field(default=None, metadata=NOT_IN_JSON, repr=False)


def recalibrate_job(
    job: Job, settings: Settings, device: str, ranks: Ranks = ALONE
) -> tuple[TorchModel, RecalibrateReport]:
    model, options = job.model, settings.recalibrate
    if not isinstance(model, TorchModel):
        raise InputError(f"'{model.label}' is an ONNX file, and only a checkpoint can be recalibrated.")
    if job.calib is None:
        raise InputError(NO_DATA)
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
    before, after = (
        evaluate(TorchRunner(source, device), job.data, settings.score, ranks) for source in (model, result)
    )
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
        chosen = {info.layer for info in model.tensor_infos() if matches(settings.filter, info)}
        if not (names := [name for name in names if name in chosen]):
            raise InputError("No BN layer passes the filters. See their names with: modeltool params --bn-view")
    return names
