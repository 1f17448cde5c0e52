"""`modeltool absorb-bn`."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from modeltool.batchnorm.fold_onnx import fold_graph
from modeltool.batchnorm.fold_torch import fold_module
from modeltool.batchnorm.plan import Rules
from modeltool.batchnorm.search import Outcome
from modeltool.checkpoint.assemble import TorchModel
from modeltool.checkpoint.detect import ambiguous
from modeltool.checkpoint.open import labelled_module, open_checkpoint
from modeltool.checkpoint.packed import dense
from modeltool.checkpoint.read import Checkpoint
from modeltool.checkpoint.roles import describe_tensors
from modeltool.commands.light import open_onnx
from modeltool.commands.opening import Model, torch_candidates
from modeltool.commands.paths import is_onnx, output_path
from modeltool.commands.saving import after_step, save_model
from modeltool.commands.settings import Settings, parse_settings
from modeltool.core.errors import InputError, some
from modeltool.core.files import PathLike
from modeltool.core.filters import matches, names_match
from modeltool.core.manifest import Architecture, Manifest
from modeltool.core.messages import warn
from modeltool.core.options import Filter
from modeltool.core.report import NOT_IN_JSON, Report, with_warnings
from modeltool.onnxfile.describe import node_tensors
from modeltool.onnxfile.read import OnnxModel


@dataclass(frozen=True)
class FoldedLayer:
    name: str
    into: tuple[str, ...]
    direction: str


@dataclass(frozen=True)
class KeptLayer:
    name: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class AbsorbReport(Report):
    output: Path | None = None
    architectures: tuple[str, ...]
    folded: tuple[FoldedLayer, ...]
    kept: tuple[KeptLayer, ...]
    max_relative_error: float
    model: nn.Module | None = field(default=None, metadata=NOT_IN_JSON, repr=False)


@with_warnings
def absorb_bn(
    model: Any, *, output: PathLike | None = None, keep_bn: bool = False, keep_affine: bool = False, **options: Any
) -> AbsorbReport:
    """Fold BN layers into their neighbours, check the outputs, and write the result.

    With `keep_bn` or `keep_affine`, the result loads strictly into the unmodified class. A live module stays
    as it is, and the folded copy is the report's `model`.
    """
    settings = parse_settings(options, "filter", "data")
    path = output_path(model, output, ".absorbed.onnx" if is_onnx(model) else ".absorbed.pth")
    if is_onnx(model):
        if keep_bn or keep_affine:
            raise InputError("--keep-bn and --keep-affine are for checkpoints. An ONNX file has no class to fit.")
        result, report = absorb(open_onnx(model, settings), settings.filter)
    else:
        checkpoint = open_checkpoint(model, settings.model)
        result, report = _absorb_in_every_candidate(checkpoint, settings, keep_bn, keep_affine)
    save_model(result, path)
    is_one_module = isinstance(result, TorchModel) and len(report.architectures) <= 1
    return replace(report, output=path, model=labelled_module(result) if is_one_module else None)  # type: ignore[arg-type]


def absorb(
    model: Model, chosen: Filter, keep_bn: bool = False, keep_affine: bool = False
) -> tuple[Model, AbsorbReport]:
    rules = _filtered(Rules(keep_bn or keep_affine, keep_affine), model, chosen)
    outcome: Outcome[Any]
    if isinstance(model, OnnxModel):
        outcome = fold_graph(model, rules)
        manifest = model.manifest.after("absorb-bn", model.origin, folded=len(outcome.plan.folds))
        result: Model = replace(outcome.model, manifest=manifest, path=None)
    else:
        done = neutral_layers(model.checkpoint.manifest, also_affine=keep_affine) if rules.keep_layers else []
        outcome = fold_module(model, replace(rules, excluded=dict.fromkeys(done, "it is already folded")))
        names = [fold.norm.name for fold in outcome.plan.folds]
        facts = {"keep": "affine" if keep_affine else "bn", "layers": names} if rules.keep_layers else {}
        checkpoint = after_step(outcome.model.checkpoint, model.checkpoint, "absorb-bn", folded=len(names), **facts)
        manifest, result = checkpoint.manifest, replace(outcome.model, checkpoint=checkpoint)
    return result, AbsorbReport(
        architectures=tuple(one.name for one in manifest.architectures),
        folded=tuple(
            FoldedLayer(fold.norm.name, tuple(site.target.name for site in fold.sites), fold.direction)
            for fold in outcome.plan.folds
        ),
        kept=tuple(KeptLayer(*pair) for pair in outcome.plan.kept.items()),
        max_relative_error=outcome.error,
    )


def neutral_layers(manifest: Manifest, also_affine: bool) -> list[str]:
    """The BN layers that an earlier fold left in place."""
    kinds = ("bn", "affine") if also_affine else ("bn",)
    return [name for step in manifest.steps if step.settings.get("keep") in kinds for name in step.settings["layers"]]


def _filtered(rules: Rules, model: Model, chosen: Filter) -> Rules:
    if not chosen:
        return rules
    if isinstance(model, OnnxModel):
        infos = [info for node in model.proto.graph for info, _ in node_tensors(node)]
    else:
        infos = describe_tensors(model.checkpoint, model.module)
    layers = {info.layer for info in infos if matches(chosen, info)}
    if not layers:
        raise InputError("No layer passes the filters. See the names and types with: modeltool params")
    return replace(rules, chosen=layers, barred={i.layer for i in infos if names_match(i.name, chosen.exclude)})


def _absorb_in_every_candidate(
    checkpoint: Checkpoint, settings: Settings, keep_bn: bool, keep_affine: bool
) -> tuple[Model, AbsorbReport]:
    """Look-alikes need not be told apart if each of them folds to the same tensors."""
    first: Any = None
    architectures, agree = list[Architecture](), True
    for candidate in torch_candidates(checkpoint, settings):
        architectures += candidate.checkpoint.manifest.architectures
        if agree:
            result, its_report = absorb(candidate, settings.filter, keep_bn, keep_affine)
            assert isinstance(result, TorchModel)
            if first is None:
                first, report = result, its_report
            agree = result is first or _same_result(first.checkpoint, result.checkpoint)
    if not agree:
        raise ambiguous(checkpoint.label, tuple(architectures), "they fold differently (as when BN's eps differs)")
    if len(architectures) <= 1:
        return first, report
    names = tuple(dict.fromkeys(one.name for one in architectures))
    if report.folded:
        warn(f"The weights fit {some(names)}. All fold alike, so the result records each as possible.")
    # The first candidate's default preprocessing is no better a guess than another's.
    inputs = (
        first.inputs
        if settings.model.input_shape or settings.data != type(settings.data)()
        else checkpoint.manifest.inputs
    )
    manifest = replace(first.checkpoint.manifest, architectures=tuple(architectures), inputs=inputs)
    names = tuple(one.name for one in architectures)
    return replace(first, checkpoint=replace(first.checkpoint, manifest=manifest)), replace(report, architectures=names)


def _same_result(first: Checkpoint, second: Checkpoint) -> bool:
    return (
        set(first.manifest.edits) == set(second.manifest.edits)
        and first.tensors.keys() == second.tensors.keys()
        and all(torch.equal(dense(first.tensors[name]), dense(stored)) for name, stored in second.tensors.items())
    )
