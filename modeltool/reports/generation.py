"""Text for the figures of a generative model against its original."""

from typing import TYPE_CHECKING

from modeltool.reports.figures import score_change
from modeltool.reports.summary import Change
from modeltool.reports.verdicts import metric_name, metric_value
from modeltool.verify.paired import Paired

if TYPE_CHECKING:  # it needs torch, which compare does without
    from modeltool.verify.generation.compare import Generation


def generation_changes(found: "Generation", samples: str | None) -> list[Change]:
    """The first metric, which the verdict is on."""
    if not found.reference_metrics:
        return []
    metric, before = next(iter(found.reference_metrics.items()))
    paired = Paired(metric, before, found.metrics[metric] - before, goal="min")
    return [score_change(paired, f"on {samples}" if samples else "")]


def token_facts(found: "Generation") -> list[tuple[str, str]]:
    if found.kl_divergence is None or found.top_token_agreement is None:
        return []
    changed = f"the likeliest next token at {100 - found.top_token_agreement:.1f} % of {found.tokens:,} places"
    return [("changed", f"{changed}; the KL divergence is {found.kl_divergence:.4f} nats")]


def generation_facts(found: "Generation") -> list[tuple[str, str]]:
    """Every figure."""
    pairs = []
    for metric, value in found.metrics.items():
        values = [found.reference_metrics[metric], value] if metric in found.reference_metrics else [value]
        pairs.append((metric_name(metric), " → ".join(metric_value(metric, one) for one in values)))
    if found.kl_divergence is not None:
        pairs.append(("KL divergence", f"{found.kl_divergence:.4f} ± {found.kl_standard_error:.4f} nats"))
    if found.cached_kl_divergence is not None:
        pairs.append(("with the cache", f"{found.cached_kl_divergence:.4f} nats, up to token {found.cached_length:,}"))
    return pairs
