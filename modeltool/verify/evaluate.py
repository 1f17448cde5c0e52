"""Scoring a runner on data, in one process or several."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from types import ModuleType

import numpy as np

from modeltool.backends.base import Runner
from modeltool.core.errors import InputError, some
from modeltool.core.messages import progress, warn
from modeltool.core.ranks import ALONE, Ranks
from modeltool.load.data.classes import are_numbers_out_of_order, is_by_convention, real_names, require_same_order
from modeltool.load.data.dataset import Batch, Data
from modeltool.load.data.source import Source
from modeltool.options.groups import ScoreOptions
from modeltool.verify.decisions.facts import Facts
from modeltool.verify.decisions.scores import in_unit_range, sigmoid, softmax, sums_to_one
from modeltool.verify.metrics import METRICS, Goal, OwnMetric
from modeltool.verify.tasks import (
    binary,
    classification,
    custom,
    detection,
    regression,
    restoration,
    retrieval,
    segmentation,
    similarity,
    transcription,
)
from modeltool.verify.tasks.base import Columns, Context, Records, Scores

TASKS: dict[str, ModuleType] = {
    "classification": classification,
    "binary": binary,
    "multilabel": binary,
    "segmentation": segmentation,
    "detection": detection,
    "regression": regression,
    "restoration": restoration,
    "ctc": transcription,
    "similarity": similarity,
    "retrieval": retrieval,
    "custom": custom,
}
_HEADLINES = {"segmentation": "miou", "detection": "map", "regression": "mae", "restoration": "psnr",
              "ctc": "wer", "similarity": "spearman", "retrieval": "mrr"}  # fmt: skip
SEVERAL_HEADS = "several heads"  # in place of a task
_MERGE_EVERY, _PROBED = 256, 16


@dataclass(frozen=True, eq=False)
class Evaluation:
    """A model's scores. Where several outputs have labels, each has its own, and `scores` holds OUTPUT.METRIC."""

    task: str
    scores: Scores
    columns: Columns
    skipped: tuple[str, ...]
    context: Context
    own_metrics: dict[str, OwnMetric]  # those of the user's function
    heads: Mapping[str, "Evaluation"] = field(default_factory=dict)  # by output

    @property
    def each(self) -> Mapping[str, "Evaluation"]:
        """What is to be held to a limit: each head under its output's name, or else the whole under none."""
        return self.heads or {"": self}

    @property
    def headline(self) -> str:
        """The metric that drops and gates speak of. Of several heads, the first one's."""
        if self.heads:
            name, first = next(iter(self.heads.items()))
            return f"{name}.{first.headline}"
        for own in ("mask_map", "keypoint_map"):
            if self.task == "detection" and own in self.scores.metrics:
                return own
        return next(iter(self.scores.metrics)) if self.task == "custom" else _HEADLINES.get(self.task, "top1")

    @property
    def goal(self) -> Goal | None:
        """Which way the headline is better."""
        if self.heads:
            return next(iter(self.heads.values())).goal
        return (self.own_metrics.get(self.headline) or METRICS[self.headline]).goal

    @property
    def value(self) -> float:
        return self.scores.metrics.get(self.headline, np.nan)


def has_metric(options: ScoreOptions) -> bool:
    return options.task is None or options.task in TASKS or options.metric is not None


def task_of(runner: Runner, data: Data, options: ScoreOptions, built_in: bool = False) -> str:
    """What the data, or its first head, will be scored as; with `built_in`, even where the user has a metric."""
    if options.task in TASKS:
        return options.task
    return "custom" if options.metric and not built_in else _infer_task(runner, Context(data, options))


def head_contexts(data: Data, options: ScoreOptions) -> dict[str, Context]:
    """For each of several outputs that have labels, or else for the main one under no name, how it is scored.

    Options that describe one output, such as --task, are about the first.
    """
    if len(data.heads) < 2:
        return {"": Context(data, options)}
    contexts: dict[str, Context] = {}
    for name in data.heads:
        own = replace(options, task=None, decode=None, output_kind=None, class_weights=()) if contexts else options
        contexts[name] = Context(data.of_head(name), replace(own, output_key=(name,)))
    return contexts


