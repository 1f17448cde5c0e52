"""Regression: mean absolute and root mean squared error."""

from collections.abc import Mapping

import numpy as np

from modeltool.core.errors import InputError
from modeltool.load.data.dataset import Batch
from modeltool.verify.intervals import of_mean
from modeltool.verify.tasks.base import Context, Records, Scores

SCORE = "mae"
_SHOWN_VALUES = 16


def record(outputs: Mapping[str, np.ndarray], batch: Batch, context: Context) -> Records:
    values, truth = context.output(outputs, batch), np.asarray(batch.targets)
    if np.squeeze(values).shape != np.squeeze(truth).shape or getattr(context.data.source, "class_names", None):
        raise InputError(f"The targets {truth.shape[1:]} are not numbers in the outputs' shape {values.shape[1:]}.")
    values, truth = values.reshape(len(truth), -1), truth.reshape(len(truth), -1)
    error = values.astype(np.float64) - truth
    columns = {"id": batch.ids, "score": np.abs(error).mean(1), "squared": np.square(error).mean(1)}
    columns["some_labels"] = truth[:, np.linspace(0, truth.shape[1] - 1, _SHOWN_VALUES).round().astype(int)]
    return Records(columns | ({"prediction": values, "label": truth} if values.shape[1] <= _SHOWN_VALUES else {}))


def summarise(records: Records, context: Context) -> Scores:
    absolute, squared = records.columns["score"], float(records.columns["squared"].mean())
    return Scores({"mae": float(absolute.mean()), "rmse": squared**0.5, "loss": squared}, {"mae": of_mean(absolute)})
