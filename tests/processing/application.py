"""An application that has a model file and its STEM.model.json, and follows the schema. It knows nothing else."""

import json
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def description_of(model):
    return json.loads(Path(model).with_suffix(".model.json").read_text())


def answer(model, picture):
    """The main head's answer."""
    return next(iter(answers(model, picture).values()))


def answers(model, picture):
    """Each head's answer, by its output. One without steps has the output's `values`."""
    description = description_of(model)
    pixels = np.asarray(ImageOps.exif_transpose(Image.open(picture)).convert("RGB"))
    state = {"image": pixels, "original": pixels.shape[:2], "resized": pixels.shape[:2], "offset": (0, 0)}
    follow(description["before"], state)
    is_end_to_end = "inside" in description
    state["outputs"] = outputs = run(model, state["image"] if is_end_to_end else state["image"][None])
    found = {}
    for at, head in enumerate(description["heads"]):
        name, result = head["outputs"][0], dict(state)
        if head["after"] is None:
            result = {"values": outputs[name]}
        elif is_end_to_end:
            keys = {part: f"{name}.{part}" if at else part for part in ("boxes", "scores", "labels", "mask")}
            result = {part: outputs[key] for part, key in keys.items() if key in outputs}
        else:
            follow(head["after"], result)
        if head["classes"]:
            result["names"] = [head["classes"][label] for label in result.get("labels", ())]
        found[name] = result
    return found


def run(model, batch):
    description = description_of(model)
    return _RUNTIMES[description["format"]](model, description, np.ascontiguousarray(batch))


def follow(steps, state):
    for step in steps:
        settings = dict(step)
        state |= globals()[settings.pop("step")](state, **settings)


def _onnx(path, description, batch):
    session, names = onnxruntime.InferenceSession(path), [port["name"] for port in description["outputs"]]
    (port,) = description["inputs"]
    return dict(zip(names, session.run(names, {port["name"]: batch.astype(port["dtype"])}), strict=True))


def _tflite(path, description, batch):
    from ai_edge_litert.interpreter import Interpreter

    (port,) = description["inputs"]
    return Interpreter(str(path)).get_signature_runner()(**{port["name"]: batch.astype(port["dtype"])})


_RUNTIMES = {"onnx": _onnx, "tflite": _tflite}


def grey(state):
    return {"image": np.round(state["image"] @ [[0.299], [0.587], [0.114]]).astype(np.uint8)}


def resize(state, rule, size, interpolation, antialias):
    image, own = state["image"], np.array(state["original"])
    if rule == "shorter_side":
        size = own * size[0] // own.min()
    elif rule == "fit":
        size = np.maximum(1, np.round(own * (size / own).min())).astype(int)
    elif rule == "cover":
        size = np.round(own / (own / size).min())
    height, width = map(int, size)
    if antialias:
        resized = Image.fromarray(image.squeeze()).resize((width, height), Image.Resampling[interpolation.upper()])
    else:
        resized = cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)
    return {"image": np.reshape(resized, (height, width, -1)), "resized": (height, width)}


def frame(state, size, fill, crop_rounding):
    spare = (np.array(size) - state["resized"]) / 2
    offset = np.where(
        spare >= 0, np.floor(spare), np.round(spare) if crop_rounding == "half_to_even" else np.ceil(spare)
    )
    margin = max(size)
    padded = np.pad(state["image"], [(margin, margin), (margin, margin), (0, 0)], constant_values=fill)
    top, left = margin - offset.astype(int)
    return {"image": padded[top : top + size[0], left : left + size[1]], "offset": offset.astype(int)}


def channels(state, order):
    return {"image": state["image"][..., order]}


def normalise(state, divisor, mean, std, layout):
    values = (state["image"] / divisor - mean) / std
    return {"image": values.transpose(2, 0, 1) if layout == "NCHW" else values}


def _columns(state, output, width, start, stop, transposed):
    array = state["outputs"][output]
    return (array.swapaxes(-1, -2) if transposed else array).reshape(-1, width)[:, start:stop]


def _activated(rows, activation):
    powers = np.exp(rows.astype(float).clip(max=500))
    return {"none": rows, "softmax": powers / powers.sum(1, keepdims=True), "sigmoid": powers / (1 + powers)}[
        activation
    ]


def best_classes(state, scores, activation, count):
    (row,) = _activated(_columns(state, **scores), activation)
    row = np.array([1 - row[0], row[0]]) if len(row) == 1 else row
    labels = np.argsort(-row)[:count]
    return {"labels": labels, "scores": row[labels]}


def read_boxes(state, boxes, form, scale):
    first, second = np.split(_columns(state, **boxes), 2, axis=1)
    corners = (first - second / 2, first + second / 2) if form == "centres" else (first, second)
    return {"boxes": np.hstack(corners) * (scale * 2)}


def score_boxes(state, scores, activation, background, objectness, labels):
    rows = _activated(_columns(state, **scores), activation).copy()
    if background is not None:
        rows[:, background] = 0
    best = rows.max(1) * (_columns(state, **objectness)[:, 0] if objectness else 1)
    return {"scores": best, "labels": _columns(state, **labels)[:, 0].astype(int) if labels else rows.argmax(1)}


def select_boxes(state, min_score, max_iou, max_boxes):
    boxes, scores, labels, kept = state["boxes"], state["scores"], state["labels"], []

    def iou(a, b):
        shared = np.prod((np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0))
        return shared / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared)

    for at in np.argsort(-scores):
        rivals = [other for other in kept if labels[other] == labels[at] and max_iou is not None]
        if scores[at] > min_score and all(iou(boxes[at], boxes[other]) <= max_iou for other in rivals):
            kept.append(at)
    return {name: state[name][kept[:max_boxes]] for name in ("boxes", "scores", "labels")}


def boxes_to_picture(state):
    original, resized, offset = (np.tile(state[name][::-1], 2) for name in ("original", "resized", "offset"))
    return {"boxes": np.clip((state["boxes"] - offset) * original / resized, 0, original)}


def maps_to_picture(state, output, layout, frame):
    (maps,) = state["outputs"][output]
    maps = maps.transpose(1, 2, 0) if layout == "NCHW" else maps
    if frame:
        (top, left), (height, width) = state["offset"], state["resized"]
        maps = cv2.resize(maps, frame[::-1])[top : top + height, left : left + width]
    return {"maps": np.atleast_3d(cv2.resize(maps, state["original"][::-1]))}


def choose_mask(state, threshold):
    return {"mask": state["maps"].argmax(2) if threshold is None else state["maps"][..., 0] > threshold}
