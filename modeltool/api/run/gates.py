"""Gates: pure functions of reports. A gate that could not be measured fails."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from modeltool.api.run.baseline import Baseline
from modeltool.core.errors import some
from modeltool.driver.config import Gates
from modeltool.reports.run_report import RunReport
from modeltool.verify.difference import describe_worst, worst_error, worst_fidelity
from modeltool.verify.metrics import loss as metric_loss
from modeltool.verify.parity import Comparison
from modeltool.verify.retrain import worst_class
from modeltool.verify.verdict import Verdict, at_least, at_most

_QUALITY = (
    'Run modeltool analyze to see the layers at fault. Under [quantize], try effort = "best", a min_agreement to '
    "search for, or more calibration samples."
)
_TOO_LOW = f"If the checkpoint scores too low itself, check its preprocessing and labels. Otherwise: {_QUALITY}"
_TOO_LARGE = "Under [quantize], set max_size or bits = 4."
_TOO_SLOW = "See which layers compute in float, and time the files with modeltool bench on a quiet machine."
_IN_FLOAT = "The report lists each layer that computes in float, with the reason."
_DIVERGES = "Run modeltool compare --layers to find the first layer that diverges."
_NO_DEVICE = "Run modeltool doctor --device cuda, or use a machine that has the device."
_REGRESSED = "If the change is intended, replace the baseline with this run's report.json."
_UNMEASURED = "Give the run what this gate needs, or remove the gate."
_NO_DATA = "it needs labelled data under [data]"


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
        *(verdict for advice, found in _limits(gates, report) for verdict in _advised(advice, found, _UNMEASURED)),
        *_advised(_REGRESSED, _regressions(gates, report, baseline) if baseline else ()),
    )


def _advised(advice: str, verdicts: Iterable[Verdict], if_unmeasured: str | None = None) -> Iterator[Verdict]:
    for verdict in verdicts:
        text = if_unmeasured if if_unmeasured and verdict.value is None else advice
        yield verdict if verdict.passed else replace(verdict, advice=verdict.advice or text)


def _parity(report: RunReport) -> Iterator[Verdict]:
    for comparison in report.compare.comparisons:
        yield _of_comparison(f"parity {comparison.backend}", comparison)
    for comparison in report.quantized_compare.comparisons[1:] if report.quantized_compare else ():
        yield _of_comparison(f"parity {comparison.backend}, quantized", comparison)


def _of_comparison(name: str, found: Comparison) -> Verdict:
    if any(output.fault for output in found.outputs):
        return Verdict(name, False, None, found.tolerance, describe_worst(found.outputs))
    if failed := [verdict for verdict in found.verdicts if not verdict.passed]:
        return replace(failed[0], name=name, note=f"{failed[0].name}: {failed[0].note or 'too low'}")
    if found.tolerance is None:
        return Verdict(name, found.passed, worst_fidelity(found.outputs), found.min_fidelity)
    return Verdict(name, found.passed, worst_error(found.outputs), found.tolerance)


def _limits(gates: Gates, report: RunReport) -> Iterator[tuple[str, list[Verdict]]]:
    """Each gate that the config sets, with the advice for its failure."""
    metrics, quantized = report.eval.metrics if report.eval else {}, report.quantize
    speed = made.speed if (made := quantized or report.generation) else None
    unquantized, share = None if quantized else "nothing was quantized", quantized.integer_share if quantized else None
    unlabelled = "it needs labelled classification data under [data]"
    yield _TOO_LOW, at_least("min_top1", metrics.get("top1"), gates.min_top1, unlabelled)
    yield _TOO_LARGE, at_most("max_size_mb", report.size_bytes / 1e6, gates.max_size_mb)
    untimed = unquantized or "this machine is not the target"
    yield _TOO_SLOW, at_least("min_speedup", speed.ratio if speed else None, gates.min_speedup, untimed)
    uncounted = unquantized or "it needs calib, and integer kernels in the runtime"
    yield _IN_FLOAT, at_least("min_integer_share", share, gates.min_integer_share, uncounted)
    unknown = f"the metrics are {some(metrics, 12)}" if metrics else _NO_DATA
    for bound, judge, limits in (("min", at_least, gates.min_metrics), ("max", at_most, gates.max_metrics)):
        for name, limit in limits.items():
            yield _QUALITY, judge(f"{bound} {name}", metrics.get(name), limit, unknown)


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
    elif report.accuracy is not None or baseline.figures.get("accuracy") is not None:
        worse = functools.partial(metric_loss, report.metric, report.eval.goal if report.eval else "max")
        yield from gate("accuracy", "accuracy", gates.max_accuracy_regression, obstacle, worse)
    if retrain and retrain.classes and not baseline.obstacle:
        yield worst_class(retrain, gates.max_class_regression)
    else:
        lack = obstacle or "the baseline has no result for each class; name its model file instead"
        yield from at_most("regression in a class", None, gates.max_class_regression, lack)
    if report.quantize and (baseline.obstacle or "fidelity_db" in baseline.figures):
        yield from gate("fidelity", "fidelity_db", gates.max_fidelity_regression, obstacle, operator.sub)
    limit = gates.max_size_regression
    yield from gate("size", "size_bytes", limit, baseline.obstacle, lambda old, new: 100 * (new / max(old, 1) - 1))
