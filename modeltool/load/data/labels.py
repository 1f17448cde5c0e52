"""Giving freshly opened data its labels: the usual column, or a column for each of the model's outputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from modeltool.core.errors import InputError, some
from modeltool.core.examples import Arrays, seeded_inputs
from modeltool.core.spec import InputSpec
from modeltool.load.data.classes import look_up
from modeltool.load.data.dataset import Data, Head
from modeltool.load.data.heads import Pairing, main_output, scored_outputs, with_split_rows
from modeltool.load.data.loaders import Loader
from modeltool.load.data.source import LabelColumns, ReadRequest, Source
from modeltool.load.data.streams import stacked_if_alike

_PROBED, _FEWEST = 64, 24
_CLEAR_SKILL = 0.4


@dataclass(frozen=True)
class Outputs:
    """The model's side of the labels."""

    run: Callable[[Arrays], Arrays]
    keys: Sequence[str] = ()  # --output-key
    are_scored: bool = True  # a command that scores nothing has no reason to refuse unclear labels


def output_names(outputs: Outputs | None, spec: InputSpec) -> list[str]:
    """The model's output names before there is data, if it runs on noise."""
    tensors = spec.tensors or spec.guessed
    try:
        return list(outputs.run(seeded_inputs(tensors, None, 0))) if outputs and tensors else []
    except InputError:
        return []


def with_labels(data: Data, request: ReadRequest, outputs: Outputs | None) -> Data:
    columns, keys = data.source.columns, outputs.keys if outputs else ()
    if request.wants_no_labels and not (columns and columns.are_stated):
        if isinstance(data.source, Source) and data.source.coco is None:
            return replace(data, source=replace(data.source, labels=None, target=None, class_names=None))
        return data
    if columns is None:
        if len(set(keys)) > 1 and request.role == "data" and outputs and outputs.are_scored:
            raise InputError(f"'{data.label}' has no columns of labels to pair with several --output-key.")
        return data
    is_clear = len(columns.names) == len(columns.chosen) <= 1 and len(keys) <= 1
    if outputs is None or (is_clear and not _may_name_an_output(columns)):
        return replace(data, source=_reading(data, columns, columns.chosen))
    try:
        sample = outputs.run(data.first().inputs)
    except InputError:  # the command meets the same fault, or opens the data again at a size that works
        return replace(data, source=_reading(data, columns, columns.chosen))
    try:
        return _paired(data, columns, sample, keys) if sample else data
    except InputError:
        if request.role == "data" and outputs.are_scored:
            raise
        return data


def _may_name_an_output(columns: LabelColumns) -> bool:
    return any(not name.isdecimal() and name.lower() not in ("labels", "target", "y") for name in columns.chosen)


def _paired(data: Data, columns: LabelColumns, sample: Arrays, keys: Sequence[str]) -> Data:
    if len(keys) > 1 and len(columns.names) == 1:
        columns = with_split_rows(columns, len(keys))
    pairs = Pairing(columns, sample, keys, data.label).pairs()
    sources = {name: _reading(data, columns, chosen) for name, chosen in pairs.items()}
    if not sources:
        return data
    first = next(iter(sources.values()))
    if len(scored_outputs(sample)) == 1:
        return replace(data, source=first)
    named = _output_with_the_classes(sample, data.spec.classes, keys)
    heads = {name: Head(source, list(sample).index(name), name == named) for name, source in sources.items()}
    return replace(data, source=first, heads=heads)


def _reading(data: Data, columns: LabelColumns, chosen: Sequence[str]) -> Source | Loader:
    """The source with these columns as its labels. If they are the model's classes, they go in its order."""
    if len(chosen) < 2:
        return replace(data.source, **columns.read(chosen)) if chosen else data.source
    positions = look_up(chosen, () if all(map(str.isdecimal, chosen)) else data.spec.classes or ())
    if set(positions) == set(range(len(chosen))):
        chosen = [chosen[positions.index(at)] for at in range(len(chosen))]
    elif any(position not in (None, at) for at, position in enumerate(positions)):
        raise InputError(
            f"The columns {some(chosen)} of '{data.label}' are not the model's classes, {some(data.spec.classes or ())}"
            ". Name them in the order of its outputs, with --label-key for each."
        )
    source = replace(data.source, **columns.read(chosen))
    return replace(source, column_names=tuple(chosen)) if isinstance(source, Source) else source


