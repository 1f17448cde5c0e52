"""The signs of an output's task that count for more than its values: the architecture, the graph and the names."""

import re
from collections.abc import Iterator

import numpy as np

from modeltool.core.provenance import Fact, Source
from modeltool.core.yolo import has_yolo_grid, yolo_task
from modeltool.verify.decisions.base import Clues, Fit
from modeltool.verify.decisions.classes import IMAGENET_CLASSES
from modeltool.verify.decisions.embeddings import EMBEDDING_NAMES
from modeltool.verify.decisions.facts import Facts
from modeltool.verify.decisions.masks import MASK_NAMES, class_axis
from modeltool.verify.decisions.scores import is_yes_or_no, sums_to_one

# What architectures are for. A segmenter is also trained to give depth or pictures, and a classifier to give numbers.
_ARCHITECTURES = (
    (r"transformers:\w+forobjectdetection", "detection", Source.STATED),
    (r"torchvision:(\w*rcnn|retinanet|ssd|fcos)", "detection", Source.STATED),
    (r"transformers:\w+forctc", "ctc", Source.STATED),
    (r"transformers:\w+forsemanticsegmentation", "segmentation", Source.STATED),
    (r"torchvision:(deeplab|fcn_|lraspp)|smp:", "segmentation", Source.ASSUMED),
)
_LARGEST_LOSING_LOGIT = 5  # a softmax's gradients sum to 0, so training does not raise all of its logits
_ROUNDING = 1e-4  # of a softmax in float32


def names_logits(name: str) -> bool:
    return "logits" in name.lower()


def signs_of_task(clues: Clues, facts: Facts, name: str) -> Iterator[Fact[str]]:
    """The tasks that something speaks for, in the order in which to try them."""
    array = clues.first(name)
    if task := yolo_task(facts.architecture):
        yield Fact("classification" if task == "classify" else "detection", Source.STATED, "the architecture")
    by_architecture = [
        Fact(task, source, "the architecture")
        for pattern, task, source in _ARCHITECTURES
        if re.match(pattern, facts.architecture)
    ]
    yield from (fact for fact in by_architecture if fact.source.is_known)
    yield from _of_detection(clues, name)
    if name in clues.varying:
        return
    if array.dtype.kind == "f":
        yield from _of_scores(clues, facts, name)
    elif clues.makers.get(name) == "ArgMax":
        yield Fact("segmentation" if array.ndim > 2 else "classification", Source.SHOWN, "an argmax")
    yield from by_architecture


def _of_detection(clues: Clues, name: str) -> Iterator[Fact[str]]:
    size = clues.batches[0].image_size
    if any("box" in output.lower() for output in clues.names):
        yield Fact("detection", Source.SHOWN, "the outputs' names")
    elif name in clues.varying:
        yield Fact("detection", Source.SHOWN, "a list of scored boxes, whose length depends on the data")
    elif size and has_yolo_grid(clues.first(name).shape, size):
        yield Fact("detection", Source.SHOWN, "a row for each cell of YOLO's grids")


def _of_scores(clues: Clues, facts: Facts, name: str) -> Iterator[Fact[str]]:
    array, maker = clues.first(name), clues.makers.get(name)
    if array[0].size == max(array.shape[1:], default=1):
        task, width = "classification", array[0].size
        arrays = [seen.rows(name) for seen in clues.batches]
        rows = np.concatenate([other.reshape(-1, width) for other in arrays if other[0].size == width])
    else:
        task = "tokens" if array.ndim == 3 else "segmentation"
        rows = clues.columns(name, -1 if array.ndim == 3 else class_axis(clues, name))
        width = rows.shape[1]
    if width > 1 and _is_softmax(rows, maker):
        yield Fact(task, Source.SHOWN, "a softmax")
    if maker == "Sigmoid" and task == "classification":
        yield Fact("binary" if width == 1 else "multilabel", Source.SHOWN, "a sigmoid")
    # A map of depths often ends in a sigmoid too, but does not gather at 0 and 1.
    if maker == "Sigmoid" and task == "segmentation" and is_yes_or_no(clues, name, rows) == Fit.CERTAIN:
        yield Fact(task, Source.SHOWN, "a sigmoid that says yes or no for each pixel")
    # A lone logit may be a yes or no, a rank or a quantity: transformers names all three so.
    if task == "segmentation" and MASK_NAMES.search(name):
        yield Fact(task, Source.SHOWN, "its name")
    elif task != "segmentation" and names_logits(name) and width > 1:
        competes = task == "tokens" or _has_one_right_class(facts.architecture, width)
        yield Fact(task, Source.SHOWN if competes else Source.ASSUMED, "its name")
    if EMBEDDING_NAMES.search(name):
        yield Fact("embedding", Source.SHOWN, "its name")
    is_from_a_zoo = facts.architecture.startswith(("timm:", "torchvision:")) and facts.has_classifier
    are_quantities = clues.has_real_inputs and width != IMAGENET_CLASSES and rows.min() > _LARGEST_LOSING_LOGIT
    if task == "classification" and is_from_a_zoo and width > 1 and not are_quantities:
        yield Fact(task, Source.SHOWN if width == IMAGENET_CLASSES else Source.ASSUMED, "the architecture")
    if facts.named_classes == max(width, 2):
        yield Fact(task, Source.ASSUMED, "the class names")


def _has_one_right_class(architecture: str, width: int) -> bool:
    """The name `logits` does not show that. Of transformers' heads, only the classifiers can have several labels."""
    if not architecture.startswith("transformers:"):
        return width == IMAGENET_CLASSES
    return width in (2, IMAGENET_CLASSES) or not re.match(r"\S+classification", architecture)


def _is_softmax(rows: np.ndarray, maker: str | None) -> bool:
    """Whether the graph ends in a softmax over these rows, or they sum to 1 as exactly as only a softmax's do."""
    if maker == "LogSoftmax":
        return sums_to_one(np.exp(rows))
    if maker == "Softmax":
        return rows.shape[1] > 32 or sums_to_one(rows)  # rounding many probabilities to bytes loses their sum
    return sums_to_one(rows) and bool(np.allclose(rows.sum(1), 1, atol=_ROUNDING))
