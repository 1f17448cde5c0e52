"""Text for the reports of eval."""

from collections.abc import Sequence

from modeltool.reports.figures import verdicts_table
from modeltool.reports.tables import blocks, facts, table
from modeltool.stages.score import EvalReport
from modeltool.verify.paired import Paired

_PERCENT = ("top", "f1", "auroc", "miou", "pixel_accuracy", "map", "mask_map", "keypoint_map", "wer", "cer", "spearman",
            "mrr", "recall_at")  # fmt: skip
_WIDEST_MATRIX, _FLIPS_SHOWN = 20, 10


def metric_text(report: EvalReport, name: str) -> str:
    if report.heads:
        head, _, name = name.rpartition(".")
        return metric_text(report.heads[head], name)
    value, interval = report.metrics[name], report.intervals.get(name)
    if not name.startswith(_PERCENT) or report.task == "custom":
        return f"{value:.4f}" + (f"  (95 %: {interval[0]:.4f} to {interval[1]:.4f})" if interval else "")
    return f"{value:.2f} %" + (f"  (95 %: {interval[0]:.2f} to {interval[1]:.2f})" if interval else "")


def change_text(paired: Paired) -> str:
    after = paired.baseline + paired.difference
    text = f"{paired.metric} {paired.baseline:.2f} → {after:.2f}, {paired.difference:+.2f}"
    if paired.interval:
        subject = "" if paired.interval_of == paired.metric else f" for {paired.interval_of}"
        text += f"  (95 %{subject}: {paired.interval[0]:+.2f} to {paired.interval[1]:+.2f})"
    return text if paired.box_difference is None else f"{text}; map {paired.box_difference:+.2f}"


def change_lines(report: EvalReport | None, title: str = "accuracy") -> list[tuple[str, str]]:
    """A line for the change against the baseline, or one for each head."""
    each = {} if report is None else report.heads or {title: report}
    return [(name, change_text(own.baseline)) for name, own in each.items() if own.baseline]


def eval_text(report: EvalReport) -> str:
    samples = f"{report.data}, {report.samples:,} samples"
    about = (
        ("model", f"{report.source} ({report.backend})"),
        ("data", f"{samples}, {len(report.skipped)} skipped" if report.skipped else samples),
        ("preprocessing", report.preprocessing),
    )
    parts = [facts(*about), *(_of_one_output(head, [("output", name)]) for name, head in report.heads.items())]
    return blocks(
        *(parts if report.heads else [_of_one_output(report, about)]),
        verdicts_table("limit", report.verdicts),
        "" if report.passed else "FAILED: the model is past a limit.",
    )


def _of_one_output(report: EvalReport, above: Sequence[tuple[str, str]]) -> str:
    paired, agreement = report.baseline, None
    if paired and paired.agreement is not None:
        agreement = f"{paired.agreement:.2f} %; {paired.gained} became right, {paired.lost} wrong"
    lines = facts(
        *above,
        ("task", report.task + (f", from {report.output_kind}" if report.output_kind else "")),
        *((name, metric_text(report, name)) for name in report.metrics),
        *change_lines(report, "against baseline"),
        ("agreement", agreement),
    )
    flips = (
        (f.sample, str(f.label), str(f.before), str(f.after)) for f in (paired.flipped if paired else ())[:_FLIPS_SHOWN]
    )
    classes = (
        table(list(report.per_class[0]), (list(row.values()) for row in report.per_class)) if report.per_class else ""
    )
    return blocks(lines, table(("flipped sample", "label", "baseline", "model"), flips), classes, _confusion(report))


def _confusion(report: EvalReport) -> str:
    matrix = report.confusion or []
    if len(matrix) <= _WIDEST_MATRIX:
        return table(
            ["true \\ predicted", *map(str, range(len(matrix)))], ([at, *row] for at, row in enumerate(matrix))
        )
    cells = [(true, said, n) for true, row in enumerate(matrix) for said, n in enumerate(row) if n and said != true]
    return table(("true", "most often taken for", "count"), sorted(cells, key=lambda cell: -cell[2])[:_WIDEST_MATRIX])
