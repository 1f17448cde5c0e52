"""Turning labels into targets for each output that has some, and choosing the loss that suits both."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from modeltool.backends.base import Runner
from modeltool.core.errors import InputError, some
from modeltool.core.spec import shape_text
from modeltool.load.data.dataset import Batch, Data
from modeltool.load.data.images import Framing
from modeltool.options.groups import ScoreOptions
from modeltool.verify.decisions.scores import in_unit_range, sums_to_one
from modeltool.verify.evaluate import head_contexts, task_of
from modeltool.verify.judging.reference import Reference
from modeltool.verify.tasks.base import Context
from modeltool.verify.tasks.segmentation import class_axis, is_void

# Beside the loss that suits the labels best, those that may be asked for.
_SUITABLE = {"cross_entropy": ("cross_entropy", "bce", "mse"), "bce": ("bce", "mse"), "mse": ("mse",)}

_SPREAD_SAMPLES = 64


@dataclass(frozen=True)
class Labels:
    """How the labels of the data meet one of the model's outputs."""

    context: Context
    output: str
    shape: tuple[int, ...]  # of one sample's output, with its channels first
    axis: int  # where the output itself has them
    are_probabilities: bool  # the outputs
    loss: str  # the one that suits them
    scale: float = 1.0  # that its loss is divided by

    def targets(self, batch: Batch) -> np.ndarray:
        """The batch's labels as samples × channels × positions…, and NaN where one is to be left out."""
        batch = batch.of_head(next(iter(self.context.data.heads))) if self.context.data.heads else batch
        classes, ignored = self.shape[0], self.context.options.ignore_index
        if batch.framings[0] is not None and np.ndim((batch.targets or [0])[0]) == len(self.shape) - 1 == 2:
            pairs = zip(batch.targets or (), batch.framings, strict=True)
            labels = np.stack([_as_framed(mask, framing, self.shape[1:]) for mask, framing in pairs])
        else:
            labels = self.context.labels(batch, max(2, classes)).astype(np.float32)
            if (is_broken := ~np.isfinite(labels).reshape(len(labels), -1).all(1)).any():
                name = self.context.data.name(int(batch.ids[is_broken.argmax()]))
                raise InputError(f"The label of sample '{name}' is NaN or infinite. Mend it, or remove the sample.")
        has_channels = labels.ndim == len(self.shape) + 1 and labels.shape[self.axis] in (1, classes)
        labels = np.moveaxis(labels, self.axis, 1) if has_channels else labels[:, None]
        is_sequence = len(self.shape) == 2 and labels.shape[-1] in (array.shape[-1] for array in batch.inputs.values())
        if labels.ndim != len(self.shape) + 1 or (labels.shape[2:] != self.shape[1:] and not is_sequence):
            raise InputError(
                f"Labels of {shape_text(np.shape((batch.targets or [0])[0]))} do not fit outputs of "
                f"{shape_text(self.shape)}. Give a class, a mask or numbers in the output's shape for each sample."
            )
        if labels.shape[1] < classes and labels.ndim > 2:
            labels = np.where(is_void(labels, classes, ignored), np.nan, labels)
        labels = np.where(labels == ignored, np.nan, labels)
        is_used = ~np.isnan(labels)
        ids = batch.ids[is_used.nonzero()[0]]
        if labels.shape[1] < classes:
            self.context.require_in_range(labels[is_used], ids, classes)
            hot = labels == np.arange(classes).reshape(-1, *[1] * (labels.ndim - 2))
            return np.where(is_used, hot, np.float32("nan"))
        if self.loss != "mse":
            labels = np.where(labels == 255, 1, labels) if labels.ndim > 3 else labels  # black-and-white masks
            self.context.require_in_range(labels[is_used].round(), ids, 2)
        return labels


