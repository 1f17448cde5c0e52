"""Metrics and verdicts in words. Each number gets its unit, and a loss or a gain is said in place of a sign."""

from collections.abc import Iterable
from dataclasses import dataclass

from modeltool.reports.tables import table
from modeltool.verify.metrics import METRICS
from modeltool.verify.verdict import Verdict

_NAMES = {
    "top1": "top-1",
    "top5": "top-5",
    "auroc": "AUROC",
    "f1": "F1",
    "miou": "mIoU",
    "map": "mAP",
    "map50": "mAP50",
    "mask_map": "mask mAP",
    "keypoint_map": "key point mAP",
    "spearman": "Spearman correlation",
    "mrr": "MRR",
    "recall_at_10": "recall at 10",
    "mae": "MAE",
    "wer": "word error rate",
    "cer": "character error rate",
    "psnr": "PSNR",
}
_OF_THE_LARGEST = " of the largest output"
# What each limit is on, and the unit as it follows a number. Without a unit, the value is in the verdict's metric.
_LIMITS: dict[str, tuple[str, str | None]] = {
    "max_drop": ("the loss", None),
    "labels": ("the loss on the labels", None),
    "regression": ("the loss against the baseline", None),
    "regression in a class": ("the worst class's loss against the baseline", None),
    "regression in fidelity": ("the loss of fidelity against the baseline", " dB"),
    "regression in size": ("the file's growth over the baseline", " %"),
    "max_metric_loss": ("the share of its skill that the model lost", " %"),
    "min_top1": ("top-1", " %"),
    "min_fidelity": ("the outputs' fidelity", " dB"),
    "min_part_fidelity": ("the fidelity of the outputs' worst part", " dB"),
    "min_agreement": ("the share of decisions that survive", " %"),
    "max_parity_error": ("the largest error", _OF_THE_LARGEST),
    "weights": ("the weights' fidelity", " dB"),
    "pixels": ("the fidelity of the prepared pixels", " dB"),
    "max_kl": ("the KL divergence", " nats"),
    "kl_divergence": ("the KL divergence", " nats"),
    "cached_kl_divergence": ("the KL divergence on long texts", " nats"),
    "answer_kl_divergence": ("the KL divergence along its own answers", " nats"),
    "tokenizer_agreement": ("the tokenizer's agreement", " %"),
    "rotary_error": ("the error of the rotary frequencies", " %"),
    "max_size": ("the file's size", " MB"),
    "max_size_mb": ("the file's size", " MB"),
    "min_speedup": ("the speed-up", "×"),
    "min_integer_share": ("the share of the compute on integers", " %"),
    "max_cpu_operators": ("what is left on the CPU", " operators"),
    "max_arena_kb": ("the arena", " kB"),
    "max_flash_kb": ("the flash that it needs", " kB"),
    "max_npu_ms": ("the time on the NPU", " ms"),
}


@dataclass(frozen=True)
class Failure:
    sentence: str  # what fell short, and by how much
    advice: str | None = None


def metric_name(metric: str) -> str:
    return _NAMES.get(metric, metric)


def _is_percent(metric: str) -> bool:
    return metric == "top5" or (metric in METRICS and METRICS[metric].is_in_points)


def metric_value(metric: str, value: float) -> str:
    if _is_percent(metric):
        return f"{value:.2f} %"
    return f"{value:.2f} dB" if metric == "psnr" else f"{value:.4g}"


def metric_step(metric: str | None, size: float) -> str:
    """A difference between two values of a metric. One without a name is in points."""
    if metric is None or _is_percent(metric):
        number = f"{round(size, 2) + 0:g}"  # adding 0 turns −0 into 0
        return "1 point" if number == "1" else f"{number} points"
    return f"{size:.3g} dB" if metric == "psnr" else f"{size:.3g}"


def _kind(verdict: Verdict) -> str:
    """A limit that holds for each of several things has that thing's name after its own, as in "max_drop boxes"."""
    name = verdict.kind or verdict.name
    return name if name in _LIMITS else name.partition(" ")[0]


def _bounded_metric(verdict: Verdict) -> str | None:
    """The metric of a limit from `min_metrics` or `max_metrics`."""
    return verdict.name.partition(" ")[2] if _kind(verdict) in ("min", "max") else None


def amount(verdict: Verdict, value: float | None) -> str:
    """The verdict's value or its limit, with the unit."""
    if value is None:
        return ""
    if metric := _bounded_metric(verdict):
        return metric_value(metric.rpartition(".")[2], value)
    _, unit = _LIMITS.get(_kind(verdict), ("", ""))
    return metric_step(verdict.metric, value) if unit is None else f"{value:.4g}{unit}"


def shortfall(verdict: Verdict) -> str:
    """A sentence on a verdict that failed. It names the limit as the flag or the gate does."""
    if verdict.value is None or verdict.limit is None:
        return f"the check '{verdict.name}' did not pass" + (f": {verdict.note.rstrip('.')}." if verdict.note else ".")
    value, limit = amount(verdict, verdict.value), amount(verdict, verdict.limit)
    if verdict.is_estimate:
        lost = f"{value} of {metric_name(verdict.metric)}" if verdict.metric else value
        sentence = f"the outputs show a loss of about {lost}, and the limit is {limit} ({verdict.name})."
        return f"{sentence} The labels are too few to show it." if verdict.scores else sentence
    if verdict.metric and verdict.scores:
        before, after = (metric_value(verdict.metric, score) for score in verdict.scores)
        moved = "rose" if verdict.scores[1] > verdict.scores[0] else "fell"
        change = f"{metric_name(verdict.metric)} {moved} from {before} to {after}"
        return f"{change}, by {value}, and the limit is {limit} ({verdict.name})."
    subject, _ = _LIMITS.get(_kind(verdict), (metric_name(_bounded_metric(verdict) or verdict.name), None))
    bound = "at least" if verdict.value < verdict.limit else "at most"
    source = f"{verdict.name}: {verdict.note}" if verdict.note else verdict.name
    return f"{subject} is {value}, and must be {bound} {limit} ({source})."


def failures_of(verdicts: Iterable[Verdict]) -> list[Failure]:
    """The loss of accuracy comes first. Beside it the floors say nothing new, so only the tables have them."""
    failed = [verdict for verdict in verdicts if not verdict.passed]
    if drops := [verdict for verdict in failed if _kind(verdict) == "max_drop" and verdict.value is not None]:
        others = [verdict for verdict in failed if verdict not in drops]
        failed = drops + [verdict for verdict in others if not verdict.is_default or verdict.value is None]
    return [Failure(shortfall(verdict), verdict.advice) for verdict in failed]


def verdicts_table(title: str, verdicts: Iterable[Verdict], style: str = "table") -> str:
    rows = []
    for verdict in verdicts:
        result = "passed" if verdict.passed else "FAILED"
        if verdict.note:
            result += f": {verdict.note}"
        rows.append((verdict.name, amount(verdict, verdict.value), amount(verdict, verdict.limit), result))
    return table((title, "value", "limit", "result"), rows, style)
