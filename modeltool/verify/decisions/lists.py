"""Lists whose length depends on the data, and whole numbers: chosen classes, tokens and rankings."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from modeltool.core.output_spec import OutputSpec
from modeltool.verify.decisions.base import Clues, Decoder, Fit, Guess, Seen
from modeltool.verify.decisions.tokens import tally_of_texts
from modeltool.verify.judging.agreement import (
    SAME_ENTRIES,
    SAME_RANKING,
    SAME_TOKENS,
    Detail,
    Kept,
    Tally,
    tally_of,
    tally_of_choices,
    tally_of_matches,
)

_NEAR = 0.1  # of a column's spread: rows of floats that lie this close are the same entry
_MOST_ROWS = 512  # that are looked for in the other list
_MOST_COLUMNS, _WIDE_ROWS = 16, 3  # wider rows may lie this many times as far apart, in the root mean square
_MEASURING = ("Round", "Floor", "Ceil", "Clip", "Mul", "Div", "ReduceSum", "CumSum")
_DEEPEST, _SECOND_PLACE = 100, Detail("the same second place", 20)


def recognise(clues: Clues, name: str) -> Guess | None:
    if name not in clues.varying:
        return None
    shapes = np.array([seen.outputs[name].shape for seen in clues.batches])
    changing = np.flatnonzero(np.ptp(shapes, axis=0))
    axis = int(changing[-1] if len(changing) else shapes[0].argmax())
    return Guess(Fit.CERTAIN, (name,), "its length depends on the data", {"axis": axis})


def decode(seen: Seen, spec: OutputSpec) -> list[np.ndarray]:
    """The one sample's entries, as rows."""
    array = np.moveaxis(seen.outputs[spec.outputs[0]], spec.axis, 0)
    return [array.reshape(len(array), int(np.prod(array.shape[1:])))]


def match(reference: Sequence[np.ndarray], other: Sequence[np.ndarray], spec: OutputSpec) -> Iterator[Tally]:
    everything = np.concatenate(reference)
    reach = _NEAR * everything.std(0) + 1e-6 if everything.dtype.kind == "f" and len(everything) else 0
    for ours, theirs in zip(reference, other, strict=True):
        if ours.dtype.kind in "iu" and ours.shape[1] == 1 and max(len(ours), len(theirs)) <= _MOST_ROWS:
            yield tally_of_texts(ours.ravel().tolist(), theirs.ravel().tolist())  # their order counts
            continue
        gaps = (np.abs(theirs - row.astype(np.float64)) for row in ours[:: 1 + len(ours) // _MOST_ROWS])
        if ours.shape[1] > _MOST_COLUMNS:  # among many values, some always stray
            found = [(np.square(gap).mean(1) <= _WIDE_ROWS**2 * np.square(reach).mean()).any() for gap in gaps]
        else:
            found = [(gap <= reach).all(1).any() for gap in gaps]
        hits = round(len(ours) * float(np.mean(found))) if found else 0
        yield tally_of_matches(min(hits, len(theirs)), len(ours), len(theirs))


def recognise_ids(clues: Clues, name: str) -> Guess | None:
    """Whole numbers name something, unless they were rounded or counted, or are pixels or samples of sound."""
    array = clues.first(name)
    if array.dtype.kind not in "biu":
        return None
    is_measured = clues.makers.get(name) in _MEASURING or (array.itemsize <= 2 and len(np.unique(array)) > 32)
    fit = Fit.POSSIBLE if is_measured else Fit.LIKELY if re.search("num|count|len", name) else Fit.CERTAIN
    return Guess(fit, (name,), "whole numbers")


def recognise_ranking(clues: Clues, name: str) -> Guess | None:
    array = clues.first(name)
    if array.dtype.kind not in "iu" or array.ndim < 2 or array.shape[-1] < 2:
        return None
    rows = np.sort(array.reshape(-1, array.shape[-1]))
    is_ranking = clues.makers.get(name) in ("TopK", "Gather", "GatherElements", None) and np.diff(rows).all()
    return Guess(Fit.CERTAIN if is_ranking else Fit.POSSIBLE, (name,), "rows of different whole numbers")


def match_rankings(reference: Sequence[np.ndarray], other: Sequence[np.ndarray], _: OutputSpec) -> Iterator[Tally]:
    """Near-equal entries swap at the slightest noise, so a row counts by its average overlap (Webber and others, 2010).

    That is the mean over d of the share of the reference's first d entries that are among the other's first d.
    """
    for pair in zip(reference, other, strict=True):
        ours, theirs = (side.reshape(-1, side.shape[-1])[:_MOST_ROWS, :_DEEPEST] for side in pair)
        depths = np.arange(ours.shape[1])
        is_same = ours[:, :, None] == theirs[:, None]
        shared_from = np.where(is_same.any(2), np.maximum(is_same.argmax(2), depths), len(depths))
        overlaps = ((shared_from[..., None] <= depths).sum(1) / (depths + 1)).mean(1)
        second = Kept(_SECOND_PLACE, np.zeros(len(ours)), is_same[:, 1, 1])
        yield tally_of(np.zeros(len(ours)), is_same[:, 0, 0], *np.ones((3, len(ours))), overlaps, details=(second,))


def match_ids(reference: Sequence[np.ndarray], other: Sequence[np.ndarray], spec: OutputSpec) -> Iterator[Tally]:
    return (tally_of_choices(ours.ravel(), theirs.ravel()) for ours, theirs in zip(reference, other, strict=True))


def _rows(seen: Seen, spec: OutputSpec) -> np.ndarray:
    return seen.rows(spec.outputs[0])


DECODER = Decoder("list", "a list", (), recognise, lambda _: (), decode, match, SAME_ENTRIES)
IDS = Decoder(
    "ids", "chosen classes", ("classification", "tokens"), recognise_ids, lambda _: (), _rows, match_ids, SAME_TOKENS
)
RANKING = Decoder(
    "ranking", "rankings", ("classification",), recognise_ranking, lambda _: (), _rows, match_rankings, SAME_RANKING
)
