"""Text and curves for what training did."""

import math
from dataclasses import dataclass

from modeltool.training.loop import Training


def training_facts(training: Training | None) -> list[tuple[str, str | None]]:
    if training is None:
        return []
    steps = f"{training.steps:,}"
    if training.steps < training.planned_steps:
        steps += f" of {training.planned_steps:,}"
    text = f"{steps} steps on {training.samples:,} samples in {training.seconds:.0f} s"
    if training.resumed_at:
        text += f", resumed at step {training.resumed_at:,}"
    if training.best_step == 0:
        text += ", which did not help, so the state before them was kept"
    sparsity = None if training.sparsity is None else f"{100 * training.sparsity:.1f} % of the pruned layers"
    return [("trained", text), ("sparsity", sparsity)]


def loss_facts(training: Training | None) -> list[tuple[str, str]]:
    if training is None:
        return []
    held = f"{training.first_loss:.4g} → {training.best_loss:.4g} at step {training.best_step:,}"
    return [("training loss", f"{' + '.join(training.losses)}: {held}, on {training.held_samples} held-back samples")]


@dataclass(frozen=True)
class Curve:
    title: str
    points: str  # of a polyline in a box of 100 × 40
    low: float
    high: float


def curves(training: Training | None) -> list[Curve]:
    found = []
    titles = {"loss": "Training loss", "held_loss": "Held-back loss", "lr": "Learning rate"}
    for column, title in titles.items() if training else ():
        pairs = [(row.step, getattr(row, column)) for row in training.log] if training else []
        if pairs := [(step, value) for step, value in pairs if value is not None and math.isfinite(value)]:
            last, values = pairs[-1][0] or 1, [value for _, value in pairs]
            points = (f"{100 * step / last:.1f},{39 - 38 * value / (max(values) or 1):.1f}" for step, value in pairs)
            found.append(Curve(title, " ".join(points), min(values), max(values)))
    return found
