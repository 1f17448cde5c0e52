"""Which columns of the data are labels, and for which of the model's outputs."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from modeltool.core.errors import InputError, nearest, some
from modeltool.load.data.source import LabelColumns
from modeltool.load.data.tables import plain_name

# Words that say what a column or an output is, and not what it is about: shape_label goes with shape_logits.
_OF_LABELS = {"label", "labels", "target", "targets", "y", "gt", "true", "truth", "id", "idx"}
_OF_OUTPUTS = {"logit", "logits", "output", "outputs", "out", "head", "pred", "preds", "prediction", "predictions",
               "prob", "probs", "probabilities", "score", "scores", "hat"}  # fmt: skip
_NO_LABELS = re.compile(r"(.* )?(id|ids|idx|index|split|fold|group|weight|weights|path|file|filename)|unnamed: 0|")
_USUAL_OUTPUTS = ("sentence_embedding", "logits", "out")
_HOW = "Pair them with --label-key COLUMN --output-key OUTPUT, once for each output that has labels."

Shape = tuple[int, ...]


def main_output(outputs: Mapping[str, np.ndarray]) -> str:
    """The output that labels are for, where nothing says which."""
    usual = [name for name in _USUAL_OUTPUTS if name in outputs]
    return (*usual, *scored_outputs(outputs))[0]


def scored_outputs(outputs: Mapping[str, np.ndarray]) -> list[str]:
    """A converted classifier gives its chosen label too, but the metrics need its scores."""
    return [name for name, array in outputs.items() if array.dtype.kind == "f" or array.ndim > 1] or list(outputs)


def subject(name: str) -> str:
    """What a column or an output is about. It is empty for names such as `label`, `logits` or `output_1`."""
    words = [word for word in re.split(r"[ ./]", plain_name(name)) if word not in _OF_LABELS | _OF_OUTPUTS]
    return "" if all(word.isdecimal() for word in words) else " ".join(words)


def is_named_after(column: str, output: str) -> bool:
    if subject(output):
        return subject(column) == subject(output)
    # A column named `logits` holds outputs that were saved, and no labels.
    return plain_name(column) == plain_name(output) and plain_name(output) not in _OF_OUTPUTS


def could_label(values: np.ndarray, shape: Shape) -> bool:
    """Whether these values of a few samples look like labels for an output that has this shape for each sample."""
    size, distinct = prod(shape), len(np.unique(values))
    if distinct < 2:
        return False
    if values.ndim > 2:  # a mask, with or without an axis for the classes
        return len(shape) >= values.ndim - 1
    if values.ndim == 2 and values.shape[1] > 1:
        return values.shape[1] == size or values.shape[1] in shape[:-1]
    is_text = values.dtype.kind not in "biuf"
    is_class = is_text or bool((values == np.round(values * 1.0)).all())
    if size == 1:
        is_counter = is_class and not is_text and distinct == len(values) == np.ptp(values * 1.0) + 1
        return distinct == 2 if is_text else not is_counter
    # A few values are no classes for an output as wide as an embedding, and names that never repeat are none at all.
    is_fit = min(size, len(values)) / 4 <= distinct <= size and not (is_text and distinct == len(values) > 2)
    return is_class and is_fit and sum(side > 1 for side in shape) == 1


@dataclass(frozen=True)
class Pairing:
    """Finds the label columns of each output, or refuses where there is more than one way."""

    columns: LabelColumns
    outputs: Mapping[str, np.ndarray]  # for one sample
    output_keys: Sequence[str]
    label: str  # of the data

    def pairs(self) -> dict[str, tuple[str, ...]]:
        """The columns for each output that has labels. Several columns for one output make a row of numbers."""
        for key in self.output_keys:
            if key not in self.outputs:
                raise InputError(
                    f"The model has no output '{key}'.{nearest(key, self.outputs)} It has: {some(self.outputs)}."
                )
        return self._as_stated() if self.columns.are_stated else self._unasked()

    @property
    def _candidates(self) -> list[str]:
        return list(dict.fromkeys(self.output_keys)) or scored_outputs(self.outputs)

    def _as_stated(self) -> dict[str, tuple[str, ...]]:
        keys, candidates = self.columns.chosen, self._candidates
        if len(candidates) == 1:
            return {candidates[0]: keys}
        if len(keys) == len(self.output_keys):
            zipped = list(zip(keys, self.output_keys, strict=True))
            return {output: tuple(key for key, of in zipped if of == output) for output in candidates}
        if self.output_keys:
            raise InputError(f"There are {len(keys)} --label-key and {len(self.output_keys)} --output-key. {_HOW}")
        pairs = self._by_name(keys)
        if len(pairs) == len(keys):
            return pairs
        if len(keys) == 1:
            return {main_output(self.outputs): keys}
        raise self._unclear([key for key in keys if (key,) not in pairs.values()], pairs)

    def _unasked(self) -> dict[str, tuple[str, ...]]:
        chosen, candidates = self.columns.chosen, self._candidates
        if len(candidates) == 1 and len(chosen) == 1 and not self.output_keys:
            return {candidates[0]: chosen}
        pairs = self._by_name(self.columns.names)
        rest = tuple(name for name in chosen if (name,) not in pairs.values())
        free = [name for name in candidates if name not in pairs]
        if len(self.output_keys) > 1 and free:
            if pairs or len(rest) != len(free):
                raise self._unclear([name for name in self.columns.names if (name,) not in pairs.values()], pairs)
            return {output: (column,) for output, column in zip(free, rest, strict=True)}
        if rest and free:
            pairs |= self._for_the_usual_labels(rest, free, pairs)
        self._require_none_passed_over(pairs)
        return {name: pairs[name] for name in candidates if name in pairs}

    def _by_name(self, columns: Sequence[str]) -> dict[str, tuple[str, ...]]:
        pairs: dict[str, tuple[str, ...]] = {}
        for output in self._candidates:
            found = [name for name in columns if is_named_after(name, output)]
            found = [name for name in found if plain_name(name) == plain_name(output)] or found
            if len(found) > 1 or tuple(found) in pairs.values():
                raise self._unclear(found, {})
            if found:
                pairs[output] = (found[0],)
        return pairs

    def _for_the_usual_labels(
        self, columns: tuple[str, ...], free: list[str], pairs: Mapping[str, tuple[str, ...]]
    ) -> dict[str, tuple[str, ...]]:
        """The output for the columns that are labels by their usual name, or because a list has no others."""
        if pairs:
            # Beside columns that are named after outputs, others count only if they suit an output that is left.
            if len(columns) > 1:
                return {}
            fitting = [name for name in free if self._fits(columns[0], name)]
            if len(fitting) > 1:
                raise self._unclear(columns, pairs)
            return dict.fromkeys(fitting, columns)
        main = main_output({name: self.outputs[name] for name in free})
        others = [name for name in free if name != main]
        if len(columns) > 1 and any(self._fits(column, name) for column in columns for name in others):
            raise self._unclear(columns, pairs)
        return {main: columns}

    def _require_none_passed_over(self, pairs: Mapping[str, tuple[str, ...]]) -> None:
        used = {column for columns in pairs.values() for column in columns}
        spare = [name for name in self.columns.names if name not in used and not _NO_LABELS.fullmatch(plain_name(name))]
        spare = [name for name in spare if plain_name(name) not in _OF_OUTPUTS - {"score"}]
        free = [name for name in self._candidates if name not in pairs]
        likely = [column for column in spare if any(self._fits(column, name) for name in free)]
        if likely and len(self._candidates) == 1:
            raise InputError(
                f"'{self.label}' has no column with a usual name for labels, and {some(map(repr, likely))} may hold "
                f"some. Pass --label-key {shlex.quote(likely[0])} to score on it, or --label-key none to use no labels."
            )
        if likely:
            raise self._unclear(likely, pairs)

    def _fits(self, column: str, output: str) -> bool:
        return could_label(self.columns.glimpse(column), self.outputs[output].shape[1:])

    def _unclear(self, columns: Sequence[str], pairs: Mapping[str, tuple[str, ...]]) -> InputError:
        free = [name for name in self._candidates if name not in pairs]
        return InputError(
            f"Cannot tell which of the outputs {some(free)} the columns {some(columns) or '(none)'} of "
            f"'{self.label}' are labels for. {_HOW}"
        )


def with_split_rows(columns: LabelColumns, count: int) -> LabelColumns:
    """Where one array has a row of `count` labels for each sample, offer its columns in its place."""
    if len(columns.chosen) != 1 or columns.glimpse(name := columns.chosen[0]).shape[1:] != (count,):
        return columns
    labels = columns.read([name]).get("labels")
    if labels is None:
        return columns
    parts = {f"{name}[{at}]": labels[:, at] for at in range(count)}
    return replace(
        columns,
        names=tuple(parts),
        chosen=tuple(parts),
        read=lambda names: {"labels": np.stack([parts[name] for name in names], 1).squeeze()},
        glimpse=parts.__getitem__,
    )
