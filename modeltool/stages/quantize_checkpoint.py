"""Making an integer checkpoint."""

from dataclasses import dataclass, field, replace

from torch import nn

from modeltool.core.devices import torch_device
from modeltool.core.errors import InputError
from modeltool.core.model import Model
from modeltool.core.report import NOT_IN_JSON
from modeltool.load.checkpoint.assemble import TorchModel, Weights
from modeltool.load.checkpoint.health import require_healthy
from modeltool.load.checkpoint.packed import Packed
from modeltool.load.checkpoint.read import Checkpoint
from modeltool.options.declare import flag_of
from modeltool.options.filters import matches
from modeltool.options.groups import GRAPH_ONLY, QuantizeOptions
from modeltool.options.settings import Settings
from modeltool.quantization.checkpoint import granularity, is_weight, quantize_tensors
from modeltool.stages.artifact import Artifact, Judged, Stage
from modeltool.stages.score import EvalReport
from modeltool.stages.source.saving import after_step
from modeltool.stages.source.structure import Structure
from modeltool.verify.judging.reference import Figures
from modeltool.verify.tensors import Change, change


@dataclass(frozen=True)
class TensorError(Change):
    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class WeightsReport(Figures, Judged):
    """What `quantize` made of a checkpoint's weights."""

    format: str = "pth"
    bits: int
    granularity: str
    symmetric: bool
    source_bytes: int  # of the tensors, without whatever else the source file holds
    size_bytes: int
    tensors: tuple[TensorError, ...]
    evaluation: EvalReport | None = None
    model: nn.Module | None = field(default=None, metadata=NOT_IN_JSON, repr=False)


def check_checkpoint_options(options: QuantizeOptions, has_data: bool) -> None:
    if not options.deployment.is_integer:
        raise InputError("--target fp16 gives an ONNX file. Leave out --format pth.")
    if options.group_size and granularity(options) != "group":
        raise InputError(f"--group-size does not go with --granularity {options.granularity}. Leave one out.")
    usual = QuantizeOptions()
    for name in GRAPH_ONLY:
        if getattr(options, name) != getattr(usual, name):
            raise InputError(f"{flag_of(name)} is for ONNX models. Pass --calib, or leave it out.")
    if not has_data and options.has_budget:
        raise InputError(
            "A budget needs samples. Pass --data to judge the checkpoint on, or --calib for an ONNX model."
        )


def quantize_weights(structure: Structure, settings: Settings, device: str) -> Stage:
    """Round the weights that pass the filters."""

    def run(artifact: Artifact) -> tuple[Artifact, WeightsReport]:
        options, before, names = settings.quantize, structure.checkpoint, _chosen_names(structure, settings)
        require_healthy(before)
        after = quantize_tensors(before, names, options, torch_device(device))
        errors = [
            TensorError(
                **vars(change(before.tensors[n], after.tensors[n])), name=n, shape=tuple(after.tensors[n].shape)
            )
            for n in names
        ]
        after = after_step(after, before, "quantize", bits=options.weight_bits, granularity=granularity(options))
        if isinstance(artifact.model, TorchModel):
            model: Model = artifact.model.with_checkpoint(after)
        else:
            model = Weights(after if structure.model else _with_own_prefix(after))
        return replace(artifact, model=model), WeightsReport(
            bits=options.weight_bits,
            granularity=granularity(options),
            symmetric=not options.asymmetric,
            source_bytes=before.nbytes,
            size_bytes=after.nbytes,
            tensors=tuple(errors),
        )

    return Stage(
        "quantize", run, WeightsReport, approximates=True, advice="Try more bits, a smaller --group-size, or --calib."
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
