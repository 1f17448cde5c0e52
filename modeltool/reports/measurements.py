"""The report of eval."""

from modeltool.reports.figures import accuracy_changes, flip_facts
from modeltool.reports.summary import Summary, in_a_row, success_sentence
from modeltool.reports.tables import facts, table
from modeltool.reports.verdicts import failures_of, metric_name, metric_value, verdicts_table
from modeltool.stages.score import EvalReport
from modeltool.verify.paired import Paired

_PERCENT = ("top", "f1", "auroc", "miou", "pixel_accuracy", "map", "mask_map", "keypoint_map", "wer", "cer", "spearman",
            "mrr", "recall_at")  # fmt: skip
_WIDEST_MATRIX, _FLIPS_SHOWN = 20, 10


def _metric_text(report: EvalReport, name: str) -> str:
    value, interval = report.metrics[name], report.intervals.get(name)
    if not name.startswith(_PERCENT) or report.task == "custom":
        text = f"{value:.4f} dB" if name == "psnr" else f"{value:.4f}"
        return text + (f"  (95 %: {interval[0]:.4f} to {interval[1]:.4f})" if interval else "")
    return f"{value:.2f} %" + (f"  (95 %: {interval[0]:.2f} to {interval[1]:.2f})" if interval else "")


def _difference_text(paired: Paired) -> str:
    text = f"{paired.difference:+.2f} in {metric_name(paired.metric)}"
    if paired.interval:
        subject = "" if paired.interval_of == paired.metric else f" for {paired.interval_of}"
        text += f"  (95 %{subject}: {paired.interval[0]:+.2f} to {paired.interval[1]:+.2f})"
    return text


def eval_summary(report: EvalReport) -> Summary:
    heads = {f"{name}'s ": own for name, own in report.heads.items()} or {"": report}
    changes = accuracy_changes(report)
    scores, metrics, per_class, details = [], [], [], [verdicts_table("limit", report.verdicts)]
    for whose, own in heads.items():
        if own.metric:
            scores.append(f"{whose}{metric_name(own.metric)} {metric_value(own.metric, own.metrics[own.metric])}")
        metrics += [(whose + metric_name(name), _metric_text(own, name)) for name in own.metrics]
        metrics.append((f"{whose}task", f"{own.task}, from {own.output_kind}" if own.output_kind else own.task))
        if own.per_class:
            per_class.append(table(list(own.per_class[0]), (list(row.values()) for row in own.per_class)))
        per_class.append(_confusion(own))
        if own.baseline:
            details += [facts((f"{whose}difference", _difference_text(own.baseline))), _flips_table(own.baseline)]
    if changes:
        result = f"{in_a_row([change.effect for change in changes])} against the baseline"
    else:
        result = f"scores {in_a_row(scores) or 'as below'} on {report.samples:,} samples"
    samples = f"{report.data}, {report.samples:,} samples"
    about = [
        ("data", f"{samples}, {len(report.skipped)} skipped" if report.skipped else samples),
        ("preprocessing", report.preprocessing),
        ("backend", report.backend),
    ]
    return Summary(
        success=success_sentence(report.source, [], result) if report.verdicts else f"{report.source} {result}.",
        failures=failures_of(report.verdicts),
        changes=changes,
        facts=[*flip_facts(report), *metrics, *about],
        tables=per_class,
        details=details,
    )


def _flips_table(paired: Paired) -> str:
    rows = ((flip.sample, str(flip.label), str(flip.before), str(flip.after)) for flip in paired.flipped[:_FLIPS_SHOWN])
    return table(("flipped sample", "label", "baseline", "model"), rows)


def _confusion(report: EvalReport) -> str:
    matrix = report.confusion or []
    if len(matrix) <= _WIDEST_MATRIX:
        return table(
            ["true \\ predicted", *map(str, range(len(matrix)))], ([at, *row] for at, row in enumerate(matrix))
        )
    cells = [(true, said, n) for true, row in enumerate(matrix) for said, n in enumerate(row) if n and said != true]
    return table(("true", "most often taken for", "count"), sorted(cells, key=lambda cell: -cell[2])[:_WIDEST_MATRIX])
