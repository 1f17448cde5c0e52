"""Semantic segmentation, scored at the resolution of the masks."""

from collections.abc import Mapping

import numpy as np

from modeltool.core.errors import InputError
from modeltool.load.data.dataset import Batch
from modeltool.load.data.images import Framing
from modeltool.verify.decisions.scores import sigmoid
from modeltool.verify.tasks.base import Context, Records, Scores, ratio
from modeltool.verify.tasks.classification import confusion_matrix

SCORE = "pixel accuracy per image"
_USUAL_VOID, _VOID_TOKEN = 255, -100  # as Pascal VOC and Hugging Face mark what has no label


def class_axis(outputs: tuple[int, ...], mask: tuple[int, ...]) -> int:
    """The axis of a batch's outputs that one sample's mask lacks. Sequences usually have it last, and maps first."""
    return -1 if mask == outputs[1:-1] and (len(outputs) == 3 or mask != outputs[2:]) else 1


def is_void(mask: np.ndarray, classes: int, ignored: int | None) -> np.ndarray:
    usual = [_VOID_TOKEN, _USUAL_VOID] if classes <= _USUAL_VOID else [_VOID_TOKEN]
    return np.isin(mask, usual if ignored is None else ignored)


def record(outputs: Mapping[str, np.ndarray], batch: Batch, context: Context) -> Records:
    maps = context.output(outputs, batch)
    if maps.ndim < 3 or batch.targets is None:
        raise InputError(f"Segmentation needs outputs of samples × classes × height × width, not {maps.shape}.")
    masks, positions = batch.targets, np.squeeze(batch.targets[0]).shape
    maps = np.moveaxis(maps, class_axis(maps.shape, positions), 1)
    if maps.ndim != 4:  # a sequence or a volume is scored as one row of pixels
        size = maps[0, 0].size
        if any(np.size(mask) % size for mask in masks):
            raise InputError(f"Labels of the shape {positions} do not fit outputs of {maps.shape[1:]}. See --task.")
        maps, masks = maps.reshape(*maps.shape[:2], 1, size), [np.reshape(mask, (-1, 1, size)) for mask in masks]
    # A mask for each channel says yes or no on its own, and all of them are pooled.
    is_binary, ignored = maps.shape[1] == 1 or np.prod(np.shape(masks[0])[:-2]) > 1, context.options.ignore_index
    classes = 2 if is_binary else maps.shape[1]
    total, accuracies = np.zeros((classes, classes), np.int64), []
    for values, mask, framing, number in zip(maps, masks, batch.framings, batch.ids, strict=True):
        mask = np.reshape(mask, (-1, *np.shape(mask)[-2:]))
        resized, seen = _at_mask(values, mask.shape[1:], framing)
        seen = seen & ~(mask == ignored if is_binary else is_void(mask, classes, ignored))
        if not is_binary:
            truth, said = mask[seen], resized.argmax(0)[None]
        elif len(mask) != len(values):
            raise InputError(f"The masks have {len(mask)} channels, and the model's output has {len(values)}.")
        elif len(mask) > 1 and (mask.sum(0) == 1).all():
            truth, said = (mask[seen] * 1.0).round(), resized == resized.max(0)
        else:
            is_probability = context.is_probabilities((values >= 0) & (values <= 1))
            said = (resized if is_probability else sigmoid(resized)) > context.threshold
            truth = np.where(mask[seen] == 255, 1.0, mask[seen]).round()  # black-and-white masks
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
