"""Folding the BN layers of either kind of model."""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from modeltool.batchnorm.fold_onnx import fold_graph
from modeltool.batchnorm.fold_torch import fold_module
from modeltool.batchnorm.plan import Rules
from modeltool.batchnorm.search import Outcome
from modeltool.core.errors import InputError
from modeltool.core.manifest import Manifest
from modeltool.core.model import Model
from modeltool.core.report import NOT_IN_JSON
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.options.filters import matches, names_match
from modeltool.options.groups import Filter
from modeltool.stages.artifact import Artifact, Judged, Stage
from modeltool.stages.source.saving import after_step
from modeltool.verify.recording import SEEDED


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
class AbsorbReport(Judged):
    """Which BN layers were folded, and why the others were kept."""

    architectures: tuple[str, ...]
    folded: tuple[FoldedLayer, ...]
    kept: tuple[KeptLayer, ...]
    max_relative_error: float
    model: nn.Module | None = field(default=None, metadata=NOT_IN_JSON, repr=False)


def fold(chosen: Filter) -> Stage:
    def run(artifact: Artifact) -> tuple[Artifact, AbsorbReport]:
        model, report = fold_batch_norms(artifact.model, chosen)
        return replace(artifact, model=model), report

    return Stage("fold", run, AbsorbReport, chosen)


def fold_batch_norms(
    model: Model, chosen: Filter, keep_bn: bool = False, keep_affine: bool = False
) -> tuple[Model, AbsorbReport]:
    """Fold the BN layers that pass the filters, and check that the outputs stay the same."""
    assert isinstance(model, TorchModel | OnnxModel)
    rules = _filtered(Rules(keep_bn or keep_affine, keep_affine), model, chosen)
    outcome: Outcome[Any]
    if isinstance(model, OnnxModel):
        outcome = fold_graph(model, rules)
        manifest = model.manifest.after("absorb-bn", model.origin, folded=len(outcome.plan.folds))
        result: Model = replace(outcome.model, manifest=manifest, path=None)
    else:
        done = neutral_layers(model.manifest, also_affine=keep_affine) if rules.keep_layers else []
        outcome = fold_module(model, replace(rules, excluded=dict.fromkeys(done, "it is already folded")))
        names = [fold.norm.name for fold in outcome.plan.folds]
        facts = {"keep": "affine" if keep_affine else "bn", "layers": names} if rules.keep_layers else {}
        checkpoint = after_step(outcome.model.checkpoint, model.checkpoint, "absorb-bn", folded=len(names), **facts)
        manifest, result = checkpoint.manifest, replace(outcome.model, checkpoint=checkpoint)
    return result, AbsorbReport(
        judged_on=None if model.samples else SEEDED,
        architectures=tuple(architecture.name for architecture in manifest.architectures),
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


def _filtered(rules: Rules, model: TorchModel | OnnxModel, chosen: Filter) -> Rules:
    if not chosen:
        return rules
    infos = model.tensor_infos()
    layers = {info.layer for info in infos if matches(chosen, info)}
    if not layers:
        raise InputError("No layer passes the filters. See the names and types with: modeltool params")
    return replace(rules, chosen=layers, barred={i.layer for i in infos if names_match(i.name, chosen.exclude)})
