"""A PyTorch checkpoint: a state dict, whose weights may be packed integers."""

from dataclasses import replace
from pathlib import Path

from modeltool.core.errors import InputError
from modeltool.core.model import Model
from modeltool.core.targets import USUAL_TARGET
from modeltool.formats.base import Basis, Format, Request
from modeltool.options.groups import ModelOptions

_NAME = "pth"


def _is_wanted(request: Request) -> bool:
    """Without data, only weights can be rounded, unless an option asks for what needs a graph."""
    if request.named is not None:
        return request.named == _NAME
    options = request.settings.quantize
    needs_graph = options.weights_only or options.dynamic or options.plan or options.target != USUAL_TARGET
    return request.starts_from is Basis.MODULE and not request.has_calib and not needs_graph


def _check(request: Request) -> None:
    if request.starts_from is not Basis.MODULE:
        raise InputError(f"'{request.source}' is a graph, so the result must be one too. Leave out --format pth.")


def _read(path: Path, label: str) -> Model:
    from modeltool.load.checkpoint.assemble import Weights
    from modeltool.load.checkpoint.open import open_checkpoint

    return Weights(replace(open_checkpoint(path, ModelOptions()), label=label))


CHECKPOINT = Format(
    name=_NAME,
    title="a checkpoint",
    short_title="checkpoint",
    basis=Basis.MODULE,
    suffixes=(".pth", ".pt", ".ckpt", ".safetensors"),
    is_wanted=_is_wanted,
    check=_check,
    holds=lambda path: False,  # it has many containers, so it is whatever no other row holds
    read=_read,
)
