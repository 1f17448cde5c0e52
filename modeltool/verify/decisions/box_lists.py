"""Detections that the model has thinned out itself: torchvision's boxes, scores and labels, or rows of all three.

Each box may come with a mask or key points, and a padded list with the count of its rows.
"""

from collections.abc import Iterator

import numpy as np

from modeltool.core.output_spec import OutputSpec
from modeltool.verify.decisions.base import Clues, Fit, Guess, Section, Seen
from modeltool.verify.decisions.detections import Cut, Layout, box_form
from modeltool.verify.decisions.instances import sampled, with_masks
from modeltool.verify.decisions.scores import in_unit_range, sigmoid

_DETAILS = {"scores": "probabilities", "boxes": "corners", "threshold": 0.3}
_BEST = 10
# Where x1, y1, x2, y2, the score and the class stand, by a row's width. Seven columns start with the image's number.
_ORDERS: dict[int, list[tuple[int, ...]]] = {
    5: [(0, 1, 2, 3, 4)],
    6: [(0, 1, 2, 3, 4, 5), (0, 1, 2, 3, 5, 4), (2, 3, 4, 5, 1, 0)],
    7: [(1, 2, 3, 4, 6, 5), (1, 2, 3, 4, 5, 6), (3, 4, 5, 6, 2, 1), (0, 1, 2, 3, 4, 6)],
}


def recognise(clues: Clues, name: str) -> Guess | None:
    """The outputs are read in the order boxes, scores, labels, whichever of these stand alone, and then the rest."""
    seen = clues.batches[0]
    arrays = {name: np.asarray(seen.outputs[name]) for name in clues.names}
    for boxes, array in sorted(arrays.items(), key=lambda pair: "box" not in pair[0]):
        is_list = array.ndim == 3 or (seen.count == 1 and (array.ndim == 2 or array.shape[:2] == (1, 1)))
        if not is_list or array.ndim > 4 or array.dtype.kind != "f" or not 4 <= (width := array.shape[-1]) <= 7:
            continue
        rows = array.shape[:-1]
        beside = [key for key in arrays if arrays[key].shape in (rows, (*rows, 1))]
        labels = [key for key in beside if arrays[key].dtype.kind in "iu" or "label" in key or "class" in key]
        scores = [key for key in beside if key not in labels][: width == 4]
        columns = (boxes, *scores, *labels[: width < 6])
        shapes = [key for key, other in arrays.items() if other.shape[: len(rows)] == rows and other.ndim > array.ndim]
        counts = [
            key for key, other in arrays.items() if "num" in key and other.size == seen.count and key not in beside
        ]
        if name not in (outputs := (*columns, *shapes[:1], *counts[:1])) or width + len(scores) < 5:
            continue
        table = np.concatenate([part for seen in clues.batches for part in _tables(seen, outputs)])
        fitting = [order for order in _ORDERS[table.shape[1]] if _is_alike(table[:, order])]
        is_named = boxes.endswith("boxes") and any(score.endswith("scores") for score in scores)
        is_alike = bool(fitting) and table.shape[1] > 5 and (len(table) > 0 or boxes in clues.varying)
        is_one_row = array.size == seen.count * width and boxes not in clues.varying  # as a classifier's scores are
        is_certain = is_named or (is_alike and not is_one_row and (seen.image_size is not None or len(table) >= _BEST))
        details = _DETAILS | {"columns": (fitting or _ORDERS[table.shape[1]])[0]}
        return Guess(Fit.CERTAIN if is_certain else Fit.POSSIBLE, outputs, "a list of scored boxes", details)
    return None


def _is_alike(rows: np.ndarray) -> bool:
    """Whether the columns hold two corners, a score and any class number, in that order."""
    rows = rows[rows[:, 4] > 0] if len(rows) and rows[:, 4].any() else rows  # padding has a score of 0 or −1
    if not len(rows):
        return True
    is_whole = (rows == rows.round()).all(0)
    return box_form(rows[:, :4]) == "corners" and in_unit_range(rows[:, 4]) and not is_whole[4] and is_whole[5:].all()


def _tables(seen: Seen, outputs: tuple[str, ...]) -> Iterator[np.ndarray]:
    """Each sample's rows, with the columns as the outputs have them."""
    first, *others = (np.asarray(seen.outputs[name]) for name in outputs)
    rows = first.shape[:-1]
    columns = [other.reshape(*rows, 1) for other in others if other.shape in (rows, (*rows, 1))]
    counts = [other.ravel() for other in others if other.shape not in (rows, (*rows, 1)) and other.ndim < first.ndim]
    table = np.concatenate([first, *columns], -1, dtype=np.float64)
    for at, part in enumerate(table if table.ndim == 3 else [table.reshape(-1, table.shape[-1])]):
        yield part[: max(0, int(counts[0][at]))] if counts else part


def _rows(seen: Seen, spec: OutputSpec) -> Iterator[np.ndarray]:
    for table in _tables(seen, spec.outputs):
        yield np.pad(table[:, spec.columns or slice(6)], [(0, 0), (0, 1)])[:, :6]  # a lone class is class 0


def read(seen: Seen, spec: OutputSpec, cut: Cut) -> Iterator[np.ndarray]:
    return (rows[rows[:, 4] >= cut.least_score] for rows in _rows(seen, spec))


def read_instances(seen: Seen, spec: OutputSpec, cut: Cut) -> Iterator[np.ndarray]:
    first, *others = (np.asarray(seen.outputs[name]) for name in spec.outputs)
    shapes = next((other if first.ndim == 3 else other[None] for other in others if other.ndim > first.ndim), None)
    for at, rows in enumerate(_rows(seen, spec)):
        rows = rows[kept := np.flatnonzero(rows[:, 4] >= cut.least_score)]
        if shapes is None:
            yield rows
        elif shapes.shape[-1] <= 3:  # key points
            yield np.hstack([rows, shapes[at, kept].reshape(len(rows), np.prod(shapes.shape[2:]))])
        else:
            size = seen.image_size if shapes.shape[-2:] == seen.image_size else None
            masks = [np.atleast_2d(sampled(shapes[at, row], box, size))[0] for row, box in zip(kept, rows, strict=True)]
            yield with_masks(rows, [mask if in_unit_range(mask) else sigmoid(mask) for mask in masks])


def sections(spec: OutputSpec) -> list[Section]:
    def best_scores(seen: Seen) -> np.ndarray:
        """Rows change places at the slightest difference, but the sorted scores do not."""
        return np.array([np.sort(np.pad(rows[:, 4], (0, _BEST)))[::-1][:_BEST] for rows in _rows(seen, spec)])

    return [Section(f"{spec.outputs[0]}: best scores", best_scores, scores="probabilities")]


LAYOUT = Layout("boxes", recognise, sections, read, Cut(-np.inf), read_instances=read_instances)
