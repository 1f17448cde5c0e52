"""A report as one HTML page that needs no network and no script."""

import base64
import math
from dataclasses import replace

import jinja2

from modeltool.core.text import printable
from modeltool.core.version import VERSION
from modeltool.pruning.report import Pruning
from modeltool.reports.pipeline import further_facts, outcome_of
from modeltool.reports.pruning import chart_of, prune_summary
from modeltool.reports.retrain import retrain_tables
from modeltool.reports.run_report import Distribution, RunReport
from modeltool.reports.tables import figure, size
from modeltool.reports.training import curves
from modeltool.reports.verdicts import amount, metric_name, metric_value
from modeltool.stages.prune import PruneReport

_FLIPS_SHOWN, _RETRAIN_ROWS = 48, 1000


def _page(name: str, pruning: Pruning | None, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("modeltool.reports", "pages"),
        keep_trailing_newline=True,
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters |= {"figure": figure, "size": size, "outline": _outline, "base64": _base64, "share": _share}
    environment.filters["file_name"] = _file_name
    environment.globals |= {"amount": amount, "metric_name": metric_name, "metric_value": metric_value}
    chart = chart_of(pruning) if pruning else None
    return environment.get_template(name).render(version=VERSION, pruning=pruning, chart=chart, **values)


def prune_html(report: PruneReport) -> str:
    return _page("prune.html", report.pruning, report=report, summary=prune_summary(replace(report, page=None)))


def run_html(report: RunReport) -> str:
    paired = report.eval.baseline if report.eval else None
    comparisons = report.quantized_compare.comparisons if report.quantized_compare else ()
    return _page(
        "run.html",
        report.prune,
        report=report,
        summary=outcome_of(report),
        further=further_facts(report),
        paired=paired,
        retrain=retrain_tables(report.retrain, _RETRAIN_ROWS),
        curves=curves(report.finetune),
        flips=paired.flipped[:_FLIPS_SHOWN] if paired else (),
        layers=comparisons[0].layers or () if comparisons else (),
        class_name=lambda label: _class_name(label, report.pictures.classes),
    )


def _share(value: float | None, whole: float | None) -> str:
    """The width of a bar, in percent."""
    share = value / whole if value is not None and whole else 0
    return f"{100 * min(1, max(0, share)) if math.isfinite(share) else 0:.1f}"


def _outline(distribution: Distribution) -> str:
    """The points of a polygon in a box of 100 × 40. A logarithmic height keeps the outliers visible."""
    counts, top = distribution.counts, math.log1p(max(distribution.counts)) or 1
    heights = [40 - 40 * math.log1p(count) / top for count in counts]
    steps = (f"{100 * (at + side) / len(counts):.1f},{y:.1f}" for at, y in enumerate(heights) for side in (0, 1))
    return " ".join(["0,40", *steps, "100,40"])


def _file_name(sample: str) -> str:
    """A sample's file with its folder, which is often its class."""
    return "/".join(sample.replace("\\", "/").rsplit("/", 2)[-2:])


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _class_name(label: object, classes: tuple[str, ...]) -> str:
    if not isinstance(label, int):
        return str(label)
    return classes[label].partition(",")[0] if 0 <= label < len(classes) else f"class {label}"
