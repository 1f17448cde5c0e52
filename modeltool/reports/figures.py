"""Text for the figures that every verdict rests on."""

from collections.abc import Iterable

from modeltool.core.text import printable
from modeltool.reports.tables import table
from modeltool.verify.judging.reference import Figures
from modeltool.verify.verdict import Verdict


def interval_text(interval: tuple[float, float] | None) -> str:
    return " (95 %: {:.1f} to {:.1f})".format(*interval) if interval else ""


def figure_facts(figures: Figures) -> list[tuple[str, str]]:
    """What the outputs mean, the agreement of each, and the worst part."""
    pairs = [("output", str(spec)) for spec in figures.output_spec]
    for agreement in figures.agreements if figures.has_real_inputs else ():
        count = f"{agreement.decisions:,} clear decisions"
        if len(figures.agreements) > 1:
            count += f" in {', '.join(agreement.outputs)}"
        if not agreement.is_enough:
            count += ", too few to judge by"
        overall = agreement.overall
        share = overall and f"{overall.value:.1f} %{interval_text(overall.interval)}: {overall.measure}"
        pairs.append(("agreement", f"{share or 'not measured'}, on {count}"))
    if figures.part_fidelity_db is not None:
        value = f"{figures.part_fidelity_db:.1f} dB{interval_text(figures.part_fidelity_interval)}"
        pairs.append(("worst part", f"{value}: {figures.worst_part}"))
    return pairs


def verdicts_table(title: str, verdicts: Iterable[Verdict], style: str = "table") -> str:
    rows = []
    for verdict in verdicts:
        result = "passed" if verdict.passed else "FAILED"
        rows.append(
            (verdict.name, verdict.value, verdict.limit, f"{result}: {verdict.note}" if verdict.note else result)
        )
    return table((title, "value", "limit", "result"), rows, style)


def last_line(doubt: str | None) -> str | None:
    """What a report ends with if its pass is not sure."""
    return printable(doubt) if doubt else None
