"""Class scores: one class wins for each sample. A lone score is a yes or a no."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from modeltool.core.output_spec import OutputSpec
from modeltool.verify.decisions.base import Clues, Decoder, Fit, Guess, Section, Seen
from modeltool.verify.decisions.scores import choices, competition, form_of, is_yes_or_no, sums_to_one, tie_margin
from modeltool.verify.judging.agreement import SAME_CLASS, Detail, Kept, Tally, tally_of_choices

_WIDEST_IN_DOUBT = 63  # a wider vector with no sign of classes is more often an embedding
IMAGENET_CLASSES = 1000
_FEWEST_TO_RANK, _RUNNERS_UP = 20, Detail("the best five classes", 40)


def recognise(clues: Clues, name: str) -> Guess | None:
    array = clues.first(name)
    if array.dtype.kind != "f" or array[0].size != max(array.shape[1:], default=1):
        return None
    width = array[0].size
    rows = np.concatenate(
        [batch.rows(name).reshape(-1, width) for batch in clues.batches if batch.rows(name)[0].size == width]
    )
    fit, evidence = competition(clues, name, rows) if width > 1 else (is_yes_or_no(clues, name, rows), "a sigmoid")
    is_sigmoid = form_of(rows) == "probabilities" and not sums_to_one(rows)
    is_from_a_zoo = clues.architecture.startswith(("timm:", "torchvision:"))
    if width > 1 and not is_sigmoid:
        if width == clues.class_count:
            fit, evidence = Fit.CERTAIN, "the model's class names"
        elif "logits" in name.lower():
            fit, evidence = Fit.CERTAIN, "its name"
        elif is_from_a_zoo and width == IMAGENET_CLASSES:
            fit, evidence = Fit.CERTAIN, "the architecture"
        elif fit == Fit.LIKELY and width > _WIDEST_IN_DOUBT:
            fit = Fit.POSSIBLE
        elif fit == Fit.LIKELY and is_from_a_zoo and width > 4:
            fit, evidence = Fit.CERTAIN, "the architecture"
    return Guess(fit, (name,), evidence, {"scores": form_of(rows), "classes": width})


def decode(seen: Seen, spec: OutputSpec) -> np.ndarray:
    """Samples × 1 × classes. Where the classes are positions in a text, padding cannot win."""
    rows = seen.rows(spec.outputs[0]).reshape(seen.count, -1)
    padding = seen.padding(rows)
    return (rows if padding is None else np.where(padding, -np.inf, rows))[:, None]


def match(reference: Sequence[np.ndarray], other: Sequence[np.ndarray], spec: OutputSpec) -> Iterator[Tally]:
    tie = tie_margin(reference, spec)
    for ours, theirs in zip(reference, other, strict=True):
        tally = tally_of_choices(*choices(ours, theirs, spec, tie))
        is_ranked = spec.scores == "logits" and ours.size == ours.shape[-1] >= _FEWEST_TO_RANK
        yield replace(tally, details=(_runners_up(ours.ravel(), theirs.ravel()),)) if is_ranked else tally


def _runners_up(ours: np.ndarray, theirs: np.ndarray) -> Kept:
    """Whether the other model's second to fifth choices are among the reference's best five, or tie with those."""
    ranked = np.sort(ours[np.isfinite(ours)])[::-1]
    bound = ranked[:5][-1] - 0.1 * (ranked[0] - np.median(ranked)) if len(ranked) > 5 else -np.inf
    return Kept(_RUNNERS_UP, np.zeros(4), ours[np.argsort(-theirs)[1:5]] >= bound)


def sections(spec: OutputSpec) -> list[Section]:
    def take(seen: Seen) -> np.ndarray:
        rows = seen.rows(name).reshape(seen.count, -1)
        return rows if seen.padding(rows) is None else rows[..., None]

    name = spec.outputs[0]
    return [Section(name, take, scores=spec.scores)]


DECODER = Decoder(
    "classes", "class scores", ("classification", "binary"), recognise, sections, decode, match, SAME_CLASS
)
