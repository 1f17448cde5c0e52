"""`modeltool.load` and `modeltool.param_groups`."""

from typing import Any, Unpack

from torch import nn

from modeltool.core.errors import InputError
from modeltool.core.files import PathLike
from modeltool.formats.base import Basis
from modeltool.formats.table import (
    basis_of,
)
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.load.checkpoint.open import labelled_module
from modeltool.load.checkpoint.read import from_module
from modeltool.load.checkpoint.roles import describe_tensors
from modeltool.options.declare import Code, check_names, pick
from modeltool.options.filters import matches
from modeltool.options.groups import Filter
from modeltool.options.keywords import FilterKeywords, LoadKeywords
from modeltool.options.settings import parse_settings
from modeltool.stages.source.job import open_job


def load(path: PathLike, arch: Code | None = None, **options: Unpack[LoadKeywords]) -> nn.Module:
    """The model in a checkpoint, a folder or `hf:owner/name`, on the CPU and in eval mode.

    `options` are the model options. Folded and integer checkpoints load too; integer and 16-bit weights
    become float32.
    """
    if basis_of(path) is not Basis.MODULE:
        raise InputError(
            f"'{path}' holds a graph, and no nn.Module. Open it with onnxruntime, torch.jit or torch.export."
        )
    model = open_job(path, parse_settings({"arch": arch, **options}, LoadKeywords)).model
    assert isinstance(model, TorchModel)
    return labelled_module(model)


def param_groups(
    module: nn.Module, weight_decay: float | None = None, **filters: Unpack[FilterKeywords]
) -> list[dict[str, Any]]:
    """The module's own trainable parameters that pass the filters, as groups for a torch optimizer.

    With `weight_decay`, biases, norm scales and position embeddings get a second group with no decay.
    """
    check_names(filters, Filter)
    chosen, parameters = pick(Filter, {"trainable": True, **filters}), dict(module.named_parameters())
    infos = [
        info
        for info in describe_tensors(from_module(module), module)
        if info.name in parameters and matches(chosen, info)
    ]
    if weight_decay is None:
        return [{"params": [parameters[info.name] for info in infos]}]
    return [
        {"params": [parameters[info.name] for info in infos if info.decays == decays], "weight_decay": rate}
        for decays, rate in ((True, weight_decay), (False, 0.0))
    ]
