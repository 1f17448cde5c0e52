"""Scored pairs of texts: Spearman's rank correlation between the model's scores and the labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from modeltool.core.errors import InputError, missing_extra
from modeltool.load.data.dataset import Batch
from modeltool.load.data.prepare import prepare
from modeltool.verify.tasks.base import TINY, Context, Records, Scores

SCORE = None


def statistics() -> Any:
    try:
        from scipy import stats
    except ImportError:
        raise missing_extra("Scoring pairs of texts", "transformers") from None
    return stats


def record(outputs: Mapping[str, np.ndarray], batch: Batch, context: Context) -> Records:
    """A cross-encoder's score of each pair, or the embeddings of its two texts."""
    pairs, spec = getattr(context.data.source, "pairs", None), context.data.spec
    if pairs is None or getattr(context.data.source, "class_names", None):
        raise InputError("This task needs a table with two columns of text and a numeric label. See --input-key.")
    values, columns = context.output(outputs, batch), {"id": batch.ids, "label": np.asarray(batch.targets)}
    if pairs.other is None:
        if values[0].size > 2:
            raise InputError("Pairs need a cross-encoder with one score, or a model with a `sentence_embedding`.")
        values = values.reshape(len(values), -1)
        return Records(columns | {"prediction": values[:, 0] if values.shape[1] == 1 else values[:, 1] - values[:, 0]})
    assert context.runner is not None
    both = np.stack([values, values], axis=1)
    for row, number in enumerate(batch.ids.tolist()):
        inputs = {name: array[None] for name, array in prepare(pairs.other(number), spec, None)[0].items()}
        single = Batch(inputs, batch.ids[row : row + 1], None, [None])
        both[row, 1 - number % 2] = context.output(context.runner(inputs), single)[0]
    scores = [similarities(first, second[None], context)[0] for first, second in both]
    return Records(columns | {"prediction": np.array(scores), "embeddings": both})


def similarities(vector: np.ndarray, others: np.ndarray, context: Context) -> np.ndarray:
    """How alike the vector is to each of the others, by the measure that the model was trained for."""
    measure = context.data.spec.embedder.similarity if context.data.spec.embedder else "cosine"
    if measure in ("euclidean", "manhattan"):
        return -np.linalg.norm(others - vector, 2 if measure == "euclidean" else 1, axis=1)
    lengths = np.sqrt(np.einsum("ij,ij->i", others, others) * (vector @ vector)).clip(TINY)
    return others @ vector / (lengths if measure == "cosine" else 1)


def summarise(records: Records, context: Context) -> Scores:
    scores, labels = records.columns["prediction"], records.columns["label"]
    if np.ptp(labels) == 0:
        raise InputError(f"Every pair of '{context.data.label}' has the same score, so there is no order to compare.")
    return Scores({"spearman": 100 * float(statistics().spearmanr(scores, labels).statistic) if np.ptp(scores) else 0})
