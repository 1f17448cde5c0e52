"""The report of quantize, and of finetune where it writes a quantized model."""

import math
from collections import Counter
from collections.abc import Mapping

from modeltool.core.errors import some
from modeltool.core.spec import shape_text
from modeltool.reports.device import device_facts
from modeltool.reports.figures import (
    accuracy_changes,
    assumptions,
    decision_facts,
    figure_facts,
    graph_changes,
    size_change,
    speed_change,
    speed_facts,
)
from modeltool.reports.generation import generation_changes, generation_facts, token_facts
from modeltool.reports.summary import Change, Facts, Summary, of_model, try_it
from modeltool.reports.tables import facts, table
from modeltool.reports.training import loss_facts, training_facts
from modeltool.stages.quantize_checkpoint import WeightsReport
from modeltool.stages.quantize_generative import FolderReport
from modeltool.stages.verify_quantized import GraphReport


def quantize_summary(report: WeightsReport | GraphReport | FolderReport) -> Summary:
    if isinstance(report, WeightsReport):
        return _of_weights(report)
    if isinstance(report, FolderReport):
        return _of_folder(report)
    return _of_graph(report)


def _of_weights(report: WeightsReport) -> Summary:
    changes = [*accuracy_changes(report.evaluation, report.losses), size_change(report.source_bytes, report.size_bytes)]
    grid = f"{report.bits} bits, {'symmetric' if report.symmetric else 'asymmetric'}, per {report.granularity}"
    own = [
        *decision_facts(report, report.evaluation),
        ("weights", f"{grid}. It computes in float, so it is no faster"),
        *assumptions(report, report.evaluation.preprocessing if report.evaluation else None),
    ]
    errors = (
        (tensor.name, shape_text(tensor.shape), tensor.max_error, tensor.relative_error, round(tensor.fidelity_db, 1))
        for tensor in report.tensors
    )
    details = table(("tensor", "shape", "max error", "relative", "dB"), errors), facts(*figure_facts(report))
    return of_model(report, changes, own, details, lambda _: "for a model that is faster too, quantize with --calib")


def _of_folder(report: FolderReport) -> Summary:
    own = [*token_facts(report), ("layers", precisions_text(report.precisions or {}))]
    more = facts(
        *generation_facts(report),
        *speed_facts(report.speed),
        ("calibrated on", f"{report.calibration_samples} passages"),
    )
    return of_model(report, folder_changes(report), own, [more], try_it)


def folder_changes(report: FolderReport) -> list[Change]:
    changes = generation_changes(report, report.judged_on)
    if report.speed:
        changes.append(speed_change(report.speed, "", "for each token"))
    return [*changes, size_change(report.source_bytes, report.size_bytes, "against float32")]


def _of_graph(report: GraphReport) -> Summary:
    own = [
        *decision_facts(report, report.evaluation, report.outputs),
        *graph_facts(report),
        *training_facts(report.training),
        *assumptions(report, report.preprocessing),
        ("plan", report.plan),
    ]
    more = facts(*figure_facts(report, report.fidelity_db), *loss_facts(report.training))
    return of_model(
        report, graph_changes(report), own, [*graph_details(report), more], try_it, _unlike_its_name(report)
    )


def _unlike_its_name(report: GraphReport) -> str:
    """A file is named for the bits that were asked, so the first sentence says where most of it is otherwise."""
    name, total = f"int{report.bits}", sum(report.precisions.values())
    named = sum(count for precision, count in report.precisions.items() if precision.partition("-")[0] == name)
    if 2 * named < total:
        return f"has {named} of its {total} layers in {name}"
    return "computes in float" if total and not report.integer_layers else ""


def precisions_text(precisions: Mapping[str, int]) -> str:
    return ", ".join(f"{count} in {name}" for name, count in precisions.items())


def graph_facts(report: GraphReport) -> Facts:
    layers = precisions_text(report.precisions)
    if layers and report.integer_share is not None:
        share = math.floor(10 * report.integer_share) / 10  # so that only all of it is 100 %
        layers += f"; {share:g} % of the compute runs on integers"
    return [
        ("target", f"{report.target}, for {report.made_for}"),
        ("layers", layers),
        *device_facts(report.device),
        *(("repair", f"{repair.action}. The result: {repair.cost}") for repair in report.repairs),
    ]


def graph_details(report: GraphReport) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for layer in report.float_layers:
        by_reason.setdefault(layer.reason, []).append(layer.name)
    in_float = ((some(dict.fromkeys(names), 3), reason) for reason, names in by_reason.items())
    rewrites = []
    for rewrite in report.rewrites:
        reasons = Counter(skipped.reason for skipped in rewrite.skipped).most_common(1)
        rewrites.append((rewrite.name, rewrite.applied, len(rewrite.skipped), reasons[0][0] if reasons else ""))
    layers = len(report.integer_layers) + len(report.float_layers)
    return [
        table(("rewrite", "applied", "skipped", "most often because"), rewrites),
        table(("computes in float", "reason"), in_float),
        facts(
            ("effort", report.effort),
            ("backend", report.backend),
            ("integer layers", f"{len(report.integer_layers)} of {layers}" if report.precisions else None),
            ("smoothed", f"{report.smoothed_tensors} tensors" if report.smoothed_tensors else None),
            ("XNNPACK", report.delegation),
            *speed_facts(report.speed),
        ),
    ]
