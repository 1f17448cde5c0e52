"""YOLO's single output. A row has a box's centre and size, in YOLOv5 its objectness, and then its class scores.

Further columns, such as mask coefficients and key points, are measured as a part of their own.
"""

from collections.abc import Iterator

import numpy as np

from modeltool.core.output_spec import OutputSpec
from modeltool.verify.decisions.base import Clues, Fit, Guess, Section, Seen, channels_last
from modeltool.verify.decisions.detections import Cut, Layout, box_form, corners, in_shares, scored, suppressed
from modeltool.verify.decisions.scores import in_unit_range

_FOR_MAP = Cut(least_score=0.001, most_overlap=0.7, every_class=True)
_FEWEST_ANCHORS = 16
_FIRST_CLASS = {"yolov5": 5, "yolov8": 4}


def _recognise(clues: Clues, name: str, first_class: int) -> Guess | None:
    array = clues.first(name)
    if array.ndim != 3 or array.dtype.kind != "f" or name in clues.varying:
        return None
    for axis in sorted((2, 1), key=lambda axis: array.shape[axis]):
        if array.shape[axis] < 5 or array.shape[3 - axis] < _FEWEST_ANCHORS:
            continue
        rows = clues.columns(name, axis)
        count = next((at for at, column in enumerate(rows.T[4:]) if not in_unit_range(column)), rows.shape[1] - 4)
        if not count or (form := box_form(rows[:, :4])) == "anchors":
            continue
        has_objectness = _has_objectness(clues.batches[0], rows[:, 4 : 4 + count], axis, array.shape[3 - axis])
        fits = has_objectness == (first_class == 5)
        is_in_pixels = np.median(rows[:, :2]) > 4 and clues.batches[0].image_size is not None
        is_sparse = (
            np.median(rows[:, 4]) < 0.1 and rows[:, :4].min() > -1 and not np.allclose(rows.sum(1), 1, atol=0.02)
        )
        fit = Fit.POSSIBLE if not fits else Fit.CERTAIN if is_in_pixels else Fit.LIKELY if is_sparse else Fit.POSSIBLE
        details = {"axis": axis, "classes": 4 + count - first_class, "boxes": form, "threshold": 0.25}
        return Guess(fit, (name,), "rows of a box and its scores", details | {"scores": "probabilities"})
    return None


def _has_objectness(seen: Seen, scores: np.ndarray, axis: int, anchors: int) -> bool:
    """YOLOv8 has one anchor a cell and scores nothing on the background. With objectness, the class scores still do."""
    if axis == 1:
        return False
    if scores.shape[1] > 1 and np.median(scores[:, 1:].max(1)) > max(0.05, 4 * np.median(scores[:, 0])):
        return True
    height, width = seen.image_size or (0, 0)
    return anchors != sum(-(-height // stride) * -(-width // stride) for stride in (8, 16, 32)) and anchors != 300


def has_prototypes(spec: OutputSpec, clues: Clues, name: str) -> bool:
    """Whether the output has a map for each further column of a YOLO output. Such maps are mixed, not rivals."""
    if spec.decoder not in _FIRST_CLASS or clues.first(name).ndim != 4:
        return False
    further = clues.first(spec.outputs[0]).shape[spec.axis] - _FIRST_CLASS[spec.decoder] - (spec.classes or 0)
    return further == clues.first(name).shape[1]


def _layout(name: str, first_class: int) -> Layout:
    def columns(seen: Seen, spec: OutputSpec) -> np.ndarray:
        return channels_last(seen.rows(spec.outputs[0]), spec.axis)

    def read(seen: Seen, spec: OutputSpec, cut: Cut) -> Iterator[np.ndarray]:
        for rows in columns(seen, spec):
            scale = seen.image_size if in_shares(rows[:, :4]) else None
            rows = rows[rows[:, 4] >= cut.least_score] if first_class == 5 else rows
            chances = rows[:, first_class : first_class + spec.classes] if spec.classes else np.ones((len(rows), 1))
            chances = chances * rows[:, 4:5] if first_class == 5 else chances
            yield suppressed(scored(corners(rows[:, :4], spec, scale), chances, cut), cut)

    def sections(spec: OutputSpec) -> Iterator[Section]:
        def section(title: str, start: int, stop: int | None) -> Section:
            def take(seen: Seen) -> np.ndarray:
                return columns(seen, spec)[..., start:stop]

            name = f"{spec.outputs[0]}: {title}"
            return Section(name, take, stop is not None, is_probability=4 <= start < end, is_coordinates=start == 0)

        end = first_class + (spec.classes or 0)
        yield from (section("boxes", 0, 4), section("objectness", 4, first_class))
        yield from (section("class scores", first_class, end), section("further columns", end, None))

    return Layout(name, lambda clues, output: _recognise(clues, output, first_class), sections, read, _FOR_MAP)


V5, V8 = (_layout(*pair) for pair in _FIRST_CLASS.items())
