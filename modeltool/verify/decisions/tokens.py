"""Sequences of scores: a token for each position, or CTC frames that collapse into a text."""

import difflib
from collections.abc import Iterator, Sequence

import numpy as np

from modeltool.core.output_spec import OutputSpec
from modeltool.verify.decisions import classes
from modeltool.verify.decisions.base import Clues, Decoder, Fit, Guess, Seen, whole_output
from modeltool.verify.decisions.scores import choices, competition, sums_to_one, tie_margin
from modeltool.verify.judging.agreement import SAME_TEXT, SAME_TOKENS, Tally, tally_of_matches

_LEAST_BLANK_SHARE = 0.3


def recognise(clues: Clues, name: str) -> Guess | None:
    array = clues.first(name)
    if array.dtype.kind != "f" or array.ndim != 3 or min(array.shape[1:]) < 2:
        return None
    rows = clues.columns(name)
    fit, evidence = competition(clues, name, rows)
    if "logits" in name.lower():
        fit, evidence = Fit.CERTAIN, "its name"
    elif fit == Fit.LIKELY or "hidden" in name or clues.makers.get(name) == "LayerNormalization":
        fit = Fit.POSSIBLE
    scores = "probabilities" if sums_to_one(rows) else "logits"
    return Guess(fit, (name,), evidence, {"scores": scores, "classes": rows.shape[1]})


def recognise_ctc(clues: Clues, name: str) -> Guess | None:
    if (guess := recognise(clues, name)) is None:
        return None
    wins = np.bincount(clues.columns(name).argmax(1), minlength=guess.details["classes"])
    blank = max(0, len(wins) - 1, key=wins.__getitem__)
    details = guess.details | {"background": blank}
    if "forctc" in clues.architecture:
        is_mostly_blank = wins.max() >= _LEAST_BLANK_SHARE * wins.sum()
        details["background"] = int(wins.argmax()) if is_mostly_blank else blank
        return Guess(Fit.CERTAIN, (name,), "the architecture", details)
    reads_tokens = any(array.dtype.kind == "i" and array.ndim == 2 for array in clues.batches[0].inputs.values())
    is_ctc = not reads_tokens and wins[blank] >= _LEAST_BLANK_SHARE * wins.sum() and len(wins) > 8
    return Guess(guess.fit if is_ctc else Fit.POSSIBLE, (name,), f"{guess.evidence}, mostly blank", details)


def decode(seen: Seen, spec: OutputSpec) -> list[np.ndarray]:
    """For each sample, positions × classes, without the padding."""
    array = seen.rows(spec.outputs[0])
    padding = seen.padding(array)
    return list(array) if padding is None else [rows[~filled] for rows, filled in zip(array, padding, strict=True)]


def collapsed(frames: np.ndarray, blank: int | None) -> np.ndarray:
    """CTC's text: runs of one class count once, and blanks go."""
    return frames[(np.diff(frames, prepend=-1) != 0) & (frames != blank)]


def tally_of_texts(ours: Sequence[object], theirs: Sequence[object]) -> Tally:
    blocks = difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()
    return tally_of_matches(sum(block.size for block in blocks), len(ours), len(theirs))


def match_ctc(reference: Sequence[np.ndarray], other: Sequence[np.ndarray], spec: OutputSpec) -> Iterator[Tally]:
    tie = tie_margin(reference, spec)
    for ours, theirs in zip(reference, other, strict=True):
        yield tally_of_texts(
            *(collapsed(choice, spec.background).tolist() for choice in choices(ours, theirs, spec, tie)[:2])
        )


CTC = Decoder("ctc", "CTC sequences", ("ctc",), recognise_ctc, whole_output, decode, match_ctc, SAME_TEXT)
DECODER = Decoder("tokens", "token sequences", ("tokens",), recognise, whole_output, decode, classes.match, SAME_TOKENS)
