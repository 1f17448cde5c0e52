"""Choosing the steps around a model, from what it records of its input and from what its outputs mean."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from modeltool.core.examples import Arrays
from modeltool.core.output_spec import OutputSpec
from modeltool.core.spec import FREE, InputSpec, Preprocess
from modeltool.core.steps import Step, Values
from modeltool.load.data import image_steps
from modeltool.load.data.images import Framing
from modeltool.load.data.settings import image_shape, is_channels_last, resolve_inputs
from modeltool.options.groups import DataOptions
from modeltool.processing import after
from modeltool.processing.after import Activation, Columns
from modeltool.verify.decisions import yolo
from modeltool.verify.decisions.base import Seen
from modeltool.verify.decisions.detections import Cut, in_shares
from modeltool.verify.decisions.recognise import LAYOUTS

_BEST_CLASSES = 5
ANSWER_KEYS = ("boxes", "scores", "labels", "mask")


def for_answers(inputs: InputSpec, output: OutputSpec | None) -> InputSpec:
    """How a picture of any size is prepared for an answer.

    A segmenter must answer for every pixel, so its picture is stretched to the crop's size instead of cropped.
    """
    settings = inputs.preprocess
    if settings and not (settings.size or settings.function or settings.processor):  # only the samples gave the size
        inputs = resolve_inputs(inputs, (), DataOptions(), shape_is_fixed=True)
        settings = inputs.preprocess
    is_segmenter = output is not None and output.kind == "masks" and output.source.is_usable
    if not is_segmenter or settings is None or not settings.crop:
        return inputs
    return replace(inputs, preprocess=replace(settings, resize=settings.crop, crop=None, processor=None))


def is_normalisation_guessed(inputs: InputSpec) -> bool:
    """Whether nothing tells how pixels become this model's input. One that takes bytes normalises them itself."""
    takes_bytes = any(tensor.dtype == "uint8" for tensor in inputs.tensors[:1])
    return not takes_bytes and not (inputs.preprocess or Preprocess()).source.is_usable


def steps_before(inputs: InputSpec) -> list[Step] | None:
    """From an RGB picture to the input. None where the model takes anything else, or other code prepares it."""
    settings, shape = inputs.preprocess, image_shape(inputs.tensors[0]) if len(inputs.tensors) == 1 else None
    if settings is None or settings.function or settings.unsupported or shape is None or shape[0] not in (1, 3, FREE):
        return None
    tensor, channels = inputs.tensors[0], 1 if shape[0] == 1 else 3
    is_grey = settings.color == "grey" or channels == 1
    order = (0,) * channels if is_grey else (2, 1, 0) if settings.color == "bgr" else (0, 1, 2)
    layout: Literal["NCHW", "NHWC"] = "NHWC" if is_channels_last(tensor) else "NCHW"
    steps = (
        image_steps.Grey() if is_grey else None,
        image_steps.resizing(settings),
        image_steps.framing(settings),
        None if order in ((0,), (0, 1, 2)) else image_steps.Channels(order),
        None if tensor.dtype == "uint8" else replace(image_steps.normalising(settings), layout=layout),
    )
    return [step for step in steps if step]


def steps_after(spec: OutputSpec, seen: Seen, settings: Preprocess | None) -> list[Step] | None:
    """From the outputs to the answer, given what the model made of one sample. None for any other kind of output."""
    return _AFTER[spec.decoder](spec, seen, settings or Preprocess()) if spec.decoder in _AFTER else None


def answer(steps: Sequence[Any], outputs: Arrays, framing: Framing | None) -> Values:
    """Run the steps on the outputs for one sample."""
    values: Values = {"outputs": outputs}
    if framing:
        resized = np.round(np.multiply(framing.original, framing.scale)).astype(int)
        values |= {"original": framing.original, "resized": resized, "offset": framing.offset}
    for step in steps:
        values |= step.run(values)
    return {name: values[name] for name in ANSWER_KEYS if name in values}


def _of_classes(spec: OutputSpec, seen: Seen, _: Preprocess) -> list[Step] | None:
    width = seen.outputs[spec.outputs[0]].size // seen.count
    if width != spec.classes and spec.classes is not None:  # a row for each token or pixel
        return None
    competes = spec.decoder == "classes" and width > 1
    activation: Activation = "none" if spec.scores != "logits" else "softmax" if competes else "sigmoid"
    return [after.BestClasses(Columns(spec.outputs[0], width, 0, width), activation, min(_BEST_CLASSES, max(2, width)))]


