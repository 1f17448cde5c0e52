"""Text and a chart for what pruning did."""

from dataclasses import dataclass

from modeltool.core.errors import some
from modeltool.pruning.report import Pruning
from modeltool.reports.figures import (
    assumptions,
    decision_facts,
    figure_facts,
    graph_changes,
    speed_facts,
)
from modeltool.reports.summary import Summary, of_model, quantize_it
from modeltool.reports.tables import facts, table
from modeltool.reports.training import loss_facts, training_facts
from modeltool.stages.prune import PruneReport


@dataclass(frozen=True)
class Dot:
    """A point of the chart, in percent of its width and its height from the top."""

    x: float
    y: float
    title: str
    is_result: bool


@dataclass(frozen=True)
class Chart:
    dots: list[Dot]
    measure: str
    top: str  # the ends of the upright axis, which has the best at the top
    bottom: str
    fastest: float


def pruning_facts(pruning: Pruning | None) -> list[tuple[str, str | None]]:
    if pruning is None:
        return []
    narrowed = sum(layer.after < layer.before for layer in pruning.layers)
    weights = f"{pruning.weights_before:,} → {pruning.weights_after:,} weights"
    return [("pruned", f"{narrowed} of {len(pruning.layers)} layers; {weights}"), *training_facts(pruning.training)]


def chart_of(pruning: Pruning) -> Chart:
    """The held-back loss of each graph against its speed. Where there is no estimate of the loss, its fidelity."""
    has_losses = all(point.lost_points is not None for point in pruning.points)
    values = [max(0, (point.lost_points if has_losses else point.part_fidelity_db) or 0) for point in pruning.points]
    most, fastest = max(1, *values), max(point.speedup for point in pruning.points)
    unit = "points lost" if has_losses else "dB"
    dots = []
    for at, (point, value) in enumerate(zip(pruning.points, values, strict=True)):
        title = f"{point.speedup:.2f}× as fast, {value:.2f} {unit}"
        x = 100 * (point.speedup - 1) / max(fastest - 1, 1e-9)
        y = 100 * value / most if has_losses else 100 - 100 * value / most
        dots.append(Dot(round(x, 1), round(y, 1), title, at == len(values) - 1))
    if has_losses:
        return Chart(dots, "loss of accuracy", "no loss", f"{most:.3g} {unit}", fastest)
    return Chart(dots, "fidelity of the outputs' worst part", f"{most:.3g} {unit}", f"0 {unit}", fastest)


def _points_table(pruning: Pruning) -> str:
    rows = []
    for at, point in enumerate(pruning.points, 1):
        lost, part = (
            None if value is None else round(value, 1) for value in (point.lost_points, point.part_fidelity_db)
        )
        state = "trained" if point.is_trained else "not trained"
        name = "result" if at == len(pruning.points) else f"round {at}, {state}"
        rows.append((name, f"{point.speedup:.2f}×", lost, part))
    return table(("graph", "speed-up, estimated", "points lost, estimated", "worst part, dB"), rows)


def _whole_layers_table(pruning: Pruning) -> str:
    by_reason: dict[str, list[str]] = {}
    for layer in pruning.layers:
        if layer.reason:
            by_reason.setdefault(layer.reason, []).append(layer.name)
    return table(("keeps its width", "because"), ((some(names, 3), reason) for reason, names in by_reason.items()))


def pruning_details(pruning: Pruning) -> list[str]:
    return [_whole_layers_table(pruning), _points_table(pruning), facts(*loss_facts(pruning.training))]


def prune_summary(report: PruneReport) -> Summary:
    own = [
        *decision_facts(report, report.evaluation),
        *pruning_facts(report.pruning),
        *assumptions(report, report.preprocessing),
        ("report", report.page),
    ]
    more = facts(*figure_facts(report, report.fidelity_db), *speed_facts(report.speed))
    return of_model(report, graph_changes(report), own, [*pruning_details(report.pruning), more], quantize_it)
