"""Embeddings: what counts is which samples lie near each other."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from modeltool.core.output_spec import OutputSpec
from modeltool.verify.decisions.base import Clues, Decoder, Fit, Guess, Seen, whole_output
from modeltool.verify.judging.agreement import SAME_NEIGHBOURS, Tally, tally_of_matches

EMBEDDING_NAMES = re.compile(r"embed|hidden_state|pooler|feature", re.IGNORECASE)
_NEIGHBOURS, _LEAST_WIDTH = 5, 32
_TIE = 0.05  # of the spread of the similarities
_MOST_NEARER = 0.25  # the share of the reference's vectors that may lie nearer to a sample than its own does
_MOST_SAMPLES = 2048  # in one search for neighbours


def recognise(clues: Clues, name: str) -> Guess | None:
    array = clues.first(name)
    if array.dtype.kind != "f" or array.ndim not in (2, 3) or array.shape[-1] < 2:
        return None
    fit, evidence = Fit.POSSIBLE, "its shape"
    if array.shape[-1] >= 8 and EMBEDDING_NAMES.search(name):
        fit, evidence = Fit.CERTAIN, "its name"
    elif array.shape[-1] >= 8 and np.allclose(np.linalg.norm(clues.columns(name), axis=1), 1, atol=1e-2):
        fit, evidence = Fit.CERTAIN, "vectors of length 1"
    elif array.shape[-1] >= _LEAST_WIDTH and (array.ndim == 2 or clues.makers.get(name) == "LayerNormalization"):
        fit, evidence = Fit.LIKELY, "a wide vector with no sign of classes"
    return Guess(fit, (name,), evidence)


def decode(seen: Seen, spec: OutputSpec) -> np.ndarray:
    """A vector of length 1 for each sample. A sequence of vectors is averaged."""
    array = seen.rows(spec.outputs[0]).astype(np.float64)
    if array.ndim == 3:
        padding = seen.padding(array)
        array = (array if padding is None else np.where(padding[..., None], 0, array)).sum(1)
    return array / np.linalg.norm(array, axis=1, keepdims=True).clip(min=1e-30)


def match(reference: Sequence[np.ndarray], other: Sequence[np.ndarray], spec: OutputSpec) -> Iterator[Tally]:
    for group in np.array_split(np.arange(len(reference)), -(-len(reference) // _MOST_SAMPLES)):
        yield from _neighbours(np.array([reference[at] for at in group]), np.array([other[at] for at in group]))


def _neighbours(reference: np.ndarray, other: np.ndarray) -> Iterator[Tally]:
    # With few samples a neighbour would be kept by chance, so at most a fifth of them count as near.
    count = min(_NEIGHBOURS, len(reference) // 5)
    ours, theirs = reference @ reference.T, other @ other.T
    tie = max(_TIE * ours[~np.eye(len(ours), dtype=bool)].std(), 1e-9) if count else 0
    for similarities in (ours, theirs):
        np.fill_diagonal(similarities, -np.inf)
    # A space that was turned keeps its neighbours, and yet finds nothing in an index of the reference's vectors.
    across = other @ reference.T
    is_in_place = (across > across.diagonal()[:, None] + tie).mean(1) <= _MOST_NEARER
    for wanted, found, counts in zip(ours, theirs, is_in_place, strict=True):
        bound = np.sort(wanted)[-count] - tie
        hits = int((wanted[np.argsort(-found)[:count]] >= bound).sum() * counts)
        is_firm = (wanted >= bound).sum() <= len(wanted) / 2
        yield tally_of_matches(hits, count, count, firm=int(is_firm and count > 0))


DECODER = Decoder(
    "embeddings",
    "embeddings",
    ("embedding", "similarity", "retrieval"),
    recognise,
    whole_output,
    decode,
    match,
    SAME_NEIGHBOURS,
)
