"""Warnings about what a verdict's figures cannot tell."""

from modeltool.core.messages import warn
from modeltool.verify.judging.decide import Decision
from modeltool.verify.judging.measurements import Intent, Measurements
from modeltool.verify.judging.reference import Figures
from modeltool.verify.verdict import Verdict


def warn_about(decision: Decision, found: Measurements) -> None:
    """Name the floors that were waived, a guessed kind, too few decisions, and a limit that the samples leave open."""
    for floor in decision.waived:
        warn(f"The floors are off, and the model falls through {floor.name} ({floor.note}).")
    if decision.unchecked:
        warn(f"This command has no data or labels to check {' and '.join(decision.unchecked)} under [gates].")
    if found.intent is Intent.SAME or not found.figures.has_real_inputs:
        return
    if not found.intent.is_change:
        _about_decisions(found.figures)
    elif decision.doubt and not found.scores:
        warn(decision.doubt)
    for verdict in decision.verdicts:
        _about_limit(verdict, found.figures)
        if verdict.doubt and not verdict.is_default:
            warn(verdict.doubt)


def _about_decisions(figures: Figures) -> None:
    for agreement in figures.agreements:
        names = ", ".join(agreement.outputs)
        kind = next(spec.kind for spec in figures.output_spec if spec.outputs == agreement.outputs)
        if not figures.is_certain(agreement):
            warn(f"It is not certain that '{names}' holds {kind}, so its worst part judges it. Say so with --task.")
        elif not agreement.is_enough:
            warn(
                f"On these samples the reference makes too few decisions in '{names}' to judge by "
                f"({agreement.decisions}), or nearly always the same one, so the worst part judges it. Use more "
                "samples, with things to find."
            )


def _about_limit(verdict: Verdict, figures: Figures) -> None:
    value, interval = {
        "min_agreement": (figures.agreement, figures.agreement_interval),
        "min_part_fidelity": (figures.part_fidelity_db, figures.part_fidelity_interval),
        "min_fidelity": (verdict.value, figures.fidelity_interval),
    }.get(verdict.name, (None, None))
    if interval is None or verdict.limit is None or value != verdict.value:
        return
    if interval[0] < verdict.limit <= interval[1]:
        warn(
            f"{figures.samples:,} samples are too few to be sure of {verdict.name} = {verdict.limit:g}: the figure "
            f"lies between {interval[0]:.1f} and {interval[1]:.1f} (95 %). Use more samples."
        )
