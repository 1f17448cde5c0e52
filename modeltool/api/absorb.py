"""`modeltool absorb-bn`."""

from dataclasses import replace
from typing import Unpack

import torch

from modeltool.batchnorm.check_torch import rounded
from modeltool.core.errors import InputError, some
from modeltool.core.files import PathLike
from modeltool.core.manifest import Architecture
from modeltool.core.messages import warn
from modeltool.core.model import Model
from modeltool.core.report import with_warnings
from modeltool.driver.drive import Command, drive
from modeltool.driver.publish import claim_output
from modeltool.formats.base import Basis
from modeltool.formats.table import (
    PLAIN,
    basis_of,
    require_changeable,
)
from modeltool.load.checkpoint.assemble import TorchModel, Weights, checkpoint_of
from modeltool.load.checkpoint.detect import ambiguous
from modeltool.load.checkpoint.open import labelled_module, open_checkpoint
from modeltool.load.checkpoint.packed import dense
from modeltool.load.checkpoint.read import Checkpoint
from modeltool.load.own_inputs import own_inputs
from modeltool.options.keywords import AbsorbKeywords
from modeltool.options.settings import Settings, parse_settings
from modeltool.options.sources import DataSource, ModelSource
from modeltool.stages.artifact import Artifact, Stage
from modeltool.stages.fold import AbsorbReport, fold_batch_norms
from modeltool.stages.source import lookalikes
from modeltool.stages.source.job import open_job, torch_candidates
from modeltool.verify.judging.limits import limits_of


@with_warnings
def absorb_bn(
    model: ModelSource,
    *,
    output: PathLike | None = None,
    data: DataSource | None = None,
    keep_bn: bool = False,
    keep_affine: bool = False,
    **options: Unpack[AbsorbKeywords],
) -> AbsorbReport:
    """Fold BN layers into their neighbours, check the outputs, and write the result.

    With `keep_bn` or `keep_affine`, the result loads strictly into the unmodified class. A live module stays
    as it is, and the folded copy is the report's `model`. With `data`, the outputs are checked on it too.
    """
    settings = parse_settings(options, AbsorbKeywords)
    require_changeable(model)
    kind = PLAIN[basis_of(model)]
    path, is_graph = claim_output(kind, model, output, f".absorbed{kind.suffix}", [data]), kind.basis is Basis.GRAPH
    if is_graph and (keep_bn or keep_affine):
        raise InputError("--keep-bn and --keep-affine are for checkpoints. A graph has no class to fit.")
    job = open_job(model, settings, data, scores=False) if data is not None or is_graph else None

    def run(artifact: Artifact) -> tuple[Artifact, AbsorbReport]:
        if job:
            result, report = fold_batch_norms(artifact.model, settings.filter, keep_bn, keep_affine)
        else:
            result, report = _absorb_in_every_candidate(checkpoint_of(artifact.model), settings, keep_bn, keep_affine)
        return replace(artifact, model=result), report

    source = job.model if job else Weights(open_checkpoint(model, settings.model))
    command = Command([Stage("fold", run)], settings, kind, path, limits_of(settings).on_outputs())
    with drive(Artifact(source, source, data=job.data if job else None), command) as outcome:
        result, report = outcome.artifact.model, outcome.publish(outcome.report("fold"))
    if isinstance(result, TorchModel) and len(report.architectures) <= 1:
        return replace(report, model=labelled_module(rounded(result)))
    return report


def _absorb_in_every_candidate(
    checkpoint: Checkpoint, settings: Settings, keep_bn: bool, keep_affine: bool
) -> tuple[Model, AbsorbReport]:
    """Fold the checkpoint as each look-alike. They need not be told apart if all give the same tensors."""
    first: TorchModel | None = None
    architectures, agree = list[Architecture](), True
    for candidate in torch_candidates(checkpoint, settings):
        architectures += candidate.manifest.architectures
        if agree:
            result, its_report = fold_batch_norms(candidate, settings.filter, keep_bn, keep_affine)
            assert isinstance(result, TorchModel)
            if first is None:
                first, report = result, its_report
            agree = result is first or _same_result(first.checkpoint, result.checkpoint)
    assert first is not None
    if not agree:
        if not lookalikes.are_one_function(torch_candidates(checkpoint, settings)):
            raise ambiguous(checkpoint.label, tuple(architectures), "they fold differently (as when BN's eps differs)")
        return first, report
    if len(architectures) <= 1:
        return first, report
    names = tuple(dict.fromkeys(architecture.name for architecture in architectures))
    if report.folded:
        warn(f"The weights fit {some(names)}. All fold alike, so the result records each as possible.")
    # The first candidate's default preprocessing is no better a guess than another's.
    inputs = (
        first.inputs
        if settings.model.input_shape or settings.data != type(settings.data)()
        else own_inputs(checkpoint, None, settings)
    )
    manifest = replace(first.manifest, architectures=tuple(architectures), inputs=inputs)
    names = tuple(architecture.name for architecture in architectures)
    return replace(first, checkpoint=replace(first.checkpoint, manifest=manifest)), replace(report, architectures=names)


def _same_result(first: Checkpoint, second: Checkpoint) -> bool:
    return (
        set(first.manifest.edits) == set(second.manifest.edits)
        and first.tensors.keys() == second.tensors.keys()
        and all(torch.equal(dense(first.tensors[name]), dense(stored)) for name, stored in second.tensors.items())
    )
