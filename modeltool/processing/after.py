"""The steps from a model's outputs for one picture to the answer.

Beside the outputs, by name, they may read the picture's `original` and `resized` height and width, and the `offset` of
the resized picture in the model's input.
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from onnx_ir import DataType

from modeltool.core.steps import Emit, Step, Values
from modeltool.verify.decisions.detections import Cut, suppressed
from modeltool.verify.decisions.scores import sigmoid, softmax

Activation = Literal["none", "softmax", "sigmoid"]
_ACTIVATIONS: dict[str, Any] = {"none": np.asarray, "softmax": softmax, "sigmoid": sigmoid}


def _activated(op: Emit, activation: Activation, rows: Any) -> Any:
    return rows if activation == "none" else op(activation.title(), rows)


@dataclass(frozen=True)
class Columns:
    """Some columns of an output that is read as rows of `width` numbers, after swapping its last two axes or not."""

    output: str
    width: int
    start: int
    stop: int
    transposed: bool = False

    def run(self, values: Values) -> np.ndarray:
        array = np.asarray(values["outputs"][self.output], np.float32)
        return (array.swapaxes(-1, -2) if self.transposed else array).reshape(-1, self.width)[:, self.start : self.stop]

    def emit(self, op: Emit, values: Values) -> Any:
        array = op("Cast", values["outputs"][self.output], to=DataType.FLOAT)
        if not self.transposed:
            return op("Slice", op("Reshape", array, [-1, self.width]), [self.start], [self.stop], [1])
        return op("Transpose", op("Slice", op("Reshape", array, [self.width, -1]), [self.start], [self.stop], [0]))


@dataclass(frozen=True)
class BestClasses(Step):
    """A lone column is the chance of class 1, against class 0."""

    scores: Columns
    activation: Activation
    count: int

    def run(self, values: Values) -> Values:
        chances = _ACTIVATIONS[self.activation](self.scores.run(values))[0]
        chances = np.append(1 - chances, chances) if self.scores.width == 1 else chances
        labels = np.argsort(-chances, kind="stable")[: self.count]
        return {"labels": labels, "scores": chances[labels]}

    def emit(self, op: Emit, values: Values) -> Values:
        chances = op("Reshape", _activated(op, self.activation, self.scores.emit(op, values)), [-1])
        chances = op("Concat", op("Sub", 1.0, chances), chances, axis=0) if self.scores.width == 1 else chances
        scores, labels = op("TopK", chances, [self.count], num_outputs=2)
        return {"labels": labels, "scores": scores}


@dataclass(frozen=True)
class ReadBoxes(Step):
    boxes: Columns
    form: Literal["corners", "centres"]
    scale: tuple[int, int] = (1, 1)  # of x and y, to the pixels of the model's input

    def _matrix(self) -> np.ndarray:
        to_corners = np.kron([[1, 1], [-0.5, 0.5]], np.eye(2)) if self.form == "centres" else np.eye(4)
        return np.asarray(to_corners * np.tile(self.scale, 2), np.float32)

    def run(self, values: Values) -> Values:
        return {"boxes": self.boxes.run(values) @ self._matrix()}

    def emit(self, op: Emit, values: Values) -> Values:
        return {"boxes": op("MatMul", self.boxes.emit(op, values), self._matrix())}


@dataclass(frozen=True)
class ScoreBoxes(Step):
    """Give each box its best class, or the `labels` that the model has chosen."""

    scores: Columns
    activation: Activation = "none"
    background: int | None = None
    objectness: Columns | None = None
    labels: Columns | None = None

    def _counted(self) -> np.ndarray:
        return (np.arange(self.scores.stop - self.scores.start) != self.background).astype(np.float32)

    def run(self, values: Values) -> Values:
        chances = _ACTIVATIONS[self.activation](self.scores.run(values)) * self._counted()
        scores = chances.max(1) * (self.objectness.run(values)[:, 0] if self.objectness else 1)
        labels = self.labels.run(values)[:, 0].astype(np.int64) if self.labels else chances.argmax(1)
        return {"scores": scores, "labels": labels}

    def emit(self, op: Emit, values: Values) -> Values:
        chances = _activated(op, self.activation, self.scores.emit(op, values))
        chances = chances if self.background is None else op("Mul", chances, self._counted())
        if self.labels:
            scores, labels = chances, op("Cast", self.labels.emit(op, values), to=DataType.INT64)
        elif self.scores.stop - self.scores.start == 1:
            scores, labels = chances, op("Mul", op("Cast", chances, to=DataType.INT64), [0])
        else:
            scores, labels = op("ReduceMax", chances, [1]), op("ArgMax", chances, axis=1)
        scores = op("Mul", scores, self.objectness.emit(op, values)) if self.objectness else scores
        return {"scores": op("Squeeze", scores, [1]), "labels": op("Squeeze", labels, [1])}


@dataclass(frozen=True)
class SelectBoxes(Step):
    """Keep the best boxes above a score. With `max_iou`, that is non-maximum suppression within each class."""

    min_score: float
    max_iou: float | None
    max_boxes: int

    def run(self, values: Values) -> Values:
        rows = np.column_stack([values[name] for name in ("boxes", "scores", "labels")])
        rows = rows[rows[:, 4] > self.min_score]
        rows = rows[np.argsort(-rows[:, 4], kind="stable")]
        rows = suppressed(rows, Cut(0, self.max_iou, self.max_boxes)) if self.max_iou else rows[: self.max_boxes]
        return {"boxes": rows[:, :4], "scores": rows[:, 4], "labels": rows[:, 5].astype(np.int64)}

    def emit(self, op: Emit, values: Values) -> Values:
        # Each class is moved to a place of its own, so that one pass suppresses within all of them.
        reach = op("Add", op("ReduceMax", op("Abs", op("Pad", values["boxes"], [0, 0, 1, 0])), keepdims=0), 1.0)
        shift = op(
            "Mul", op("Cast", op("Unsqueeze", values["labels"], [1]), to=DataType.FLOAT), op("Add", reach, reach)
        )
        boxes, scores = (
            op("Unsqueeze", op("Add", values["boxes"], shift), [0]),
            op("Unsqueeze", values["scores"], [0, 1]),
        )
        chosen = op("NonMaxSuppression", boxes, scores, [self.max_boxes], [self.max_iou or 1.0], [self.min_score])
        rows = op("Gather", chosen, 2, axis=1)
        return {name: op("Gather", values[name], rows) for name in ("boxes", "scores", "labels")}


@dataclass(frozen=True)
class BoxesToPicture(Step):
    """Undo the frame and the resizing, and clip to the picture."""

    def run(self, values: Values) -> Values:
        original, resized, offset = (np.tile(values[name][::-1], 2) for name in ("original", "resized", "offset"))
        return {"boxes": ((values["boxes"] - offset) * original / resized).clip(0, original)}

    def emit(self, op: Emit, values: Values) -> Values:
        original, resized, offset = (
            op("Cast", op("Gather", values[name], [1, 0, 1, 0]), to=DataType.FLOAT)
            for name in ("original", "resized", "offset")
        )
        boxes = op("Mul", op("Sub", values["boxes"], offset), op("Div", original, resized))
        return {"boxes": op("Min", op("Max", boxes, 0.0), original)}


@dataclass(frozen=True)
class MapsToPicture(Step):
    """Resize a segmenter's scores to the picture. Where the input had a `frame`, they go to its size first."""

    output: str
    layout: Literal["NCHW", "NHWC"]
    frame: tuple[int, ...] | None

    def run(self, values: Values) -> Values:
        import torch

        def resized(maps: torch.Tensor, size: Any) -> torch.Tensor:
            return torch.nn.functional.interpolate(maps, tuple(map(int, size)), mode="bilinear")

        maps = torch.tensor(values["outputs"][self.output]).float()
        maps = maps.permute(0, 3, 1, 2) if self.layout == "NHWC" else maps
        if self.frame:
            (top, left), (height, width) = values["offset"], values["resized"]
            maps = resized(maps, self.frame)[..., top : top + height, left : left + width]
        return {"maps": resized(maps, values["original"])[0].numpy()}

    def emit(self, op: Emit, values: Values) -> Values:
        def resized(maps: Any, size: Any) -> Any:
            return op("Resize", maps, None, None, op("Concat", op("Shape", maps, end=2), size, axis=0), mode="linear")

        maps = op("Cast", values["outputs"][self.output], to=DataType.FLOAT)
        maps = op("Transpose", maps, perm=[0, 3, 1, 2]) if self.layout == "NHWC" else maps
        if self.frame:
            ends = op("Add", values["offset"], values["resized"])
            maps = op("Slice", resized(maps, list(self.frame)), values["offset"], ends, [2, 3])
        return {"maps": op("Squeeze", resized(maps, values["original"]), [0])}


@dataclass(frozen=True)
class ChooseMask(Step):
    """Each pixel's best class. With a `threshold` there is one map, and class 1 is where it lies above that."""

    threshold: float | None

    def run(self, values: Values) -> Values:
        maps = values["maps"]
        return {"mask": (maps.argmax(0) if self.threshold is None else maps[0] > self.threshold).astype(np.int32)}

    def emit(self, op: Emit, values: Values) -> Values:
        maps = values["maps"]
        chosen = op("ArgMax", maps) if self.threshold is None else op("Greater", maps, self.threshold)
        return {"mask": op("Cast", op("Squeeze", chosen, [0]), to=DataType.INT32)}
