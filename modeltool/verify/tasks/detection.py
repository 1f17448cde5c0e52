"""Boxes, masks and key points against COCO annotations, through pycocotools."""

import contextlib
import io
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from modeltool.backends.base import Runner
from modeltool.core.errors import InputError, missing_extra, some
from modeltool.core.messages import warn
from modeltool.core.spec import shape_text
from modeltool.load.data.classes import look_up, real_names, require_same_order
from modeltool.load.data.dataset import Batch
from modeltool.verify import oriented
from modeltool.verify.decisions import yolo
from modeltool.verify.decisions.base import Seen
from modeltool.verify.decisions.detections import Cut
from modeltool.verify.decisions.facts import Facts
from modeltool.verify.decisions.recognise import LAYOUTS, Reading
from modeltool.verify.judging.meaning import meaning_of, observe
from modeltool.verify.objects import Objects, find_objects
from modeltool.verify.tasks import yolo_rules
from modeltool.verify.tasks.base import Context, Records, Scores

SCORE = None
_SURE_SCORE, _OVERLAP = 0.25, 0.5
_LARGEST_ID = 10**5
_RECOGNISED_ON = 8
# For each of pycocotools' kinds of overlap, the metric's name and the key of an annotation that it needs.
_KINDS = {"bbox": ("map", "bbox"), "segm": ("mask_map", "segmentation"), "keypoints": ("keypoint_map", "keypoints")}
Annotation = dict[str, Any]


@dataclass(frozen=True)
class Detector:
    """How one model is scored on one data set."""

    reading: Reading
    cut: Cut | None
    categories: dict[int, str]  # their names, by id
    category_of: dict[int, int] | None  # for each of the model's labels; None where a label is the category's id
    annotations: dict[int, list[Annotation]]  # by image
    sigmas: list[float] | None  # the tolerance of each key point
    has_yolo_rules: bool  # an Ultralytics model on YOLO labels


def prepared(runner: Runner, context: Context, facts: Facts) -> Context:
    """Recognise the layout of the outputs on a few images, and pair the model's classes with the data's."""
    data, few = context.data, replace(context.data.at_most(_RECOGNISED_ON), skipped=set())
    batches = observe(runner, (batch.inputs for batch in few.batches()), facts)
    labelled = dict.fromkeys(batches[0].outputs, "detection")
    spec, _ = reading = meaning_of(batches, facts, context.options, labelled=labelled).readings[0]
    if spec.kind != "detections" or spec.boxes == "anchors":
        shapes = some(f"{name} {shape_text(array.shape)}" for name, array in batches[0].outputs.items())
        raise InputError(
            f"The model's outputs ({shapes}) are in no known layout of finished boxes. "
            "Turn them into boxes with --decode FILE.py:FUNCTION, or score them with --metric."
        )
    if (document := getattr(data.source, "coco", None)) is None:
        raise InputError(f"'{data.label}' has no boxes to score against. Pass COCO JSON or a YOLO data.yaml.")
    annotations = defaultdict(list)
    for annotation in document["annotations"]:
        annotations[annotation["image_id"]].append(annotation | ({"category_id": 0} if facts.is_single_class else {}))
    categories = {0: "item"} if facts.is_single_class else {row["id"]: row["name"] for row in document["categories"]}
    count = spec.classes if spec.background is None else None
    category_of = {0: 0} if facts.is_single_class else _category_ids(document, data.spec.classes, count)
    cut, layout = None, LAYOUTS.get(spec.decoder)
    if layout is not None:  # a crowded picture may have as many boxes as it has objects
        cut = replace(layout.for_map, most_boxes=max(layout.for_map.most_boxes, *map(len, annotations.values())))
        cut = replace(cut, least_score=yolo_rules.LEAST_ORIENTED_SCORE) if yolo.is_oriented(batches[0], spec) else cut
    has_yolo_rules = document["info"].get("format") == "yolo" and layout in (yolo.V8, yolo.END_TO_END)
    if has_yolo_rules and data.spec.preprocess:
        data = replace(data, spec=replace(data.spec, preprocess=replace(data.spec.preprocess, rounds_up=True)))
    sigmas = document["info"].get("sigmas")
    detector = Detector(reading, cut, categories, category_of, annotations, sigmas, has_yolo_rules)
    return replace(context, data=data, detector=detector)


def _category_ids(
    document: dict[str, Any], classes: tuple[str, ...] | None, count: int | None
) -> dict[int, int] | None:
    """Where the model's classes have names, those decide. Otherwise they follow the ids."""
    names = {category["id"]: category["name"] for category in document["categories"]}
    found = dict(zip(names, look_up(list(names.values()), classes or ()), strict=True))
    named = {label: category for category, label in found.items() if label is not None}
    unknown = {note["category_id"] for note in document["annotations"]} - set(named.values())
    if not unknown:
        return named
    in_order = dict(enumerate(sorted(names))) if len(names) == (count or len(classes or ())) else None
    if any(category != (in_order or {}).get(label, label) for label, category in named.items()):
        raise InputError(
            f"The data numbers its classes otherwise than the model, which has no {some(names[at] for at in unknown)}. "
            "Pass --classes FILE, with the data's names in the order of the model's outputs."
        )
    return in_order


