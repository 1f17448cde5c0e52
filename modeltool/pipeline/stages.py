"""The stages of a run that can be cached: all that depend on the inputs alone."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from modeltool.batchnorm.observe import tracking_layers
from modeltool.batchnorm.recalibrate import Drift
from modeltool.checkpoint.assemble import TorchModel, clone, load_tensors
from modeltool.checkpoint.open import open_checkpoint
from modeltool.core.errors import InputError
from modeltool.core.files import sha256
from modeltool.core.options import ModelOptions
from modeltool.core.settings import Settings
from modeltool.exporter.export import export_model
from modeltool.measure.evaluate import Evaluation, evaluate
from modeltool.measure.tasks.base import Context, Scores
from modeltool.models.job import Job, Model, runner_for
from modeltool.models.saving import save_model
from modeltool.onnxfile.model import OnnxModel
from modeltool.onnxfile.read import read_onnx
from modeltool.pipeline import keys
from modeltool.pipeline.cache import Cache
from modeltool.pipeline.recipe import Recipe, settings_for
from modeltool.runners.deployed import runner_as_deployed
from modeltool.steps.export import ExportReport, save_export
from modeltool.steps.fold import AbsorbReport, fold_batch_norms
from modeltool.steps.quantize_onnx import integer_weights, quantize_onnx
from modeltool.steps.recalibrate import RecalibrateReport, recalibrate_job
from modeltool.steps.score import EvalReport, eval_report
from modeltool.steps.verify_quantized import GraphReport, as_taken_by

_DRIFT_SAMPLES = 64


@dataclass(frozen=True)
class Floated:
    absorb: AbsorbReport | None
    export: ExportReport | None


@dataclass(frozen=True)
class Drifts:
    layers: tuple[Drift, ...]


@dataclass(frozen=True)
class Scored:
    report: EvalReport
    evaluation: Evaluation


class Stages:
    """Each method takes the key of its input, or a file, whose content is its key."""

    def __init__(self, recipe: Recipe, job: Job, cache: Cache) -> None:
        self.recipe, self.job, self.cache, settings = recipe, job, cache, recipe.settings
        self.data_digest, self.calib_digest = keys.data_digest(job.data), keys.data_digest(job.calib)
        code = keys.user_code(job.model, settings, (recipe.data, recipe.calib), recipe.config.file.parent)
        self.code_digest, self.model_digest = code, keys.model_digest(job.model)
        self._common = keys.digest(keys.environment(), code, recipe.device)
        self.source_key = keys.digest(self._common, self.model_digest, settings.model.arch_args)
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
            save_model(model, files / "model.pth")
            return report

        report, files = self.cache.stage("recalibrate", key, RecalibrateReport, compute)
        assert isinstance(self.job.model, TorchModel)
        checkpoint = replace(
            open_checkpoint(files / "model.pth", ModelOptions()), label=self.job.model.label, path=None
        )
        model = replace(self.job.model, module=clone(self.job.model.module), checkpoint=checkpoint)
        load_tensors(model.module, checkpoint)
        return model, report, key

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

    def export(self, model: Model, key: str) -> tuple[OnnxModel, Floated]:
        config, settings, name = self.recipe.config, self.recipe.settings, self.recipe.float_name
        chosen = settings_for(config, "absorb").filter if config.is_enabled("absorb") else None

        def compute(files: Path) -> Floated:
            folded, report = (model, None) if chosen is None else fold_batch_norms(model, chosen)
            if isinstance(folded, TorchModel):
                return Floated(report, save_export(export_model(folded, settings.export), files / name))
            save_model(folded, files / name)
            return Floated(report, None)

        floated, files = self.cache.stage("export", keys.digest(key, chosen, settings.export, name), Floated, compute)
        return replace(read_onnx(files / name), label=name), floated

    def quantize(self, floating: OnnxModel, trained: Model) -> tuple[OnnxModel, GraphReport]:
        settings, name = self.recipe.settings, self.recipe.final_name
        options = replace(settings.quantize, save_plan=None)
        scored = None if options.max_drop is None else self.job.data
        plan = options.plan and sha256(Path(options.plan))
        depends = (options, plan, settings.filter, settings.export, scored and (self.data_digest, settings.score), name)
        key = keys.digest(self._common, keys.model_digest(floating), self.calib_digest, self._reading, *depends)

        def compute(files: Path) -> GraphReport:
            stored_integers = {}
            if isinstance(trained, TorchModel) and integer_weights(trained):
                folded = fold_batch_norms(trained, settings_for(self.recipe.config, "absorb").filter)[0]
                is_folded = self.recipe.config.is_enabled("absorb") and isinstance(folded, TorchModel)
                stored_integers = integer_weights(folded if is_folded else trained)  # type: ignore[arg-type]
            own = replace(settings, quantize=replace(options, save_plan=str(files / "plan.json")))
            job = Job(floating, scored, self.job.calib)
            report = quantize_onnx(job, floating, stored_integers, own, files / name, self.recipe.device, timed=False)
            if report.output and not report.passed:  # the gates decide its name
                rejected = read_onnx(report.output)
                save_model(rejected, files / name)
                report.output.unlink()
            return report

        report, files = self.cache.stage("quantize", key, GraphReport, compute)
        return replace(read_onnx(files / name), label=name), report

    def score(self, stage: str, model: Model, key: str | None = None) -> Scored | None:
        """`key` is for a checkpoint."""
        if self.job.data is None:
            return None
        options, is_ours = self.recipe.settings.score, key is None and isinstance(model, OnnxModel)
        data = as_taken_by(self.job.data, model) if isinstance(model, OnnxModel) and is_ours else self.job.data

        def compute(files: Path) -> EvalReport:
            runner = runner_as_deployed(model) if is_ours else runner_for(model, self.recipe.device)  # type: ignore[arg-type]
            result = evaluate(runner, data, options)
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
        return Scored(report, Evaluation(report.task, scores, columns, report.skipped, Context(data, options)))
