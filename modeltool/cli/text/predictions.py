"""Text for the report of predict."""

import numpy as np

from modeltool.api.predict import PredictReport
from modeltool.core.errors import some
from modeltool.core.text import printable
from modeltool.stages.predictions import Prediction


def predict_text(report: PredictReport) -> str:
    lines = (line for found in report.predictions for line in (found.input, *(f"  {text}" for text in _answer(found))))
    return "\n".join(map(printable, lines))


def _answer(found: Prediction) -> list[str]:
    if found.error or found.text is not None:
        return [f"FAILED: {found.error}"] if found.error else (found.text or "no words").split("\n")
    if found.outputs is not None:
        return [f"{name}: {_values(values)}" for name, values in found.outputs.items()]
    names, places = found.names or (), [f"  at {' '.join(f'{x:.0f}' for x in box)}" for box in found.boxes or ()]
    figures = [f"{score:.3f}" for score in found.scores or ()] or [f"{share:6.1%}" for share in found.shares or ()]
    if names and not figures:  # a class for each token
        return [" ".join(names)]
    lines = [f"{figures[at]}  {name}{places[at] if places else ''}" for at, name in enumerate(names)]
    return (lines or ["nothing found"]) + [f"drawn in {found.drawing}"] * bool(found.drawing)


def _values(values: object) -> str:
    if isinstance(values, dict):
        return f"an array of {'x'.join(map(str, values['shape']))}"
    return some((f"{value:.4g}" if isinstance(value, float) else value for value in np.ravel(values).tolist()), 8)  # type: ignore[call-overload]
