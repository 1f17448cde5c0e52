"""Gates: pure functions of reports. A gate that could not be measured fails."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from modeltool.core.errors import brief, some
from modeltool.core.report import REPORT_VERSION
from modeltool.measure.difference import describe_worst, worst_error, worst_fidelity
from modeltool.measure.parity import QUANTIZED_FIDELITY_DB, Comparison
from modeltool.measure.verdict import Verdict, judged
from modeltool.pipeline.config import Gates
from modeltool.reports.run_report import RunReport

_QUALITY = (
    'Run modeltool analyze to see the layers at fault. Under [quantize], try effort = "best", a min_fidelity to '
    "search for, or more calibration samples."
)
_ADVICE = {
    "min_top1": f"If the checkpoint scores too low itself, check its preprocessing and labels. Otherwise: {_QUALITY}",
    "max_size": "Under [quantize], set max_size or bits = 4.",
    "min_speedup": "See which layers compute in float, and time the files with modeltool bench on a quiet machine.",
    "min_integer_share": "The report lists each layer that computes in float, with the reason.",
    "parity": "Run modeltool compare --layers to find the first layer that diverges.",
    "device": "Run modeltool doctor --device cuda, or use a machine that has the device.",
    "regression": "If the change is intended, replace the baseline with this run's report.json.",
}
_NO_DATA = "it needs labelled data under [data]"


@dataclass(frozen=True)
class Baseline:
    """The figures of an earlier run, or why there are none."""

    document: dict[str, object]
    obstacle: str | None = None


def read_baseline(path: str) -> Baseline:
    try:
        document = json.loads(Path(path).read_bytes())
        figures = {
            key: document[key] for key in ("passed", "metric", "accuracy", "fidelity_db", "size_bytes", "data_digest")
        }
        if document["report_version"] > REPORT_VERSION:
            return Baseline({}, f"'{path}' is from a newer modeltool")
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        return Baseline({}, f"'{path}' is not the report.json of a run ({brief(error, 80)})")
    return Baseline(figures, None if figures["passed"] else f"'{path}' is from a run that failed")


def check_gates(gates: Gates, report: RunReport, required: list[str], baseline: Baseline | None) -> tuple[Verdict, ...]:
    verdicts = [*_parity(report, required), *_limits(gates, report)]
    if baseline is not None:
        verdicts += _regressions(gates, report, baseline)
    verdicts += [
        replace(one, note="the budget under [quantize]") for one in (report.quantize.budgets if report.quantize else ())
    ]
    return tuple(one if one.passed else replace(one, advice=_advice(one)) for one in verdicts)


def _advice(verdict: Verdict) -> str:
    if verdict.value is None and not verdict.name.startswith(("device", "regression", "parity")):
        return "Give the run what this gate needs, or remove the gate."
    return next((text for start, text in _ADVICE.items() if verdict.name.startswith(start)), _QUALITY)


def _parity(report: RunReport, required: list[str]) -> Iterator[Verdict]:
    absent = {one.backend: one.reason for one in report.compare.absent}
    for backend in required:
        yield Verdict(f"device {backend}", backend not in absent, None, None, absent.get(backend))
    for one in report.compare.comparisons:
        yield _of_comparison(f"parity {one.backend}", one)
    for one in report.quantized_compare.comparisons[1:] if report.quantized_compare else ():
        yield _of_comparison(f"parity {one.backend}, quantized", one)


def _of_comparison(name: str, one: Comparison) -> Verdict:
    if any(output.fault for output in one.outputs):
        return Verdict(name, False, None, one.tolerance, describe_worst(one.outputs))
    if one.tolerance is None:
        return Verdict(name, one.passed, worst_fidelity(one.outputs), one.min_fidelity)
    return Verdict(name, one.passed, worst_error(one.outputs), one.tolerance)


def _limits(gates: Gates, report: RunReport) -> Iterator[Verdict]:
    metrics, quantized = report.eval.metrics if report.eval else {}, report.quantize
    paired, speed = report.eval.baseline if report.eval else None, quantized.speed if quantized else None
    unquantized = None if quantized else "nothing was quantized"
    measured = {
        "min_top1": (metrics.get("top1"), "it needs labelled classification data under [data]"),
        "max_drop": (paired.drop if paired else None, _NO_DATA),
        "min_fidelity": (report.fidelity_db, ""),
        "max_size_mb": (report.size_bytes / 1e6, ""),
        "min_speedup": (speed.ratio if speed else None, unquantized or "this machine is not the target"),
        "min_integer_share": (
            quantized.integer_share if quantized else None,
            unquantized or "it needs calib, and integer kernels in the runtime",
        ),
    }
    for name, (value, obstacle) in measured.items():
        if (limit := getattr(gates, name)) is not None:
            yield judged(name, value, limit, obstacle)
    for bound, limits in (("min", gates.min_metrics), ("max", gates.max_metrics)):
        for name, limit in limits.items():
            yield judged(
                f"{bound} {name}",
                metrics.get(name),
                limit,
                f"the metrics are {some(metrics, 12)}" if metrics else _NO_DATA,
            )
    judges_quality = (
        gates.min_metrics or gates.max_metrics or {gates.min_top1, gates.max_drop, gates.min_fidelity} != {None}
    )
    if quantized and not judges_quality:  # a wrecked model must not pass just because nobody set a gate
        yield replace(judged("min_fidelity", report.fidelity_db, QUANTIZED_FIDELITY_DB), note="the default")


def _regressions(gates: Gates, report: RunReport, baseline: Baseline) -> Iterator[Verdict]:
    def gate(name: str, key: str, limit: float, obstacle: str | None, sign: int) -> Verdict:
        before, now = baseline.document.get(key), getattr(report, key)
        if obstacle or not isinstance(before, int | float) or now is None:
            return judged(f"regression in {name}", None, limit, obstacle or f"one of the two runs has no {name}")
        return judged(
            f"regression in {name}",
            100 * (now / max(before, 1) - 1) if key == "size_bytes" else sign * (before - now),
            limit,
        )

    is_comparable = all(baseline.document.get(key) == getattr(report, key) for key in ("data_digest", "metric"))
    obstacle = baseline.obstacle or (None if is_comparable else "the baseline was measured on other data")
    if report.accuracy is not None or baseline.document.get("accuracy") is not None:
        yield gate("accuracy", "accuracy", gates.max_accuracy_regression, obstacle, -1 if report.metric == "mae" else 1)
    if report.quantize:
        yield gate("fidelity", "fidelity_db", gates.max_fidelity_regression, obstacle, 1)
    yield gate("size", "size_bytes", gates.max_size_regression, baseline.obstacle, 1)
