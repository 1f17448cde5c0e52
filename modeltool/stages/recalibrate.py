"""Re-estimating a model's BN statistics."""

from dataclasses import dataclass, field, replace

from torch import nn

from modeltool.batchnorm.observe import tracking_layers
from modeltool.batchnorm.recalibrate import Drift
from modeltool.batchnorm.recalibrate import recalibrate as estimate
from modeltool.core.errors import InputError
from modeltool.core.ranks import ALONE, Ranks
from modeltool.core.report import NOT_IN_JSON
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.load.data.dataset import Data
from modeltool.options.filters import matches
from modeltool.options.settings import Settings
from modeltool.stages.artifact import Artifact, Judged, Stage
from modeltool.stages.fold import neutral_layers
from modeltool.stages.score import EvalReport
from modeltool.stages.source.saving import after_step

NO_DATA = "There is no data to recalibrate on. Pass --calib; it needs no labels."
_ADVICE = "Healthy statistics are best left alone. Otherwise try more data, --augment or --blend."


@dataclass(frozen=True, kw_only=True)
class RecalibrateReport(Judged):
    """How far each BN layer's statistics moved, and what that did to the score."""

    method: str
    samples: int
    passes: int
    preprocessing: str
    layers: tuple[Drift, ...]
    agreement: float | None = None  # percent of the original's decisions that stay
    before: EvalReport | None = None
    after: EvalReport | None = None
    model: nn.Module | None = field(default=None, metadata=NOT_IN_JSON, repr=False)


def recalibrate(settings: Settings, device: str, ranks: Ranks = ALONE) -> Stage:
    def run(artifact: Artifact) -> tuple[Artifact, RecalibrateReport]:
        if not isinstance(artifact.model, TorchModel):
            raise InputError(f"'{artifact.model.label}' is an ONNX file, and only a checkpoint can be recalibrated.")
        assert artifact.samples is not None
        # The layers normalise by their batch, so its size is the user's, and not what calibration can hold.
        calib = replace(artifact.samples.calibrate, largest_batch=Data.largest_batch)
        model, report = recalibrated(artifact.model, calib, settings, device, ranks)
        return replace(artifact, model=model), report

    depends = settings.recalibrate, settings.filter
    return Stage(
        "recalibrate",
        run,
        RecalibrateReport,
        depends,
        reads_samples=True,
        changes=True,
        refits_statistics=True,
        advice=_ADVICE,
    )


def recalibrated(
    model: TorchModel, calib: Data, settings: Settings, device: str, ranks: Ranks = ALONE
) -> tuple[TorchModel, RecalibrateReport]:
    options = settings.recalibrate
    if options.exact and options.momentum:
        raise InputError("--exact and --momentum are two methods. Choose one.")
    done = estimate(model, _layers(model, settings), calib, options, device, ranks)
    method = "exact" if options.exact else "momentum" if options.momentum else "pooled"
    checkpoint = after_step(
        done.model.checkpoint, model.checkpoint, "recalibrate-bn", method=method, samples=done.samples
    )
    return replace(done.model, checkpoint=checkpoint), RecalibrateReport(
        method=method,
        samples=done.samples,
        passes=done.passes,
        preprocessing=calib.preprocessing(),
        layers=done.drift,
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
