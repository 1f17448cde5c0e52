"""Holding a quantized model to the budgets that were given, and to the floors."""

from modeltool.core.messages import warn
from modeltool.options.groups import QuantizeOptions
from modeltool.stages.score import EvalReport
from modeltool.verify.difference import worst_fidelity
from modeltool.verify.judging.floors import warn_about_doubt
from modeltool.verify.paired import floor_on_metrics
from modeltool.verify.parity import Comparison, ParityLimits
from modeltool.verify.verdict import Verdict, at_least, at_most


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
        *(verdict for verdict in found.verdicts if getattr(options, verdict.name) is not None),
        *at_most("max_size", size_bytes / 1e6, options.max_size),
    )


def budgets_and_floors(
    options: QuantizeOptions, found: Comparison, evaluation: EvalReport | None, size_bytes: int
) -> tuple[Verdict, ...]:
    """What decides whether `quantize` passes. With no budget that is nothing, and a wreck only gets a warning."""
    floors = [verdict for verdict in found.verdicts if getattr(options, verdict.name) is None]
    floors += floor_on_metrics(evaluation.baseline if evaluation else None, options.max_metric_loss)
    budgets = budgets_of(options, found, evaluation, size_bytes)
    warn_about_doubt(found, budgets)
    if options.has_budget or options.max_metric_loss is not None:
        return (*budgets, *floors)
    for floor in (verdict for verdict in floors if not verdict.passed):
        warn(
            f"The model looks wrecked, and compare and run would fail it: {floor.name} is {floor.limit:g}, and it has "
            f"{floor.value or 0:.1f} ({floor.note}). modeltool analyze shows the layers at fault, and a budget such as "
            "--min-agreement searches for a better plan."
        )
    return ()
