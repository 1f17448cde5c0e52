"""The task that labelled data shows for each of a model's outputs."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from modeltool.backends.base import Runner
from modeltool.core.errors import InputError, VerificationError
from modeltool.load.data.dataset import Data
from modeltool.options.groups import ScoreOptions
from modeltool.verify.evaluate import head_contexts, task_of
from modeltool.verify.tasks.base import Context

_SAMPLES, _MOST_VALUES = 64, 2**22
_ABOVE_CHANCE, _CORRELATED = 0.2, 0.4
_UNLABELLED_PIXEL = 255


def labelled_tasks(runner: Runner, sets: Iterable[Data | None], options: ScoreOptions) -> dict[str, str]:
    """The task of each output that has labels, from the first of the data `sets` that shows any.

    The form of the labels tells the task. Where nothing pairs them with one of several outputs, they count for the
    main one only if it clearly predicts them.
    """
    labelled = (data for data in sets if data is not None and data.first().targets is not None)
    return next(filter(None, (_tasks(runner, data, options) for data in labelled)), {})


def _tasks(runner: Runner, data: Data, options: ScoreOptions) -> dict[str, str]:
    outputs = runner(data.first().inputs)
    if getattr(data.source, "coco", None) is not None:
        return dict.fromkeys(outputs, "detection")
    is_paired = len(outputs) == 1 or len(data.heads) > 1 or bool(options.output_key)
    tasks = {}
    for context in head_contexts(data, replace(options, task=None)).values():
        name = context.output_name(outputs)
        if outputs[name].dtype.kind == "f" and (task := _task_of_output(runner, context, name, is_paired)):
            tasks[name] = task
    return tasks


def _task_of_output(runner: Runner, context: Context, name: str, is_paired: bool) -> str | None:
    data = context.data
    try:
        task = task_of(runner, data, context.options, built_in=True)
    except (InputError, VerificationError):  # a command that needs these labels reports the fault itself
        return None
    if task in ("ctc", "restoration"):
        return task
    if task not in ("classification", "binary", "multilabel", "segmentation", "regression"):
        return None
    if (pair := _outputs_and_labels(runner, data, name)) is None:
        return None
    said, truth = pair
    if said.size == truth.size:
        if not (is_paired or _are_correlated(said, truth)):
            return None
        return _task_of_values(task, said, truth)
    if task == "classification" and said[0].size == max(said.shape[1:], default=1):
        scores, labels = said.reshape(len(said), -1), truth.ravel()
        every = labels if data.source.labels is None else data.source.labels
        has_every_class = np.array_equal(np.unique(every), np.arange(scores.shape[1]))
        return task if (is_paired and has_every_class) or _beats_chance(scores.argmax(1), labels) else None
    if said.ndim > 3 and (is_paired or said.shape[-2:] == truth.shape[-2:]):
        return _task_of_maps(task, said, truth)
    return None


def _outputs_and_labels(runner: Runner, data: Data, name: str) -> tuple[np.ndarray, np.ndarray] | None:
    """An output and its labels, for some samples that agree in their shapes."""
    outputs: list[np.ndarray] = []
    labels: list[np.ndarray] = []
    for batch in replace(data.at_most(_SAMPLES), skipped=set()).in_batches_of(8).batches():
        found = runner(batch.inputs)[name]
        if batch.targets is None or found.shape[:1] != batch.ids.shape:
            return None
        for output, label in zip(found, map(np.asarray, batch.targets), strict=True):
            if not outputs or (output.shape, label.shape) == (outputs[0].shape, labels[0].shape):
                outputs.append(output)
                labels.append(label)
        if len(outputs) * outputs[0].size > _MOST_VALUES:
            break
    return (np.stack(outputs), np.stack(labels)) if labels[0].dtype.kind in "biuf" else None


def _task_of_values(task: str, said: np.ndarray, truth: np.ndarray) -> str:
    """The task where each value of the output has a label of its own."""
    if task == "binary" and truth.max() > 1:  # such as a folder for each age
        return "regression"
    if task == "segmentation" and _channels(said) > 1:
        is_one_hot = any((truth.sum(axis) == 1).all() for axis in (1, -1))
        return task if is_one_hot else "multilabel"
    return task


def _task_of_maps(task: str, said: np.ndarray, truth: np.ndarray) -> str | None:
    """The task where the labels are maps of another size, or with one channel for the output's several."""
    if task != "segmentation":
        return task if task == "regression" else None
    classes = np.setdiff1d(truth[truth >= 0], [_UNLABELLED_PIXEL])
    if _channels(said) == 1:
        return task if len(classes) <= 2 else "regression"
    return task if len(classes) <= _channels(said) else None


def _channels(maps: np.ndarray) -> int:
    """The most channels that the maps can have, whether these come first or last."""
    first, last = maps.shape[1], maps.shape[-1]
    return 1 if 1 in (first, last) else max(first, last)


def _are_correlated(said: np.ndarray, truth: np.ndarray) -> bool:
    if not (said.std() > 0 and truth.std() > 0):
        return False
    return bool(np.corrcoef(said.ravel(), truth.ravel())[0, 1] >= _CORRELATED)


def _beats_chance(chosen: np.ndarray, truth: np.ndarray) -> bool:
    if chosen.shape != truth.shape:
        return False
    recalls = [(chosen[truth == label] == label).mean() for label in np.unique(truth)]
    return len(recalls) > 1 and bool(np.mean(recalls) > 1 / len(recalls) + _ABOVE_CHANCE)
