"""Text for the report of data-stats."""

from modeltool.api.data_stats import DataStatsReport
from modeltool.core.errors import some
from modeltool.reports.tables import blocks, facts, table


def data_stats_text(report: DataStatsReport) -> str:
    summary = facts(
        ("samples", report.samples),
        ("skipped", len(report.skipped) or None),
        ("shapes", some((f"{shape} ({count:,})" for shape, count in report.shapes.items()), 4)),
        ("preprocessing", report.preprocessing),
        *((name, ",".join(f"{value:.4f}" for value in getattr(report, name))) for name in ("mean", "std")),
    )
    return blocks(table(("class", "samples"), report.class_counts.items()), summary)
