"""The stages of a run that can be cached: all that depend on the inputs alone."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from modeltool.backends.deployed import runner_as_deployed
from modeltool.batchnorm.observe import tracking_layers
from modeltool.batchnorm.recalibrate import Drift
from modeltool.core.errors import InputError
from modeltool.core.files import sha256, write_text
from modeltool.driver import keys
from modeltool.driver.cache import Cache
from modeltool.driver.recipe import Recipe, settings_for
from modeltool.load.checkpoint.assemble import TorchModel, load_tensors
from modeltool.load.checkpoint.open import open_checkpoint
from modeltool.load.checkpoint.safe_construction import clone
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.onnxfile.read import read_onnx
from modeltool.options.groups import ModelOptions
from modeltool.options.settings import Settings
from modeltool.quantization.samples import Samples
from modeltool.stages.export import FloatGraph, FloatReport, to_float_graph
from modeltool.stages.finetune import finetune_checkpoint, room_for
from modeltool.stages.quantize_onnx import Quantization, quantize_onnx
from modeltool.stages.recalibrate import RecalibrateReport, recalibrate_job
from modeltool.stages.score import EvalReport, eval_report
from modeltool.stages.source.job import Job, Model, as_taken_by, runner_for
from modeltool.training.loop import Training, TrainingContext
from modeltool.verify.decisions.facts import facts_of
from modeltool.verify.evaluate import Evaluation, evaluate, has_metric
from modeltool.verify.tasks.base import Context, Scores

_DRIFT_SAMPLES = 64


@dataclass(frozen=True)
class Drifts:
    layers: tuple[Drift, ...]


@dataclass(frozen=True)
class Scored:
    report: EvalReport
    evaluation: Evaluation


class Stages:
    """Runs the steps through the cache. A method takes its input's key, or a file whose content is the key."""

    def __init__(self, recipe: Recipe, job: Job, scratch: Path) -> None:
        self.recipe, self.job, settings, near = recipe, job, recipe.settings, recipe.config.file.parent.resolve()
        self.data_digest, self.calib_digest = keys.data_digest(job.data), keys.data_digest(job.calib)
        self.code = keys.user_code(job.model, settings, (recipe.data, recipe.calib), near)
        self.cache = Cache(recipe.cache, scratch, near, self.code.imported)
        self.model_digest = keys.model_digest(job.model)
        self._common = keys.digest(keys.environment(), self.code.digest(), recipe.device)
        self.source_key = keys.digest(self._common, self.model_digest, settings.model.arch_args, settings.model.outputs)
        # What reaches the model depends on the options, and on the model's own record of its inputs.
        self._reading = keys.digest(replace(settings.data, workers=None), job.model.inputs, self._tokenizer())

    def _tokenizer(self) -> str | None:
        folder = self.job.model.inputs.tokenizer_folder
        return sha256(Path(folder)) if folder and Path(folder).exists() else None

    def recalibrate(self) -> tuple[Model, RecalibrateReport, str]:
        settings = settings_for(self.recipe.config, "recalibrate")
        key = keys.digest(self.source_key, self.calib_digest, self._reading, settings.recalibrate, settings.filter)

        def compute(files: Path) -> RecalibrateReport:
            model, report = recalibrate_job(replace(self.job, data=None), settings, self.recipe.device)
            model.save(files / "model.pth")
            return report

        report, files = self.cache.stage("recalibrate", key, RecalibrateReport, compute)
        return self._read_back(files / "model.pth"), report, key

    def finetune(self, model: Model, source_key: str) -> tuple[Model, Training, str]:
        """Train the checkpoint itself, for a run that ships float."""
        settings, calib = self.recipe.settings, self.job.calib
        if not isinstance(model, TorchModel) or calib is None:
            raise InputError(f"'{model.label}' is a graph, which can be trained only as an integer model.")
        key = keys.digest(
            source_key, self.calib_digest, self._reading, settings.finetune, settings.filter, settings.score
        )

        def compute(files: Path) -> Training:
            with self._room() as room:
                result, report = finetune_checkpoint(model, calib, settings, room)
            result.save(files / "model.pth")
            return report

        report, files = self.cache.stage("finetune", key, Training, compute)
        return self._read_back(files / "model.pth"), report, key

    @contextlib.contextmanager
    def _room(self) -> Iterator[TrainingContext]:
        """A killed run resumes from a state in the cache, which goes once training has ended."""
        state = self.recipe.cache and self.recipe.cache / f"{self.recipe.final_name}.training.state"
        yield room_for(self.recipe.settings, self.recipe.device, state)
        if state:
            state.unlink(missing_ok=True)

    def _read_back(self, file: Path) -> Model:
        assert isinstance(self.job.model, TorchModel)
        checkpoint = replace(open_checkpoint(file, ModelOptions()), label=self.job.model.label, path=None)
        model = replace(self.job.model, module=clone(self.job.model.module), checkpoint=checkpoint)
        load_tensors(model.module, checkpoint)
        return model

    def observe_drift(self) -> tuple[Drift, ...]:
        """How far the stored BN statistics lie from those of the data. The model stays as it is."""
        model, data = self.job.model, self.job.calib or self.job.data
        if data is None or not isinstance(model, TorchModel) or not tracking_layers(model.module):
            return ()

        def compute(_: Path) -> Drifts:
            try:
                job = Job(model, None, data.at_most(_DRIFT_SAMPLES))
                return Drifts(recalibrate_job(job, Settings(), self.recipe.device)[1].layers)
            except InputError:  # such as a folded model; this is only an illustration
                return Drifts(())

        key = keys.digest(self.source_key, self.calib_digest or self.data_digest, self._reading)
        return self.cache.stage("drift", key, Drifts, compute)[0].layers

    def export(self, model: Model, key: str) -> tuple[FloatGraph, FloatReport]:
        config, settings, name = self.recipe.config, self.recipe.settings, self.recipe.float_name
        fold = settings_for(config, "absorb").filter if config.is_enabled("absorb") else None

        def compute(files: Path) -> FloatReport:
            graph, report = to_float_graph(model, fold, settings.export)
            graph.model.save(files / name)
            torch.save(graph.stored_integers, files / "integers.pth")
            return replace(report, export=report.export and report.export.saved_as(files / name))

        report, files = self.cache.stage("export", keys.digest(key, fold, settings.export, name), FloatReport, compute)
        return FloatGraph(replace(read_onnx(files / name), label=name), torch.load(files / "integers.pth")), report

    def quantize(self, source: FloatGraph, samples: Samples | None) -> tuple[OnnxModel, Quantization]:
        settings, name = self.recipe.settings, self.recipe.final_name
        options = replace(settings.quantize, save_plan=None)
        scored = None if options.max_drop is None else self.job.data
        plan = options.plan and sha256(Path(options.plan))
        depends = (options, plan, settings.filter, settings.export, settings.score, scored and self.data_digest, name)
        key = keys.digest(self._common, keys.model_digest(source.model), self.calib_digest, self._reading, *depends)
        key = keys.digest(key, settings.finetune) if (trains := self.recipe.config.is_enabled("finetune")) else key

        def compute(files: Path) -> Quantization:
            with self._room() if trains else contextlib.nullcontext() as room:
                model, report, plan_text = quantize_onnx(source, samples, settings, self.recipe.device, scored, room)
            model.save(files / name)
            if plan_text:
                write_text(files / "plan.json", plan_text)
            return report

        report, files = self.cache.stage("quantize", key, Quantization, compute)
        return replace(read_onnx(files / name), label=name), report

    def score(self, stage: str, model: Model, key: str | None = None) -> Scored | None:
        """Score the model, cached. An ONNX file of ours is keyed by its content; any other model passes `key`."""
        if self.job.data is None or not has_metric(self.recipe.settings.score):
            return None
        options, device = self.recipe.settings.score, self.recipe.device
        data = self.job.data if key else as_taken_by(self.job.data, model)

        def compute(files: Path) -> EvalReport:
            runner = runner_for(model, device) if key else runner_as_deployed(model, device=device)
            result = evaluate(runner, data, options, facts=facts_of(model))
            np.savez(
                files / "columns.npz",
                allow_pickle=False,
                **{n: c for n, c in result.columns.items() if not c.dtype.hasobject},
            )
            return eval_report(model, runner.backend, result)

        own = key or keys.model_digest(model)
        full = keys.digest(self._common, own, self.data_digest, data.label, self._reading, options)
        report, files = self.cache.stage(f"score-{stage}", full, EvalReport, compute)
        with np.load(files / "columns.npz") as stored:
            columns = dict(stored)
        confusion = None if report.confusion is None else np.array(report.confusion)
        scores = Scores(report.metrics, report.intervals, report.per_class, confusion, report.output_kind)
        return Scored(
            report, Evaluation(report.task, scores, columns, report.skipped, Context(data, options), report.own_metrics)
        )
