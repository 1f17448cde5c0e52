"""Semantic segmentation, scored at the resolution of the masks."""

from collections.abc import Mapping

import numpy as np

from modeltool.core.errors import InputError
from modeltool.load.data.dataset import Batch
from modeltool.load.data.images import Framing
from modeltool.verify.tasks.base import Context, Records, Scores, ratio
from modeltool.verify.tasks.classification import confusion_matrix

SCORE = "pixel accuracy per image"
_USUAL_VOID = 255


def record(outputs: Mapping[str, np.ndarray], batch: Batch, context: Context) -> Records:
    maps = context.output(outputs, batch)
    if maps.ndim != 4 or batch.targets is None:
        raise InputError(f"Segmentation needs outputs of samples × classes × height × width, not {maps.shape}.")
    classes, ignored = max(2, maps.shape[1]), context.options.ignore_index
    if ignored is None and 1 < maps.shape[1] <= _USUAL_VOID:
        ignored = _USUAL_VOID
    total, accuracies = np.zeros((classes, classes), np.int64), []
    for values, mask, framing, number in zip(maps, batch.targets, batch.framings, batch.ids, strict=True):
        mask = np.asarray(mask).reshape(np.shape(mask)[-2:])
        resized, seen = _at_mask(values, mask.shape, framing)
        seen &= mask != ignored
        truth = mask[seen]
        if len(values) == 1:
            is_probability = context.is_probabilities((values >= 0) & (values <= 1))
            said = (resized[0] if is_probability else 0.5 + 0.5 * np.tanh(resized[0] / 2)) > context.threshold
            truth = np.where(truth == 255, 1, truth)  # black-and-white masks
        else:
            said = resized.argmax(0)
        context.require_in_range(truth, np.broadcast_to(number, truth.shape), classes)
        confusion = confusion_matrix(truth, said[seen], classes)
        total += confusion
        accuracies.append(100 * ratio(confusion.trace(), confusion.sum()))
    return Records({"id": batch.ids, "score": np.array(accuracies)}, total)


def _at_mask(values: np.ndarray, shape: tuple[int, ...], where: Framing | None) -> tuple[np.ndarray, np.ndarray]:
    """The outputs at each mask pixel's centre, and which pixels the model saw: a crop hides some."""
    import torch

    axes = []
    for axis, length in enumerate(shape):
        share = (np.arange(length) + 0.5) / length
        if where is not None:
            share = (share * where.original[axis] * where.scale[axis] + where.offset[axis]) / where.size[axis]
        axes.append(2 * share - 1)
    grid = np.stack(np.meshgrid(axes[1], axes[0]), axis=-1)
    resized = torch.nn.functional.grid_sample(
        torch.tensor(values[None]).float(), torch.tensor(grid[None]).float(), padding_mode="border", align_corners=False
    )
    return resized[0].numpy(), (np.abs(grid) <= 1).all(axis=-1)


def summarise(records: Records, context: Context) -> Scores:
    confusion = records.total
    hits = confusion.diagonal()
    union = confusion.sum(0) + confusion.sum(1) - hits
    if not union.any():
        raise InputError("Every mask pixel is ignored, so there is nothing to score. Check --ignore-index.")
    overlap = 100 * ratio(hits, union)
    metrics = {"miou": float(overlap[union > 0].mean()), "pixel_accuracy": 100 * float(hits.sum() / confusion.sum())}
    if not context.options.per_class:
        return Scores(metrics)
    rows = tuple(
        {
            "index": int(at),
            "name": context.class_name(int(at), len(hits)),
            "pixels": int(confusion[at].sum()),
            "iou": float(overlap[at]),
        }
        for at in np.flatnonzero(union)
    )
    return Scores(metrics, per_class=rows, confusion=confusion)
