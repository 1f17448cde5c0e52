"""`modeltool finetune`."""

from typing import Unpack

from modeltool.api.results import claim_plan, publish_graph
from modeltool.core.errors import InputError
from modeltool.core.files import PathLike, beside, check_output
from modeltool.core.ranks import join
from modeltool.core.report import with_warnings
from modeltool.core.targets import USUAL_TARGET
from modeltool.driver.drive import Command, Outcome, drive, start
from modeltool.driver.publish import claim_output, companion, require_output
from modeltool.formats.base import Basis
from modeltool.formats.table import (
    PLAIN,
    format_named,
    request_for,
    with_target_of,
)
from modeltool.options.declare import flag_of
from modeltool.options.groups import ScoreOptions
from modeltool.options.keywords import FinetuneKeywords
from modeltool.options.settings import parse_settings
from modeltool.options.sources import DataSource, ModelSource
from modeltool.quantization.options import precision_tag, with_plan_settings
from modeltool.stages.artifact import module_of
from modeltool.stages.pipeline import Pipeline, quantized_format
from modeltool.stages.train import (
    FinetuneReport,
    require_only_checkpoint_flags,
    training_context,
)
from modeltool.stages.verify_quantized import GraphReport
from modeltool.training.log import log_csv
from modeltool.verify.difference import worst_fidelity
from modeltool.verify.judging.limits import limits_of


@with_warnings
def finetune(
    model: ModelSource,
    calib: DataSource | None = None,
    *,
    data: DataSource | None = None,
    output: PathLike | None = None,
    device: str = "cpu",
    **options: Unpack[FinetuneKeywords],
) -> GraphReport | FinetuneReport:
    """Win back by training what fewer bits or pruning lose. It needs no labels.

    With `bits`, the result is an ONNX model as `quantize` writes it, and otherwise a checkpoint. `data` only serves
    the verdict. A log goes beside the output, and a run that was killed resumes when it is started again.
    """
    settings = parse_settings(with_plan_settings(with_target_of(output, {**options})), FinetuneKeywords)
    chosen, request = settings.quantize, request_for(model, settings, output, calib, data)
    names_graph = request.named is not None and format_named(request.named).basis is Basis.GRAPH
    is_integer = bool(chosen.bits or chosen.plan or chosen.target != USUAL_TARGET or names_graph)
    if not request.has_calib:
        raise InputError("There is no data to train on. Pass --calib; it needs no labels.")
    on_labels = settings.finetune.losses.keys() - {"distill"} or not (is_integer or settings.finetune.prunes)
    for name in () if on_labels or data is not None else ("label_smoothing", "class_weights", "ignore_index"):
        if getattr(settings.score, name) != getattr(ScoreOptions, name):
            raise InputError(
                f"{flag_of(name)} applies to labels, and distilling uses none. Leave it out, or see --loss."
            )
    if is_integer:
        kind, mark = quantized_format(request, [Basis.GRAPH], trains=True), precision_tag(chosen)
    else:
        require_only_checkpoint_flags(settings)
        kind, mark = PLAIN[Basis.MODULE], "finetuned"
    path = claim_output(kind, model, output, f".{mark}{kind.suffix}", [calib, data, chosen.plan])
    log, state = path and companion(path, ".training.csv"), path and check_output(beside(path, ".training.state"))
    if is_integer:
        claim_plan(chosen, require_output(path))
    ranks, device = join(device)
    context = training_context(settings, device, state, ranks)
    pipeline = Pipeline(settings, kind, device, quantizes=is_integer, training=context)
    job = pipeline.open(model, data, calib)
    stages = pipeline.stages(job)
    limits = limits_of(settings) if is_integer else limits_of(settings).on_outputs()
    with drive(start(job, stages), Command(stages, settings, kind, path, limits, device, ranks)) as outcome:
        if log:
            outcome.draft.add_text(log, log_csv(outcome.report("train")))
        report = publish_graph(outcome, chosen, device) if is_integer else outcome.publish(_checkpoint_report(outcome))
    if ranks.writes and context.state_file and context.state_file.is_file():
        context.state_file.unlink()
    return report


def _checkpoint_report(outcome: Outcome) -> FinetuneReport:
    artifact, judgement = outcome.artifact, outcome.judgement
    assert artifact.samples and judgement.comparison
    return FinetuneReport(
        preprocessing=artifact.samples.calibrate.preprocessing(),
        fidelity_db=worst_fidelity(judgement.comparison.outputs),
        training=outcome.report("train"),
        evaluation=judgement.evaluation,
        model=module_of(artifact.model),
        **judgement.figures(),
    )
