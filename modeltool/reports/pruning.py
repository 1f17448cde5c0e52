"""Text and a chart for what pruning did."""

from dataclasses import dataclass

from modeltool.core.errors import some
from modeltool.pruning.engine import Pruning
from modeltool.reports.figures import figure_facts, last_line, verdicts_table
from modeltool.reports.measurements import change_lines
from modeltool.reports.tables import blocks, facts, size, table
from modeltool.reports.training import training_facts
from modeltool.reports.transforms import speed_text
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
    top: float
    fastest: float


def pruning_facts(pruning: Pruning | None) -> list[tuple[str, str | None]]:
    if pruning is None:
        return []
    narrowed = sum(layer.after < layer.before for layer in pruning.layers)
    weights = f"{pruning.weights_before:,} → {pruning.weights_after:,} weights"
    speed = f"{pruning.estimated_speedup:.2f}× by the cost model"
    return [
        ("pruned", f"{narrowed} of {len(pruning.layers)} layers; {weights}; {speed}"),
        *training_facts(pruning.training),
    ]


def chart_of(pruning: Pruning) -> Chart:
    """The held-back loss of each graph against its speed. Where there is no estimate of the loss, its fidelity."""
    has_losses = all(point.lost_points is not None for point in pruning.points)
    measure = "estimated loss in points" if has_losses else "fidelity of the worst part in dB"
    values = [max(0, (point.lost_points if has_losses else point.part_fidelity_db) or 0) for point in pruning.points]
    top, fastest = max(1, *values), max(point.speedup for point in pruning.points)
    dots = []
    for at, (point, value) in enumerate(zip(pruning.points, values, strict=True)):
        title = f"{point.speedup:.2f}×: {value:.2f}{', trained' if point.is_trained else ''}"
        x = 100 * (point.speedup - 1) / max(fastest - 1, 1e-9)
        dots.append(Dot(round(x, 1), round(100 - 100 * value / top, 1), title, at == len(values) - 1))
    return Chart(dots, measure, top, fastest)


def _points_table(pruning: Pruning) -> str:
    rows = []
    for at, point in enumerate(pruning.points, 1):
        lost, part = (
            None if value is None else round(value, 1) for value in (point.lost_points, point.part_fidelity_db)
        )
        name = "result" if at == len(pruning.points) else f"round {at}, not trained"
        rows.append((name, round(point.speedup, 2), lost, part))
    return table(("graph", "speed-up", "points lost, estimated", "worst part, dB"), rows)


def _whole_layers_table(pruning: Pruning) -> str:
    by_reason: dict[str, list[str]] = {}
    for layer in pruning.layers:
        if layer.reason:
            by_reason.setdefault(layer.reason, []).append(layer.name)
    return table(("keeps its width", "because"), ((some(names, 3), reason) for reason, names in by_reason.items()))


def prune_summary(report: PruneReport) -> list[tuple[str, object]]:
    return [
        ("preprocessing", report.preprocessing),
        *pruning_facts(report.pruning),
        *figure_facts(report),
        *change_lines(report.evaluation),
        ("speed-up", speed_text(report.speed, report.cpu)),
        ("size", f"{size(report.source_bytes)} → {size(report.size_bytes)}"),
    ]


def prune_text(report: PruneReport) -> str:
    result = "wrote" if report.passed else "FAILED; left as", report.output
    return blocks(
        _whole_layers_table(report.pruning),
        _points_table(report.pruning),
        verdicts_table("limit", report.budgets),
        facts(*prune_summary(report), ("judged on", report.judged_on), ("report", report.page), result),
        last_line(report.doubt),
    )
