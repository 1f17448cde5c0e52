"""Holding a quantized model to the budgets that were given, and to the floors."""

from modeltool.core.messages import warn
from modeltool.core.options import QuantizeOptions
from modeltool.measure.difference import worst_fidelity
from modeltool.measure.judging.floors import warn_about_doubt
from modeltool.measure.paired import floor_on_metrics
from modeltool.measure.parity import Comparison, ParityLimits
from modeltool.measure.verdict import Verdict, at_least, at_most
from modeltool.steps.score import EvalReport


def limits_of(options: QuantizeOptions) -> ParityLimits:
    return ParityLimits(None, options.min_fidelity, options.min_agreement, options.min_part_fidelity)


def budgets_of(
    options: QuantizeOptions, found: Comparison, evaluation: EvalReport | None, size_bytes: int
) -> tuple[Verdict, ...]:
    """A verdict for each budget. `found` was judged by `limits_of(options)`."""
    drop = evaluation.baseline.drop if evaluation and evaluation.baseline else None
    return (
        *at_most("max_drop", drop, options.max_drop, "it needs labelled data"),
        *at_least("min_fidelity", worst_fidelity(found.outputs), options.min_fidelity),
        *(one for one in found.verdicts if getattr(options, one.name) is not None),
        *at_most("max_size", size_bytes / 1e6, options.max_size),
    )


def budgets_and_floors(
    options: QuantizeOptions, found: Comparison, evaluation: EvalReport | None, size_bytes: int
) -> tuple[Verdict, ...]:
    """What decides whether `quantize` passes. With no budget that is nothing, and a wreck only gets a warning."""
    floors = [one for one in found.verdicts if getattr(options, one.name) is None]
    floors += floor_on_metrics(evaluation.baseline if evaluation else None, options.max_metric_loss)
    budgets = budgets_of(options, found, evaluation, size_bytes)
    warn_about_doubt(found, budgets)
    if options.has_budget or options.max_metric_loss is not None:
        return (*budgets, *floors)
    for one in (one for one in floors if not one.passed):
        warn(
            f"The model looks wrecked, and compare and run would fail it: {one.name} is {one.limit:g}, and it has "
            f"{one.value or 0:.1f} ({one.note}). modeltool analyze shows the layers at fault, and a budget such as "
            "--min-agreement searches for a better plan."
        )
    return ()
