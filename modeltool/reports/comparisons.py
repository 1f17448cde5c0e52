"""Text for the reports of compare and bench. None of this imports torch."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from modeltool.measure.difference import Difference
from modeltool.measure.parity import CompareReport, Comparison
from modeltool.measure.verdict import Verdict
from modeltool.reports.figures import figure_facts
from modeltool.reports.tables import blocks, facts, size, table

if TYPE_CHECKING:
    from modeltool.commands.bench import BenchReport

_LAYERS_AROUND = 4


def differences_table(outputs: Iterable[Difference]) -> str:
    listed = list(outputs)
    rows = (
        (
            one.name,
            one.max_absolute_error,
            one.max_relative_error,
            f"{one.cosine:.6f}",
            round(one.fidelity_db, 1),
            one.top1_agreement,
        )
        for one in listed
        if not one.fault and not math.isnan(one.fidelity_db)
    )
    faults = facts(*((one.name or "outputs", one.fault) for one in listed))
    return blocks(table(("output", "max error", "relative", "cosine", "dB", "same top-1 %"), rows), faults)


def _layers_table(comparison: Comparison) -> str:
    rows = list(comparison.layers or ())
    if comparison.first_divergence is not None:
        at = [row.name for row in rows].index(comparison.first_divergence)
        rows = rows[max(0, at - _LAYERS_AROUND) : at + _LAYERS_AROUND + 1]
    return table(("layer", "relative", "dB"), ((r.name, r.max_relative_error, round(r.fidelity_db, 1)) for r in rows))


def _failure(verdict: Verdict) -> str:
    figures = "" if verdict.value is None else f" is {verdict.limit:g}, and the model has {verdict.value:.1f}"
    return f"{verdict.name}{figures}{f' ({verdict.note})' * bool(verdict.note)}"


def compare_text(report: CompareReport) -> str:
    parts = []
    for one in report.comparisons:
        limits = [f"relative error at most {one.tolerance:g}"] if one.tolerance is not None else []
        limits += [f"at least {one.min_fidelity:g} dB"] if one.min_fidelity is not None else []
        limits += [f"{v.name} {v.limit:g}" for v in one.verdicts if v.passed and one.tolerance is None]
        advice = f"; it would pass with {one.would_pass_with}" * bool(one.would_pass_with)
        ending = facts(
            *figure_facts(one),
            ("first to diverge", one.first_divergence or ("no layer" if one.layers else None)),
            ("limit", " and ".join(limits)),
            *(("failed", _failure(verdict)) for verdict in one.verdicts if not verdict.passed),
            ("verdict", "PASSED" if one.passed else f"FAILED{advice}"),
        )
        head = facts(("reference", one.reference), ("candidate", one.candidate))
        parts += [head, differences_table(one.outputs), _layers_table(one), ending]
    summary = facts(
        ("inputs", report.inputs),
        ("TF32", "on" if report.tf32 else "off"),
        *((one.backend, f"absent: {one.reason.partition('. ')[0]}") for one in report.absent),
        ("saved", report.saved),
    )
    return blocks(*parts, summary)


def bench_text(report: "BenchReport") -> str:
    headers = ["model", "backend", "batch", "threads", "runs", "p50 ms", "p90 ms", "p99 ms", "samples/s", "host memory"]
    rows = [
        [
            *(one.model, one.backend, one.batch_size, one.threads, one.runs, one.p50_ms, one.p90_ms, one.p99_ms),
            round(one.throughput) if one.throughput > 100 else one.throughput,
            *(None if count is None else size(count) for count in (one.peak_host_bytes, one.peak_gpu_bytes)),
            one.speedup_spread and "{:.2f}× ({:.2f} to {:.2f})".format(one.speedup or 0, *one.speedup_spread),
        ]
        for one in report.results
    ]
    headers += ["GPU memory", "speed-up (middle half)"]
    shown = [at for at in range(len(headers)) if any(row[at] is not None for row in rows)]
    body = table([headers[at] for at in shown], ([row[at] for at in shown] for row in rows))
    profiles = (
        table(
            (f"{one.model}, batch {one.batch_size}, {one.threads} thread(s)", "calls", "ms", "%"),
            ((row.operator, row.calls, row.ms, round(row.share, 1)) for row in one.operators),
        )
        for one in report.results
    )
    return blocks(body, *profiles, facts(("CPU", report.cpu), ("TF32", "on" if report.tf32 else "off")))
