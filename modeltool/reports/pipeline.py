"""Text for the report of a whole run."""

from modeltool.pipeline.run import RunReport
from modeltool.reports.measurements import change_text
from modeltool.reports.tables import blocks, facts, size, table
from modeltool.reports.transforms import absorb_summary, speed_text


def run_text(report: RunReport) -> str:
    quantized, paired = report.quantize, report.eval and report.eval.baseline
    stages = facts(
        ("preprocessing", report.eval.preprocessing if report.eval else quantized and quantized.preprocessing),
        ("recalibrated", report.recalibrate and f"{len(report.recalibrate.layers)} BN layers"),
        ("folded", report.absorb and absorb_summary(report.absorb)),
        ("exported", report.export and f"{report.export.output} ({size(report.export.size_bytes)})"),
        (
            "quantized",
            quantized and f"{len(quantized.integer_layers)} layers on integer kernels ({size(quantized.size_bytes)})",
        ),
        ("speed-up", quantized and speed_text(quantized.speed)),
        ("accuracy", paired and change_text(paired)),
    )
    rows = (
        (g.name, g.value, g.limit, ("passed" if g.passed else "FAILED") + f": {g.note}" * bool(g.note))
        for g in report.gates
    )
    verdict = facts(("PASSED" if report.passed else "FAILED", report.output), ("report", report.folder / "report.json"))
    return blocks(stages, table(("gate", "value", "limit", "result"), rows), verdict)
