"""Multi-label scores: each column is a yes or a no of its own."""

from collections.abc import Iterator, Sequence

import numpy as np

from modeltool.core.output_spec import OutputSpec
from modeltool.verify.decisions.base import Clues, Decoder, Guess, Seen, whole_output
from modeltool.verify.decisions.scores import form_of, is_yes_or_no, tie_margin, yes_margin
from modeltool.verify.judging.agreement import SAME_LABELS, Tally, tally_of


def recognise(clues: Clues, name: str) -> Guess | None:
    array = clues.first(name)
    if array.dtype.kind != "f" or array.ndim != 2 or array.shape[1] < 2:
        return None
    rows = clues.columns(name)
    fit, evidence = is_yes_or_no(clues, name, rows), "a sigmoid on each column"
    return Guess(fit, (name,), evidence, {"scores": form_of(rows), "classes": array.shape[1]})


def decode(seen: Seen, spec: OutputSpec) -> np.ndarray:
    return seen.rows(spec.outputs[0])


def match(reference: Sequence[np.ndarray], other: Sequence[np.ndarray], spec: OutputSpec) -> Iterator[Tally]:
    """Counts the positions that say yes, for each label on the last axis."""
    tie = tie_margin(reference, spec)
    for pair in zip(reference, other, strict=True):
        ours, theirs = (yes_margin(scores, spec).reshape(-1, scores.shape[-1]) for scores in pair)
        is_firm, wanted = np.abs(ours) > tie, ours > 0
        said = np.where(is_firm, theirs > 0, wanted)
        counts = np.stack([flags.sum(0) for flags in (wanted & said, wanted, said, wanted & is_firm)])
        used = np.flatnonzero(counts.any(0))
        yield tally_of(used, *counts[:, used])


DECODER = Decoder(
    "multilabel", "multi-label scores", ("multilabel",), recognise, whole_output, decode, match, SAME_LABELS
)
