"""Making an integer checkpoint."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from modeltool.backends.torch.runner import TorchRunner
from modeltool.core.devices import torch_device
from modeltool.core.errors import InputError
from modeltool.core.report import NOT_IN_JSON, Report
from modeltool.load.checkpoint.assemble import TorchModel, load_tensors
from modeltool.load.checkpoint.health import require_healthy
from modeltool.load.checkpoint.open import labelled_module
from modeltool.load.checkpoint.packed import Packed
from modeltool.load.checkpoint.read import Checkpoint
from modeltool.load.checkpoint.safe_construction import clone
from modeltool.load.paths import is_named
from modeltool.options.filters import matches
from modeltool.options.groups import ONNX_ONLY, QuantizeOptions
from modeltool.options.settings import Settings
from modeltool.quantization.checkpoint import granularity, is_weight, quantize_tensors
from modeltool.stages.budgets import budgets_and_floors, limits_of
from modeltool.stages.reference_outputs import reference_outputs
from modeltool.stages.score import EvalReport, score_against
from modeltool.stages.source.job import open_job
from modeltool.stages.source.saving import after_step
from modeltool.stages.source.structure import Structure, open_structure
from modeltool.verify.judging.reference import Figures
from modeltool.verify.tensors import Change, change
from modeltool.verify.verdict import Verdict


@dataclass(frozen=True)
class TensorError(Change):
    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class WeightsReport(Figures, Report):
    """What `quantize` made of a checkpoint's weights."""

    output: Path | None = None
    format: str = "pth"
    passed: bool
    bits: int
    granularity: str
    symmetric: bool
    source_bytes: int  # of the tensors, without whatever else the source file holds
    size_bytes: int
    tensors: tuple[TensorError, ...]
    evaluation: EvalReport | None
    budgets: tuple[Verdict, ...] = ()  # and with any budget, the floors
    model: nn.Module | None = field(default=None, metadata=NOT_IN_JSON, repr=False)


def quantize_checkpoint(source: Any, data: Any, settings: Settings, device: str) -> tuple[Checkpoint, WeightsReport]:
    """Round the weights that pass the filters. With `data`, also score the result against the source."""
    options, structure = settings.quantize, open_structure(source, settings)
    before = structure.checkpoint
    if options.group_size and granularity(options) != "group":
        raise InputError(f"--group-size does not go with --granularity {options.granularity}. Leave one out.")
    usual = QuantizeOptions()
    for name in ONNX_ONLY:
        if getattr(options, name) != getattr(usual, name):
            raise InputError(f"--{name.replace('_', '-')} is for ONNX models. Pass --calib, or leave it out.")
    if data is None and options.has_budget:
        raise InputError(
            "A budget needs samples. Pass --data to judge the checkpoint on, or --calib for an ONNX model."
        )
    require_healthy(before)
    names = _chosen_names(structure, settings)
    after = quantize_tensors(before, names, options, torch_device(device))
    errors = [
        TensorError(**vars(change(before.tensors[n], after.tensors[n])), name=n, shape=tuple(after.tensors[n].shape))
        for n in names
    ]
    after = after_step(after, before, "quantize", bits=options.weight_bits, granularity=granularity(options))

    evaluation = module = None
    figures, budgets = Figures(), tuple[Verdict, ...]()
    if data is not None or not is_named(source):
        job = open_job(source, settings, data)
        assert isinstance(job.model, TorchModel)
        result = TorchModel(clone(job.model.module), after)
        load_tensors(result.module, after)
        module = labelled_module(result)
        if job.data is not None:
            runner = TorchRunner(result, device)
            evaluation = score_against(job, result, runner, settings, device)
            expected = reference_outputs(job.model, job.data, result, settings, job.data)
            figures = found = expected.judge(runner, result.label, limits_of(options))
            budgets = budgets_and_floors(options, found, evaluation, after.nbytes)
    return after if structure.model else _with_own_prefix(after), WeightsReport(
        **figures.figures(),
        budgets=budgets,
        passed=all(budget.passed for budget in budgets),
        bits=options.weight_bits,
        granularity=granularity(options),
        symmetric=not options.asymmetric,
        source_bytes=before.nbytes,
        size_bytes=after.nbytes,
        tensors=tuple(errors),
        evaluation=evaluation,
        model=module,
    )


def _chosen_names(structure: Structure, settings: Settings) -> list[str]:
    checkpoint = structure.checkpoint
    first = checkpoint.first_names()
    # Tied tensors stay tied, so a filter that leaves out one name leaves out all of them.
    left_out = {first[info.name] for info in structure.infos if not matches(settings.filter, info)}
    names = [i.name for i in structure.infos if is_weight(i) and first[i.name] == i.name and i.name not in left_out]
    if not names:
        raise InputError(
            f"'{checkpoint.label}' has no float weight matrix{' that passes the filters' * bool(settings.filter)}."
        )
    if not (names := [name for name in names if not isinstance(checkpoint.tensors[name], Packed)]):
        raise InputError(
            f"'{checkpoint.label}' is quantized already. Start from the float checkpoint, or pass --calib to add "
            "integer activations."
        )
    return names


def _with_own_prefix(checkpoint: Checkpoint) -> Checkpoint:
    """Put a stripped `model.` back on the keys: in a bare state dict of an unknown class, it is likely real."""
    own = checkpoint.prefix.removeprefix("module.")
    return replace(checkpoint.renamed("", own), prefix="") if own == "model." and not checkpoint.key else checkpoint
