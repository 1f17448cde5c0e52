"""The gates that only a run has, beside the verdict: devices, parity and the baseline. One not measured fails."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from modeltool.api.run.baseline import Baseline
from modeltool.driver.config import Gates
from modeltool.reports.run_report import RunReport
from modeltool.verify.difference import describe_worst, worst_error, worst_fidelity
from modeltool.verify.metrics import loss as metric_loss
from modeltool.verify.parity import Comparison
from modeltool.verify.retrain import worst_class
from modeltool.verify.verdict import Verdict, at_most

_DIVERGES = "Run modeltool compare --layers to find the first layer that diverges."
_NO_DEVICE = "Run modeltool doctor --device cuda, or use a machine that has the device."
_REGRESSED = "If the change is intended, replace the baseline with this run's report.json."


def check_gates(
    gates: Gates, report: RunReport, judged: Iterable[Verdict], required: list[str], baseline: Baseline | None
) -> tuple[Verdict, ...]:
    absent = {missing.backend: missing.reason for missing in report.compare.absent}
    devices = [
        Verdict(f"device {backend}", backend not in absent, None, None, absent.get(backend), None, True)
        for backend in required
    ]
    return (
        *_advised(_NO_DEVICE, devices),
        *_advised(_DIVERGES, _parity(report)),
        *judged,
        *_advised(_REGRESSED, _regressions(gates, report, baseline) if baseline else ()),
    )


def _advised(advice: str, verdicts: Iterable[Verdict]) -> Iterator[Verdict]:
    for verdict in verdicts:
        yield verdict if verdict.passed else replace(verdict, advice=verdict.advice or advice)


def _parity(report: RunReport) -> Iterator[Verdict]:
    for comparison in report.compare.comparisons:
        yield _of_comparison(f"parity {comparison.backend}", comparison)
    for comparison in report.quantized_compare.comparisons[1:] if report.quantized_compare else ():
        yield _of_comparison(f"parity {comparison.backend}, quantized", comparison)


def _of_comparison(name: str, found: Comparison) -> Verdict:
    if any(output.fault for output in found.outputs):
        return Verdict(name, False, None, found.tolerance, describe_worst(found.outputs))
    if failed := [verdict for verdict in found.verdicts if not verdict.passed]:
        return replace(
            failed[0], name=name, kind=failed[0].name, note=f"{failed[0].name}: {failed[0].note or 'too low'}"
        )
    if found.tolerance is None:
        return Verdict(name, found.passed, worst_fidelity(found.outputs), found.min_fidelity, kind="min_fidelity")
    return Verdict(name, found.passed, worst_error(found.outputs), found.tolerance, kind="max_parity_error")


def _regressions(gates: Gates, report: RunReport, baseline: Baseline) -> Iterator[Verdict]:
    def gate(name: str, key: str, limit: float, obstacle: str | None, loss: Callable[..., float]) -> list[Verdict]:
        before, now = baseline.figures.get(key), getattr(report, key)
        value = loss(before, now) if not obstacle and isinstance(before, int | float) and now is not None else None
        return at_most(f"regression in {name}", value, limit, obstacle or f"one of the two runs has no {name}")

    is_comparable = all(baseline.figures.get(key) == getattr(report, key) for key in ("data_digest", "metric"))
    retrain, hits = report.retrain, baseline.hits
    has_every_sample = retrain is not None and hits is not None and retrain.samples >= len(hits.of_shipped)
    obstacle = baseline.obstacle or (
        None if is_comparable or has_every_sample else "the baseline was measured on other data"
    )
    if retrain and has_every_sample and not obstacle:  # new samples, such as those of a new class, are left out
        yield from at_most(
            "regression in accuracy", retrain.old_shipped - retrain.new_shipped, gates.max_accuracy_regression
        )
    elif report.eval and report.eval.heads:
        for name, head in report.eval.heads.items():
            before, now = baseline.metrics.get(f"{name}.{head.metric}"), head.metrics[str(head.metric)]
            value = (
                metric_loss(head.metric, head.goal, before, now) if isinstance(before, float) and not obstacle else None
            )
            lack = obstacle or f"the baseline has no {name}.{head.metric}"
            for verdict in at_most(f"regression in {name}.{head.metric}", value, gates.max_accuracy_regression, lack):
                yield replace(verdict, metric=head.metric)
    elif report.accuracy is not None or baseline.figures.get("accuracy") is not None:
        worse = functools.partial(metric_loss, report.metric, report.eval.goal if report.eval else "max")
        for verdict in gate("accuracy", "accuracy", gates.max_accuracy_regression, obstacle, worse):
            yield replace(verdict, metric=report.metric)
    if retrain and retrain.classes and not baseline.obstacle:
        yield worst_class(retrain, gates.max_class_regression)
    else:
        lack = obstacle or "the baseline has no result for each class; name its model file instead"
        yield from at_most("regression in a class", None, gates.max_class_regression, lack)
    if report.quantize and (baseline.obstacle or "fidelity_db" in baseline.figures):
        yield from gate("fidelity", "fidelity_db", gates.max_fidelity_regression, obstacle, operator.sub)
    limit = gates.max_size_regression
    yield from gate("size", "size_bytes", limit, baseline.obstacle, lambda old, new: 100 * (new / max(old, 1) - 1))