def require_labelled_output(data: Data, outputs: Outputs) -> None:
    """Refuse labels that go to the main output for want of a word on it, if they are clearly for others."""
    if outputs.keys or len(data.heads) > 1 or getattr(data.source, "coco", None) is not None:
        return
    first = data.first()
    if first.targets is None or np.ndim(first.targets[0]) > 1:
        return
    try:
        sample = outputs.run(first.inputs)
        names = [name for name in scored_outputs(sample) if sample[name].ndim in (1, 2) and len(sample[name]) == 1]
        main = next(iter(data.heads)) if data.heads else sample and main_output(sample)
        if len(names) < 2 or main not in names:
            return
        batches = list(replace(data.at_most(_PROBED), skipped=set()).batches())
        found = [outputs.run(batch.inputs) for batch in batches]
    except InputError:  # the command meets the same fault
        return
    labels = stacked_if_alike([target for batch in batches for target in batch.targets or ()])
    if len(labels) < _FEWEST or labels.dtype.kind not in "biuf":
        return
    labels = labels.reshape(len(labels), -1).astype(np.float64)
    rows = {name: stacked_if_alike([row for batch in found for row in batch[name]]) for name in names}
    main_values = rows.pop(str(main))
    own = _skill(main_values, labels)
    for name, values in rows.items():
        if _skill(values, labels) > max(_CLEAR_SKILL, 2 * own):
            raise InputError(
                f"The labels of '{data.label}' would be scored against the output '{main}', and they fit '{name}' far "
                f"better. Pass --output-key {name}, or --output-key {main} to insist."
            )
        columns = labels.T[:, :, None] if labels.shape[1] > 1 and len(main_values) == len(labels) else ()
        for at, column in enumerate(columns):
            part = main_values.reshape(len(labels), -1)[:, at : at + 1]
            if _skill(values, column) > max(_CLEAR_SKILL, 2 * _skill(part, column)):
                raise InputError(
                    f"Each sample of '{data.label}' has {len(columns)} labels, and not all are for the output "
                    f"'{main}': number {at + 1} fits '{name}'. Give --output-key once for each, in their order."
                )


def _skill(output: np.ndarray, labels: np.ndarray) -> float:
    """How well an output predicts the labels: 0 for no better than a constant, and 1 for perfectly."""
    if len(output) != len(labels) or not (np.isfinite(output).all() and np.isfinite(labels).all()):
        return 0.0
    output = output.reshape(len(labels), -1).astype(np.float64)
    if output.shape == labels.shape:
        pairs = [(ours, theirs) for ours, theirs in zip(output.T, labels.T, strict=True) if ours.std() * theirs.std()]
        return float(np.mean([max(0, np.corrcoef(*pair)[0, 1]) ** 2 for pair in pairs])) if pairs else 0.0
    commonest = np.unique(labels, return_counts=True)[1].max() / len(labels)
    if labels.shape[1] > 1 or commonest > 0.9:
        return 0.0
    return float(((output.argmax(1) == labels[:, 0]).mean() - commonest) / (1 - commonest))


def _output_with_the_classes(
    sample: Mapping[str, np.ndarray], classes: Sequence[str] | None, keys: Sequence[str]
) -> str:
    """A model has one list of class names. It is about the main output, unless only another is that wide."""
    main = keys[0] if keys else main_output(sample)
    fitting = [name for name, array in sample.items() if prod(array.shape[1:]) == len(classes or ())]
    return fitting[0] if len(fitting) == 1 and sample[main].ndim <= 2 else main
