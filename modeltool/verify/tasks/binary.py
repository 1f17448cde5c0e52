"""Binary and multi-label classification: each output is a yes or no of its own."""

from collections.abc import Mapping

import numpy as np

from modeltool.core.errors import InputError
from modeltool.load.data.dataset import Batch
from modeltool.verify.intervals import wilson
from modeltool.verify.tasks.base import TINY, Context, Records, Scores, ratio
from modeltool.verify.tasks.classification import confusion_matrix, warn_near_chance

SCORE = "top1"


def record(outputs: Mapping[str, np.ndarray], batch: Batch, context: Context) -> Records:
    values = context.output(outputs, batch).reshape(len(batch.ids), -1)
    labels = context.labels(batch, 2).reshape(len(values), -1)
    if values.shape[1] == 2 and labels.shape[1] == 1:  # softmax over two logits is the sigmoid of their gap
        is_softmax = (values >= 0).all() and np.allclose(values.sum(1), 1, atol=1e-3)
        values = values[:, 1:] if is_softmax else values[:, 1:] - values[:, :1]
    if labels.shape != values.shape:
        raise InputError(f"The labels have {labels.shape[1]} column(s), and the model {values.shape[1]} outputs.")
    used = (labels != context.options.ignore_index).all(1)
    context.require_in_range((labels[used] * 1.0).round().ravel(), batch.ids[used].repeat(labels.shape[1]), 2)
    return Records({"id": batch.ids[used], "output": values[used], "label": labels[used] > 0.5})


def summarise(records: Records, context: Context) -> Scores:
    columns = records.columns
    values, truth = columns["output"].astype(np.float64), columns["label"]
    is_probability = context.is_probabilities((values >= 0) & (values <= 1))
    if is_probability:
        log_yes, log_no = np.log(values.clip(min=TINY)), np.log((1 - values).clip(min=TINY))
    else:
        log_yes, log_no = -np.logaddexp(0, -values), -np.logaddexp(0, values)
    said = (values if is_probability else np.exp(log_yes)) > context.threshold
    right = (said == truth).all(1)
    columns.update(prediction=said, score=right)
    hits, mentions = (said & truth).sum(0), said.sum(0) + truth.sum(0)
    areas = np.array([auroc(values[:, at], truth[:, at]) for at in range(truth.shape[1])])
    metrics = {
        "top1": 100 * float(right.mean()),
        "loss": -float(np.where(truth, log_yes, log_no).mean()),
        "f1": 200 * float(ratio(hits, mentions).mean()),
        "auroc": float(np.nanmean(areas)) if np.isfinite(areas).any() else np.nan,
    }
    confusion = None
    if truth.shape[1] > 1:
        metrics["f1_micro"] = 200 * float(ratio(hits.sum(), mentions.sum()))
    else:
        warn_near_chance(right, 2)
        confusion = confusion_matrix(truth[:, 0], said[:, 0], 2) if context.options.per_class else None
    rows = tuple(
        {
            "index": at,
            "name": context.class_name(at, truth.shape[1]),
            "samples": int(truth[:, at].sum()),
            "f1": 200 * float(ratio(hits[at], mentions[at])),
            "auroc": float(areas[at]),
        }
        for at in range(truth.shape[1] if context.options.per_class else 0)
    )
    return Scores(metrics, {"top1": wilson(right)}, rows, confusion, "probabilities" if is_probability else "logits")


def auroc(scores: np.ndarray, truth: np.ndarray) -> float:
    """In percent: how often a positive outscores a negative, with a tie as a half."""
    positives, negatives = scores[truth], np.sort(scores[~truth])
    if not len(positives) or not len(negatives):
        return np.nan
    below = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    return 50 * float(below.mean()) / len(negatives)
