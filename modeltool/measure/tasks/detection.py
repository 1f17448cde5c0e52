"""Object detection against COCO annotations, through pycocotools."""

import contextlib
import copy
import io
from collections.abc import Mapping
from typing import Any

import numpy as np

from modeltool.core.errors import InputError, missing_extra, some
from modeltool.core.messages import warn
from modeltool.data.classes import look_up
from modeltool.data.dataset import Batch
from modeltool.measure.tasks.base import Context, Records, Scores

SCORE = None
_NAMES = ("map", "map50", "map75", "map_small", "map_medium", "map_large")


def record(outputs: Mapping[str, np.ndarray], batch: Batch, context: Context) -> Records:
    """Decode one image's boxes, in the pixels of its file."""
    where, source = batch.framings[0], context.data.source
    if getattr(source, "coco", None) is None or where is None:
        raise InputError("Detection needs COCO annotations, and built-in preprocessing to map the boxes back.")
    if {"boxes", "scores", "labels"} <= outputs.keys():
        boxes, scores, labels = (outputs["boxes"].reshape(-1, 4), outputs["scores"].ravel(), outputs["labels"].ravel())
    elif {"logits", "pred_boxes"} <= outputs.keys():  # DETR: the last class is "nothing", and boxes are shares
        odds = np.exp(outputs["logits"][0] - outputs["logits"][0].max(-1, keepdims=True))
        chances = (odds / odds.sum(-1, keepdims=True))[:, :-1]
        centres, sizes = outputs["pred_boxes"][0, :, :2], outputs["pred_boxes"][0, :, 2:]
        boxes = np.hstack([centres - sizes / 2, centres + sizes / 2]) * np.tile(where.size[::-1], 2)
        scores, labels = chances.max(-1), chances.argmax(-1)
    else:
        raise InputError(
            f"Detection needs the outputs boxes, scores and labels, or logits and pred_boxes; the model gives "
            f"{some(outputs)}. Score other layouts with --metric."
        )
    boxes = (boxes - np.tile(where.offset[::-1], 2)) / np.tile(where.scale[::-1], 2)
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
    if unknown := {one["category_id"] for one in results} - {one["id"] for one in document["categories"]}:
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
