"""From one sample to what a user would call the model's answer."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from modeltool.backends.torch.makers import makers_of
from modeltool.core.errors import InputError, some
from modeltool.core.examples import Arrays
from modeltool.core.messages import warn
from modeltool.core.model import Model
from modeltool.core.output_spec import OutputSpec
from modeltool.core.provenance import Source
from modeltool.core.report import NOT_IN_JSON
from modeltool.core.spec import InputSpec, unknown_normalisation
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.load.data.dataset import Batch, Data
from modeltool.load.data.images import Framing
from modeltool.options.groups import ScoreOptions
from modeltool.processing.heads import Head, heads_of, raw_key
from modeltool.processing.names import class_names
from modeltool.processing.plan import ANSWER_KEYS, answer, for_answers, has_more_than_boxes, is_normalisation_guessed
from modeltool.processing.shipping import name_assumptions
from modeltool.stages.answers import pictures_of
from modeltool.stages.source.job import runner_for
from modeltool.verify.decisions.base import Seen
from modeltool.verify.decisions.facts import facts_of
from modeltool.verify.decisions.recognise import Reading
from modeltool.verify.judging.meaning import meaning_of
from modeltool.verify.objects import find_objects
from modeltool.verify.tasks.transcription import transcripts

_SAMPLES_TO_LEARN_FROM, _MOST_VALUES = 16, 4096
Masks = Callable[[], Iterable[tuple[Any, np.ndarray]]]  # each label, and where it is; made only if it is drawn


@dataclass(frozen=True, kw_only=True)
class Answer:
    """What one head makes of a sample."""

    labels: Sequence[int] | None = None  # the best classes, each box's or token's class, or the classes in a mask
    names: Sequence[str] | None = None
    scores: Sequence[float] | None = None
    boxes: Sequence[Sequence[float]] | None = None  # x1, y1, x2, y2, in the picture's own pixels
    corners: Any = None  # of oriented boxes
    keypoints: Any = None
    shares: Sequence[float] | None = None  # of the picture that each of a mask's labels covers
    text: str | None = None
    masks: Masks = field(default=tuple, metadata=NOT_IN_JSON, repr=False, compare=False)


@dataclass(frozen=True)
class Prediction(Answer):
    """The main head's answer, and all else that the model gives."""

    input: str
    heads: dict[str, Answer] | None = None  # by output, where the model has several heads
    outputs: dict[str, Any] | None = None  # not decoded, or only on an assumption: the values, or a large one's shape
    drawing: Path | None = None
    error: str | None = None
    picture: Callable[[], np.ndarray] | None = field(default=None, metadata=NOT_IN_JSON, repr=False)

    def without_pictures(self) -> "Prediction":
        """The prediction without what only a drawing needs, which would keep every mask in memory."""
        heads = self.heads and {name: replace(head, masks=tuple) for name, head in self.heads.items()}
        return replace(self, heads=heads, masks=tuple, picture=None)


