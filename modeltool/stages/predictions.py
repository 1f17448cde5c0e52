"""From one sample to what a user would call the model's answer."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from modeltool.core.errors import InputError
from modeltool.core.messages import warn
from modeltool.core.report import NOT_IN_JSON
from modeltool.load.data.dataset import Batch, Data
from modeltool.options.groups import ScoreOptions
from modeltool.processing.description import class_names
from modeltool.processing.plan import answer, for_answers, has_more_than_boxes, steps_after
from modeltool.stages.answers import pictures_of
from modeltool.stages.end_to_end import meaning_for_answers
from modeltool.stages.source.job import runner_for
from modeltool.verify.decisions.base import Seen
from modeltool.verify.decisions.facts import facts_of
from modeltool.verify.judging.meaning import Meaning, meaning_of
from modeltool.verify.objects import find_objects
from modeltool.verify.tasks.transcription import transcripts

_SAMPLES_TO_LEARN_FROM, _MOST_VALUES = 16, 4096


@dataclass(frozen=True)
class Overlay:
    """What a drawing needs beside the prediction. Each is made only if it is drawn."""

    pixels: Callable[[], np.ndarray]
    masks: Callable[[], Iterable[tuple[Any, np.ndarray]]] = tuple  # a label, and where it is


@dataclass(frozen=True)
class Prediction:
    input: str
    labels: Sequence[int] | None = None  # the best classes, each box's or token's class, or the classes in a mask
    names: Sequence[str] | None = None
    scores: Sequence[float] | None = None
    boxes: Sequence[Sequence[float]] | None = None  # x1, y1, x2, y2, in the picture's own pixels
    corners: Any = None  # of oriented boxes
    keypoints: Any = None
    shares: Sequence[float] | None = None  # of the picture that each of a mask's labels covers
    text: str | None = None
    outputs: dict[str, Any] | None = None  # where they hold no decision: the values, or the shape of a large one
    drawing: Path | None = None
    error: str | None = None
    picture: Overlay | None = field(default=None, metadata=NOT_IN_JSON, repr=False)


class Predictor:
    def __init__(self, model: Any, options: ScoreOptions, device: str) -> None:
        self.model, self.options, self.whole = model, options, getattr(model, "whole", None)
        if self.whole and options.threshold is not None:
            raise InputError(f"'{model.label}' has its threshold built in. Make it again with --threshold.")
        self.runner, self.meaning = runner_for(self.whole or model, device), Meaning((), frozenset(), True, True)
        self.backend = self.runner.backend

    def learn_outputs(self, samples: Sequence[Data]) -> None:
        """Tell what the outputs mean from a few of the samples, so that all of them are read alike."""
        seen: list[Seen] = []
        for data in () if self.whole else samples:
            with suppress(InputError):  # its own prediction will name it
                seen.append(self._run(data)[1])
            if len(seen) >= (1 if self.model.manifest.outputs else _SAMPLES_TO_LEARN_FROM):
                break
        if seen:
            self.meaning = plain = meaning_of(seen, facts_of(self.model), self.options)
            if seen[0].image_size:
                self.meaning = meaning_for_answers(self.model, seen, self.options, True)
            if self.meaning.specs != plain.specs or not plain.specs[0].is_certain:
                warn(f"The outputs are taken for {self.meaning.specs[0].kind}. If they are not, say so with --task.")

    def _run(self, data: Data) -> tuple[Batch, Seen]:
        batch = next(data.batches())
        return batch, Seen(batch.inputs, self.runner(batch.inputs))

    def __call__(self, name: str, data: Data) -> Prediction:
        overlay = Overlay(lambda: next(pictures_of(data))) if data.is_preprocessed() else None
        if self.whole:
            if overlay is None:
                raise InputError(f"'{self.model.label}' takes pictures, and this is none.")
            return self._of_answer(name, self.runner({"image": overlay.pixels()}), overlay)
        if not self.meaning.readings:
            self.meaning = meaning_of([self._run(data)[1]], facts_of(self.model), self.options)
        spec = self.meaning.specs[0]
        batch, seen = self._run(replace(data, spec=(inputs := for_answers(data.spec, spec))))
        if any(array.dtype.kind == "f" and np.isnan(array).any() for array in seen.outputs.values()):
            raise InputError("The model gives NaN on it.")
        steps, framing = steps_after(spec, seen, inputs.preprocess), batch.framings[0]
        if (
            spec.kind == "detections"
            and framing
            and spec.boxes != "anchors"
            and (not steps or has_more_than_boxes(steps))
        ):
            objects = find_objects(seen, self.meaning.readings[0], framing).clipped()
            overlay = overlay and replace(overlay, masks=lambda: zip(objects.labels, objects.masks(), strict=False))
            prediction = self._of_answer(name, vars(objects), overlay)
            return replace(prediction, corners=_listed(objects.corners), keypoints=_listed(objects.keypoints))
        if steps and (framing or spec.kind not in ("detections", "masks")):
            return self._of_answer(name, answer(steps, seen.outputs, framing), overlay)
        main = seen.rows(spec.outputs[0])
        if spec.decoder == "ctc" and data.spec.has_processor:
            return Prediction(name, text=transcripts(main, data.spec)[0])
        if spec.decoder == "tokens" and spec.scores:
            return self._of_answer(name, {"labels": np.moveaxis(main, spec.axis, -1)[0].argmax(-1)}, None)
        rows = {output: seen.rows(output)[0] for output in seen.outputs}
        return Prediction(
            name,
            outputs={
                output: row.tolist() if row.size <= _MOST_VALUES else {"shape": row.shape}
                for output, row in rows.items()
            },
        )

    def _of_answer(self, name: str, found: dict[str, Any], overlay: Overlay | None) -> Prediction:
        labels, shares = found.get("labels"), None
        if (mask := found.get("mask")) is not None:
            counts = np.bincount(mask.ravel())
            labels = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
            shares = counts[labels] / mask.size
            overlay = overlay and replace(
                overlay, masks=lambda: ((at, mask == at) for at in np.flatnonzero(counts) if at)
            )
        specs = self.meaning.specs or self.model.manifest.outputs
        known = class_names(self.model.manifest, specs[0].classes, self.model.label) or ()
        names = [known[at] if 0 <= at < len(known) else str(at) for at in _listed(labels)]
        scores, boxes = _listed(found.get("scores")), _listed(found.get("boxes"))
        return Prediction(name, _listed(labels), names, scores, boxes, shares=_listed(shares), picture=overlay)


def _listed(array: np.ndarray | None) -> Any:
    return None if array is None else array.tolist()
