"""Text for the figures that every verdict rests on: accuracy, speed and size, and how near the outputs come."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from modeltool.reports.summary import Change, in_a_row
from modeltool.reports.tables import size
from modeltool.reports.verdicts import metric_name, metric_step, metric_value
from modeltool.stages.score import EvalReport
from modeltool.verify.difference import Difference
from modeltool.verify.judging.loss import Loss
from modeltool.verify.judging.reference import Figures
from modeltool.verify.paired import Paired
from modeltool.verify.timing import SpeedUp

if TYPE_CHECKING:  # these need torch, and `compare` can run without it
    from modeltool.stages.prune import PruneReport
    from modeltool.stages.verify_quantized import GraphReport

_NOTICEABLE = 1.05  # a smaller ratio of times or sizes is called no change
_UNSTEADY = 1.2


def interval_text(interval: tuple[float, float] | None) -> str:
    return " (95 %: {:.1f} to {:.1f})".format(*interval) if interval else ""


def score_change(paired: Paired, basis: str, head: str = "") -> Change:
    """A metric before and after. `head` names the output, where several have labels."""
    metric = paired.metric
    name = f"{head}'s {metric_name(metric)}" if head else metric_name(metric)
    before, after = (metric_value(metric, paired.baseline + step) for step in (0, paired.difference))
    step = metric_step(metric, abs(paired.difference))
    if before == after:
        effect = f"keeps {name} at {after}"
    elif paired.goal != "max":
        effect = f"{'raises' if paired.difference > 0 else 'lowers'} {name} by {step}"
    else:
        effect = f"{'gains' if paired.difference > 0 else 'loses'} {step} of {name}"
    if paired.box_difference:
        moved = "gains" if paired.box_difference > 0 else "loses"
        basis += f"; the boxes' mAP {moved} {metric_step('map', abs(paired.box_difference))}"
    return Change("accuracy", f"{name} {before} → {after}", basis, effect)


def _estimated_change(loss: Loss, names_output: bool) -> Change:
    if round(loss.points, 2) == 0:  # its standard error is then about 0 too, which would claim too much
        samples = f"on {loss.samples:,} samples"
        return Change("accuracy", "no loss seen", f"in the outputs {samples}", f"shows no loss {samples}")
    lost = metric_step(loss.metric, loss.points * loss.point)
    error = metric_step(loss.metric, loss.error * loss.point)
    if loss.metric:
        lost += f" of {metric_name(loss.metric)}"
    if names_output:
        lost += f" in {loss.output}"
    basis = f"(standard error {error}), from the outputs on {loss.samples:,} samples"
    return Change("accuracy", f"an estimated loss of {lost}", basis, f"loses an estimated {lost}")


def _by_head(evaluation: EvalReport | None) -> dict[str, EvalReport]:
    return {} if evaluation is None else evaluation.heads or {"": evaluation}


def accuracy_changes(evaluation: EvalReport | None, losses: Sequence[Loss] = ()) -> list[Change]:
    """What the labels show of each output that has some. Without any, what is estimated of the worst output."""
    measured = [
        score_change(own.baseline, f"on {own.samples:,} labelled samples", head)
        for head, own in _by_head(evaluation).items()
        if own.baseline
    ]
    if measured or not losses:
        return measured
    return [_estimated_change(max(losses, key=lambda loss: loss.points), len(losses) > 1)]


def milliseconds(time: float) -> str:
    return f"{time:.2f} ms" if time >= 0.1 else f"{time:.2g} ms"


def speed_change(speed: SpeedUp | None, cpu: str, each: str = "") -> Change:
    if speed is None:
        return Change("speed", "not measured", "because this machine is not the target")
    if speed.ratio >= _NOTICEABLE:
        effect = f"runs {speed.ratio:.1f}× as fast"
    elif speed.ratio > 1 / _NOTICEABLE:
        effect = "runs no faster"
    else:
        effect = f"takes {1 / speed.ratio:.1f}× as long"
    times = f"{milliseconds(speed.reference_ms)} → {milliseconds(speed.latency_ms)}"
    notes = [f"on {speed.gpu or cpu}"] if speed.gpu or cpu else []
    # The ratio is the median over the rounds. It departs from that of the two medians if the load came and went.
    if not 1 / _UNSTEADY < speed.ratio * speed.latency_ms / speed.reference_ms < _UNSTEADY:
        notes.append("(the machine was busy: rounds gave {:.1f}× to {:.1f}×)".format(*speed.spread))
    return Change("speed", f"{times} {each}".strip(), " ".join(notes), effect)


def size_change(before: int, after: int, basis: str = "") -> Change:
    ratio = before / max(after, 1)
    effect = f"is {ratio:.1f}× smaller" if ratio >= _NOTICEABLE else "is no smaller"
    return Change("size", f"{size(before)} → {size(after, like=before)}", basis, effect)


def graph_changes(report: "GraphReport | PruneReport") -> list[Change]:
    """The accuracy, speed and size of a graph that was quantized or pruned, against the float one's."""
    return [
        *accuracy_changes(report.evaluation, report.losses),
        speed_change(report.speed, report.cpu),
        size_change(report.source_bytes, report.size_bytes),
    ]


