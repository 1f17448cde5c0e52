"""Detections that the model has thinned out itself: torchvision's boxes, scores and labels, or rows of all three."""

from collections.abc import Iterator

import numpy as np

from modeltool.core.output_spec import OutputSpec
from modeltool.verify.decisions.base import Clues, Fit, Guess, Section, Seen
from modeltool.verify.decisions.detections import Cut, Layout, box_form
from modeltool.verify.decisions.scores import in_unit_range

_DETAILS = {"scores": "probabilities", "boxes": "corners", "threshold": 0.3}
_BEST = 10


def recognise(clues: Clues, name: str) -> Guess | None:
    """The outputs are read in the order boxes, scores, labels, whichever of these stand alone."""
    arrays = {name: np.asarray(clues.batches[0].outputs[name]) for name in clues.names}
    for boxes, array in arrays.items():
        if array.ndim not in (2, 3) or array.dtype.kind != "f" or array.shape[-1] not in (4, 5, 6):
            continue
        beside = [key for key in arrays if arrays[key].shape == array.shape[:-1]]
        scores = [key for key in beside if arrays[key].dtype.kind == "f" and "label" not in key][: array.shape[-1] == 4]
        labels = [key for key in beside if arrays[key].dtype.kind in "iu" or "label" in key][: array.shape[-1] < 6]
        outputs = (boxes, *scores, *labels)
        is_list = array.ndim == 3 or clues.batches[0].count == 1
        if name not in outputs or not is_list or array.shape[-1] + len(scores) < 5:
            continue
        spec = OutputSpec("", "", outputs, "")
        rows = np.concatenate([table for seen in clues.batches for table in _tables(seen, spec)])
        is_named = boxes.endswith("boxes") and any(score.endswith("scores") for score in scores)
        is_alike = (
            box_form(rows[:, :4]) == "corners" and in_unit_range(rows[:, 4]) if len(rows) else boxes in clues.varying
        )
        is_whole = (rows[:, 5] == rows[:, 5].round()).all() and array.shape[-1] + len(scores) + len(labels) == 6
        is_certain = is_named or (is_alike and is_whole and clues.batches[0].image_size is not None)
        return Guess(Fit.CERTAIN if is_certain else Fit.POSSIBLE, outputs, "a list of scored boxes", _DETAILS)
    return None


def _tables(seen: Seen, spec: OutputSpec) -> Iterator[np.ndarray]:
    first, *others = (np.asarray(seen.outputs[name], np.float64) for name in spec.outputs)
    no_label = np.zeros((*first.shape[:-1], 1))
    table = np.concatenate([first, *(other[..., None] for other in others), no_label], -1)[..., :6]
    yield from table if table.ndim == 3 else [table]


def read(seen: Seen, spec: OutputSpec, cut: Cut) -> Iterator[np.ndarray]:
    return (table[table[:, 4] >= cut.least_score] for table in _tables(seen, spec))


def sections(spec: OutputSpec) -> list[Section]:
    def best_scores(seen: Seen) -> np.ndarray:
        """Rows change places at the slightest difference, but the sorted scores do not."""
        return np.array([np.sort(np.pad(table[:, 4], (0, _BEST)))[::-1][:_BEST] for table in _tables(seen, spec)])

    return [Section(f"{spec.outputs[0]}: best scores", best_scores, is_probability=True)]


LAYOUT = Layout("boxes", recognise, sections, read, Cut(-np.inf))
