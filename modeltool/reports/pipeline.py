"""The report of a whole run, for the terminal and as Markdown."""

from modeltool.core.text import markdown_cell, printable
from modeltool.reports.figures import figure_facts, interval_text, verdicts_table
from modeltool.reports.generation import generation_facts
from modeltool.reports.measurements import change_lines
from modeltool.reports.pruning import pruning_facts
from modeltool.reports.retrain import retrain_tables
from modeltool.reports.run_report import RunPlan, RunReport
from modeltool.reports.tables import blocks, facts, size, table
from modeltool.reports.training import training_facts
from modeltool.reports.transforms import absorb_summary, speed_text

_ROWS = 12


def headline(report: RunReport) -> str:
    failed = [gate.name for gate in report.gates if not gate.passed]
    return f"FAILED: {', '.join(failed)}" if failed else f"PASSED: all {len(report.gates)} gates"


def summary(report: RunReport) -> list[tuple[str, str]]:
    quantized = report.quantize
    precisions = ", ".join(f"{name} ×{count}" for name, count in quantized.precisions.items()) if quantized else ""
    share = (
        f"; {quantized.integer_share:.2f} % of the compute on integer kernels"
        if quantized and quantized.integer_share
        else ""
    )
    inputs = report.compare.inputs.partition(";")[0]
    pairs = (
        ("preprocessing", report.eval.preprocessing if report.eval else quantized and quantized.preprocessing),
        ("recalibrated", report.recalibrate and f"{len(report.recalibrate.layers)} BN layers"),
        ("folded", report.absorb and absorb_summary(report.absorb)),
        *pruning_facts(report.prune),
        ("quantized", quantized and f"for {quantized.target}{': ' * bool(precisions)}{precisions}{share}"),
        *training_facts(report.finetune),
        *change_lines(report.eval),
        (
            "fidelity",
            report.fidelity_db is not None
            and f"{report.fidelity_db:.1f} dB{interval_text(report.fidelity_interval)} on {inputs}",
        ),
        *figure_facts(report),
        *(generation_facts(report.generation) if report.generation else ()),
        ("speed-up", quantized and speed_text(quantized.speed, report.cpu)),
        ("CPU", report.cpu),
        ("absent", ", ".join(missing.backend for missing in report.compare.absent)),
        ("from the cache", ", ".join(report.reused)),
    )
    return [(name, str(value)) for name, value in pairs if value]


def _stages(report: RunReport, style: str) -> str:
    rows = ((stage.name, stage.accuracy, size(stage.size_bytes), stage.latency_ms) for stage in report.stages)
    return table(("stage", report.metric or "accuracy", "size", "latency ms"), rows, style)


def _retrain(report: RunReport, style: str) -> list[str]:
    title = (lambda text: f"**{markdown_cell(text)}**\n") if style == "markdown" else printable
    return [
        f"{title(part.title)}\n{table(part.headers, part.rows, style)}"
        for part in retrain_tables(report.retrain, _ROWS)
    ]


def _advice(report: RunReport) -> list[tuple[str, str]]:
    names: dict[str, list[str]] = {}
    for gate in report.gates:
        if gate.advice:
            names.setdefault(gate.advice, []).append(gate.name)
    return [(", ".join(gates), advice) for advice, gates in names.items()]


def run_text(report: RunReport | RunPlan) -> str:
    if isinstance(report, RunPlan):
        return facts(
            ("config", report.config),
            *report.steps.items(),
            ("gates", "; ".join(report.gates)),
            ("would write", report.output),
        )
    advice = "\n".join(facts(pair) for pair in _advice(report))
    ending = facts(("model", report.output), ("report", report.folder / "report.html"))
    gates = verdicts_table("gate", report.gates)
    return blocks(
        facts(*summary(report)),
        _stages(report, "table"),
        *_retrain(report, "table"),
        gates,
        advice,
        ending,
        headline(report),
        report.doubt and printable(report.doubt),
    )


def run_markdown(report: RunReport) -> str:
    def bullets(pairs: list[tuple[str, str]]) -> str:
        return "\n".join(f"- **{markdown_cell(name)}:** {markdown_cell(text)}" for name, text in pairs)

    return (
        blocks(
            f"## modeltool {'✅' if report.passed else '❌'} {markdown_cell(headline(report))}",
            bullets([("model", report.output.name), *_advice(report)]),
            verdicts_table("gate", report.gates, "markdown"),
            *_retrain(report, "markdown"),
            _stages(report, "markdown"),
            bullets([*summary(report), *(("warning", text) for text in report.warnings)]),
            report.doubt and markdown_cell(report.doubt),
        )
        + "\n"
    )
