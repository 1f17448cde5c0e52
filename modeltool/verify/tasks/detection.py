"""Object detection against COCO annotations, through pycocotools."""

import contextlib
import copy
import io
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from modeltool.backends.base import Runner
from modeltool.core.errors import InputError, missing_extra, some
from modeltool.core.messages import warn
from modeltool.core.spec import shape_text
from modeltool.load.data.classes import look_up
from modeltool.load.data.dataset import Batch
from modeltool.verify.decisions.base import Seen
from modeltool.verify.decisions.custom import as_boxes
from modeltool.verify.decisions.facts import Facts
from modeltool.verify.decisions.recognise import LAYOUTS
from modeltool.verify.judging.meaning import meaning_of, observe
from modeltool.verify.tasks.base import Context, Records, Scores

SCORE = None
_RECOGNISED_ON = 8
_NAMES = ("map", "map50", "map75", "map_small", "map_medium", "map_large")


def decoder_for(runner: Runner, context: Context, facts: Facts) -> Callable[[Seen], np.ndarray]:
    """Recognise the layout on a few images. The result gives an image's rows of x1, y1, x2, y2, score and class."""
    few = replace(context.data.at_most(_RECOGNISED_ON), skipped=set())
    batches = observe(runner, (batch.inputs for batch in few.batches()), facts)
    spec, decoder = meaning_of(batches, facts, context.options, labelled_task="detection").readings[0]
    if spec.kind != "detections" or spec.boxes == "anchors":
        shapes = some(f"{name} {shape_text(array.shape)}" for name, array in batches[0].outputs.items())
        raise InputError(
            f"The model's outputs ({shapes}) are in no known layout of finished boxes. "
            "Turn them into boxes with --decode FILE.py:FUNCTION, or score them with --metric."
        )
    if (layout := LAYOUTS.get(spec.decoder)) is not None:
        return lambda seen: next(iter(layout.read(seen, spec, layout.for_map)))
    own = decoder.decode
    assert own is not None
    return lambda seen: as_boxes(next(iter(own(seen, spec))))


def record(outputs: Mapping[str, np.ndarray], batch: Batch, context: Context) -> Records:
    """Decode one image's boxes, in the pixels of its file."""
    where, source = batch.framings[0], context.data.source
    if getattr(source, "coco", None) is None or where is None or context.decode is None:
        raise InputError("Detection needs annotations, and built-in preprocessing to map the boxes back.")
    rows = context.decode(Seen(batch.inputs, dict(outputs)))
    boxes, scores, labels = rows[:, :4], rows[:, 4], rows[:, 5]
    boxes = (boxes - np.tile(where.offset[::-1], 2)) / np.tile(where.scale[::-1], 2)
    boxes = boxes.clip(0, np.tile(where.original[::-1], 2))
    found = np.empty(1, object)
    found[0] = np.column_stack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2], scores, labels])
    return Records({"id": batch.ids, "image": np.asarray(batch.targets), "detections": found})


def _category_ids(document: dict[str, Any], classes: tuple[str, ...] | None) -> dict[int, int] | None:
    """Where the model's classes have names, those decide. Otherwise a label is the category's id."""
    found = look_up([category["name"] for category in document["categories"]], classes or ())
    if None in found:
        return None
    return {at: category["id"] for at, category in zip(found, document["categories"], strict=True) if at is not None}


def require_pycocotools() -> tuple[Any, Any]:
    try:
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval
    except ImportError:
        raise missing_extra("Scoring detections", "coco") from None
    return COCO, COCOeval


def summarise(records: Records, context: Context) -> Scores:
    coco_class, evaluation_class = require_pycocotools()
    document: Any = getattr(context.data.source, "coco", None)
    ids = _category_ids(document, context.data.spec.classes)
    images = records.columns["image"].tolist()
    results = [
        {"image_id": image, "bbox": box, "score": score, "category_id": int(label) if ids is None else ids[int(label)]}
        for image, detections in zip(images, records.columns["detections"], strict=True)
        for *box, score, label in detections.tolist()
        if ids is None or int(label) in ids
    ]
    if not results:
        return Scores(dict.fromkeys(_NAMES[:3], 0.0))
    if unknown := {result["category_id"] for result in results} - {entry["id"] for entry in document["categories"]}:
        warn(f"The model predicts labels that are no category ids: {some(sorted(unknown))}. See --classes.")
    with contextlib.redirect_stdout(io.StringIO()):
        truth = coco_class()
        truth.dataset = copy.deepcopy(document)
        truth.createIndex()
        evaluation = evaluation_class(truth, truth.loadRes(results), "bbox")
        evaluation.params.imgIds = images
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    metrics = {name: 100 * float(value) for name, value in zip(_NAMES, evaluation.stats, strict=False) if value >= 0}
    by_category = np.moveaxis(evaluation.eval["precision"][..., 0, -1], 2, 0)
    rows = tuple(
        {"index": int(category), "name": truth.cats[category]["name"], "map": 100 * float(precision.mean())}
        for category, precision in zip(evaluation.params.catIds, by_category, strict=True)
        if context.options.per_class and precision.min() >= 0
    )
    return Scores(metrics, per_class=rows)