class Predictor:
    def __init__(self, model: Model, options: ScoreOptions, device: str) -> None:
        self.model, self.options, self.whole = model, options, model.whole
        if self.whole and options.threshold is not None:
            raise InputError(f"'{model.label}' has its threshold built in. Make it again with --threshold.")
        self.runner = runner_for(self.whole or model, device)
        self.backend = self.runner.backend
        self.specs: tuple[OutputSpec, ...] = model.manifest.outputs if self.whole else ()
        self.readings: dict[OutputSpec, Reading] = {}
        self.names: dict[str, tuple[str, ...]] = {}

    def learn_outputs(self, samples: Sequence[Data]) -> None:
        """Tell what the outputs mean from a few of the samples, so that all of them are read alike."""
        seen: list[Seen] = []
        for data in () if self.whole else samples:
            if data.is_preprocessed() and is_normalisation_guessed(data.spec):
                raise unknown_normalisation(self.model.label, "predict")
            with suppress(InputError):  # its own prediction will name it
                seen.append(self._run(data)[1])
            if len(seen) >= _SAMPLES_TO_LEARN_FROM:
                break
        if seen:
            facts = facts_of(self.model)
            if isinstance(self.model, TorchModel):
                facts = replace(facts, makers=makers_of(self.model, seen[0].inputs))
            meaning = meaning_of(seen, facts, self.options)
            self.specs, self.readings = meaning.specs, {reading[0]: reading for reading in meaning.readings}
            _name_guesses(self.specs)
        name_assumptions(self.specs)
        self.names = class_names(self.model.manifest, self.specs, self.model.label)

    def _run(self, data: Data) -> tuple[Batch, Seen]:
        batch = next(data.batches())
        seen = Seen(batch.inputs, self.runner(batch.inputs))
        if any(array.dtype.kind == "f" and np.isnan(array).any() for array in seen.outputs.values()):
            raise InputError("The model gives NaN on it.")
        return batch, seen

    def __call__(self, name: str, data: Data) -> Prediction:
        picture = (lambda: next(pictures_of(data))) if data.is_preprocessed() else None
        if not self.whole:
            answers, raw = self._decoded(data)
        elif picture is None:
            raise InputError(f"'{self.model.label}' takes pictures, and this is none.")
        else:
            answers, raw = self._returned(self.runner({"image": picture()}))
        main = answers.get(self.specs[0].outputs[0], Answer()) if self.specs else Answer()
        outputs = {key: row.tolist() if row.size <= _MOST_VALUES else {"shape": row.shape} for key, row in raw.items()}
        heads = answers if answers and len(answers.keys() | raw.keys()) > 1 else None
        return Prediction(name, heads, outputs or None, picture=picture, **vars(main))

    def _decoded(self, data: Data) -> tuple[dict[str, Answer], Arrays]:
        """The answer of each head that can be decoded, and the values of the other outputs."""
        inputs = for_answers(data.spec, self.specs[0]) if self.specs else data.spec
        batch, seen = self._run(replace(data, spec=inputs))
        answers: dict[str, Answer] = {}
        raw: Arrays = {}
        for head in heads_of(self.specs, seen, inputs.preprocess):
            if head.spec.source.is_usable and (found := self._of_head(head, seen, batch.framings[0], inputs)):
                answers[head.name] = found
            is_assumed = head.spec.source is Source.ASSUMED and head.spec.decoder == "classes"
            if head.name not in answers or is_assumed:  # a softmax that does not belong there would lose the values
                raw |= {name: seen.rows(name)[0] for name in head.spec.outputs}
        return answers, raw if answers else {name: seen.rows(name)[0] for name in seen.outputs}

    def _of_head(self, head: Head, seen: Seen, framing: Framing | None, inputs: InputSpec) -> Answer | None:
        spec = head.spec
        if spec.kind in ("detections", "masks") and framing is None:  # there is no picture to place them in
            return None
        has_more = not head.steps or has_more_than_boxes(head.steps)
        if framing and spec.kind == "detections" and spec.boxes != "anchors" and has_more:
            objects = find_objects(seen, self.readings[spec], framing).clipped()
            return replace(
                self._named(head.name, vars(objects)),
                corners=_listed(objects.corners),
                keypoints=_listed(objects.keypoints),
                masks=lambda: zip(objects.labels, objects.masks(), strict=False),
            )
        if head.steps:
            return self._named(head.name, answer(head.steps, seen.outputs, framing))
        if spec.decoder == "ctc" and inputs.has_processor:
            return Answer(text=transcripts(seen.rows(head.name), inputs)[0])
        if spec.decoder == "tokens" and spec.scores:
            return self._named(head.name, {"labels": np.moveaxis(seen.rows(head.name), spec.axis, -1)[0].argmax(-1)})
        return None

    def _returned(self, found: Arrays) -> tuple[dict[str, Answer], Arrays]:
        """The same for an end-to-end file, which has decoded its heads itself."""
        answers: dict[str, Answer] = {}
        raw: Arrays = {}
        for spec in self.specs:
            head = Head(spec, (), is_main=spec is self.specs[0])
            if parts := {part: found[head.key(part)] for part in ANSWER_KEYS if head.key(part) in found}:
                answers[head.name] = self._named(head.name, parts)
            passed_on = {name: found[raw_key(name)] for name in spec.outputs if raw_key(name) in found}
            raw |= {name: array[0] if array.shape[:1] == (1,) else array for name, array in passed_on.items()}
        return answers, raw

    def _named(self, head: str, found: dict[str, Any]) -> Answer:
        result = Answer(
            labels=_listed(found.get("labels")), scores=_listed(found.get("scores")), boxes=_listed(found.get("boxes"))
        )
        if (mask := found.get("mask")) is not None:
            counts = np.bincount(mask.ravel())
            labels = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
            result = Answer(
                labels=labels.tolist(),
                shares=(counts[labels] / mask.size).tolist(),
                masks=lambda: ((at, mask == at) for at in np.flatnonzero(counts) if at),
            )
        known = self.names.get(head, ())
        return replace(result, names=[known[at] if 0 <= at < len(known) else str(at) for at in result.labels or ()])


def _name_guesses(specs: Sequence[OutputSpec]) -> None:
    """Say why the main output is not decoded."""
    if specs and not specs[0].source.is_usable:
        flag = f"--decode {specs[0].decoder}" if specs[0].kind == "detections" else "--task"
        warn(
            f"Nothing shows what {some(specs[0].outputs)} holds, so its values are given as they are. They look like "
            f"{specs[0].kind}. To decode them, pass {flag}."
        )


def _listed(array: np.ndarray | None) -> Any:
    return None if array is None else array.tolist()
