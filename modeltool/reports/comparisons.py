"""The report of compare. None of this imports torch."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, cast

from modeltool.reports.figures import accuracy_changes, assumptions, decision_facts, figure_facts, score_change
from modeltool.reports.generation import generation_changes, generation_facts, token_facts
from modeltool.reports.summary import Summary, success_sentence
from modeltool.reports.tables import blocks, facts, table
from modeltool.reports.verdicts import Failure, failures_of, verdicts_table
from modeltool.verify.difference import Difference, describe_worst, worst_error, worst_fidelity
from modeltool.verify.paired import Paired
from modeltool.verify.parity import CompareReport, Comparison
from modeltool.verify.verdict import Verdict, at_least

if TYPE_CHECKING:
    from modeltool.stages.examine.generation import GenerativeCompareReport

_LAYERS_AROUND = 4


def _differences_table(outputs: Iterable[Difference]) -> str:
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


def _verdicts(comparison: Comparison) -> list[Verdict]:
    """All of them. A comparison holds the tolerance and the least fidelity apart from the rest."""
    if any(output.fault for output in comparison.outputs):
        return [Verdict("outputs", False, None, None, describe_worst(comparison.outputs))]
    verdicts = at_least("min_fidelity", worst_fidelity(comparison.outputs), comparison.min_fidelity)
    if comparison.tolerance is not None:
        error, most = worst_error(comparison.outputs), comparison.tolerance
        verdicts.append(Verdict("tolerance", error <= most, error, most, kind="max_parity_error"))
    return [*verdicts, *comparison.verdicts]


def _failures(comparison: Comparison) -> list[Failure]:
    if comparison.passed:
        return []
    sentences = [failure.sentence for failure in failures_of(_verdicts(comparison))]
    sentences = sentences or [f"the outputs differ: {describe_worst(comparison.outputs)}."]
    advice = [] if comparison.layers else ["--layers finds the first layer that diverges."]
    if comparison.would_pass_with:
        advice.append(f"It would pass with {comparison.would_pass_with}.")
    return [Failure(f"in {comparison.candidate}, {sentence}", " ".join(advice)) for sentence in sentences]


def _nearness(comparison: Comparison) -> str:
    if any(output.fault for output in comparison.outputs):
        return "its outputs cannot be compared"
    if comparison.tolerance is None:
        return f"a fidelity of {worst_fidelity(comparison.outputs):.1f} dB"
    error = f"{worst_error(comparison.outputs):.1e} of the largest output"
    return f"within {error}, where {comparison.tolerance:g} is allowed"


def _drop_facts(comparison: Comparison) -> list[tuple[str, str]]:
    """The loss of accuracy: as the labels show it, or else as it is estimated."""
    measured = [(verdict.metric, verdict.scores) for verdict in comparison.verdicts]
    changes = [
        score_change(Paired(metric, scores[0], scores[1] - scores[0]), "on labelled samples")
        for metric, scores in measured
        if metric and scores
    ]
    return [(change.name, str(change)) for change in changes or accuracy_changes(None, comparison.losses)]


def compare_summary(report: CompareReport) -> Summary:
    if type(report) is not CompareReport:
        return _of_generation(cast("GenerativeCompareReport", report))
    lines: list[tuple[str, object]] = [("reference", one.reference) for one in report.comparisons[:1]]
    details = []
    for one in report.comparisons:
        lines.append(("candidate", f"{one.candidate}: {_nearness(one)}"))
        if one.tolerance is None:
            lines += [*_drop_facts(one), *decision_facts(one, outputs=one.outputs)]
        if one.layers:
            lines.append(("first to diverge", one.first_divergence or "no layer"))
        details += [
            facts(("candidate", one.candidate), *figure_facts(one)),
            _differences_table(one.outputs),
            verdicts_table("limit", _verdicts(one)),
        ]
    lines += [("inputs", report.inputs), *assumptions(report, None), ("saved", report.saved)]
    absent = [(missing.backend, f"absent: {missing.reason.partition('. ')[0]}") for missing in report.absent]
    if report.absent:
        lines.append(("not run", ", ".join(missing.backend for missing in report.absent)))
    return Summary(
        success=_success(report),
        failures=[failure for one in report.comparisons for failure in _failures(one)],
        facts=lines,
        tables=[_layers_table(one) for one in report.comparisons],
        details=[*details, facts(("TF32", "on" if report.tf32 else "off"), *absent)],
        doubt=report.doubt,
    )


def _success(report: CompareReport) -> str:
    if not report.comparisons:
        return "The reference's outputs are recorded." if report.saved else "Nothing was compared."
    first, *others = report.comparisons
    subject = f"each of {len(report.comparisons)} candidates" if others else first.candidate
    if all(one.tolerance is not None for one in report.comparisons):
        return f"PASSED: {subject} computes the same as {first.reference}."
    return f"PASSED: {subject} stays near enough to {first.reference}."


def _of_generation(report: "GenerativeCompareReport") -> Summary:
    changes = generation_changes(report, report.inputs)
    return Summary(
        success=success_sentence(report.source, changes),
        failures=failures_of(report.budgets),
        changes=changes,
        facts=[*token_facts(report), ("reference", report.reference), ("candidate", report.source)],
        details=[verdicts_table("limit", report.budgets), facts(*generation_facts(report))],
        doubt=report.doubt,
    )
