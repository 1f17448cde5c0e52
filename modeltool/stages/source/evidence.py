"""Two measures of whether data is prepared as in training: the fit of the BN statistics, and the labels."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from modeltool.backends.base import Runner
from modeltool.core.errors import InputError, VerificationError
from modeltool.core.formats import PROGRAMS
from modeltool.core.model import Model
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.load.checkpoint.edits import batch_norms
from modeltool.load.data.dataset import Data
from modeltool.options.groups import ScoreOptions
from modeltool.verify.bn_fit import SAMPLES, mismatches
from modeltool.verify.tasks.base import Context

_FEWEST, _LABELLED = 8, 96
_SIGMAS = 3
Predictions = tuple[np.ndarray, np.ndarray]  # each sample's class, and the predicted one


def divergences(model: Model, data: Data, first_only: bool = True) -> list[float]:
    """How far the data lies from each BN layer's stored statistics. Empty where that cannot be measured."""
    if (
        not isinstance(model, TorchModel)
        or model.manifest.edits
        or model.checkpoint.format in PROGRAMS
        or not batch_norms(model.module)
    ):
        return []
    batch = data.first(SAMPLES)
    return mismatches(model, batch.inputs, first_only) if len(batch.ids) >= _FEWEST else []


def predictions(runner: Callable[[], Runner], data: Data) -> Predictions:
    """Of some samples. Both arrays are empty unless this is single-label classification."""
    data = replace(data.at_most(_LABELLED), skipped=set())
    context, pairs = Context(data, ScoreOptions()), [np.empty((0, 2), int)]
    try:
        for batch in data.batches() if getattr(data.source, "coco", None) is None else ():
            if batch.targets is None or np.size(batch.targets[0]) != 1:
                break
            scores = context.output(runner()(batch.inputs), batch)
            if scores.ndim != 2 or scores.shape[1] < 2:
                break
            pairs.append(np.c_[context.labels(batch, scores.shape[1]), scores.argmax(1)])
    except (InputError, VerificationError):  # a command that needs these labels reports the fault itself
        del pairs[1:]
    labels, chosen = np.concatenate(pairs).T
    return labels, chosen


def can_gain(found: Predictions) -> bool:
    """Whether there are enough mistakes for any gain to be clear."""
    return bool(np.not_equal(*found).sum() > _SIGMAS**2)


def clear_gain(worse: Predictions, better: Predictions) -> str | None:
    """Describe the gain in accuracy, if it is beyond chance by McNemar's test."""
    before, after = np.equal(*worse), np.equal(*better)
    if len(after) != len(before) or not len(after):
        return None
    gained, lost = (after & ~before).sum(), (before & ~after).sum()
    commonest = np.unique(better[0], return_counts=True)[1].max() / len(after)
    is_clear = gained - lost > _SIGMAS * np.sqrt(gained + lost) and after.mean() > commonest + 0.3 * (1 - commonest)
    return f"the labels ({before.mean():.0%} right, and {after.mean():.0%})" if is_clear else None
