"""The user's own metric. It sees all outputs at once, so it need not be a mean over batches."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from modeltool.core.errors import InputError
from modeltool.core.usercode import import_callable, user_code
from modeltool.load.data.dataset import Batch
from modeltool.verify.metrics import Goal, OwnMetric
from modeltool.verify.tasks.base import Columns, Context, Records, Scores

SCORE = None
_PREFIX, _TARGET_PREFIX = "output:", "target:"
_SHUFFLES, _CLEAR = 8, 4  # a value tells if it lies this many standard deviations from theirs


def record(outputs: Mapping[str, np.ndarray], batch: Batch, context: Context) -> Records:
    columns = {"id": batch.ids}
    for name, values in outputs.items():
        is_batched = values.shape[:1] == batch.ids.shape
        columns[_PREFIX + name] = _boxed(values if is_batched else [values] * len(batch.ids))
    if len(context.data.heads) > 1:
        for name in context.data.heads:
            own = Context(context.data.of_head(name), context.options)
            columns[_TARGET_PREFIX + name] = _targets(outputs, batch.of_head(name), own)
    elif batch.targets is not None:
        columns["target"] = _targets(outputs, batch, context)
    return Records(columns)


def _targets(outputs: Mapping[str, np.ndarray], batch: Batch, context: Context) -> np.ndarray:
    if not getattr(context.data.source, "class_names", None):
        return _boxed(batch.targets)
    return _boxed(context.labels(batch, max(2, context.output(outputs, batch).shape[-1])))


def _boxed(rows: Any) -> np.ndarray:
    boxes = np.empty(len(rows), object)
    for at, row in enumerate(rows):
        boxes[at] = row
    return boxes


def _unboxed(boxes: np.ndarray) -> Any:
    return np.stack(list(boxes)) if len({np.shape(row) for row in boxes}) == 1 else list(boxes)


def _values(columns: Columns, context: Context, order: np.ndarray | slice = slice(None)) -> dict[str, float]:
    function, key = import_callable(context.options.metric, "--metric"), context.options.main_output
    targets = _unboxed(columns["target"]) if "target" in columns else None
    if len(context.data.heads) > 1:
        key, targets = None, {name: _unboxed(columns[_TARGET_PREFIX + name]) for name in context.data.heads}
    names = [name for name in columns if name.startswith(_PREFIX)]
    outputs = {name.removeprefix(_PREFIX): _unboxed(columns[name][order]) for name in names}
    with user_code("The --metric function"):
        given = outputs[key] if key else next(iter(outputs.values())) if len(outputs) == 1 else outputs
        result = function(given, targets)
        named = result if isinstance(result, Mapping) else {getattr(function, "__name__", "metric"): result}
        return {str(name): float(value) for name, value in named.items()}


def summarise(records: Records, context: Context) -> Scores:
    return Scores(_values(records.columns, context))


def on_shuffled_outputs(records: Records, context: Context) -> list[dict[str, float]]:
    """The metrics when each sample gets another's outputs, several times over."""
    random, count = np.random.default_rng(0), len(records.columns["id"])
    try:
        return [_values(records.columns, context, random.permutation(count)) for _ in range(_SHUFFLES)]
    except InputError:  # as when outputs and targets have a length of their own in each sample
        return []


def goals(values: dict[str, float], shuffled: list[dict[str, float]], stated: Goal | None) -> dict[str, OwnMetric]:
    """Shuffled outputs score worse. A stated goal holds for the first metric, and wherever they do not tell."""
    found = dict.fromkeys(values, OwnMetric(stated))
    for at, (name, value) in enumerate(values.items() if shuffled else ()):
        chance = np.array([trial.get(name, np.nan) for trial in shuffled])
        goal: Goal = "max" if value > chance.mean() else "min"
        is_clear = abs(value - chance.mean()) > _CLEAR * chance.std(ddof=1) + 1e-5 * abs(value)
        if is_clear and (at or stated in (None, goal)):
            found[name] = OwnMetric(goal, float(chance.mean()))
    return found
