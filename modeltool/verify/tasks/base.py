"""What the tasks share."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from modeltool.backends.base import Runner
from modeltool.core.errors import InputError, VerificationError, nearest, some
from modeltool.load.data.classes import are_numbers_out_of_order, look_up, output_positions
from modeltool.load.data.dataset import Batch, Data
from modeltool.load.data.heads import main_output
from modeltool.load.data.source import Source
from modeltool.options.groups import ScoreOptions

Columns = dict[str, np.ndarray]
TINY = 1e-30


@dataclass(frozen=True)
class Records:
    """One row a sample. `id`, `score` (what a baseline is paired on) and `prediction` are common columns."""

    columns: Columns
    total: Any = 0  # summed over batches and ranks


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, float]
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    per_class: tuple[dict[str, Any], ...] = ()
    confusion: np.ndarray | None = None  # rows are true classes
    output_kind: str | None = None


@dataclass(frozen=True, eq=False)
class Context:
    data: Data
    options: ScoreOptions
    detector: Any = None  # for detection: how this model is scored on this data
    runner: Runner | None = None  # for a task that needs a second run of each sample
    _positions: dict[int, np.ndarray] = field(default_factory=dict)

    @property
    def threshold(self) -> float:
        return 0.5 if self.options.threshold is None else self.options.threshold

    @property
    def known_classes(self) -> tuple[str, ...] | None:
        """The model's class names, unless they are about another output than the labels."""
        head = next(iter(self.data.heads.values()), None)
        return self.data.spec.classes if head is None or head.has_the_classes else None

    def output_name(self, outputs: Mapping[str, np.ndarray]) -> str:
        """The output that the labels are for."""
        if not outputs:
            raise InputError("The model returns no tensors, so there is nothing to score.")
        key = next(iter(self.data.heads), self.options.main_output)
        if key is None:
            return main_output(outputs)
        if key in outputs:
            return key
        if key in self.data.heads and self.data.heads[key].position < len(outputs):
            return list(outputs)[self.data.heads[key].position]
        raise InputError(f"The model has no output '{key}'.{nearest(key, outputs)} It has: {some(outputs)}.")

    def output(self, outputs: Mapping[str, np.ndarray], batch: Batch) -> np.ndarray:
        key = self.output_name(outputs)
        values = (
            outputs[key][None]
            if outputs[key].size and len(batch.ids) == 1 and outputs[key].shape[:1] != (1,)
            else outputs[key]
        )
        if values.shape[:1] != batch.ids.shape:
            raise InputError(
                f"The output '{key}' has the shape {values.shape} for {len(batch.ids)} samples. See --output-key."
            )
        broken = (np.isnan(values) | np.isposinf(values)).reshape(len(values), -1).any(axis=1)
        if broken.any():
            name = self.data.name(int(batch.ids[broken.argmax()]))
            raise VerificationError(f"The model's output is NaN or infinite for sample '{name}', so it has no score.")
        return values

    def labels(self, batch: Batch, classes: int) -> np.ndarray:
        """The batch's labels, with class names turned into output positions."""
        labels, source = np.asarray(batch.targets), self.data.source
        if labels.dtype.kind in "US":
            raise InputError(f"'{self.data.label}' gives text labels. Return class numbers from the data set.")
        if classes not in self._positions:
            self._positions[classes] = self._find_positions(classes)
        if (numbered := self._numbered_classes) and labels.ndim == 1:
            return np.array([numbered.get(label, label) for label in labels.tolist()])
        if not len(self._positions[classes]) or labels.ndim != 1 or labels.dtype.kind == "f":
            return labels
        known = (labels >= 0) & (labels < len(source.index_names or self._positions[classes]))
        return np.where(known, self._positions[classes][np.where(known, labels, 0)], labels)

    @functools.cached_property
    def _numbered_classes(self) -> dict[int, int]:
        """The output for each label, where the model's classes have numbers for names and the labels are those.

        Labels that could be positions as well are taken for positions, and the predictions then test that.
        """
        source, known = self.data.source, self.known_classes or ()
        if not isinstance(source, Source) or source.labels is None or not are_numbers_out_of_order(known):
            return {}
        positions = {int(name): at for at, name in enumerate(known)}
        values = set(np.unique(source.labels).tolist()) - {self.options.ignore_index}
        if source.class_names or source.index_names or not values <= positions.keys():
            return {}
        return {} if values <= set(range(len(known))) else positions

    def _find_positions(self, classes: int) -> np.ndarray:
        source, known = self.data.source, self.known_classes
        if isinstance(source, Source) and source.class_names:
            return output_positions(source.class_names, classes, known, self.data.label)
        # A data set that names its own indices may number the classes otherwise than the model does.
        if source.index_names and known and None not in (found := look_up(source.index_names, known)):
            return np.array(found)
        if source.index_names and (1 < len(source.index_names) < classes or (known and self.data.options.classes)):
            return output_positions(source.index_names, classes, known, self.data.label)
        return np.empty(0, np.int64)

    def class_name(self, index: int, classes: int) -> str:
        source, known = self.data.source, self.known_classes
        if known and len(known) == classes:
            return known[index]
        names = (source.class_names if isinstance(source, Source) else None) or source.index_names or ()
        found = np.flatnonzero(self._positions.get(classes, np.empty(0)) == index)
        return names[found[0]] if len(found) else names[index] if len(names) == classes else str(index)

    def require_in_range(self, labels: np.ndarray, ids: np.ndarray, classes: int) -> None:
        wrong = (labels < 0) | (labels >= classes) | (labels != np.round(labels))
        if wrong.any():
            at = int(wrong.argmax())
            raise InputError(
                f"Sample '{self.data.name(int(ids[at]))}' has the label {labels[at]}, and the model's classes are "
                f"0 to {classes - 1}. Labels start at 0; to leave a value out, pass --ignore-index."
            )

    def is_probabilities(self, looks_so: np.ndarray) -> bool:
        stated = self.options.output_kind
        return stated == "probabilities" if stated else bool(looks_so.all())


def ratio(part: Any, whole: Any) -> Any:
    """part / whole, and 0 where the whole is 0."""
    return np.divide(part, whole, out=np.zeros(np.shape(part)), where=np.asarray(whole) != 0)
