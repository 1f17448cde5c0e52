"""Scoring a runner on data, in one process or several."""

import itertools
from dataclasses import dataclass, replace
from types import ModuleType

import numpy as np

from modeltool.backends.base import Runner
from modeltool.core.errors import InputError
from modeltool.core.messages import progress, warn
from modeltool.core.ranks import ALONE, Ranks
from modeltool.load.data.dataset import Data
from modeltool.load.data.source import Source
from modeltool.options.groups import ScoreOptions
from modeltool.verify.decisions.facts import Facts
from modeltool.verify.tasks import binary, classification, custom, detection, regression, restoration, segmentation
from modeltool.verify.tasks.base import Columns, Context, Records, Scores

TASKS: dict[str, ModuleType] = {
    "classification": classification,
    "binary": binary,
    "multilabel": binary,
    "segmentation": segmentation,
    "detection": detection,
    "regression": regression,
    "restoration": restoration,
    "custom": custom,
}
_HEADLINES = {"segmentation": "miou", "detection": "map", "regression": "mae", "restoration": "psnr"}
_MERGE_EVERY = 256


@dataclass(frozen=True, eq=False)
class Evaluation:
    task: str
    scores: Scores
    columns: Columns
    skipped: tuple[str, ...]
    context: Context
    own_metrics: tuple[str, ...] = ()  # those of the user's function

    @property
    def headline(self) -> str:
        """The metric that drops and gates speak of."""
        return next(iter(self.scores.metrics)) if self.task == "custom" else _HEADLINES.get(self.task, "top1")

    @property
    def value(self) -> float:
        return self.scores.metrics.get(self.headline, np.nan)


def has_metric(options: ScoreOptions) -> bool:
    return options.task is None or options.task in TASKS or options.metric is not None


def task_of(runner: Runner, data: Data, options: ScoreOptions) -> str:
    """What the data will be scored as."""
    if options.task in TASKS:
        return options.task
    return "custom" if options.metric else _infer_task(runner, Context(data, options))


def evaluate(
    runner: Runner, data: Data, options: ScoreOptions, ranks: Ranks = ALONE, facts: Facts | None = None
) -> Evaluation:
    if options.task == "detection" or getattr(data.source, "coco", None) is not None:
        detection.require_pycocotools()
        data = data.in_batches_of(1)
    context = Context(data, options)
    if not has_metric(options):
        raise InputError(f"--task {options.task} has no built-in metric. Pass --metric, or use compare.")
    name = task_of(runner, data, options)
    if name == "detection":
        context = replace(context, decode=detection.decoder_for(runner, context, facts or Facts()))
    tasks = list(dict.fromkeys([name, *(["custom"] if options.metric else [])]))
    parts: dict[str, list[Records]] = {task: [] for task in tasks}
    total = data.batch_count and -(-data.batch_count // ranks.count)
    for batch in progress(data.batches(ranks=ranks), "Evaluating", total):
        if batch.targets is None and name != "custom":
            raise _unlabelled(data)
        outputs = runner(batch.inputs)
        for task, found in parts.items():
            found.append(TASKS[task].record(outputs, batch, context))
            if len(found) == _MERGE_EVERY:
                found[:] = [_merged(found)]

    gathered = ranks.gather((parts, data.skipped))
    skipped = tuple(sorted(set().union(*(names for _, names in gathered))))
    if skipped:
        warn(f"Skipped {len(skipped)} unreadable sample(s), such as '{skipped[0]}'.")
    records = {task: _merged([part for found, _ in gathered for part in found[task]]) for task in tasks}
    if not len(records[name].columns.get("id", ())):
        raise InputError(f"No sample of '{data.label}' is left to score. Check the data and --ignore-index.")
    scores = [TASKS[task].summarise(records[task], context) for task in tasks]
    metrics = dict(itertools.chain.from_iterable(score.metrics.items() for score in scores))
    own = tuple(scores[-1].metrics) if options.metric else ()
    return Evaluation(name, replace(scores[0], metrics=metrics), records[name].columns, skipped, context, own)


def _merged(parts: list[Records]) -> Records:
    if not parts:
        return Records({})
    columns = {name: np.concatenate([part.columns[name] for part in parts]) for name in parts[0].columns}
    order = np.argsort(columns["id"], kind="stable")
    return Records({name: column[order] for name, column in columns.items()}, sum(part.total for part in parts))


def _unlabelled(data: Data) -> InputError:
    return InputError(
        f"'{data.label}' has no labels to score against. Use class folders or a label list, or see --labels "
        "and --label-key."
    )


def _infer_task(runner: Runner, context: Context) -> str:
    source = context.data.source
    if isinstance(source, Source) and source.coco is not None:
        return "detection"
    if isinstance(source, Source) and source.has_pictures:
        return "restoration"
    batch = context.data.first(8)
    if batch.targets is None:
        raise _unlabelled(context.data)
    output = context.output(runner(batch.inputs), batch)
    sample = np.asarray(batch.targets[0])
    if sample.squeeze().ndim >= 2:
        is_mask = sample.dtype.kind in "biu" and sample.squeeze().ndim == 2 and output.ndim == 4
        return "segmentation" if is_mask else "regression"
    labels = np.asarray(batch.targets) if source.labels is None else source.labels
    labels = labels.reshape(len(labels), -1)
    if labels.dtype.kind in "US":
        return "classification"
    is_yes_or_no = np.isin(labels, (0, 1, context.options.ignore_index or 0)).all()
    if output[0].size == 1:
        return "binary" if is_yes_or_no or getattr(source, "class_names", None) else "regression"
    if labels.shape[1] == 1 or ((labels >= 0).all() and np.allclose(labels.sum(1), 1, atol=1e-2)):
        return "classification"
    return "multilabel" if is_yes_or_no else "regression"
