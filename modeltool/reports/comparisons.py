"""Text for the report of compare. None of this imports torch."""

import math
from collections.abc import Iterable

from modeltool.reports.figures import figure_facts, last_line
from modeltool.reports.tables import blocks, facts, table
from modeltool.verify.difference import Difference
from modeltool.verify.parity import CompareReport, Comparison

_LAYERS_AROUND = 4


def differences_table(outputs: Iterable[Difference]) -> str:
    listed = list(outputs)
    rows = (
        (
            output.name,
            output.max_absolute_error,
            output.max_relative_error,
            f"{output.cosine:.6f}",
            round(output.fidelity_db, 1),
            output.top1_agreement,
        )
        for output in listed
        if not output.fault and not math.isnan(output.fidelity_db)
    )
    faults = facts(*((output.name or "outputs", output.fault) for output in listed))
    return blocks(table(("output", "max error", "relative", "cosine", "dB", "same top-1 %"), rows), faults)


def _layers_table(comparison: Comparison) -> str:
    rows = list(comparison.layers or ())
    if comparison.first_divergence is not None:
        at = [row.name for row in rows].index(comparison.first_divergence)
        rows = rows[max(0, at - _LAYERS_AROUND) : at + _LAYERS_AROUND + 1]
    return table(("layer", "relative", "dB"), ((r.name, r.max_relative_error, round(r.fidelity_db, 1)) for r in rows))


def _limits(comparison: Comparison) -> list[str]:
    """The limits that the model was held to, but for those that it failed."""
    limits = []
    if comparison.tolerance is not None:
        limits.append(f"relative error at most {comparison.tolerance:g}")
    if comparison.min_fidelity is not None:
        limits.append(f"at least {comparison.min_fidelity:g} dB")
    if comparison.tolerance is None:
        limits += [f"{verdict.name} {verdict.limit:.4g}" for verdict in comparison.verdicts if verdict.passed]
    return limits


def compare_text(report: CompareReport) -> str:
    parts = []
    for comparison in report.comparisons:
        result = "PASSED" if comparison.passed else "FAILED"
        if comparison.would_pass_with:
            result += f"; it would pass with {comparison.would_pass_with}"
        losses = [verdict for verdict in comparison.verdicts if verdict.passed and verdict.name.startswith("max_drop")]
        ending = facts(
            *figure_facts(comparison),
            ("first to diverge", comparison.first_divergence or ("no layer" if comparison.layers else None)),
            *(("loss", verdict.note) for verdict in losses),
            ("limit", " and ".join(_limits(comparison))),
            *(("failed", str(verdict)) for verdict in comparison.verdicts if not verdict.passed),
            ("verdict", result),
        )
        head = facts(("reference", comparison.reference), ("candidate", comparison.candidate))
        parts += [head, differences_table(comparison.outputs), _layers_table(comparison), ending]
    summary = facts(
        ("inputs", report.inputs),
        ("TF32", "on" if report.tf32 else "off"),
        *((missing.backend, f"absent: {missing.reason.partition('. ')[0]}") for missing in report.absent),
        ("saved", report.saved),
    )
    return blocks(*parts, summary, last_line(report.doubt))
