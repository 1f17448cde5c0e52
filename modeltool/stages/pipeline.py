"""The one place where a command's stages are listed. They depend on the kind of model, and never on its format."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from modeltool.formats.base import Basis, Format, Request
from modeltool.formats.table import format_for
from modeltool.load.checkpoint.assemble import Weights
from modeltool.load.generative import open_generative
from modeltool.load.paths import is_named
from modeltool.options.groups import Filter
from modeltool.options.settings import Settings
from modeltool.options.sources import DataSource, ModelSource
from modeltool.quantization.options import check_graph_options
from modeltool.stages.artifact import Stage
from modeltool.stages.export import export, require_float
from modeltool.stages.fold import fold
from modeltool.stages.package import finish, package
from modeltool.stages.prune import prune
from modeltool.stages.quantize_checkpoint import check_checkpoint_options, quantize_weights
from modeltool.stages.quantize_generative import decoder_stages
from modeltool.stages.quantize_onnx import quantize
from modeltool.stages.recalibrate import recalibrate
from modeltool.stages.source.generative import generative_job
from modeltool.stages.source.job import Job, open_job
from modeltool.stages.source.structure import open_structure
from modeltool.stages.train import require_trainable_graph, train_checkpoint, train_graph
from modeltool.training.loop import TrainingContext

_MOST_BYTES_TO_RUN = 2**29  # without data, a larger checkpoint is judged by its weights, which takes little memory


def quantized_format(request: Request, among: Collection[Basis] = tuple(Basis), trains: bool = False) -> Format:
    """The format that quantizing gives. Options that it or its stages cannot take are refused, before any work."""
    kind, settings = format_for(request, among), request.settings
    if kind.basis is Basis.MODULE:
        check_checkpoint_options(settings.quantize, request.has_data)
    elif kind.basis is Basis.GRAPH:
        if trains:
            require_trainable_graph(settings)
        check_graph_options(settings.quantize, request.has_calib)
    return kind


@dataclass(frozen=True)
class Pipeline:
    """What a command does to a model. A step that is None is left out."""

    settings: Settings
    format: Format
    device: str = "cpu"
    recalibration: Settings | None = None
    folding: Filter | None = field(default_factory=Filter)  # which BN layers
    pruning: TrainingContext | None = None
    quantizes: bool = True
    training: TrainingContext | None = None

    def open(self, source: ModelSource, data: DataSource | None, calib: DataSource | None) -> Job:
        """The user's model as the first stage needs it, with its data."""
        if self.format.basis is Basis.DECODER:
            return generative_job(open_generative(source), self.settings, data, calib)
        if self.format.basis is Basis.MODULE and self.quantizes:
            return _open_weights(source, self.settings, data)
        recalibrates = self.recalibration is not None
        fits = self.quantizes or self.pruning is not None or self.training is not None
        if self.settings.export.end_to_end or self.settings.quantize.uint8_input:  # these refuse a guess themselves
            fits = False
        job = open_job(source, self.settings, data, calib, into=self.format, fits=fits, recalibrates=recalibrates)
        require_float(job.model)
        return job

    def stages(self, job: Job) -> list[Stage]:
        if self.format.basis is Basis.DECODER:
            stages = decoder_stages(job, self.settings, self.device)
        elif self.format.basis is Basis.GRAPH:
            stages = [*self._on_module(), *self._to_graph(), *self._on_graph()]
        elif self.quantizes:
            assert job.structure is not None
            stages = [quantize_weights(job.structure, self.settings, self.device)]
        else:
            stages = self._on_module()
        return [*stages, finish(self.format, self.settings)] if self.format.finish else stages

    def _on_module(self) -> list[Stage]:
        stages = []
        if self.recalibration is not None:
            stages.append(recalibrate(self.recalibration, self.device))
        if self.training is not None and not self.quantizes:
            stages.append(train_checkpoint(self.settings, self.training))
        return stages

    def _to_graph(self) -> list[Stage]:
        exporting = export(self.settings.export, self.format.has_free_batch)
        if self.folding is None:
            return [exporting]
        return [replace(fold(self.folding), cached_with=exporting.name), exporting]

    def _on_graph(self) -> list[Stage]:
        stages = [] if self.pruning is None else [prune(self.settings, self.pruning)]
        if not self.quantizes:
            return stages
        stages.append(quantize(self.settings, self.device, is_trained_next=self.training is not None))
        if self.training is not None:
            stages.append(train_graph(self.settings, self.training))
        return [*stages, package(self.settings)]


def _open_weights(source: ModelSource, settings: Settings, data: DataSource | None) -> Job:
    """Rounding weights needs no architecture, so the module is built only where the verdict will run it."""
    structure = open_structure(source, settings)
    is_runnable = structure.is_certain and structure.checkpoint.nbytes < _MOST_BYTES_TO_RUN
    if is_runnable or data is not None or not is_named(source):
        return replace(open_job(source, settings, data), structure=structure)
    return Job(Weights(structure.checkpoint), None, None, structure)