def flip_facts(evaluation: EvalReport | None) -> list[tuple[str, str]]:
    """How many predictions changed, on the very samples that the score is of."""
    lines = []
    for head, own in _by_head(evaluation).items():
        paired = own.baseline
        if paired is None or paired.agreement is None:
            continue
        count = round(own.samples * (1 - paired.agreement / 100))
        text = f"{count:,} of those {own.samples:,} predictions"
        if head:
            text += f" in {head}"
        if count:
            counts = {"became wrong": paired.lost or 0, "became right": paired.gained or 0}
            counts["stayed wrong"] = count - sum(counts.values())
            text += ": " + in_a_row([f"{number:,} {fate}" for fate, number in counts.items() if number])
        lines.append(("changed", text))
    return lines


def decision_facts(
    figures: Figures, evaluation: EvalReport | None = None, outputs: Sequence[Difference] = ()
) -> list[tuple[str, str]]:
    """What became of the original's decisions: counted where they are classes, and otherwise as a share."""
    if flips := flip_facts(evaluation):
        return flips
    same_class = {output.name: output.top1_agreement for output in outputs}
    kinds = {spec.outputs: spec.kind for spec in figures.output_spec}
    lines = []
    for agreement in figures.agreements if figures.has_real_inputs else ():
        if agreement.overall is None:
            continue
        place = f" in {', '.join(agreement.outputs)}" if len(figures.agreements) > 1 else ""
        share = same_class.get(agreement.outputs[0])
        if share is not None and kinds[agreement.outputs] == "class scores":
            count = round(figures.samples * (1 - share / 100))
            ties = ", only at near ties" if count and agreement.overall.value == 100 else ""
            lines.append(("changed", f"{count:,} of {figures.samples:,} predictions{place}{ties}"))
        else:
            kept = f"{agreement.overall.value:.1f} % with the original{place} ({agreement.overall.measure})"
            lines.append(("agreement", f"{kept}, on {figures.samples:,} samples, leaving out near ties"))
    return lines


def assumptions(figures: Figures, preprocessing: str | None) -> list[tuple[str, str | None]]:
    """How the samples were prepared, with its source, and each output whose meaning nothing states or shows."""
    unknown = [str(spec) for spec in figures.output_spec if not spec.source.is_known]
    return [("preprocessing", preprocessing), ("assumed", "; ".join(unknown))]


def figure_facts(figures: Figures, fidelity_db: float | None = None) -> list[tuple[str, str]]:
    """In full: what the outputs mean, their fidelity, the agreement of each, and the worst part."""
    pairs = [("output", str(spec)) for spec in figures.output_spec]
    if fidelity_db is not None:
        pairs.append(("fidelity", f"{fidelity_db:.1f} dB{interval_text(figures.fidelity_interval)}"))
    for agreement in figures.agreements if figures.has_real_inputs else ():
        count = f"{agreement.decisions:,} clear decisions of {figures.samples:,} samples"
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


def speed_facts(speed: SpeedUp | None) -> list[tuple[str, str]]:
    if speed is None:
        return []
    low, high = speed.spread
    return [("speed-up", f"{speed.ratio:.2f}×; the middle half of the rounds gave {low:.2f}× to {high:.2f}×")]
