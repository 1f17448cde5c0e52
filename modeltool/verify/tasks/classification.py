"""Single-label classification: top-k, cross-entropy, and per-class figures."""

from collections.abc import Mapping

import numpy as np

from modeltool.core.errors import InputError
from modeltool.core.limits import MAX_CLASSES
from modeltool.core.messages import warn
from modeltool.load.data.dataset import Batch
from modeltool.verify.intervals import wilson
from modeltool.verify.tasks.base import TINY, Context, Records, Scores, ratio

SCORE = "top1"


def record(outputs: Mapping[str, np.ndarray], batch: Batch, context: Context) -> Records:
    values = context.output(outputs, batch).astype(np.float64).reshape(len(batch.ids), -1)
    classes, options = values.shape[1], context.options
    if options.per_class:  # at the first batch, and not once all are scored
        _require_few(classes)
    labels, ids = context.labels(batch, classes).reshape(len(values), -1), batch.ids
    is_soft = labels.shape[1] > 1
    if is_soft and labels.shape[1] != classes:
        raise InputError(f"The labels have {labels.shape[1]} columns, and the model has {classes} outputs.")
    if is_soft and not np.allclose(labels.sum(1), 1, atol=1e-2):
        raise InputError("Some label rows do not sum to 1. For several labels a sample, pass --task multilabel.")
    truth = labels.argmax(1) if is_soft else labels[:, 0]
    used = truth != options.ignore_index
    values, labels, truth, ids = values[used], labels[used], truth[used], ids[used]
    context.require_in_range(truth, ids, classes)
    truth = truth.astype(np.int64)

    weights = np.array(options.class_weights or [1.0] * classes)
    if len(weights) != classes:
        raise InputError(f"--class-weights has {len(weights)} values, and the model has {classes} classes.")
    target = labels.astype(np.float64) if is_soft else np.arange(classes) == truth[:, None]
    target = weights * (target * (1 - options.label_smoothing) + options.label_smoothing / classes)
    shifted = values - values.max(1, keepdims=True)
    from_logits = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))  # log-probabilities stay as they are
    own = np.take_along_axis(values, truth[:, None], 1)
    # As in argmax, a tie goes to the lower index.
    rank = (values > own).sum(1) + ((values == own) & (np.arange(classes) < truth[:, None])).sum(1)
    columns = {
        "id": ids,
        "label": truth,
        "prediction": values.argmax(1),
        "score": rank == 0,
        "rank": rank,
        "loss_logits": -(target * np.where(target > 0, from_logits, 0)).sum(1),
        "loss_probabilities": -(target * np.log(values.clip(min=TINY))).sum(1),
        # torch's cross_entropy divides by the labels' weights, but for soft labels by their count.
        "weight": np.ones(len(truth)) if is_soft else weights[truth],
        "sums_to_one": (values >= 0).all(1) & np.isclose(values.sum(1), 1, atol=0.02),
        "is_log_softmax": np.isclose(values.max(1), from_logits.max(1), atol=1e-3),
        "classes": np.full(len(truth), classes, np.int32),
    }
    return Records(columns)


def summarise(records: Records, context: Context) -> Scores:
    columns = records.columns
    classes = int(columns["classes"][0])
    kind = "probabilities" if context.is_probabilities(columns["sums_to_one"]) else "logits"
    hits = {f"top{k}": columns["rank"] < k for k in sorted({1, 5, *context.options.top_k})}
    metrics = {name: 100 * float(hit.sum()) / len(hit) for name, hit in hits.items()}
    metrics["loss"] = float(ratio(columns[f"loss_{kind}"].sum(), columns["weight"].sum()))
    if kind == "logits" and columns["is_log_softmax"].all():
        kind = "log-probabilities"
    warn_near_chance(columns["score"], classes)
    intervals = {name: wilson(hit) for name, hit in hits.items()}
    if not context.options.per_class:
        return Scores(metrics, intervals, output_kind=kind)
    confusion = confusion_matrix(columns["label"], columns["prediction"], classes)
    return Scores(metrics, intervals, per_class(confusion, context), confusion, kind)


def _require_few(classes: int) -> None:
    if classes > MAX_CLASSES:
        raise InputError(f"Per-class figures allow at most {MAX_CLASSES:,} classes, and this model has {classes:,}.")


def confusion_matrix(labels: np.ndarray, predictions: np.ndarray, classes: int) -> np.ndarray:
    _require_few(classes)
    cells = labels.astype(np.int64) * classes + predictions
    return np.bincount(cells, minlength=classes**2).reshape(classes, classes)


def per_class(confusion: np.ndarray, context: Context) -> tuple[dict, ...]:
    hits, support, predicted = confusion.diagonal(), confusion.sum(1), confusion.sum(0)
    return tuple(
        {
            "index": int(index),
            "name": context.class_name(int(index), len(confusion)),
            "samples": int(support[index]),
            "recall": 100 * float(ratio(hits[index], support[index])),
            "precision": 100 * float(ratio(hits[index], predicted[index])),
            "f1": 200 * float(ratio(hits[index], support[index] + predicted[index])),
        }
        for index in np.flatnonzero(support + predicted)
    )


def warn_near_chance(hits: np.ndarray, classes: int) -> None:
    chance = 100 / classes
    if len(hits) >= 20 and 100 * hits.mean() < min(max(2 * chance, chance + 3), chance + 10):
        warn(
            f"Accuracy is {100 * hits.mean():.1f} %, and chance is {chance:.1f} %. Likely causes: labels in "
            "another order (--classes), wrong preprocessing (--mean, --std, --color), a wrong --arch, or an "
            "untrained model."
        )
