"""What all detectors share: from scored boxes to final ones, and matching two sets of those."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from modeltool.core.output_spec import OutputSpec
from modeltool.verify.boxes import matches, overlaps
from modeltool.verify.decisions.base import Clues, Decoder, Guess, Section, Seen
from modeltool.verify.judging.agreement import SAME_BOXES, Tally, tally_of_matches

_TIE = 0.03  # a box whose score moves less than this may cross the threshold
_MOST_CANDIDATES = 30_000


@dataclass(frozen=True)
class Cut:
    """How scored boxes are thinned out."""

    least_score: float
    most_overlap: float = 0.45
    most_boxes: int = 300
    every_class: bool = False  # a box may be reported under several classes


@dataclass(frozen=True)
class Layout:
    """One way of laying out detections. `read` gives each sample's boxes, as rows of x1, y1, x2, y2, score, class.

    Any mask coefficients, key points or corners follow those.
    """

    name: str
    recognise: Callable[[Clues, str], Guess | None]
    sections: Callable[[OutputSpec], Iterable[Section]]
    read: Callable[[Seen, OutputSpec, Cut], Iterable[np.ndarray]]
    for_map: Cut  # as the family's own validation does it
    most_overlap: float = Cut.most_overlap  # in the NMS of its own predictions

    @property
    def decoder(self) -> Decoder:
        def decode(seen: Seen, spec: OutputSpec) -> Iterable[np.ndarray]:
            return self.read(seen, spec, Cut((spec.threshold or 0) - _TIE))

        return Decoder(
            self.name, "detections", ("detection",), self.recognise, self.sections, decode, match, SAME_BOXES
        )


def box_form(boxes: np.ndarray) -> str:
    """Whether rows of four numbers are two corners, a centre and a size, or offsets from anchors."""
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


def _have_like_shapes(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Whether mask coefficients changed by less than half, and points moved by less than a fifth of the box."""
    change = np.square(ours[:, 6:] - theirs[:, 6:]).sum(1)
    extent = np.square(ours[:, 2:4] - ours[:, :2]).mean(1) * (ours.shape[1] - 6)
    return change <= np.minimum(np.square(ours[:, 6:]).sum(1) / 2**2, extent / 5**2)


def match(reference: Sequence[np.ndarray], other: Sequence[np.ndarray], spec: OutputSpec) -> Iterator[Tally]:
    threshold = spec.threshold or 0
    for ours, theirs in zip(reference, other, strict=True):
        rows, columns = matches(
            *({"boxes": array[:, :4], "scores": array[:, 4], "labels": array[:, 5]} for array in (ours, theirs))
        )
        is_near = _have_like_shapes(ours[rows], theirs[columns])
        rows, columns = rows[is_near], columns[is_near]
        wanted, said = ours[:, 4] >= threshold, theirs[:, 4] >= threshold
        is_tie = np.abs(ours[rows, 4] - theirs[columns, 4]) <= _TIE
        said[columns[is_tie]] = wanted[rows[is_tie]]
        firm = int((ours[:, 4] >= threshold + _TIE).sum())
        yield tally_of_matches(int((wanted[rows] & said[columns]).sum()), int(wanted.sum()), int(said.sum()), firm)
