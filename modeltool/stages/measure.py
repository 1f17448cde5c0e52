"""What the judge of a new model and `compare` share in measuring two models on labels."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from modeltool.backends.base import Runner
from modeltool.core.errors import InputError, some
from modeltool.core.examples import Arrays
from modeltool.core.output_spec import OutputSpec
from modeltool.load.data.dataset import Data
from modeltool.options.groups import ScoreOptions
from modeltool.stages.reference_outputs import DEFAULT_SAMPLES
from modeltool.verify.evaluate import Evaluation, has_metric
from modeltool.verify.judging.measurements import Measurements, Score
from modeltool.verify.paired import pair


class Remembering:
    """A runner that keeps the outputs on the verdict's samples, so that scoring need not run those again."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.backend, self.precision = runner, runner.backend, runner.precision
        self.kept, self.keeps = dict[bytes, Arrays](), True

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        parts = (part for array in inputs.values() for part in (str(array.shape).encode(), array.tobytes()))
        key = hashlib.sha256(b"".join(parts)).digest()
        if not self.keeps:
            return self.kept.pop(key, None) or self.runner(inputs)
        self.kept[key] = self.runner(inputs)
        return self.kept[key]


def is_scored(data: Data, options: ScoreOptions) -> bool:
    """Whether there is a metric for this data: it has labels, or the user has a function."""
    return has_metric(options) and (options.metric is not None or data.first().targets is not None)


def in_verdict_order(data: Data) -> Data:
    """All the data, starting with the verdict's own batches, whose outputs are known."""
    first = data.at_most(DEFAULT_SAMPLES).indices
    return replace(data, indices=np.concatenate([first, np.setdiff1d(data.indices, first)]))


def with_scores(found: Measurements, before: Evaluation, after: Evaluation) -> Measurements:
    """Add the two models' scores on the labels."""
    return replace(found, scores=scores_of(before, after, found.figures.output_spec), metrics=after.scores.metrics)


def scores_of(before: Evaluation, after: Evaluation, specs: Sequence[OutputSpec] = ()) -> tuple[Score, ...]:
    """A score for each head. It speaks for the outputs that are read together with the one that has the labels."""
    if before.each.keys() != after.each.keys():
        ours, theirs = (some(side.heads) or "one output" for side in (after, before))
        raise InputError(f"The labels are for {ours} of one model, and {theirs} of the other. See --output-key.")
    scores = []
    for name, head in after.each.items():
        labelled = next(iter(before.each[name].context.data.heads), None)
        together = (spec.outputs for spec in specs if labelled is None or labelled in spec.outputs)
        outputs = next(together, (labelled,) if labelled else ())
        scores.append(Score(outputs, pair(before.each[name], head), len(head.columns["id"])))
    return tuple(scores)
