"""YOLO's output. A row has a box's centre and size, in YOLOv5 its objectness, and then its class scores.

An end-to-end head, RT-DETR and an export with NMS give only the best rows, each with one score and a class number.
Further columns hold mask coefficients, key points or an angle.
"""

from collections.abc import Iterator

import numpy as np

from modeltool.core.output_spec import OutputSpec
from modeltool.core.yolo import grid_cells, yolo_task
from modeltool.verify import oriented
from modeltool.verify.boxes import is_ranked
from modeltool.verify.decisions import box_lists
from modeltool.verify.decisions.base import Clues, Fit, Guess, Section, Seen, channels_last
from modeltool.verify.decisions.detections import Cut, Layout, Read, box_form, corners, in_shares, scored, suppressed
from modeltool.verify.decisions.instances import sampled, with_masks
from modeltool.verify.decisions.scores import in_unit_range, sigmoid

_FOR_MAP = Cut(least_score=0.001, most_overlap=0.7, every_class=True)
_FEWEST_ANCHORS = 16
_FIRST_CLASS = {"yolov5": 5, "yolov8": 4}
_DETAILS = {"scores": "probabilities", "threshold": 0.25}


def _recognise(clues: Clues, name: str, first_class: int) -> Guess | None:
    array = clues.first(name)
    if array.ndim != 3 or array.dtype.kind != "f" or name in clues.varying:
        return None
    task, classes = yolo_task(clues.architecture), clues.class_count
    if task not in (None, "rtdetr") and first_class == 4 and classes and array.shape[1] >= 4 + classes:
        details = {"axis": 1, "classes": array.shape[1] - 4 if task == "detect" else classes, "boxes": "centres"}
        return Guess(Fit.CERTAIN, (name,), "the architecture", _DETAILS | details)
    for axis in sorted((2, 1), key=lambda axis: array.shape[axis]):
        if array.shape[axis] < 5 or array.shape[3 - axis] < _FEWEST_ANCHORS:
            continue
        rows = clues.columns(name, axis)
        count = next((at for at, column in enumerate(rows.T[4:]) if not in_unit_range(column)), rows.shape[1] - 4)
        if not count or (form := box_form(rows[:, :4])) == "anchors":
            continue
        has_objectness = _has_objectness(clues.batches[0], rows[:, 4 : 4 + count], axis, array.shape[3 - axis])
        fits = has_objectness == (first_class == 5)
        is_sparse = (
            np.median(rows[:, 4]) < 0.1 and rows[:, :4].min() > -1 and not np.allclose(rows.sum(1), 1, atol=0.02)
        )
        is_in_pixels = np.median(rows[:, :2]) > 4 and (is_sparse or clues.batches[0].image_size is not None)
        fit = Fit.POSSIBLE if not fits else Fit.CERTAIN if is_in_pixels else Fit.LIKELY if is_sparse else Fit.POSSIBLE
        details = {"axis": axis, "classes": 4 + count - first_class, "boxes": form}
        return Guess(fit, (name,), "rows of a box and its scores", _DETAILS | details)
    return None


def _has_objectness(seen: Seen, scores: np.ndarray, axis: int, anchors: int) -> bool:
    """YOLOv8 has one anchor a cell and scores nothing on the background. With objectness, the class scores still do."""
    if axis == 1:
        return False
    if scores.shape[1] > 1 and np.median(scores[:, 1:].max(1)) > max(0.05, 4 * np.median(scores[:, 0])):
        return True
    return anchors not in (grid_cells(seen.image_size or (0, 0)), 300)


def _recognise_best_rows(clues: Clues, name: str) -> Guess | None:
    rows, task = clues.first(name), yolo_task(clues.architecture)
    if not is_ranked(rows) or clues.batches[0].image_size is None or name in clues.varying:
        return None
    has_centres = task == "rtdetr" or rows.shape[2] == 7 or (task is None and box_form(rows[0, :, :4]) != "corners")
    if task is None and (not np.ptp(rows[..., 4]) or (rows.shape[2] == 6 and not has_centres)):
        return None  # it may be any detector's list of boxes
    details = {"axis": 2, "boxes": "centres" if has_centres else "corners"}
    return Guess(Fit.CERTAIN, (name,), "ranked rows of a box, its score and its class", _DETAILS | details)


def has_prototypes(spec: OutputSpec, clues: Clues, name: str) -> bool:
    """Whether the output has a map for each further column of a YOLO output. Such maps are mixed, not rivals."""
    if spec.decoder not in (*_FIRST_CLASS, END_TO_END.name) or clues.first(name).ndim != 4:
        return False
    further = clues.first(spec.outputs[0]).shape[spec.axis] - _FIRST_CLASS.get(spec.decoder, 6) - (spec.classes or 0)
    return further == clues.first(name).shape[1]


