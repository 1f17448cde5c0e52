"""Queries and passages: the mean reciprocal rank of the first relevant passage, and the recall among the best ten.

An embedding model searches all the passages of the data. A cross-encoder ranks those that are listed with the query.
"""

from collections import defaultdict

import numpy as np

from modeltool.core.errors import InputError
from modeltool.verify.intervals import of_mean
from modeltool.verify.tasks.base import Context, Records, Scores
from modeltool.verify.tasks.similarity import record, similarities, statistics

__all__ = ["SCORE", "record", "summarise"]

SCORE = None


def summarise(records: Records, context: Context) -> Scores:
    columns, texts = records.columns, context.data.source.pairs.texts  # type: ignore[union-attr]
    rows_of: dict[str, list[int]] = defaultdict(list)
    for row, number in enumerate(columns["id"]):
        rows_of[texts[number][0]].append(row)
    _, firsts, passages = np.unique(
        np.array([texts[number][1] for number in columns["id"]], object), return_index=True, return_inverse=True
    )
    corpus = columns["embeddings"][firsts, 1] if "embeddings" in columns else None
    if corpus is None and columns["label"].min() > 0:
        raise InputError("A cross-encoder needs passages to rank lower, too. Add rows with a `label` of 0.")
    found = []
    for rows in rows_of.values():
        is_relevant = columns["label"][rows] > 0
        if corpus is None:
            scores, wanted = columns["prediction"][rows], np.flatnonzero(is_relevant)
        else:
            scores = similarities(columns["embeddings"][rows[0], 0], corpus, context)
            wanted = np.unique(passages[rows][is_relevant])
        if len(wanted):
            ranks = statistics().rankdata(-scores, "max")[wanted]  # a tie counts against the model
            found.append((100 / ranks.min(), 100 * (ranks <= 10).mean()))
    if not found:
        raise InputError(f"No query of '{context.data.label}' has a passage with a label above 0.")
    figures = dict(zip(("mrr", "recall_at_10"), np.array(found).T, strict=True))
    intervals = {name: of_mean(values) for name, values in figures.items()}
    return Scores({name: float(values.mean()) for name, values in figures.items()}, intervals)