def record(outputs: Mapping[str, np.ndarray], batch: Batch, context: Context) -> Records:
    """Decode one image's objects, and put them and its labels as pycocotools takes them."""
    detector, framing, image = context.detector, batch.framings[0], int(np.asarray(batch.targets)[0])
    if framing is None:
        raise InputError("Detection needs built-in preprocessing, to map the boxes back to the image.")
    objects = find_objects(Seen(batch.inputs, dict(outputs)), detector.reading, framing, detector.cut)
    shown = objects.clipped()
    objects = objects if detector.has_yolo_rules else shown
    truths = [dict(annotation) for annotation in detector.annotations[image]]
    sizes = objects.boxes[:, 2:] - objects.boxes[:, :2]
    columns = {
        "bbox": np.hstack([objects.boxes[:, :2], sizes]).tolist(),
        "area": sizes.prod(1),
        "score": objects.scores,
    }
    columns |= _shapes(objects, truths, detector, context.data.name(int(batch.ids[0])))
    found = [
        {key: column[at] for key, column in columns.items()} | {"image_id": image, "category_id": category}
        for at, label in enumerate(objects.labels.tolist())
        if (category := label if detector.category_of is None else detector.category_of.get(label)) is not None
    ]
    table = np.column_stack([shown.boxes[:, :2], shown.boxes[:, 2:] - shown.boxes[:, :2], shown.scores, shown.labels])
    entry = {"id": image, "height": framing.original[0], "width": framing.original[1], "keys": set(columns)}
    cells = {"image": entry, "truths": truths, "found": found, "detections": table}
    return Records({"id": batch.ids} | {name: np.fromiter([cell], object) for name, cell in cells.items()})