def _placed(rows: np.ndarray, further: np.ndarray, spec: OutputSpec, seen: Seen) -> tuple[np.ndarray, np.ndarray]:
    """Each row's box as x1, y1, x2, y2, and its further columns. An angle becomes the turned box's four corners."""
    if not is_oriented(seen, spec):
        sizes = rows[:1, :4] if spec.decoder == END_TO_END.name else rows[:, :4]  # a list may be padded with zeros
        return corners(rows[:, :4], spec, seen.image_size if in_shares(sizes) else None), further
    points = oriented.corners(rows[:, :2], rows[:, 2:4], further[:, 0])
    return np.hstack([points.min(1), points.max(1)]), points.reshape(-1, 8)


def is_oriented(seen: Seen, spec: OutputSpec) -> bool:
    """Whether the further columns that `read` gives are four corners."""
    known = {V8.name: 4 + (spec.classes or 0), END_TO_END.name: 6}
    return spec.decoder in known and seen.rows(spec.outputs[0]).shape[spec.axis] == known[spec.decoder] + 1


def _read_best_rows(seen: Seen, spec: OutputSpec, cut: Cut) -> Iterator[np.ndarray]:
    for rows in seen.rows(spec.outputs[0]).astype(np.float64):
        boxes, further = _placed(rows, rows[:, 6:], spec, seen)
        yield np.hstack([boxes, rows[:, 4:6], further])[rows[:, 4] >= cut.least_score]


def _with_masks(read: Read) -> Read:
    """Turn mask coefficients into masks, where some output holds their prototypes."""

    def read_instances(seen: Seen, spec: OutputSpec, cut: Cut) -> Iterator[np.ndarray]:
        for at, rows in enumerate(read(seen, spec, cut)):
            for maps in [a[at] for a in seen.outputs.values() if a.ndim == 4 and a.shape[1] == rows.shape[1] - 6][:1]:
                rows = with_masks(rows, [sigmoid(row[6:] @ sampled(maps, row, seen.image_size)) for row in rows])
            yield rows

    return read_instances


def _layout(name: str, first_class: int, most_overlap: float) -> Layout:
    def columns(seen: Seen, spec: OutputSpec) -> np.ndarray:
        return channels_last(seen.rows(spec.outputs[0]), spec.axis)

    def read(seen: Seen, spec: OutputSpec, cut: Cut) -> Iterator[np.ndarray]:
        end = first_class + (spec.classes or 0)
        for rows in columns(seen, spec):
            boxes, further = _placed(rows, rows[:, end:], spec, seen)
            chances = rows[:, first_class:end] if spec.classes else np.ones((len(rows), 1))
            found = scored(boxes, chances * rows[:, 4:5] if first_class == 5 else chances, cut, further)
            yield (_suppressed_oriented if is_oriented(seen, spec) else suppressed)(found, cut)

    def sections(spec: OutputSpec) -> Iterator[Section]:
        def section(title: str, start: int, stop: int | None) -> Section:
            def take(seen: Seen) -> np.ndarray:
                return columns(seen, spec)[..., start:stop]

            name = f"{spec.outputs[0]}: {title}"
            return Section(name, take, scores=spec.scores if 4 <= start < end else None, is_coordinates=start == 0)

        end = first_class + (spec.classes or 0)
        yield from (section("boxes", 0, 4), section("objectness", 4, first_class))
        yield from (section("class scores", first_class, end), section("further columns", end, None))

    def recognise(clues: Clues, output: str) -> Guess | None:
        return _recognise(clues, output, first_class)

    return Layout(name, recognise, sections, read, _FOR_MAP, most_overlap, _with_masks(read), scores_overlap=True)


def _suppressed_oriented(found: np.ndarray, cut: Cut) -> np.ndarray:
    """Fast NMS, as Ultralytics does it for oriented boxes: a box that is itself suppressed still suppresses others."""
    points, kept = found[:, 6:].reshape(-1, 4, 2), []
    for at in range(len(found)):
        rivals = points[:at][found[:at, 5] == found[at, 5]]
        if not (oriented.overlaps(points[at : at + 1], rivals) > cut.most_overlap).any():
            kept.append(at)
        if len(kept) == cut.most_boxes:
            break
    return found[kept]


V5, V8 = _layout("yolov5", 5, 0.45), _layout("yolov8", 4, 0.7)
END_TO_END = Layout(
    "yolo-end-to-end",
    _recognise_best_rows,
    box_lists.sections,
    _read_best_rows,
    _FOR_MAP,
    read_instances=_with_masks(_read_best_rows),
    scores_overlap=True,
)
