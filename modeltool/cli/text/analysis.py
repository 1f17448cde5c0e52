"""Text for the report of analyze."""

from modeltool.api.analyze import AnalyzeReport
from modeltool.reports.figures import figure_facts
from modeltool.reports.tables import blocks, facts, table

_HEADERS = ("layer", "precision", "noise %", "weights dB", "activations dB", "gain in float dB", "weight outliers",
            "activation range", "activation outliers")  # fmt: skip


def analyze_text(report: AnalyzeReport, top: int) -> str:
    rows = (
        (
            layer.name,
            layer.precision,
            *(
                None if value is None else round(value, 1)
                for value in (layer.share, layer.weights_db, layer.activations_db)
            ),
            round(layer.gain_db, 2),
            round(layer.weight_outliers, 1),
            layer.activation_range and "{:.3g} to {:.3g}".format(*layer.activation_range),
            layer.activation_outliers and round(layer.activation_outliers, 1),
        )
        for layer in report.layers[:top]
    )
    summary = facts(
        ("shown", f"{top} of {len(report.layers)} layers; see --top" if top < len(report.layers) else None),
        ("preprocessing", report.preprocessing),
        ("weights alone", f"{report.weights_db:.1f} dB"),
        ("activations alone", f"{report.activations_db:.1f} dB"),
        (
            "all together",
            f"{report.fidelity_db:.1f} dB measured, {report.predicted_db:.1f} dB from the sum of the parts",
        ),
        *figure_facts(report),
        (
            "next",
            "quantize --min-agreement N searches for a plan; --override 'LAYER=float' sets one layer",
        ),
    )
    return blocks(table(_HEADERS, rows), summary)
