"""The report on a quantized model, for each kind of model. `quantize`, `finetune` and `run` share these."""

from dataclasses import replace
from pathlib import Path

from modeltool.core.cpu import this_cpu
from modeltool.core.files import check_output
from modeltool.core.targets import TARGETS
from modeltool.driver.drive import Outcome
from modeltool.driver.publish import companion, marked
from modeltool.options.groups import QuantizeOptions
from modeltool.stages.artifact import module_of
from modeltool.stages.prune import PruneReport, speed_of_pruned, typical_sample
from modeltool.stages.quantize_checkpoint import WeightsReport
from modeltool.stages.quantize_generative import FolderReport, token_speed
from modeltool.stages.verify_quantized import (
    TIMING_SECONDS,
    GraphReport,
    find_clipping,
    intended_device,
    measure_speed,
    verify_quantized,
)
from modeltool.verify.difference import worst_fidelity


def weights_report(outcome: Outcome) -> WeightsReport:
    judgement = outcome.judgement
    report = replace(outcome.report("quantize"), **judgement.figures(), evaluation=judgement.evaluation)
    report = replace(report, model=module_of(outcome.artifact.model))
    return replace(report, size_bytes=outcome.size_bytes()) if outcome.output else report


def decoder_report(outcome: Outcome) -> FolderReport:
    artifact, found = outcome.artifact, outcome.judgement.generation
    assert found
    return replace(
        outcome.report("quantize") or FolderReport(),
        **found.generation(),
        source=artifact.original.label,
        size_bytes=outcome.size_bytes(),
        speed=token_speed(artifact.floating, artifact.model) if artifact.floating else None,
    )


def graph_report(outcome: Outcome, device: str, seconds: float = TIMING_SECONDS) -> GraphReport:
    """What the quantizer did, the verdict's figures, and the kernels and the speed of the file."""
    artifact, judgement, floating = outcome.artifact, outcome.judgement, outcome.artifact.floating
    runner, expected, found, written = judgement.runner, judgement.expected, judgement.comparison, artifact.model
    assert runner and expected and found and floating
    made = replace(outcome.report("quantize"), training=outcome.report("train"))
    return replace(
        verify_quantized(written, floating, made, artifact.samples, runner, expected, found),
        judged_on=judgement.judged_on,
        size_bytes=outcome.size_bytes(),
        evaluation=judgement.evaluation,
        device=judgement.found.device,
        clipped=find_clipping(outcome.steps["package"].model, artifact.data, artifact.samples),
        made_for=intended_device(TARGETS[made.target], device),
        speed=measure_speed(floating, written, expected.smallest_batch(floating), device, seconds),
    )


def prune_report(outcome: Outcome) -> PruneReport:
    artifact, judgement, pruning = outcome.artifact, outcome.judgement, outcome.report("prune")
    assert artifact.samples and artifact.floating and judgement.comparison
    data = artifact.samples.calibrate
    return PruneReport(
        preprocessing=data.preprocessing(),
        fidelity_db=worst_fidelity(judgement.comparison.outputs),
        pruning=pruning,
        source_bytes=artifact.floating.size_bytes,
        size_bytes=outcome.size_bytes(),
        speed=speed_of_pruned(artifact.floating, artifact.model, typical_sample(data), pruning.asked_speedup),
        cpu=str(this_cpu()),
        evaluation=judgement.evaluation,
        **judgement.figures(),
    )


def claim_plan(chosen: QuantizeOptions, path: Path) -> None:
    """Claim the file of the plan that goes with a graph, before any work."""
    if chosen.save_plan:
        check_output(Path(chosen.save_plan))
    elif chosen.searches:
        companion(path, ".plan.json")
        companion(path, ".rejected.plan.json")


def publish_graph(outcome: Outcome, chosen: QuantizeOptions, device: str) -> GraphReport:
    report = graph_report(outcome, device)
    outcome = outcome.with_speed(report.speed, report.integer_share)
    plan, name = outcome.artifact.plan, outcome.name()
    if plan and name and (chosen.save_plan or chosen.searches or report.repairs):
        path = Path(chosen.save_plan) if chosen.save_plan else marked(name.with_suffix(".json"), "plan")
        report = replace(report, plan=outcome.draft.add_text(path, plan))
    return outcome.publish(report)
