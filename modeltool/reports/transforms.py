"""Text for the reports of commands that write a model."""

from modeltool.commands.absorb import AbsorbReport
from modeltool.commands.dequantize import DequantizeReport
from modeltool.commands.export import ExportReport
from modeltool.commands.quantize_graph import GraphReport
from modeltool.commands.quantize_weights import WeightsReport
from modeltool.commands.recalibrate import RecalibrateReport
from modeltool.core.errors import some
from modeltool.core.spec import shape_text
from modeltool.measure.timing import SpeedUp
from modeltool.reports.measurements import change_text
from modeltool.reports.tables import blocks, facts, size, table

_NOT_WRITTEN = "nothing: FAILED, the drop is larger than --max-drop"


def absorb_summary(report: AbsorbReport) -> str:
    total = len(report.folded) + len(report.kept)
    if not report.folded:
        return (
            f"nothing to do: none of {total} BN layers can fold" if total else "nothing to do: there are no BN layers"
        )
    return f"{len(report.folded)} of {total} BN layers; outputs within {report.max_relative_error:.1e} of the largest"


def absorb_text(report: AbsorbReport) -> str:
    rows = [(one.name, f"folded {one.direction} into {some(one.into, 4)}") for one in report.folded]
    rows += [(one.name, f"kept: {one.reason}") for one in report.kept]
    summary = facts(
        ("architecture", " or ".join(report.architectures)),
        ("folded", absorb_summary(report)),
        ("wrote", report.output),
    )
    return blocks(table(("BN layer", "result"), rows), summary)


def recalibrate_text(report: RecalibrateReport) -> str:
    rows = ((one.name, one.mean_shift, one.std_ratio) for one in report.layers)
    paired = report.after and report.after.baseline
    summary = facts(
        ("method", f"{report.method}, {report.passes} pass(es) over {report.samples:,} samples"),
        ("preprocessing", report.preprocessing),
        ("accuracy", paired and change_text(paired)),
        ("wrote", report.output),
    )
    return blocks(table(("BN layer", "mean shift (σ)", "σ new / old"), rows), summary)


def export_text(report: ExportReport) -> str:
    return facts(
        ("exporter", f"{report.exporter}, opset {report.opset}"),
        ("inputs", some(report.inputs)),
        ("outputs", some(report.outputs)),
        ("preprocessing", report.preprocessing),
        ("check", f"matches torch within {report.max_relative_error:.1e} of the largest output"),
        ("external data", report.external_data),
        ("wrote", f"{report.output} ({size(report.size_bytes)})"),
    )


def speed_text(speed: SpeedUp) -> str:
    low, high = speed.spread
    return f"{speed.ratio:.2f}× ({low:.2f} to {high:.2f}): {speed.reference_ms:.2f} ms → {speed.latency_ms:.2f} ms"


def quantize_text(report: WeightsReport | GraphReport) -> str:
    paired = report.evaluation and report.evaluation.baseline
    ending = (
        ("size", f"{size(report.source_bytes)} → {size(report.size_bytes)}"),
        ("accuracy", paired and change_text(paired)),
        ("wrote", report.output or _NOT_WRITTEN),
    )
    if isinstance(report, WeightsReport):
        rows = (
            (t.name, shape_text(t.shape), t.max_error, t.relative_error, round(t.fidelity_db, 1))
            for t in report.tensors
        )
        grid = f"{report.bits} bits, {'symmetric' if report.symmetric else 'asymmetric'}, per {report.granularity}"
        return blocks(
            table(("tensor", "shape", "max error", "relative", "dB"), rows), facts(("weights", grid), *ending)
        )
    layers = len(report.integer_layers) + len(report.float_layers)
    summary = facts(
        ("settings", f"effort {report.effort}, target {report.target}"),
        ("preprocessing", report.preprocessing),
        ("integer layers", f"{len(report.integer_layers)} of {layers}"),
        ("fidelity", f"{report.fidelity_db:.1f} dB on {report.held_back_samples or 'no'} held-back samples"),
        ("speed-up", f"{speed_text(report.speed)} on {report.cpu}"),
        *ending,
    )
    return blocks(
        table(("computes in float", "reason"), ((one.name, one.reason) for one in report.float_layers)), summary
    )


def dequantize_text(report: DequantizeReport) -> str:
    return facts(
        ("back in float", f"{report.tensors} weight tensors"), ("wrote", f"{report.output} ({size(report.size_bytes)})")
    )