def _as_framed(mask: np.ndarray, where: Framing | None, shape: tuple[int, ...]) -> np.ndarray:
    """The mask at the centre of each output pixel, resized and cut as its picture was. Padding is NaN."""
    where, places = where or Framing(mask.shape, mask.shape), []
    for axis, length in enumerate(shape):
        in_picture = ((np.arange(length) + 0.5) / length * where.size[axis] - where.offset[axis]) / where.scale[axis]
        places.append(
            np.floor(in_picture / where.original[axis] * mask.shape[axis]).astype(int).clip(-1, mask.shape[axis])
        )
    return np.pad(mask.astype(np.float32), (0, 1), constant_values=np.nan)[np.ix_(*places)]


def labels_for(
    teacher: Runner, reference: Reference, data: Data, options: ScoreOptions, asked: Collection[str]
) -> tuple[Labels, ...]:
    """For each output that has labels. Of several, each learns by the loss that suits it."""
    contexts = head_contexts(data, options)
    if len(contexts) == 1:
        return (_of_head(teacher, reference, contexts[""], asked),)
    heads = [_of_head(teacher, reference, context, (), is_alone=False) for context in contexts.values()]
    if asked and set(asked) != {head.loss for head in heads}:
        suited = some(f"{head.loss} for '{head.output}'" for head in heads)
        raise InputError(f"The labels of '{data.label}' need {suited}. Give --loss for each of those, or for none.")
    return tuple(replace(head, scale=_scale_of_errors(head)) if head.loss == "mse" else head for head in heads)


def _scale_of_errors(labels: Labels) -> float:
    """The variance of the labels. Divided by it, a squared error in any unit weighs about as a cross-entropy does."""
    variance = np.nanvar(labels.targets(labels.context.data.first(_SPREAD_SAMPLES)), axis=0).mean()
    return float(variance) if variance > 0 else 1.0


def _of_head(
    teacher: Runner, reference: Reference, context: Context, asked: Collection[str], is_alone: bool = True
) -> Labels:
    """Read the task from the outputs and the labels, as `eval` does. Losses that were `asked` for must suit it."""
    data, options = context.data, context.options
    name = context.output_name(reference.batches[0].outputs) if data.heads else reference.meaning.specs[0].outputs[0]
    if (targets := data.first().targets) is None:
        raise InputError(f"'{data.label}' has no labels. Give it some, or use --loss distill.")
    task, output = task_of(teacher, data, options, built_in=True), reference.batches[0].outputs[name]
    output = output if output.ndim > 1 else output[:, None]
    axis = class_axis(output.shape, np.squeeze(targets[0]).shape)
    shape, rows = np.moveaxis(output, axis, 1).shape[1:], np.moveaxis(output, axis, -1).reshape(-1, output.shape[axis])
    if task in ("detection", "restoration", "ctc", "similarity", "retrieval"):
        raise InputError(f"There is no loss on the labels of {task}. Distil instead, with --bits or --sparsity.")
    are_probabilities = context.is_probabilities(np.array(in_unit_range(rows)))
    is_one_class = np.size(targets[0]) != output[0].size or np.allclose(
        np.reshape(targets, output[:1].shape).sum(axis), 1, atol=0.02
    )
    has_sigmoids = shape[0] == 1 or task == "multilabel" or (are_probabilities and not sums_to_one(rows))
    loss = "mse" if task == "regression" else "cross_entropy" if is_one_class and not has_sigmoids else "bce"
    if wrong := set(asked) - set(_SUITABLE[loss]):
        raise InputError(f"The loss {min(wrong)} does not suit labels of {task}. Use --loss {loss}, or see --task.")
    if options.class_weights and ("cross_entropy" not in (asked or [loss]) or len(options.class_weights) != shape[0]):
        raise InputError(f"--class-weights needs the loss cross_entropy, and a value for each of {shape[0]} classes.")
    if is_alone and options.label_smoothing and set(asked or [loss]) == {"mse"}:
        raise InputError("--label-smoothing does not apply to the loss mse. Leave it out.")
    return Labels(context, name, shape, axis, are_probabilities, loss)