def _of_masks(spec: OutputSpec, seen: Seen, settings: Preprocess) -> list[Step] | None:
    maps = seen.outputs[spec.outputs[0]]
    if spec.scores is None or maps.ndim != 4 or seen.image_size is None:
        return None
    chance = spec.threshold or 0.5
    threshold = chance if spec.scores == "probabilities" else math.log(chance / (1 - chance))
    frame = settings.size if settings.letterbox else None
    return [
        after.MapsToPicture(spec.outputs[0], "NCHW" if spec.axis == 1 else "NHWC", frame),
        after.ChooseMask(threshold if maps.shape[spec.axis] == 1 else None),
    ]


def _columns(seen: Seen, name: str, start: int, stop: int | None = None, axis: int = -1) -> Columns:
    width = seen.outputs[name].shape[axis]
    return Columns(name, width, start, stop or width, transposed=axis == 1 and seen.outputs[name].ndim == 3)


def _detection(spec: OutputSpec, seen: Seen, boxes: Columns, scoring: after.ScoreBoxes) -> list[Step] | None:
    if spec.boxes not in ("corners", "centres") or seen.image_size is None or yolo.is_oriented(seen, spec):
        return None
    rows = boxes.run({"outputs": seen.outputs})[: 1 if spec.decoder == yolo.END_TO_END.name else None]
    scale = seen.image_size[::-1] if spec.decoder != "boxes" and in_shares(rows) else (1, 1)
    overlap = LAYOUTS[spec.decoder].most_overlap if spec.decoder in ("yolov5", "yolov8", "ssd") else None
    selection = after.SelectBoxes(spec.threshold or 0.0, overlap, Cut.most_boxes)
    return [after.ReadBoxes(boxes, spec.boxes, scale), scoring, selection, after.BoxesToPicture()]


def _of_yolo(spec: OutputSpec, seen: Seen, _: Preprocess) -> list[Step] | None:
    def columns(start: int, count: int = 1) -> Columns:
        return _columns(seen, spec.outputs[0], start, start + count, spec.axis)

    if spec.decoder == yolo.END_TO_END.name:
        scoring = after.ScoreBoxes(columns(4), labels=columns(5))
    elif spec.decoder == "yolov5" and spec.classes:
        scoring = after.ScoreBoxes(columns(5, spec.classes), objectness=columns(4))
    else:
        scoring = after.ScoreBoxes(columns(4, spec.classes or 1))
    return _detection(spec, seen, columns(0, 4), scoring)


def _of_queries(spec: OutputSpec, seen: Seen, _: Preprocess) -> list[Step] | None:
    scores, boxes = (_columns(seen, name, 0) for name in spec.outputs)
    activation: Activation = "none" if spec.scores != "logits" else "sigmoid" if spec.background is None else "softmax"
    return _detection(spec, seen, boxes, after.ScoreBoxes(scores, activation, spec.background))


def _of_list(spec: OutputSpec, seen: Seen, _: Preprocess) -> list[Step] | None:
    """The boxes' output may hold the scores and the labels too. Those that it lacks are outputs of their own."""
    first, *others = spec.outputs
    width = seen.outputs[first].shape[-1]
    columns = [*(_columns(seen, first, at, at + 1) for at in range(width)), *(Columns(n, 1, 0, 1) for n in others)]
    order = spec.columns or range(len(columns))
    if len(order) != len(columns) or len(columns) > 6:  # masks, key points, a count or the picture's number
        return None
    scores, *labels = (columns[at] for at in order[4:])
    scoring = after.ScoreBoxes(scores, labels=next(iter(labels), None))
    return _detection(spec, seen, _columns(seen, first, order[0], order[0] + 4), scoring)


_AFTER: dict[str, Callable[[OutputSpec, Seen, Preprocess], list[Step] | None]] = {
    **dict.fromkeys(("classes", "multilabel"), _of_classes),
    "masks": _of_masks,
    **dict.fromkeys(("yolov5", "yolov8", yolo.END_TO_END.name), _of_yolo),
    **dict.fromkeys(("ssd", "detr", "detr-sigmoid"), _of_queries),
    "boxes": _of_list,
}


def has_more_than_boxes(steps: Sequence[Step]) -> bool:
    """Whether a detector's rows go on past the columns that the steps read, with masks or key points."""
    read = [step.boxes for step in steps if isinstance(step, after.ReadBoxes)]
    for step in steps:
        if isinstance(step, after.ScoreBoxes):
            read += [step.scores, step.labels or step.scores]
    return any(max(other.stop for other in read if other.output == own.output) < own.width for own in read)
