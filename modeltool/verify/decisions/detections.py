"""What all detectors share: from scored boxes to final ones, and matching two sets of those."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from modeltool.core.output_spec import OutputSpec
from modeltool.verify.boxes import matches, overlaps, paired_overlaps
from modeltool.verify.decisions.base import Clues, Decoder, Guess, Section, Seen
from modeltool.verify.decisions.instances import comparison_for
from modeltool.verify.judging.agreement import (
    CLOSE,
    FIRM,
    HITS,
    SAID,
    SAME_BOXES,
    WANTED,
    Detail,
    Kept,
    Tally,
    tally_of,
)

_TIE = 0.03  # a box whose score moves less than this may cross the threshold
_OVERLAPS = np.linspace(0.5, 0.95, 10)  # as COCO's mAP has them
_FIT = Detail("the fit of the boxes that are found again, over IoU 0.5 to 0.95", 75)
_MOST_CANDIDATES = 30_000


@dataclass(frozen=True)
class Cut:
    """How scored boxes are thinned out."""

    least_score: float
    most_overlap: float = 0.45
    most_boxes: int = 300
    every_class: bool = False  # a box may be reported under several classes


Read = Callable[[Seen, OutputSpec, Cut], Iterable[np.ndarray]]


@dataclass(frozen=True)
class Layout:
    """One way of laying out detections. `read` gives each sample's boxes, as rows of x1, y1, x2, y2, score, class.

    Any mask coefficients, key points or corners follow those.
    """

    name: str
    recognise: Callable[[Clues, str], Guess | None]
    sections: Callable[[OutputSpec], Iterable[Section]]
    read: Read
    for_map: Cut  # as the family's own validation does it
    most_overlap: float = Cut.most_overlap  # in the NMS of its own predictions
    read_instances: Read | None = None  # with masks or key points
    scores_overlap: bool = False

    @property
    def decoder(self) -> Decoder:
        def decode(seen: Seen, spec: OutputSpec) -> Iterable[np.ndarray]:
            return (self.read_instances or self.read)(seen, spec, Cut((spec.threshold or 0) - _TIE))

        steps = self.recognise, self.sections, decode, match
        return Decoder(self.name, "detections", ("detection",), *steps, SAME_BOXES, self.scores_overlap)


def box_form(boxes: np.ndarray) -> str:
    """Whether rows of four numbers are two corners, a centre and a size, or offsets from anchors."""
    if (boxes[:, :2] < 0).mean() > 0.3:  # few boxes start outside the picture
        return "anchors"
    if (boxes[:, 2:] >= boxes[:, :2]).all(1).mean() > 0.95:
        return "corners"
    return "centres" if (boxes[:, 2:] >= 0).all(1).mean() > 0.99 else "anchors"


def corners(boxes: np.ndarray, spec: OutputSpec, scale: tuple[int, int] | None = None) -> np.ndarray:
    """Rows of x1, y1, x2, y2. `scale` is the height and width that boxes in shares of the image are stretched to."""
    if spec.boxes == "anchors":  # their places are not known, so each gets one of its own
        return np.arange(len(boxes))[:, None] * [2.0, 0, 2, 0] + [0, 0, 1, 1]
    if spec.boxes == "centres":
        boxes = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
    return boxes * np.tile(scale[::-1], 2) if scale else boxes


def in_shares(boxes: np.ndarray) -> bool:
    return bool(np.median(np.abs(boxes[:: 1 + len(boxes) // 512])) < 1.5)


def scored(boxes: np.ndarray, chances: np.ndarray, cut: Cut, *further: np.ndarray) -> np.ndarray:
    """The boxes that score enough, the best first. `chances` is boxes × classes."""
    rows = np.flatnonzero(chances.max(1) >= cut.least_score)
    if cut.every_class:
        among, labels = np.nonzero(chances[rows] >= cut.least_score)
        rows = rows[among]
    else:
        labels = chances[rows].argmax(1)
    order = np.argsort(-chances[rows, labels], kind="stable")[:_MOST_CANDIDATES]
    rows, labels = rows[order], labels[order]
    return np.column_stack([boxes[rows], chances[rows, labels], labels, *(part[rows] for part in further)])


def suppressed(found: np.ndarray, cut: Cut) -> np.ndarray:
    """Non-maximum suppression within each class."""
    kept: list[np.ndarray] = []
    while len(found) and len(kept) < cut.most_boxes:
        kept.append(found[0])
        rest = found[1:]
        found = rest[(rest[:, 5] != found[0, 5]) | (overlaps(found[:1, :4], rest[:, :4])[0] <= cut.most_overlap)]
    return np.array(kept).reshape(-1, found.shape[1])


def _pairs(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    return matches(*({"boxes": a[:, :4], "scores": a[:, 4], "labels": a[:, 5]} for a in (ours, theirs)))


def overlaps_of_found(reference: Sequence[np.ndarray], other: Sequence[np.ndarray], spec: OutputSpec) -> np.ndarray:
    """The IoU of each of the reference's confident boxes that the other model finds again."""
    found = [np.zeros(0)]
    for ours, theirs in zip(reference, other, strict=True):
        confident = ours[ours[:, 4] >= (spec.threshold or 0)]
        rows, columns = _pairs(confident, theirs)
        found.append(paired_overlaps(confident[rows, :4], theirs[columns, :4]))
    return np.concatenate(found)


def match(reference: Sequence[np.ndarray], other: Sequence[np.ndarray], spec: OutputSpec) -> Iterator[Tally]:
    compare = comparison_for(np.concatenate(reference))
    for ours, theirs in zip(reference, other, strict=True):
        rows, columns = _pairs(ours, theirs)
        # A full list was cut off at its last score, so that is its threshold.
        threshold = max(spec.threshold or 0, ours[:, 4].min() + _TIE if len(ours) == Cut.most_boxes else 0)
        wanted, said = ours[:, 4] >= threshold, theirs[:, 4] >= threshold
        is_tie = np.abs(ours[rows, 4] - theirs[columns, 4]) <= _TIE
        said[columns[is_tie]] = wanted[rows[is_tie]]
        rows, columns = (side[wanted[rows] & said[columns]] for side in (rows, columns))
        overlap = paired_overlaps(ours[rows, :4], theirs[columns, :4])
        counts = np.zeros((5, len(ours) + len(theirs)))
        counts[HITS, rows], counts[CLOSE, rows] = 1, (overlap[:, None] >= _OVERLAPS).mean(1)
        counts[WANTED, : len(ours)], counts[SAID, len(ours) :] = wanted, said
        counts[FIRM, : len(ours)] = ours[:, 4] >= threshold + _TIE
        details = Kept(_FIT, np.zeros(len(rows)), counts[CLOSE, rows]), *compare(ours[rows], theirs[columns])
        yield tally_of(np.concatenate([ours[:, 5], theirs[:, 5]]), *counts, details=details)
