"""The report of a whole run, for the terminal and as Markdown."""

from dataclasses import replace

from modeltool.core.text import markdown_cell, printable
from modeltool.reports.figures import (
    accuracy_changes,
    assumptions,
    decision_facts,
    figure_facts,
    score_change,
    size_change,
    speed_change,
)
from modeltool.reports.float_models import folded_text
from modeltool.reports.generation import generation_facts, token_facts
from modeltool.reports.pruning import pruning_details, pruning_facts
from modeltool.reports.quantization import folder_changes, graph_details, graph_facts, precisions_text
from modeltool.reports.retrain import retrain_tables
from modeltool.reports.run_report import FLOAT_ROW, RunPlan, RunReport
from modeltool.reports.summary import Change, Facts, Summary, file_facts, success_sentence, try_it
from modeltool.reports.tables import blocks, facts, size, table
from modeltool.reports.training import loss_facts, training_facts
from modeltool.reports.verdicts import failures_of, metric_name, metric_step, metric_value, verdicts_table
from modeltool.verify.paired import Paired
from modeltool.verify.retrain import Retrain
from modeltool.verify.timing import SpeedUp

_ROWS = 12


def _changes(report: RunReport) -> list[Change]:
    """The accuracy is held against the user's model. The speed and the size are held against its float graph."""
    if report.generation:
        return folder_changes(report.generation)
    accuracy = accuracy_changes(report.eval, report.losses)
    floating, last = next(stage for stage in report.stages if stage.name == FLOAT_ROW), report.stages[-1]
    if last is floating:
        speed = Change("speed", f"{last.latency_ms:.2f} ms", f"on {report.cpu}")
        return [*accuracy, speed, Change("size", size(report.size_bytes))]
    timed = report.quantize.speed if report.quantize else None
    if not report.quantize and floating.latency_ms and last.latency_ms:
        ratio = floating.latency_ms / last.latency_ms
        timed = SpeedUp(floating.latency_ms, last.latency_ms, ratio, (ratio, ratio))
    return [*accuracy, speed_change(timed, report.cpu), size_change(floating.size_bytes, report.size_bytes)]


def _baseline_facts(retrain: Retrain | None) -> Facts:
    if retrain is None:
        return []
    paired = Paired(retrain.metric, retrain.old_shipped, retrain.new_shipped - retrain.old_shipped)
    text = str(score_change(paired, f"since {retrain.baseline}"))
    if retrain.classes and (worst := retrain.classes[0]).drop > 0:
        text += f"; the class {worst.name} lost most, {metric_step(retrain.metric, worst.drop)}"
    return [("baseline", text)]


def _facts(report: RunReport) -> Facts:
    quantized, folder = report.quantize, report.generation
    lines: list[tuple[str, object]] = []
    if folder:
        lines += [*token_facts(folder), ("layers", precisions_text(folder.precisions or {}))]
    lines += decision_facts(report, report.eval, quantized.outputs if quantized else ())
    lines += _baseline_facts(report.retrain)
    if report.recalibrate:
        lines.append(("recalibrated", f"{len(report.recalibrate.layers)} BN layers"))
    lines += pruning_facts(report.prune)
    if quantized:
        lines += graph_facts(quantized)
    lines += training_facts(report.finetune)
    measured = report.eval or quantized
    lines += assumptions(report, measured.preprocessing if measured else None)
    lines.append(("gates", f"{sum(gate.passed for gate in report.gates)} of {len(report.gates)} passed"))
    return lines


def further_facts(report: RunReport) -> Facts:
    """What only the full reports show."""
    return [
        ("folded", report.absorb and folded_text(report.absorb)),
        ("compared on", report.compare.inputs),
        *figure_facts(report, report.fidelity_db),
        *(generation_facts(report.generation) if report.generation else ()),
        *loss_facts(report.finetune),
        ("CPU", report.cpu),
        ("absent", ", ".join(missing.backend for missing in report.compare.absent)),
        ("from the cache", ", ".join(report.reused)),
    ]


def outcome_of(report: RunReport) -> Summary:
    """What the terminal, the Markdown and the page all start with."""
    changes = _changes(report)
    return Summary(
        success=success_sentence(report.output.name, changes),
        failures=failures_of(report.gates),
        changes=changes,
        facts=_facts(report),
        doubt=report.doubt,
    )


def _stages(report: RunReport, style: str) -> str:
    metric, rows = report.metric or "accuracy", []
    for stage in report.stages:
        accuracy = "" if stage.accuracy is None else metric_value(metric, stage.accuracy)
        latency = "" if stage.latency_ms is None else f"{stage.latency_ms:.2f} ms"
        rows.append((stage.name, accuracy, size(stage.size_bytes), latency))
    return table(("stage", metric_name(metric), "size", "latency"), rows, style)


def _retrain(report: RunReport, style: str) -> list[str]:
    title = (lambda text: f"**{markdown_cell(text)}**\n") if style == "markdown" else printable
    return [
        f"{title(part.title)}\n{table(part.headers, part.rows, style)}"
        for part in retrain_tables(report.retrain, _ROWS)
    ]


def run_summary(report: RunReport | RunPlan) -> Summary | str:
    if isinstance(report, RunPlan):
        return facts(
            ("config", report.config),
            *report.steps.items(),
            ("gates", "; ".join(report.gates)),
            ("would write", report.output),
        )
    summary = outcome_of(report)
    files = [("report", report.folder / "report.html"), *file_facts(report.output, report.passed, try_it)]
    details = [
        verdicts_table("gate", report.gates),
        _stages(report, "table"),
        *_retrain(report, "table"),
        *(pruning_details(report.prune) if report.prune else ()),
        *(graph_details(report.quantize) if report.quantize else ()),
        facts(*further_facts(report)),
    ]
    return replace(summary, facts=[*summary.facts, *files], details=details)


def run_markdown(report: RunReport) -> str:
    def bullets(pairs: Facts) -> str:
        return "\n".join(f"- **{markdown_cell(name)}:** {markdown_cell(str(text))}" for name, text in pairs if text)

    summary = outcome_of(report)
    parts = (
        f"## modeltool {'✅' if report.passed else '❌'} {markdown_cell(summary.headline)}",
        *map(markdown_cell, summary.explanation),
        bullets(
            [("model", report.output.name), *((change.name, change) for change in summary.changes), *summary.facts]
        ),
        verdicts_table("gate", report.gates, "markdown"),
        *_retrain(report, "markdown"),
        _stages(report, "markdown"),
        bullets([*further_facts(report), *(("warning", text) for text in report.warnings)]),
        markdown_cell(report.doubt or ""),
    )
    return blocks(*parts) + "\n"
