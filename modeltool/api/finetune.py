"""`modeltool finetune`."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Unpack

from torch import nn

from modeltool.api.quantize import checked_for_onnx, to_onnx
from modeltool.core.errors import InputError
from modeltool.core.files import PathLike, beside, check_output, write_text
from modeltool.core.ranks import join
from modeltool.core.report import NOT_IN_JSON, Report, with_warnings
from modeltool.core.targets import USUAL_TARGET
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.load.checkpoint.open import labelled_module
from modeltool.load.paths import format_of, is_onnx, output_path
from modeltool.options.keywords import FinetuneKeywords
from modeltool.options.settings import Settings, parse_settings
from modeltool.options.sources import DataSource, ModelSource
from modeltool.quantization.options import precision_tag, with_plan_settings
from modeltool.quantization.samples import divide
from modeltool.stages.budgets import budgets_and_floors, limits_of
from modeltool.stages.finetune import NO_DATA, finetune_checkpoint, require_trainable_graph, room_for
from modeltool.stages.reference_outputs import reference_outputs
from modeltool.stages.score import EvalReport, score_against
from modeltool.stages.source.job import Job, open_job, runner_for
from modeltool.stages.verify_quantized import GraphReport
from modeltool.training.log import log_csv
from modeltool.training.loop import Training, TrainingContext
from modeltool.verify.difference import worst_fidelity
from modeltool.verify.judging.reference import Figures
from modeltool.verify.verdict import Verdict


@dataclass(frozen=True, kw_only=True)
class FinetuneReport(Figures, Report):
    """A trained checkpoint, and how it measures against the model that it started from."""

    output: Path | None = None  # None if it missed a limit
    format: str = "pth"
    passed: bool = True
    preprocessing: str
    fidelity_db: float
    training: Training
    budgets: tuple[Verdict, ...] = ()
    evaluation: EvalReport | None = None
    model: nn.Module | None = field(default=None, metadata=NOT_IN_JSON, repr=False)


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
    settings = parse_settings(with_plan_settings({**options}), FinetuneKeywords)
    chosen = settings.quantize
    has_calib = calib is not None or bool(settings.data.holdout or settings.data.calib_split)
    is_integer = bool(chosen.bits or chosen.plan or chosen.target != USUAL_TARGET or format_of(output) == "onnx")
    if not has_calib:
        raise InputError(NO_DATA)
    if not is_integer and is_onnx(model):
        raise InputError(f"'{model}' is a graph, which can be trained only as an integer model. Pass --bits.")
    if chosen.max_drop is not None and data is None:
        raise InputError("--max-drop needs labelled data to measure the drop on. Pass --data.")
    ending = f".{precision_tag(chosen)}.onnx" if is_integer else ".finetuned.pth"
    path = output_path(model, output, ending, [model, calib, data, chosen.plan])
    log, state = (path and check_output(beside(path, suffix)) for suffix in (".training.csv", ".training.state"))
    ranks, device = join(device)
    room = room_for(settings, device, state, ranks)
    if is_integer:
        require_trainable_graph(settings, has_calib)
        path = checked_for_onnx(chosen, has_calib, path)
        report: GraphReport | FinetuneReport = to_onnx(
            open_job(model, settings, data, calib), settings, path, device, room
        )
    else:
        report = _to_checkpoint(open_job(model, settings, data, calib), settings, path, room)
    if log and state and report.training and ranks.writes:
        write_text(log, log_csv(report.training))
        if room.state_file and room.state_file.is_file():
            room.state_file.unlink()
    return report


def _to_checkpoint(job: Job, settings: Settings, path: Path | None, room: TrainingContext) -> FinetuneReport:
    assert isinstance(job.model, TorchModel) and job.calib is not None
    samples, device = divide(job.calib, searches=False), str(room.device)
    result, training = finetune_checkpoint(job.model, samples.fit, settings, room)
    runner, expected = (
        runner_for(result, device),
        reference_outputs(job.model, samples.held, result, settings, job.data),
    )
    found = expected.judge(runner, job.model.label, limits_of(settings.quantize))
    evaluation = score_against(job, result, runner, settings, device)
    if training.losses.keys() != {"distill"}:  # labels are meant to change the model, so it need not stay as it was
        found = replace(
            found, verdicts=tuple(verdict for verdict in found.verdicts if getattr(settings.quantize, verdict.name))
        )
    budgets = budgets_and_floors(settings.quantize, found, evaluation, result.weight_bytes)
    passed = all(budget.passed for budget in budgets)
    if path and passed and room.ranks.writes:
        result.save(path)
    return FinetuneReport(
        output=path if passed else None,
        passed=passed,
        preprocessing=job.calib.preprocessing(),
        fidelity_db=worst_fidelity(found.outputs),
        training=training,
        budgets=budgets,
        evaluation=evaluation,
        model=labelled_module(result),
        **found.figures(),
    )
