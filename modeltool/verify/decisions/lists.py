"""Lists whose length depends on the data, such as the positions that pass a threshold, and chosen classes."""

from collections.abc import Iterator, Sequence

import numpy as np

from modeltool.core.output_spec import OutputSpec
from modeltool.verify.decisions.base import Clues, Decoder, Fit, Guess, Seen
from modeltool.verify.judging.agreement import SAME_ENTRIES, SAME_TOKENS, Tally, tally_of_choices, tally_of_matches

_NEAR = 0.1  # of a column's spread: rows of floats that lie this close are the same entry
_MOST_ROWS = 512  # that are looked for in the other list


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
        some = ours[:: 1 + len(ours) // _MOST_ROWS]
        found = [(np.abs(theirs - row.astype(np.float64)) <= reach).all(1).any() for row in some]
        hits = round(len(ours) * float(np.mean(found))) if found else 0
        yield tally_of_matches(min(hits, len(theirs)), len(ours), len(theirs))


def recognise_ids(clues: Clues, name: str) -> Guess | None:
    return Guess(Fit.LIKELY, (name,), "whole numbers") if clues.first(name).dtype.kind in "biu" else None


def match_ids(reference: Sequence[np.ndarray], other: Sequence[np.ndarray], spec: OutputSpec) -> Iterator[Tally]:
    return (tally_of_choices(ours.ravel(), theirs.ravel()) for ours, theirs in zip(reference, other, strict=True))


DECODER = Decoder("list", "a list", (), recognise, lambda _: (), decode, match, SAME_ENTRIES)
IDS = Decoder(
    name="ids",
    kind="chosen classes",
    tasks=("classification", "tokens"),
    recognise=recognise_ids,
    sections=lambda _: (),
    decode=lambda seen, spec: seen.rows(spec.outputs[0]),
    match=match_ids,
    rule=SAME_TOKENS,
)
