"""Keeping the class names that the data gives, for a model that records none."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from modeltool.backends.base import Runner
from modeltool.core.errors import ModeltoolError
from modeltool.core.limits import MAX_CLASSES
from modeltool.core.provenance import Fact, Source
from modeltool.load.data.classes import other_order, real_names
from modeltool.load.data.dataset import Data
from modeltool.options.groups import ScoreOptions
from modeltool.verify.decisions.facts import Facts
from modeltool.verify.decisions.scores import in_unit_range
from modeltool.verify.tasks import detection
from modeltool.verify.tasks.base import Context

Names = tuple[str, ...]
_SAMPLES_A_CLASS, _FEWEST, _MOST = 8, 48, 256
_PICTURES = 24  # for a detector
_SIGMAS = 2.5


def names_from_data(
    runner: Callable[[], Runner], scored: Data | None, calib: Data | None, options: ScoreOptions, facts: Facts
) -> Fact[Names] | None:
    """The names in the order of the outputs, where the predictions bear that order out.

    If they show nothing, scored data still gives the order that nearly all training code has: that of its sorted
    folders, or its own. The folders of calibration data need not be classes at all.
    """
    for data in (scored, calib):
        if data is None or real_names(data.spec.classes):
            continue
        try:
            if getattr(data.source, "coco", None) is not None:
                found = _of_objects(runner, data, options, facts)
            else:
                found = _of_columns(runner, data, options) or _of_labels(runner, data, options)
        except ModeltoolError:  # a command that needs these labels reports the fault itself
            continue
        if found and (found.source.is_known or data is scored):
            return found
    return None


def _of_labels(runner: Callable[[], Runner], data: Data, options: ScoreOptions) -> Fact[Names] | None:
    names = getattr(data.source, "class_names", None) or data.source.index_names
    if not names or len(names) < 2 or all(name.isdecimal() for name in names):
        return None
    few = replace(data.at_most(int(np.clip(_SAMPLES_A_CLASS * len(names), _FEWEST, _MOST))), skipped=set())
    context, labels, chosen = Context(few, options), [], []
    for batch in few.batches():
        if batch.targets is None or np.size(batch.targets[0]) != 1:
            return None
        scores = context.output(runner()(batch.inputs), batch)
        if scores[0].size != max(scores.shape[1:], default=1) or max(2, scores[0].size) != len(names):
            return None
        labels.append(context.labels(batch, len(names)).ravel())
        chosen.append(scores.reshape(len(scores), -1))
    truth, scores = np.concatenate(labels).astype(int), np.concatenate(chosen)
    said = scores.argmax(1) if scores.shape[1] > 1 else _is_yes(scores)[:, 0].astype(int)
    if other_order(truth, said):
        return None
    ordered = tuple(context.class_name(at, len(names)) for at in range(len(names)))
    if _beats_chance(truth, said):
        return Fact(ordered, Source.SHOWN, f"the labels of '{data.label}'")
    is_usual = data.source.index_names or getattr(data.source, "named_by_folder", False)
    return Fact(ordered, Source.ASSUMED, f"the classes of '{data.label}'") if is_usual else None


def _of_columns(runner: Callable[[], Runner], data: Data, options: ScoreOptions) -> Fact[Names] | None:
    """A table with a column of yes or no for each class names them in its header."""
    names, labels = getattr(data.source, "column_names", None), data.source.labels
    if not names or labels is None or any(name.isdecimal() for name in names) or not np.isin(labels, (0, 1)).all():
        return None
    few = replace(data.at_most(_MOST // 2), skipped=set())
    context = Context(few, options)
    scores = np.concatenate([context.output(runner()(batch.inputs), batch) for batch in few.batches()])
    if scores.shape != (few.size, len(names)):
        return None
    truth = labels[few.indices]
    # Each column must go with its own output more than with any other.
    agreement = (truth - truth.mean(0)).T @ ((scores - scores.mean(0)) / scores.std(0).clip(1e-12))
    is_own = (agreement.argmax(1) == np.arange(len(names)))[truth.std(0) > 0]
    if is_own.all() and _beats_chance(truth.ravel(), _is_yes(scores).ravel()):
        return Fact(tuple(names), Source.SHOWN, f"the columns of '{data.label}'")
    return None


def _of_objects(runner: Callable[[], Runner], data: Data, options: ScoreOptions, facts: Facts) -> Fact[Names] | None:
    """A detector's labels are the categories in their order, or else their ids."""
    detection.require_pycocotools()
    few = replace(data.at_most(_PICTURES), skipped=set()).in_batches_of(1)
    context = detection.prepared(runner(), Context(few, options, runner=runner()), facts)
    spec, categories = context.detector.reading[0], context.detector.categories
    ids = context.detector.category_of or {id_: id_ for id_ in categories}
    if facts.is_single_class or not ids or not all(isinstance(at, int) and 0 <= at <= MAX_CLASSES for at in ids):
        return None
    named = {0: "background"} | {label: categories[id_] for label, id_ in ids.items()}
    names = tuple(named.get(label, str(label)) for label in range(max(named) + 1))
    if spec.classes not in (None, len(names)):
        return None
    records = [detection.record(runner()(batch.inputs), batch, context).columns for batch in context.data.batches()]
    truth, said = detection.matched_classes(
        *(np.concatenate([row[key] for row in records]) for key in ("truths", "found"))
    )
    if other_order(truth, said) or 2 * (truth == said).sum() < len(truth):
        return None
    if len(truth) and _beats_chance(truth, said):
        return Fact(names, Source.SHOWN, f"the objects of '{data.label}'")
    return Fact(names, Source.ASSUMED, f"the categories of '{data.label}'")


def _is_yes(scores: np.ndarray) -> np.ndarray:
    return scores > (0.5 if in_unit_range(scores) else 0)


def _beats_chance(truth: np.ndarray, said: np.ndarray) -> bool:
    """Whether far more samples are right than would be if the same predictions were dealt out at random."""
    chance = sum((truth == label).mean() * (said == label).mean() for label in np.unique(truth))
    gain = (truth == said).mean() - chance
    return bool(gain > max(0.3 * (1 - chance), _SIGMAS * np.sqrt(chance * (1 - chance) / len(truth))))
