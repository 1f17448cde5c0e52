"""Text for the reports on generative models."""

from collections.abc import Callable
from typing import Any

from modeltool.reports.figures import last_line, verdicts_table
from modeltool.reports.tables import blocks, facts, size


def generation_facts(found: Any) -> list[tuple[str, str]]:
    """`found` has the figures of a Generation."""
    before = {name: f"{value:.2f} → " for name, value in found.reference_metrics.items()}
    pairs = [(name, f"{before.get(name, '')}{value:.2f}") for name, value in found.metrics.items()]
    if found.kl_divergence is not None:
        pairs += [
            ("KL divergence", f"{found.kl_divergence:.4f} ± {found.kl_standard_error:.4f} on {found.tokens:,} tokens"),
            ("same top token", f"{found.top_token_agreement:.1f} %"),
        ]
    if found.cached_kl_divergence is not None:
        pairs.append(("with the cache", f"KL {found.cached_kl_divergence:.4f}, up to token {found.cached_length:,}"))
    if speed := getattr(found, "speed", None):
        pairs.append(("speed", f"{1000 / speed.latency_ms:.1f} tokens a second, {speed.ratio:.2f}× float32"))
    return pairs


def generation_text(report: Any) -> str:
    """For compare, which has a reference, or for quantize."""
    if hasattr(report, "reference"):
        head = [("reference", report.reference), ("candidate", report.source), ("inputs", report.inputs)]
    else:
        head = [
            ("model", report.source),
            ("layers", ", ".join(f"{name} ×{count}" for name, count in report.precisions.items())),
            ("size", f"{size(report.source_bytes)} in float32 → {size(report.size_bytes)}"),
            ("calibrated on", f"{report.calibration_samples} passages"),
            ("judged on", report.judged_on),
        ]
    ending = facts(("wrote", getattr(report, "output", None)), ("verdict", "PASSED" if report.passed else "FAILED"))
    return blocks(
        facts(*head, *generation_facts(report)),
        verdicts_table("limit", report.budgets),
        ending,
        last_line(report.doubt),
    )


def or_generation(render: Callable[[Any], str]) -> Callable[[Any], str]:
    return lambda report: generation_text(report) if hasattr(report, "kl_divergence") else render(report)