def evaluate(
    runner: Runner,
    data: Data,
    options: ScoreOptions,
    ranks: Ranks = ALONE,
    facts: Facts | None = None,
    is_compared: bool = True,
) -> Evaluation:
    """Score the runner. Only a score that `is_compared` with another needs the goals of the user's metrics."""
    if options.task == "detection" or getattr(data.source, "coco", None) is not None:
        detection.require_pycocotools()
        data = data.in_batches_of(1)
    if not has_metric(options):
        raise InputError(f"--task {options.task} has no built-in metric. Pass --metric, or use compare.")
    # The user's function gets all the outputs and all the labels at once.
    contexts = {"": Context(data, options)} if options.metric else head_contexts(data, options)
    tallies = {name: _tally(runner, context, facts or Facts()) for name, context in contexts.items()}
    data = tallies[""].context.data if "" in tallies else data
    total = data.batch_count and -(-data.batch_count // ranks.count)
    for batch in progress(data.batches(ranks=ranks), "Evaluating", total):
        if batch.targets is None and any(tally.task != "custom" for tally in tallies.values()):
            raise _unlabelled(data)
        outputs = runner(batch.inputs)
        for name, tally in tallies.items():
            tally.add(outputs, batch.of_head(name) if name else batch)

    gathered = ranks.gather(({name: tally.parts for name, tally in tallies.items()}, data.skipped))
    skipped = tuple(sorted(set().union(*(names for _, names in gathered))))
    if skipped:
        warn(f"Skipped {len(skipped)} unreadable sample(s), such as '{skipped[0]}'.")
    each = {
        name: _summarised(tally, [parts[name] for parts, _ in gathered], skipped, is_compared)
        for name, tally in tallies.items()
    }
    return each[""] if "" in each else of_heads(each, Context(data, options))


def of_heads(heads: Mapping[str, Evaluation], context: Context) -> Evaluation:
    metrics = {f"{name}.{key}": value for name, head in heads.items() for key, value in head.scores.metrics.items()}
    intervals = {f"{name}.{key}": ends for name, head in heads.items() for key, ends in head.scores.intervals.items()}
    columns = {"id": np.unique(np.concatenate([head.columns["id"] for head in heads.values()]))}
    skipped = next(iter(heads.values())).skipped
    return Evaluation(SEVERAL_HEADS, Scores(metrics, intervals), columns, skipped, context, {}, heads)


@dataclass(frozen=True)
class _Tally:
    """The records of one head so far: for its task, and for the user's metric."""

    task: str
    context: Context
    parts: dict[str, list[Records]]

    def add(self, outputs: Mapping[str, np.ndarray], batch: Batch) -> None:
        for task, found in self.parts.items():
            found.append(TASKS[task].record(outputs, batch, self.context))
            if len(found) == _MERGE_EVERY:
                found[:] = [_merged(found)]


def _tally(runner: Runner, context: Context, facts: Facts) -> _Tally:
    context = replace(context, runner=runner)
    task = task_of(runner, context.data, context.options)
    if task == "detection":
        context = detection.prepared(runner, context, facts)
    tasks = [task, "custom"] if context.options.metric else [task]
    return _Tally(task, context, {name: [] for name in tasks})


def _summarised(
    tally: _Tally, of_ranks: list[dict[str, list[Records]]], skipped: tuple[str, ...], is_compared: bool
) -> Evaluation:
    name, context = tally.task, tally.context
    data, options = context.data, context.options
    records = {task: _merged([part for found in of_ranks for part in found[task]]) for task in tally.parts}
    if not len(records[name].columns.get("id", ())):
        raise InputError(f"No sample of '{data.label}' is left to score. Check the data and --ignore-index.")
    # The real outputs come last, in case the user's function keeps or draws what it saw.
    shuffled = custom.on_shuffled_outputs(records["custom"], context) if options.metric and is_compared else []
    if name in ("classification", "binary") and _is_order_open(context):
        columns = records[name].columns
        chosen = columns["prediction"] if "prediction" in columns else columns["output"] > context.threshold
        require_same_order(columns["label"].ravel().astype(int), chosen.ravel().astype(int), data.label)
    scores = [TASKS[task].summarise(found, context) for task, found in records.items()]
    metrics = dict(itertools.chain.from_iterable(score.metrics.items() for score in scores))
    own = custom.goals(scores[-1].metrics, shuffled, options.metric_goal) if options.metric else {}
    return Evaluation(name, replace(scores[0], metrics=metrics), records[name].columns, skipped, context, own)


def _is_order_open(context: Context) -> bool:
    """Whether only a convention says which output a label stands for."""
    source, known = context.data.source, real_names(context.known_classes)
    if names := getattr(source, "class_names", None) or source.index_names:
        is_stated = known and context.data.spec.classes_source.is_known
        return not is_stated and is_by_convention(names)
    return are_numbers_out_of_order(known)


def _merged(parts: list[Records]) -> Records:
    if not parts:
        return Records({})
    columns = {name: np.concatenate([part.columns[name] for part in parts]) for name in parts[0].columns}
    order = np.argsort(columns["id"], kind="stable")
    return Records({name: column[order] for name, column in columns.items()}, sum(part.total for part in parts))


def _unlabelled(data: Data) -> InputError:
    if data.source.columns and data.source.columns.names:
        return InputError(
            f"'{data.label}' has no labels to score against, unless they are in {some(data.source.columns.names)}. "
            "Name their column with --label-key."
        )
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
    batch = context.data.first(_PROBED)
    if batch.targets is None:
        raise _unlabelled(context.data)
    output, sample = context.output(runner(batch.inputs), batch), np.asarray(batch.targets[0])
    if isinstance(source, Source):
        if source.has_sound and source.class_names and output.ndim == 3 and output.shape[1] > 1:
            return "ctc"
        if source.pairs and source.pairs.task and (source.pairs.other or output[0].size == 1 or output.ndim == 3):
            return source.pairs.task
    if sample.dtype.kind in "US" or getattr(source, "class_names", None):
        return "binary" if output[0].size == 1 else "classification"
    if sample.size != output[0].size or any(np.shape(target) != sample.shape for target in batch.targets):
        is_mask = output.ndim > 2 and (sample == sample.round()).all()
        return "classification" if sample.size == 1 else "segmentation" if is_mask else "regression"
    said, targets = (np.reshape(side, (len(output), -1)).astype(np.float64) for side in (output, batch.targets))
    every = targets if source.labels is None else source.labels.reshape(len(source.labels), -1)
    values, is_map = every[(every != context.options.ignore_index) & (every == every)], sample.squeeze().ndim >= 2
    values = values / 255 if is_map and sample.dtype.kind in "iu" and np.isin(values, (0, 255)).all() else values
    if not in_unit_range(values) or _are_quantities(said, targets, bool(np.isin(values, (0, 1)).all())):
        return "regression"
    if is_map or output[0].size == 1:
        return "binary" if not is_map else "segmentation" if output.ndim > 3 else "multilabel"
    return "classification" if sums_to_one(every) else "multilabel"


def _are_quantities(output: np.ndarray, targets: np.ndarray, are_yes_or_no: bool) -> bool:
    """Whether targets between 0 and 1 are what the output itself should be, and not the chances that it scores."""
    direct, by_sigmoid, by_softmax = (np.nanmean((f(output) - targets) ** 2) for f in (np.array, sigmoid, softmax))
    if sums_to_one(targets):
        return not are_yes_or_no and not sums_to_one(output) and direct < by_softmax
    if in_unit_range(output):
        return not are_yes_or_no
    return direct < min(by_sigmoid, np.nanvar(targets) / 2) if are_yes_or_no else direct < 2 * by_sigmoid
