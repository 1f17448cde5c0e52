"""Two outputs with a row for each anchor or query: one of scores and one of boxes. SSD and the DETRs give these."""

import re
from collections.abc import Iterator
from functools import partial

import numpy as np

from modeltool.core.output_spec import OutputSpec
from modeltool.verify.decisions.base import Clues, Fit, Guess, Section, Seen
from modeltool.verify.decisions.detections import Cut, Layout, box_form, corners, in_shares, scored, suppressed
from modeltool.verify.decisions.scores import form_of, in_unit_range, sigmoid, softmax, sums_to_one

_SIGMOID_DETRS = re.compile(r"(deformable|conditional|rt|dab|rf|lw)_?detr|dfine|groundingdino|owl")
_SCORES = re.compile(r"logit|score|conf|cls|class")
_BEST_100 = Cut(0, most_boxes=100, every_class=True)
_SOFTMAX_DETRS = re.compile(r":(detr|yolos|tabletransformer)for")


def _pair(clues: Clues, name: str) -> tuple[str, str] | None:
    """The names of the scores and the boxes, if `name` is one of the two."""
    floats = {name: clues.first(name) for name in clues.names if name not in clues.varying}
    shapes = {key: array.shape for key, array in floats.items() if array.ndim == 3 and array.dtype.kind == "f"}
    for boxes in sorted((key for key in shapes if shapes[key][2] == 4), key=lambda key: not re.search("box|loc", key)):
        others = [key for key in shapes if key != boxes and shapes[key][1] == shapes[boxes][1] and "hidden" not in key]
        others.sort(key=lambda key: (not _SCORES.search(key), not in_unit_range(floats[key]), shapes[key][2]))
        if others and name in (others[0], boxes):
            return others[0], boxes
    return None


def _background(rows: np.ndarray) -> int | None:
    """The first or the last class, if it wins nearly everywhere, as a softmax's class for nothing does."""
    if rows.shape[1] < 2 or (in_unit_range(rows) and not sums_to_one(rows)):
        return None
    wins = np.bincount(rows.argmax(1), minlength=rows.shape[1]) / len(rows)
    best = max(0, len(wins) - 1, key=wins.__getitem__)
    is_likely = np.median(rows[:, best]) > 0  # under a sigmoid, a query with no object has only negative logits
    return best if sums_to_one(rows) or (wins[best] > 0.5 and is_likely) else None


def _is_detr(clues: Clues, scores: str, boxes: str) -> bool:
    rows = clues.columns(boxes)
    is_few = clues.first(boxes).shape[1] <= 1000 and in_unit_range(rows) and box_form(rows) == "centres"
    return "pred_boxes" in boxes or (is_few and form_of(clues.columns(scores)) == "logits")


def recognise_ssd(clues: Clues, name: str) -> Guess | None:
    if (pair := _pair(clues, name)) is None:
        return None
    rows = clues.columns(pair[0])
    background, form = _background(rows), box_form(clues.columns(pair[1]))
    is_clear = (background is not None or in_unit_range(rows)) and clues.batches[0].image_size is not None
    fit = Fit.POSSIBLE if _is_detr(clues, *pair) else Fit.CERTAIN if is_clear else Fit.LIKELY
    details = {"scores": form_of(rows), "classes": rows.shape[1], "background": background, "boxes": form}
    return Guess(fit, pair, "a box for each row of scores", details | {"threshold": 0.3 if background is None else 0.5})


def _recognise_detr(clues: Clues, name: str, has_softmax: bool) -> Guess | None:
    if (pair := _pair(clues, name)) is None:
        return None
    rows = clues.columns(pair[0])
    last = rows.shape[1] - 1
    if _SIGMOID_DETRS.search(clues.architecture) or _SOFTMAX_DETRS.search(clues.architecture):
        fits, evidence = has_softmax != bool(_SIGMOID_DETRS.search(clues.architecture)), "the architecture"
    else:
        fits = has_softmax == (_background(rows) == last)
        evidence = f"queries with {'a' if has_softmax else 'no'} class for nothing"
    details = {"scores": form_of(rows), "classes": last + 1, "boxes": "centres"}
    details |= {"background": last, "threshold": 0.5} if has_softmax else {"threshold": 0.3}
    return Guess(Fit.CERTAIN if fits and _is_detr(clues, *pair) else Fit.POSSIBLE, pair, evidence, details)


def _read(seen: Seen, spec: OutputSpec, cut: Cut) -> Iterator[np.ndarray]:
    for scores, boxes in zip(*map(seen.rows, spec.outputs), strict=True):
        chances = scores.astype(np.float32)
        if spec.scores == "logits":
            chances = sigmoid(chances) if spec.background is None else softmax(chances)
        if spec.background is not None:
            chances[:, spec.background] = -1
        yield scored(corners(boxes, spec, seen.image_size if in_shares(boxes) else None), chances, cut)


def _read_anchors(seen: Seen, spec: OutputSpec, cut: Cut) -> Iterator[np.ndarray]:
    if spec.boxes == "anchors":  # boxes whose places are not known cannot suppress each other
        return _read_queries(seen, spec, cut)
    return (suppressed(found, cut) for found in _read(seen, spec, cut))


def _read_queries(seen: Seen, spec: OutputSpec, cut: Cut) -> Iterator[np.ndarray]:
    return (found[: cut.most_boxes] for found in _read(seen, spec, cut))


def sections(spec: OutputSpec) -> list[Section]:
    (scores, boxes), is_placed = spec.outputs, spec.boxes != "anchors"
    return [
        Section(scores, lambda seen: seen.rows(scores), scores=spec.scores),
        Section(boxes, lambda seen: seen.rows(boxes), is_decided=is_placed, is_coordinates=is_placed),
    ]


SSD = Layout("ssd", recognise_ssd, sections, _read_anchors, Cut(0.01, 0.45, 200, every_class=True))
DETR = Layout("detr", partial(_recognise_detr, has_softmax=True), sections, _read_queries, Cut(0, most_boxes=1000))
SIGMOID_DETR = Layout("detr-sigmoid", partial(_recognise_detr, has_softmax=False), sections, _read_queries, _BEST_100)
