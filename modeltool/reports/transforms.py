"""Text for the reports of commands that write a model."""

from collections import Counter

from modeltool.core.errors import some
from modeltool.core.spec import shape_text
from modeltool.reports.device import device_facts
from modeltool.reports.figures import figure_facts, interval_text, last_line, verdicts_table
from modeltool.reports.measurements import change_lines
from modeltool.reports.tables import blocks, facts, size, table
from modeltool.reports.training import training_facts
from modeltool.stages.artifact import Judged
from modeltool.stages.dequantize import DequantizeReport
from modeltool.stages.export import ExportReport
from modeltool.stages.fold import AbsorbReport
from modeltool.stages.quantize_checkpoint import WeightsReport
from modeltool.stages.recalibrate import RecalibrateReport
from modeltool.stages.train import FinetuneReport
from modeltool.stages.verify_quantized import GraphReport
from modeltool.verify.timing import SpeedUp


def _ending(report: Judged, size_bytes: int | None = None) -> list[tuple[str, object]]:
    name = f"{report.output} ({size(size_bytes)})" if size_bytes else report.output
    return [("judged on", report.judged_on), ("wrote" if report.passed else "FAILED; left as", name)]


def absorb_summary(report: AbsorbReport) -> str:
    total = len(report.folded) + len(report.kept)
    if not report.folded:
        return (
            f"nothing to do: none of {total} BN layers can fold" if total else "nothing to do: there are no BN layers"
        )
    return f"{len(report.folded)} of {total} BN layers; outputs within {report.max_relative_error:.1e} of the largest"


def absorb_text(report: AbsorbReport) -> str:
    rows = [(fold.name, f"folded {fold.direction} into {some(fold.into, 4)}") for fold in report.folded]
    rows += [(layer.name, f"kept: {layer.reason}") for layer in report.kept]
    summary = facts(
        ("architecture", " or ".join(report.architectures)),
        ("folded", absorb_summary(report)),
        *_ending(report),
    )
    return blocks(table(("BN layer", "result"), rows), summary)


def recalibrate_text(report: RecalibrateReport) -> str:
    rows = ((layer.name, layer.mean_shift, layer.std_ratio) for layer in report.layers)
    summary = facts(
        ("method", f"{report.method}, {report.passes} pass(es) over {report.samples:,} samples"),
        ("preprocessing", report.preprocessing),
        ("agreement", None if report.agreement is None else f"{report.agreement:.1f} %"),
        *change_lines(report.after),
        *_ending(report),
    )
    drift = table(("BN layer", "mean shift (σ)", "σ new / old"), rows)
    return blocks(drift, verdicts_table("limit", report.budgets), summary, last_line(report.doubt))


def export_text(report: ExportReport) -> str:
    return facts(
        ("exporter", report.exporter + f", opset {report.opset}" * bool(report.opset)),
        ("inputs", some(report.inputs)),
        ("outputs", some(report.outputs)),
        ("preprocessing", report.preprocessing),
        ("check", f"matches torch within {report.max_relative_error:.1e} of the largest output"),
        ("external data", report.external_data),
        *_ending(report, report.size_bytes),
    )


def speed_text(speed: SpeedUp | None, cpu: str) -> str:
    if speed is None:
        return "not measured: this machine is not the target"
    low, high = speed.spread
    times = f"{speed.reference_ms:.2f} ms → {speed.latency_ms:.2f} ms"
    return f"{speed.ratio:.2f}× ({low:.2f} to {high:.2f}): {times} on {speed.gpu or cpu}"


def quantize_text(report: WeightsReport | GraphReport) -> str:
    ending = (
        ("size", f"{size(report.source_bytes)} → {size(report.size_bytes)}"),
        *change_lines(report.evaluation),
    )
    if isinstance(report, WeightsReport):
        errors = (
            (t.name, shape_text(t.shape), t.max_error, t.relative_error, round(t.fidelity_db, 1))
            for t in report.tensors
        )
        grid = f"{report.bits} bits, {'symmetric' if report.symmetric else 'asymmetric'}, per {report.granularity}"
        return blocks(
            table(("tensor", "shape", "max error", "relative", "dB"), errors),
            verdicts_table("limit", report.budgets),
            facts(("weights", grid), *figure_facts(report), *ending, *_ending(report)),
            last_line(report.doubt),
        )
    layers = len(report.integer_layers) + len(report.float_layers)
    share = f", {report.integer_share:.2f} % of the compute" if report.integer_share is not None else ""
    summary = facts(
        ("settings", f"effort {report.effort}, target {report.target}"),
        ("made for", report.made_for),
        ("preprocessing", report.preprocessing),
        ("precisions", ", ".join(f"{name} ×{count}" for name, count in report.precisions.items())),
        ("integer layers", f"{len(report.integer_layers)} of {layers}{share}" if report.precisions else None),
        *(line for repair in report.repairs for line in (("repair", repair.action), ("result", repair.cost))),
        *training_facts(report.training),
        ("smoothed", f"{report.smoothed_tensors} tensors" if report.smoothed_tensors else None),
        (
            "fidelity",
            f"{report.fidelity_db:.1f} dB{interval_text(report.fidelity_interval)} ({report.backend})",
        ),
        *figure_facts(report),
        ("XNNPACK", report.delegation),
        *device_facts(report.device),
        ("speed-up", speed_text(report.speed, report.cpu)),
        *ending,
        ("plan", report.plan),
        *_ending(report),
    )
    by_reason: dict[str, list[str]] = {}
    for layer in report.float_layers:
        by_reason.setdefault(layer.reason, []).append(layer.name)
    rows = ((some(dict.fromkeys(names), 3), reason) for reason, names in by_reason.items())
    return blocks(
        rewrites_table(report),
        table(("computes in float", "reason"), rows),
        verdicts_table("limit", report.budgets),
        summary,
        last_line(report.doubt),
    )


def rewrites_table(report: GraphReport) -> str:
    rows = []
    for rewrite in report.rewrites:
        reasons = Counter(skipped.reason for skipped in rewrite.skipped).most_common(1)
        rows.append((rewrite.name, rewrite.applied, len(rewrite.skipped), reasons[0][0] if reasons else ""))
    return table(("rewrite", "applied", "skipped", "most often because"), rows)


def finetune_text(report: GraphReport | FinetuneReport) -> str:
    if isinstance(report, GraphReport):
        return quantize_text(report)
    summary = facts(
        ("preprocessing", report.preprocessing),
        *training_facts(report.training),
        ("fidelity", f"{report.fidelity_db:.1f} dB{interval_text(report.fidelity_interval)}"),
        *figure_facts(report),
        *change_lines(report.evaluation),
        *_ending(report),
    )
    return blocks(verdicts_table("limit", report.budgets), summary, last_line(report.doubt))


def dequantize_text(report: DequantizeReport) -> str:
    return facts(("back in float", f"{report.tensors} weight tensors"), *_ending(report, report.size_bytes))
