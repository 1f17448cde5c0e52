"""The reports of commands that write a float model: absorb-bn, recalibrate-bn, export, dequantize and finetune."""

import shlex
from pathlib import Path

from modeltool.core.errors import some
from modeltool.reports.figures import accuracy_changes, assumptions, decision_facts, figure_facts, flip_facts
from modeltool.reports.quantization import quantize_summary
from modeltool.reports.summary import Change, Summary, of_model, quantize_it, try_it
from modeltool.reports.tables import facts, size, table
from modeltool.reports.training import loss_facts, training_facts
from modeltool.stages.dequantize import DequantizeReport
from modeltool.stages.export import ExportReport
from modeltool.stages.fold import AbsorbReport
from modeltool.stages.recalibrate import RecalibrateReport
from modeltool.stages.train import FinetuneReport
from modeltool.stages.verify_quantized import GraphReport


def folded_text(report: AbsorbReport) -> str:
    total = len(report.folded) + len(report.kept)
    if not total:
        return "nothing to do: there are no BN layers"
    if not report.folded:
        return f"nothing to do: none of {total} BN layers can fold"
    return f"{len(report.folded)} of {total} BN layers; outputs within {report.max_relative_error:.1e} of the largest"


def absorb_summary(report: AbsorbReport) -> Summary:
    by_reason: dict[str, list[str]] = {}
    for layer in report.kept:
        by_reason.setdefault(layer.reason, []).append(layer.name)
    own = [
        ("folded", folded_text(report)),
        *(("kept", f"{some(names, 3)}: {reason}") for reason, names in by_reason.items()),
        ("architecture", " or ".join(report.architectures)),
    ]
    rows = [(fold.name, f"folded {fold.direction} into {some(fold.into, 4)}") for fold in report.folded]
    rows += [(layer.name, f"kept: {layer.reason}") for layer in report.kept]
    effect = f"computes the same, with {len(report.folded)} of its BN layers folded"
    return of_model(report, [], own, [table(("BN layer", "result"), rows)], quantize_it, effect)


def recalibrate_summary(report: RecalibrateReport) -> Summary:
    decisions = flip_facts(report.after)
    if not decisions and report.agreement is not None:
        decisions = [("agreement", f"{report.agreement:.1f} % with the original, leaving out near ties")]
    passes = "1 pass" if report.passes == 1 else f"{report.passes} passes"
    own = [
        *decisions,
        ("method", f"{report.method}, {passes} over {report.samples:,} samples"),
        ("preprocessing", report.preprocessing),
    ]
    rows = ((layer.name, layer.mean_shift, layer.std_ratio) for layer in report.layers)
    drift = table(("BN layer", "mean shift (σ)", "σ new / old"), rows)
    effect = f"has new statistics in {len(report.layers)} of its BN layers"
    return of_model(report, accuracy_changes(report.after), own, [drift], quantize_it, effect)


def export_summary(report: ExportReport) -> Summary:
    own = [
        ("inputs", some(report.inputs)),
        ("outputs", some(report.outputs)),
        ("preprocessing", report.preprocessing),
        ("exporter", f"{report.exporter}, opset {report.opset}" if report.opset else report.exporter),
        ("external data", report.external_data),
    ]
    effect = f"matches the source within {report.max_relative_error:.1e} of the largest output"
    return of_model(report, [Change("size", size(report.size_bytes))], own, [], try_it, effect)


def finetune_summary(report: GraphReport | FinetuneReport) -> Summary:
    if isinstance(report, GraphReport):
        return quantize_summary(report)
    own = [
        *decision_facts(report, report.evaluation),
        *training_facts(report.training),
        *assumptions(report, report.preprocessing),
    ]
    more = facts(*figure_facts(report, report.fidelity_db), *loss_facts(report.training))
    return of_model(report, accuracy_changes(report.evaluation, report.losses), own, [more], quantize_it)


def dequantize_summary(report: DequantizeReport) -> Summary:
    def inspect_it(path: Path) -> str:
        return f"modeltool inspect {shlex.quote(str(path))}"

    effect = f"has {report.tensors} of its weight tensors back in float"
    return of_model(report, [Change("size", size(report.size_bytes))], [], [], inspect_it, effect)
