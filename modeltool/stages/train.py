"""Training a quantized graph, or a checkpoint, on the calibration data."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from modeltool.backends.base import Runner
from modeltool.backends.deployed import runner_as_deployed
from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.backends.torch.runner import TorchRunner
from modeltool.batchnorm.observe import tracking_layers
from modeltool.batchnorm.recalibrate import recalibrate
from modeltool.core.devices import torch_device
from modeltool.core.errors import InputError
from modeltool.core.messages import warn
from modeltool.core.model import Model, narrowed
from modeltool.core.ranks import ALONE, Ranks
from modeltool.core.report import NOT_IN_JSON
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.load.checkpoint.packed import dense
from modeltool.load.data.dataset import Data
from modeltool.load.data.roles import SHARE_FOR_TRAINING
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.options.declare import flag_of
from modeltool.options.groups import RecalibrateOptions
from modeltool.options.settings import Settings
from modeltool.quantization.samples import finite_inputs
from modeltool.quantization.trainable.interpreter import require_same_function
from modeltool.quantization.trainable.simulation import Simulation
from modeltool.stages.artifact import Artifact, Judged, Stage
from modeltool.stages.score import EvalReport
from modeltool.stages.source.saving import after_step
from modeltool.training.batches import Batches, batches_for
from modeltool.training.loop import Training, TrainingContext, loss_of, train
from modeltool.training.modules import module_student
from modeltool.training.state import own_state_file
from modeltool.verify.decisions.facts import facts_of
from modeltool.verify.judging.meaning import meaning_of, observe
from modeltool.verify.judging.reference import Figures, Reference

_USUAL_MINUTES = 20
_SHARE_FOR_TRAINING = 0.9  # of the time; the rest is for the verdict
_PROBED_SAMPLES = 32
_BYTES_A_BATCH, _SMALLEST_BATCH = 5 * 10**6, 4
_OF_ANY_RESULT = ("max_drop", "min_fidelity", "min_agreement", "min_part_fidelity", "max_metric_loss", "max_size")
_ADVICE = "Try more steps or data, another --lr, more bits, or less sparsity."


@dataclass(frozen=True, kw_only=True)
class FinetuneReport(Figures, Judged):
    """A trained checkpoint, and how it measures against the model that it started from."""

    format: str = "pth"
    preprocessing: str
    fidelity_db: float
    training: Training
    evaluation: EvalReport | None = None
    model: torch.nn.Module | None = field(default=None, metadata=NOT_IN_JSON, repr=False)


def training_context(settings: Settings, device: str, state_file: Path | None, ranks: Ranks = ALONE) -> TrainingContext:
    """The time limit counts from this call."""
    options = settings.finetune
    minutes = options.minutes or (None if options.epochs or options.steps or options.phases else _USUAL_MINUTES)
    return timed_context(minutes, device, state_file, ranks)


def timed_context(minutes: float | None, device: str, state_file: Path | None, ranks: Ranks = ALONE) -> TrainingContext:
    deadline = time.monotonic() + 60 * _SHARE_FOR_TRAINING * minutes if minutes else None
    return TrainingContext(torch_device(device), ranks, deadline, state_file and own_state_file(state_file))


def train_graph(settings: Settings, context: TrainingContext) -> Stage:
    """Train the graph that the stage before has quantized, through its deployed grids."""
    run = functools.partial(_train_graph, settings=settings, context=context)
    uses_labels = bool(settings.finetune.losses.keys() - {"distill"})
    depends = settings.finetune, settings.score
    return replace(_training(run, depends), approximates=True, changes=uses_labels, cached_with="quantize")


def train_checkpoint(settings: Settings, context: TrainingContext) -> Stage:
    """Train the float weights, pruned if that is asked for. Without pruning there is nothing to distil."""
    options, run = settings.finetune, functools.partial(_train_checkpoint, settings=settings, context=context)
    uses_labels = bool(options.losses.keys() - {"distill"}) or not options.prunes
    depends = options, settings.filter, settings.score
    return replace(_training(run, depends), approximates=options.prunes, changes=uses_labels)


def _training(run: Callable[[Artifact], tuple[Artifact, Training]], depends: object) -> Stage:
    return Stage(
        "train",
        run,
        Training,
        depends,
        reads_samples=True,
        holds_back=True,
        chooses_on=SHARE_FOR_TRAINING,
        advice=_ADVICE,
    )


def training_parts(artifact: Artifact) -> tuple[Data, Data]:
    """The samples to train on, and those that choose the best state."""
    samples = artifact.samples
    assert samples is not None
    if samples.choose is samples.calibrate:
        raise InputError(f"'{samples.choose.label}' has too few samples to hold some back from training. Pass more.")
    return _in_training_batches(samples.calibrate), _in_training_batches(samples.choose)


def batches_to_train(
    model: Model, teacher: Runner, data: Data, settings: Settings, unasked: str = "distill"
) -> Batches:
    facts, few = facts_of(model), data.at_most(_PROBED_SAMPLES).in_batches_of(8)
    batches = observe(teacher, finite_inputs(few), facts)
    reference = Reference(batches, meaning_of(batches, facts, settings.score))
    return batches_for(teacher, reference, data, settings.finetune, settings.score, unasked)


def _in_training_batches(data: Data) -> Data:
    """Large samples go in smaller batches, unless the user chose a size: on a CPU, more steps gain more."""
    if data.options.batch_size:
        return replace(data, largest_batch=data.options.batch_size)
    return data.in_batches_of(min(data.batch_size, max(_SMALLEST_BATCH, _BYTES_A_BATCH // data.sample_bytes())))


def _train_graph(artifact: Artifact, settings: Settings, context: TrainingContext) -> tuple[Artifact, Training]:
    options, device, quantized = settings.finetune, context.device, artifact.quantized
    one_pass = narrowed(artifact.model, OnnxModel)
    (data, held), source = training_parts(artifact), quantized.source
    if source is None:
        raise InputError(f"'{one_pass.label}' has its layers inside an If, where they cannot be trained. Use quantize.")
    batches = batches_to_train(
        source, OnnxRunner(source, "cpu" if device.type == "cpu" else str(device)), data, settings
    )
    simulation = Simulation(quantized.calibrated, quantized.plan, device)
    require_same_function(simulation.interpreter, OnnxRunner(source), data.first(2).inputs)
    report = train(simulation.student(), batches, data, held, options, context)
    model = replace(simulation.result().build(quantized.plan), manifest=one_pass.manifest)
    # The runtime has the last word, since it is the files that ship and not their simulation.
    before, after = (loss_of(runner_as_deployed(rival), batches, held) for rival in (one_pass, model))
    if options.prunes:  # the one-pass model is dense, and so no answer to this request
        report = replace(report, best_loss=after)
    elif after < before:
        report = replace(report, first_loss=before, best_loss=after)
    else:
        warn("Training did not improve on the one-pass model, so that is the result. Try more data or another rate.")
        model, report = one_pass, replace(report, first_loss=before, best_loss=before, best_step=0)
    manifest = model.manifest.after("finetune", steps=report.steps, sparsity=report.sparsity)
    return replace(artifact, model=replace(model, manifest=manifest)), report


def _train_checkpoint(artifact: Artifact, settings: Settings, context: TrainingContext) -> tuple[Artifact, Training]:
    options, device, model, (data, held) = (
        settings.finetune,
        str(context.device),
        artifact.model,
        training_parts(artifact),
    )
    if not isinstance(model, TorchModel):
        raise InputError(f"'{model.label}' is a graph, which can be trained only as an integer model. Pass --bits.")
    only_distils = options.losses.keys() == {"distill"} or (not options.losses and data.first().targets is None)
    if only_distils and not options.prunes:
        raise InputError(
            "A float model has nothing to learn from itself. Pass --bits, --sparsity, or labelled data as --calib."
        )
    if options.bn_mode == "recalibrate" and not tracking_layers(model.module):
        raise InputError("The model has no BN layers with statistics, so --bn-mode does not apply. Leave it out.")
    batches = batches_to_train(
        model, TorchRunner(model, device), data, settings, "distill" if options.prunes else "labels"
    )
    student = module_student(model, settings.filter, context.device)
    report = train(student, batches, data, held, options, context)
    result = _with_values(model, {tensor.info.name: tensor.parameter.detach().cpu() for tensor in student.tensors})
    if options.bn_mode == "recalibrate":
        names = tracking_layers(result.module)
        other = recalibrate(result, names, data, RecalibrateOptions(), device, context.ranks).model
        if (loss := loss_of(TorchRunner(other, device), batches, held)) < report.best_loss:
            result, report = other, replace(report, best_loss=loss)
        else:
            warn("New BN statistics did worse on the held-back samples, so the old ones stay.")
    if not report.best_step:
        warn("Training did not improve on the model that it started from. Try more data or another rate.")
    checkpoint = after_step(
        result.checkpoint, model.checkpoint, "finetune", steps=report.steps, sparsity=report.sparsity
    )
    return replace(artifact, model=replace(result, checkpoint=checkpoint)), report


def _with_values(model: TorchModel, values: dict[str, torch.Tensor]) -> TorchModel:
    """A copy with these parameters, under every name that they have and in the types that the file had."""
    first_names = {id(parameter): name for name, parameter in model.module.named_parameters()}
    own = {name: first_names.get(id(tensor)) for name, tensor in model.module.state_dict(keep_vars=True).items()}
    tensors = dict(model.checkpoint.tensors)
    for name in (name for name in model.checkpoint.tensors if own.get(name) in values):
        tensors[name] = values[own[name] or ""].to(dense(tensors[name]).dtype).contiguous()
    return model.with_checkpoint(replace(model.checkpoint, tensors=tensors))


def require_only_checkpoint_flags(settings: Settings) -> None:
    """Refuse what would only shape an ONNX file, where a checkpoint is written."""
    for group in (settings.quantize, settings.export):
        for name, value in vars(group).items():
            if value != getattr(type(group)(), name) and name not in _OF_ANY_RESULT:
                raise InputError(f"{flag_of(name)} applies to an integer ONNX model. Pass --bits too, or leave it out.")


def require_trainable_graph(settings: Settings) -> None:
    if not settings.quantize.deployment.is_integer:
        raise InputError("float16 loses too little to train for. Use quantize --target fp16.")
    if settings.finetune.bn_mode == "recalibrate":
        raise InputError("An integer model has its BN folded in, so bn_mode does not apply. Run recalibrate-bn first.")
