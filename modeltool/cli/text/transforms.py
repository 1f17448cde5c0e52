"""Text for the reports of finetune and dequantize."""

from modeltool.api.dequantize import DequantizeReport
from modeltool.api.finetune import FinetuneReport
from modeltool.reports.figures import figure_facts, interval_text, verdicts_table
from modeltool.reports.measurements import change_text
from modeltool.reports.tables import blocks, facts, size
from modeltool.reports.training import training_facts
from modeltool.reports.transforms import _NOT_WRITTEN, quantize_text
from modeltool.stages.verify_quantized import GraphReport


def finetune_text(report: GraphReport | FinetuneReport) -> str:
    if isinstance(report, GraphReport):
        return quantize_text(report)
    paired = report.evaluation and report.evaluation.baseline
    summary = facts(
        ("preprocessing", report.preprocessing),
        *training_facts(report.training),
        ("fidelity", f"{report.fidelity_db:.1f} dB{interval_text(report.fidelity_interval)}"),
        *figure_facts(report),
        ("accuracy", paired and change_text(paired)),
        ("wrote", report.output or _NOT_WRITTEN),
    )
    return blocks(verdicts_table("budget", report.budgets), summary)


def dequantize_text(report: DequantizeReport) -> str:
    return facts(
        ("back in float", f"{report.tensors} weight tensors"), ("wrote", f"{report.output} ({size(report.size_bytes)})")
    )