def _shapes(objects: Objects, truths: list[Annotation], detector: Detector, name: str) -> dict[str, Any]:
    """The objects' corners, key points or masks. The `truths` get theirs in the same form."""
    from pycocotools.mask import encode

    if objects.corners is not None:
        for truth in truths:
            truth["corners"] = oriented.enclosing(_outline(truth))
        return {"corners": objects.corners}
    if objects.keypoints is not None:
        count = objects.keypoints.shape[1]
        wrong = {len(truth["keypoints"]) // 3 for truth in truths if "keypoints" in truth} - {count}
        if wrong and len(objects.keypoints):
            raise InputError(f"The model finds {count} key points an object, and '{name}' has {wrong.pop()}.")
        points = np.dstack([objects.keypoints[..., :2], np.ones(objects.keypoints.shape[:2])])
        if detector.has_yolo_rules:
            points *= (stretch := np.array([*objects.framing.scale[::-1], 1]))
            for truth in (truth for truth in truths if "keypoints" in truth):
                truth["pose"] = yolo_rules.labelled_pose(truth, stretch)
        return {"keypoints": points.reshape(-1, 3 * count)}
    if objects.mask_logits is None:
        return {}
    if detector.has_yolo_rules and all("segmentation" in truth for truth in truths):
        masks = yolo_rules.labelled_masks(list(map(_outline, truths)), objects.framing, objects.mask_logits.shape[1:])
        for truth, mask in zip(truths, masks, strict=True):
            truth["segmentation"] = encode(np.asfortranarray(mask))
    for runs in (truth.get("segmentation") for truth in truths if not detector.has_yolo_rules):
        if isinstance(runs, dict) and tuple(runs["size"]) != objects.framing.original:
            raise InputError(f"A mask of '{name}' is {shape_text(runs['size'])}, and the image has another size.")
    predicted = yolo_rules.predicted_masks(objects) if detector.has_yolo_rules else objects.masks()
    return {"segmentation": [encode(np.asfortranarray(mask)) for mask in predicted]}


def _outline(annotation: Annotation) -> np.ndarray:
    if isinstance(polygons := annotation.get("segmentation"), list):
        return np.concatenate(polygons).reshape(-1, 2)
    left, top, width, height = annotation["bbox"]
    return np.array([(left, top), (left + width, top), (left + width, top + height), (left, top + height)])


def require_pycocotools() -> tuple[Any, Any]:
    try:
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval
    except ImportError:
        raise missing_extra("Scoring detections", "coco") from None
    return COCO, COCOeval


def matched_classes(truths: np.ndarray, found: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each labelled object on which the model puts a box: its category, and that of the surest such box."""
    from pycocotools.mask import iou

    pairs = []
    for objects, boxes in zip(truths, found, strict=True):
        sure = sorted((box for box in boxes if box["score"] >= _SURE_SCORE), key=lambda box: -box["score"])
        objects = [truth for truth in objects if "bbox" in truth]
        if objects and sure:
            sides = (np.array([entry["bbox"] for entry in side], np.float64) for side in (objects, sure))
            for truth, is_on_it in zip(objects, iou(*sides, [0] * len(sure)) >= _OVERLAP, strict=True):
                if is_on_it.any():
                    pairs.append((truth["category_id"], sure[is_on_it.argmax()]["category_id"]))
    numbered = [pair for pair in pairs if all(isinstance(id_, int) and id_ < _LARGEST_ID for id_ in pair)]
    labels, predictions = np.array(numbered, int).reshape(-1, 2).T
    return labels, predictions


def summarise(records: Records, context: Context) -> Scores:
    detector, images = context.detector, records.columns["image"].tolist()
    truths, found = ([entry for cell in records.columns[name] for entry in cell] for name in ("truths", "found"))
    if not (real_names(context.data.spec.classes) and detector.category_of):
        pairs = matched_classes(records.columns["truths"], records.columns["found"])
        require_same_order(*pairs, context.data.label)
    if unknown := {entry["category_id"] for entry in found} - detector.categories.keys():
        warn(f"The model finds classes that the data does not label, so they are not scored: {some(sorted(unknown))}.")
    weights = yolo_rules.RECALL_WEIGHTS if detector.has_yolo_rules else None
    metrics: dict[str, float] = {}
    per_class: dict[int, dict[str, Any]] = defaultdict(dict)
    for kind, (name, key) in _KINDS.items():
        labelled = sum(key in truth for truth in truths)
        if key not in images[0]["keys"] or not labelled:
            continue
        if labelled < len(truths):
            warn(f"There is no {name}, since only {labelled:,} of the {len(truths):,} objects have {key}.")
            continue
        # thresholds × categories × sizes, and negative where a category has no object of a size
        table = np.average(_precisions(kind, images, truths, found, detector), 1, weights)
        parts = {"": table[..., 0], "50": table[0, :, 0], "75": table[5, :, 0]}
        if kind == "bbox":
            parts |= {f"_{size}": table[..., at] for at, size in enumerate(("small", "medium", "large"), 1)}
        metrics |= {
            name + suffix: 100 * float(part[part >= 0].mean()) for suffix, part in parts.items() if part.max() >= 0
        }
        for category, value in zip(sorted(detector.categories), table[..., 0].mean(0).tolist(), strict=True):
            if value >= 0 and context.options.per_class:
                per_class[category] |= {"index": category, "name": detector.categories[category], name: 100 * value}
    return Scores(metrics, per_class=tuple(per_class.values()))


def _precisions(
    kind: str, images: list[Annotation], truths: list[Annotation], found: list[Annotation], detector: Detector
) -> np.ndarray:
    """pycocotools' precision, as thresholds × recalls × categories × sizes."""
    coco_class, evaluation_class = require_pycocotools()

    def indexed(annotations: list[Annotation]) -> Any:
        coco, numbered = coco_class(), [entry | {"id": at} for at, entry in enumerate(annotations, 1)]
        categories = [{"id": category} for category in detector.categories]
        coco.dataset = {"images": images, "annotations": numbered, "categories": categories}
        coco.createIndex()
        return coco

    def oriented_overlaps(image: int, category: int) -> np.ndarray:
        sides = (
            [entry["corners"] for entry in coco.imgToAnns[image] if entry["category_id"] == category]
            for coco in (evaluation.cocoDt, evaluation.cocoGt)
        )
        return oriented.overlaps(*(np.reshape(side, (-1, 4, 2)) for side in sides))

    is_pose = kind == "keypoints"
    with contextlib.redirect_stdout(io.StringIO()):
        truths = [truth | truth.get("pose", {}) for truth in truths] if is_pose else truths
        evaluation = evaluation_class(indexed(truths), indexed(found), kind)
        settings, most = evaluation.params, max(Counter(truth["image_id"] for truth in truths).values())
        is_capped = most <= settings.maxDets[-1] and not detector.has_yolo_rules
        settings.maxDets = settings.maxDets[-1:] if is_capped else [len(found)]
        if detector.has_yolo_rules:
            settings.recThrs = yolo_rules.RECALLS
        if is_pose and (detector.sigmas or (count := len(truths[0]["keypoints"]) // 3) != 17):
            settings.kpt_oks_sigmas = np.array(detector.sigmas or [1 / count] * count)
        if "corners" in images[0]["keys"]:
            evaluation.computeIoU = oriented_overlaps
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation.eval["precision"][..., 0]
