"""Invented outputs of every kind of model, and a way to judge one set of outputs against another."""

import numpy as np

from modeltool.options.groups import ScoreOptions
from modeltool.verify.decisions.base import Seen
from modeltool.verify.decisions.facts import Facts
from modeltool.verify.judging.limits import Limits
from modeltool.verify.judging.meaning import meaning_of
from modeltool.verify.judging.reference import Reference
from modeltool.verify.parity import comparison_of, measure

COUNT = 48


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("f")


def softmax(logits, axis=-1):
    return np.exp(logits) / np.exp(logits).sum(axis, keepdims=True)


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def shaken(outputs, share, seed=1):
    """Noise of this share of each value's own spread over the samples."""
    return {name: (a + share * a.std(0) * noise(*a.shape, seed=seed)).astype("f") for name, a in outputs.items()}


def judged(wanted, other, inputs=None, limits=None, facts=None, **options):
    count = len(next(iter(wanted.values())))
    batches = [Seen(inputs or {"x": noise(count, 3, 64, 64)}, wanted)]
    reference = Reference(batches, meaning_of(batches, facts or Facts(), ScoreOptions(**options)))
    return comparison_of("float", "other", "cpu", measure(reference, [other]), limits or Limits())


def winning(*shape, seed=0):
    """Logits as a trained model gives them: one class stands out along the last axis."""
    logits = noise(*shape, seed=seed)
    return logits + 6 * (logits == logits.max(-1, keepdims=True)).astype("f")


def blobs(classes):
    """Logits of a background, with one square of some class in each image."""
    logits = noise(COUNT, classes, 32, 32)
    logits[:, 0] += 6
    for at, image in enumerate(logits):
        image[1 + at % (classes - 1), at % 20 : at % 20 + 6, 8:14] += 12
    return logits


def frames():
    logits = noise(COUNT, 24, 30)
    logits[:, :, 0] += 6
    logits[:, ::3] += 2 * winning(COUNT, 8, 30, seed=2)
    return logits


def scene(anchors=252, classes=6):
    """Centres and sizes in 64 pixels, and logits that are negative apart from three objects in each image."""
    random = np.random.default_rng(0)
    boxes = np.concatenate([random.uniform(8, 56, (COUNT, anchors, 2)), random.uniform(6, 16, (COUNT, anchors, 2))], -1)
    logits = noise(COUNT, anchors, classes) - 7
    for image in logits:
        image[random.choice(anchors, 3, replace=False), random.integers(0, classes, 3)] = random.uniform(0, 4, 3)
    return boxes.astype("f"), logits


def corners(boxes):
    return np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)


def yolov5():
    boxes, logits = scene()
    return {"y": np.concatenate([boxes, sigmoid(logits.max(-1, keepdims=True)), softmax(2 * logits)], -1)}


def yolov8():
    boxes, logits = scene(84)
    return {"y": np.concatenate([boxes, sigmoid(logits)], -1).transpose(0, 2, 1)}


def ssd():
    boxes, logits = scene()
    return {"a": softmax(np.concatenate([np.full_like(logits[..., :1], -1), logits], -1)), "b": corners(boxes) / 64}


def detr(has_softmax=True):
    boxes, logits = scene(30)
    logits = np.concatenate([logits + 3, np.full_like(logits[..., :1], 2)], -1) if has_softmax else logits
    return {"logits": logits, "pred_boxes": boxes / 64}


def clusters():
    vectors = noise(COUNT, 40) + 2 * noise(8, 40)[np.arange(COUNT) % 8]
    return {"y": vectors / np.linalg.norm(vectors, axis=1, keepdims=True)}


# Each kind's decoder, and outputs that it must recognise.
KINDS = {
    "classes": lambda: {"y": winning(COUNT, 10)},
    "multilabel": lambda: {"y": sigmoid(12 * noise(COUNT, 7) - 4)},
    "masks": lambda: {"y": softmax(blobs(3), 1)},
    "tokens": lambda: {"y": winning(COUNT, 12, 50)},
    "ctc": lambda: {"y": softmax(frames())},
    "embeddings": clusters,
    "yolov5": yolov5,
    "yolov8": yolov8,
    "ssd": ssd,
    "detr": detr,
    "detr-sigmoid": lambda: detr(has_softmax=False),
    "numbers": lambda: {"y": noise(COUNT, 3) * np.float32([500, 1, 0.02]) + np.float32([0, 1013, 0])},
    "images": lambda: {"y": noise(COUNT, 3, 64, 64) + 0.01 * noise(COUNT, 3, 64, 64, seed=3)},
}
