"""Pruning a float graph on the calibration data."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from modeltool.backends.deployed import costs_of
from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.core.devices import float32_precision
from modeltool.core.examples import Arrays
from modeltool.core.messages import warn
from modeltool.core.model import Model
from modeltool.exporter.opsets import fit_to_runtime
from modeltool.load.data.dataset import Data
from modeltool.load.data.roles import SHARE_FOR_TRAINING
from modeltool.options.regime import FinetuneOptions
from modeltool.options.settings import Settings
from modeltool.pruning.distillation import PruningObjective
from modeltool.pruning.engine import Task
from modeltool.pruning.engine import prune as prune_graph
from modeltool.pruning.graphs import plain_graph, rewritten
from modeltool.pruning.proof import proved
from modeltool.pruning.recipe import augmentation_for
from modeltool.pruning.report import Pruning
from modeltool.pruning.rounds import Rung, gain
from modeltool.quantization.samples import finite_inputs
from modeltool.quantization.trainable.interpreter import require_same_function
from modeltool.stages.artifact import Artifact, Judged, Stage
from modeltool.stages.score import EvalReport
from modeltool.stages.source.job import runner_for
from modeltool.stages.train import batches_to_train, training_parts
from modeltool.stages.verify_quantized import TIMING_SECONDS
from modeltool.training.loop import TrainingContext
from modeltool.verify.decisions.facts import facts_of
from modeltool.verify.judging.limits import limits_in
from modeltool.verify.judging.meaning import observe
from modeltool.verify.judging.reference import Figures, Reference
from modeltool.verify.timing import SpeedUp, interleaved, speed_up

_ADVICE = "Try a lower --speedup, more --minutes, or more calibration samples."
_MOST_HELD = 192  # enough to tell a loss of one point from one of three
_NEAR_ENOUGH = 0.85
_LOOKED_AT = 15  # samples, to find one of a typical size


@dataclass(frozen=True, kw_only=True)
class PruneReport(Figures, Judged):
    """A pruned model, and how it measures against the original."""

    preprocessing: str
    fidelity_db: float
    pruning: Pruning
    source_bytes: int
    size_bytes: int
    speed: SpeedUp  # as measured, at batch 1
    cpu: str
    evaluation: EvalReport | None = None
    page: Path | None = None  # the HTML report


def prune(settings: Settings, context: TrainingContext) -> Stage:
    run = functools.partial(_prune, settings=settings, context=context)
    depends = settings.prune, settings.score, settings.verdict, settings.quantize.target, settings.export
    stage = Stage("prune", run, Pruning, depends, reads_samples=True, holds_back=True, chooses_on=SHARE_FOR_TRAINING)
    return replace(stage, most_held=_MOST_HELD, approximates=True, advice=_ADVICE)


def _prune(artifact: Artifact, settings: Settings, context: TrainingContext) -> tuple[Artifact, Pruning]:
    model, (data, held), options = artifact.graph, training_parts(artifact), settings.prune
    with float32_precision():
        limits, costs = limits_in(options), costs_of(settings.quantize.deployment)
        whole = plain_graph(model, typical_sample(data), context.device)
        original = max(whole, rewritten(whole, data), key=lambda graph: gain(whole, graph, costs))
        require_same_function(original.interpreter, OnnxRunner(model), data.first(2).inputs)
        teacher = OnnxRunner(model, str(context.device))
        regime = FinetuneOptions(augmentation=options.augmentation)
        batches = batches_to_train(model, teacher, data, replace(settings, finetune=regime))
        objective = batches.objective
        batches = replace(batches, objective=PruningObjective(teacher, objective.reference, objective.weights))
        if options.augmentation is None:
            seen = objective.reference.batches[0]
            batches = replace(batches, augmentation=augmentation_for(seen.inputs, seen.outputs, batches.augmentation))
        reference = Reference(observe(teacher, finite_inputs(held), facts_of(model)), objective.reference.meaning)
        start = Rung(proved(original), gain(whole, original, costs))
        pruned, report = prune_graph(Task(start, data, held, reference, batches, options, limits, costs, context))
    fit_to_runtime(pruned.ir_model, settings.export)
    manifest = model.manifest.after("prune", model.origin, speedup=round(report.estimated_speedup, 2))
    return replace(artifact, model=replace(pruned, manifest=manifest), stored_integers={}), report


def typical_sample(data: Data) -> Arrays:
    """A batch of one sample, of the median size where the samples differ, as texts do."""
    samples = [batch.inputs for batch in data.at_most(_LOOKED_AT).in_batches_of(1).batches()]
    sizes = [sum(array.size for array in sample.values()) for sample in samples]
    return samples[np.argsort(sizes, kind="stable")[len(sizes) // 2]]


def speed_of_pruned(floating: Model, pruned: Model, inputs: Arrays, asked: float | None) -> SpeedUp:
    """Time the two float models in turns."""
    calls = [functools.partial(runner_for(model, "cpu"), inputs) for model in (floating, pruned)]
    speed = speed_up(*interleaved(calls, TIMING_SECONDS).T)
    if asked and speed.spread[1] < _NEAR_ENOUGH * asked:
        warn(
            f"On this machine the pruned model is {speed.ratio:.2f} times as fast, and {asked:g} was asked. Its time "
            "goes to work that the cost model does not see, so ask for a higher --speedup to get more."
        )
    return speed
