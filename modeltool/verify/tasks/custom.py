"""The user's own metric. It sees all outputs at once, so it need not be a mean over batches."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from modeltool.core.usercode import import_callable, user_code
from modeltool.load.data.dataset import Batch
from modeltool.verify.tasks.base import Context, Records, Scores

SCORE = None
_PREFIX = "output:"


def record(outputs: Mapping[str, np.ndarray], batch: Batch, context: Context) -> Records:
    columns = {"id": batch.ids}
    for name, values in outputs.items():
        is_batched = values.shape[:1] == batch.ids.shape
        columns[_PREFIX + name] = _boxed(values if is_batched else [values] * len(batch.ids))
    if batch.targets is not None:
        is_named = getattr(context.data.source, "class_names", None)
        classes = max(2, context.output(outputs, batch).shape[-1]) if is_named else 0
        columns["target"] = _boxed(context.labels(batch, classes) if is_named else batch.targets)
    return Records(columns)


def _boxed(rows: Any) -> np.ndarray:
    boxes = np.empty(len(rows), object)
    for at, row in enumerate(rows):
        boxes[at] = row
    return boxes


def _unboxed(boxes: np.ndarray) -> Any:
    return np.stack(list(boxes)) if len({np.shape(row) for row in boxes}) == 1 else list(boxes)


def summarise(records: Records, context: Context) -> Scores:
    function, key = import_callable(context.options.metric, "--metric"), context.options.output_key
    columns = records.columns
    outputs = {name.removeprefix(_PREFIX): _unboxed(columns[name]) for name in columns if name.startswith(_PREFIX)}
    with user_code("The --metric function"):
        given = outputs[key] if key else next(iter(outputs.values())) if len(outputs) == 1 else outputs
        result = function(given, _unboxed(columns["target"]) if "target" in columns else None)
        named = result if isinstance(result, Mapping) else {getattr(function, "__name__", "metric"): result}
        return Scores({str(name): float(value) for name, value in named.items()})
