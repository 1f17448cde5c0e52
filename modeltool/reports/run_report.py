"""The result of a whole run. Every other file that a run writes is a rendering of it."""

from dataclasses import dataclass, field
from pathlib import Path

from modeltool.batchnorm.recalibrate import Drift
from modeltool.core.errors import DeviceError
from modeltool.core.report import NOT_IN_JSON, Report
from modeltool.pruning.report import Pruning
from modeltool.stages.export import ExportReport
from modeltool.stages.fold import AbsorbReport
from modeltool.stages.quantize_generative import FolderReport
from modeltool.stages.recalibrate import RecalibrateReport
from modeltool.stages.score import EvalReport
from modeltool.stages.verify_quantized import GraphReport
from modeltool.training.loop import Training
from modeltool.verify.judging.reference import Figures
from modeltool.verify.parity import CompareReport
from modeltool.verify.retrain import Hits, Retrain
from modeltool.verify.verdict import Verdict

FLOAT_ROW = "float ONNX"  # a later run finds it by this name in its baseline


@dataclass(frozen=True)
class StageRow:
    name: str
    backend: str
    accuracy: float | None
    size_bytes: int
    latency_ms: float | None  # for one sample


@dataclass(frozen=True)
class Distribution:
    name: str
    peak: float
    counts: tuple[int, ...]  # in equal bins from −peak to peak


@dataclass(frozen=True)
class View:
    """What one model made of a sample."""

    text: str
    picture: bytes | None = None  # a JPEG file


@dataclass(frozen=True)
class ChangedSample:
    name: str
    before: View
    after: View


@dataclass(frozen=True)
class Pictures:
    distributions: tuple[Distribution, ...] = ()
    thumbnails: dict[int, bytes] = field(default_factory=dict)  # PNG files, by the sample's number
    classes: tuple[str, ...] = ()
    changed: tuple[ChangedSample, ...] = ()  # the most changed first


@dataclass(frozen=True, kw_only=True)
class RunReport(Figures, Report):
    """The gates of a run, and the report of each of its stages."""

    passed: bool = False
    model: str
    finished: str  # UTC, in ISO 8601
    folder: Path
    output: Path  # under the deployable name only if every gate passed
    gates: tuple[Verdict, ...] = ()
    doubt: str | None = None  # why a pass is not sure
    metric: str | None  # what `accuracy` and the drop speak of
    accuracy: float | None
    fidelity_db: float | None = None
    kl_divergence: float | None = None  # of a generative model, in place of the fidelity
    size_bytes: int
    data_digest: str | None  # of the samples behind the accuracy and the fidelity
    cpu: str
    stages: tuple[StageRow, ...]
    reused: tuple[str, ...] = ()  # the stages that came from the cache
    drift: tuple[Drift, ...] = ()
    source: EvalReport | None = None
    recalibrate: RecalibrateReport | None = None
    finetune: Training | None = None
    absorb: AbsorbReport | None = None
    export: ExportReport | None = None
    prune: Pruning | None = None
    quantize: GraphReport | None = None
    generation: FolderReport | None = None
    eval: EvalReport | None
    compare: CompareReport  # the float model across backends
    quantized_compare: CompareReport | None = None  # the quantized one against the checkpoint
    retrain: Retrain | None = None  # against the baseline
    hits: Hits | None = field(default=None, repr=False)
    pictures: Pictures = field(default_factory=Pictures, metadata=NOT_IN_JSON, repr=False)

    @property
    def exit_code(self) -> int:
        """0 if every gate passed, 3 if only a required device is missing, and otherwise 1."""
        failed = [gate for gate in self.gates if not gate.passed]
        return 0 if not failed else DeviceError.exit_code if all(gate.is_of_device for gate in failed) else 1


@dataclass(frozen=True, kw_only=True)
class RunPlan(Report):
    """What `run` would do."""

    config: Path
    steps: dict[str, str]
    gates: tuple[str, ...]
    output: Path
