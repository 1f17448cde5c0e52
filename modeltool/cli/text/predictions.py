"""Text for the report of predict."""

import numpy as np

from modeltool.api.predict import PredictReport
from modeltool.core.errors import some
from modeltool.core.text import printable
from modeltool.stages.examine.predictions import Answer, Prediction


def predict_text(report: PredictReport) -> str:
    lines = []
    for found in report.predictions:
        lines += [found.input, *(f"  {line}" for line in _prediction(found))]
    return "\n".join(map(printable, lines))


def _prediction(found: Prediction) -> list[str]:
    if found.error:
        return [f"FAILED: {found.error}"]
    lines = []
    for name, head in (found.heads or {}).items():
        lines += [f"{name}:", *(f"  {line}" for line in _answer(head))]
    if not found.heads and (found.labels is not None or not found.outputs):
        lines += _answer(found)
    else:
        raw = {name: values for name, values in (found.outputs or {}).items() if name not in (found.heads or {})}
        lines += [f"{name}: {_values(values)}" for name, values in raw.items()]
    if found.drawing:
        lines.append(f"drawn in {found.drawing}")
    return lines


def _answer(found: Answer) -> list[str]:
    if found.text is not None:
        return (found.text or "no words").split("\n")
    names, places = found.names or (), [f"  at {' '.join(f'{x:.0f}' for x in box)}" for box in found.boxes or ()]
    figures = [f"{score:.3f}" for score in found.scores or ()] or [f"{share:6.1%}" for share in found.shares or ()]
    if names and not figures:  # a class for each token
        return [" ".join(names)]
    lines = [f"{figures[at]}  {name}{places[at] if places else ''}" for at, name in enumerate(names)]
    return lines or ["nothing found"]


def _values(values: object) -> str:
    if isinstance(values, dict):
        return f"an array of {'x'.join(map(str, values['shape']))}"
    return some((f"{value:.4g}" if isinstance(value, float) else value for value in np.ravel(values).tolist()), 8)  # type: ignore[call-overload]
