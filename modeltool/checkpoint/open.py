"""From what the user names (a file, a folder, a hub name or a live module) to modules with weights."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn

from modeltool.checkpoint import huggingface
from modeltool.checkpoint.assemble import TorchModel, assemble, clone
from modeltool.checkpoint.detect import candidates
from modeltool.checkpoint.read import Checkpoint, from_module, read_checkpoint, unwrap
from modeltool.core.errors import InputError
from modeltool.core.files import PathLike, existing
from modeltool.core.manifest import Manifest
from modeltool.core.options import ModelOptions

# `load` leaves the manifest on the module, so that a later command knows its architecture and inputs.
MANIFEST_ATTRIBUTE = "_modeltool_manifest"


def open_checkpoint(source: PathLike | nn.Module, options: ModelOptions, *, choose_first: bool = False) -> Checkpoint:
    if isinstance(source, torch.jit.ScriptModule):
        raise InputError("A TorchScript module's layers cannot be edited. Pass the nn.Module that it came from.")
    if isinstance(source, nn.Module):
        module = unwrap(source)
        manifest: Manifest | None = getattr(module, MANIFEST_ATTRIBUTE, None)
        checkpoint = from_module(module, manifest)
        return replace(checkpoint, tensors=_on_cpu(checkpoint))
    if str(source).startswith("hf:"):
        return replace(
            huggingface.read_folder(huggingface.download(str(source)), options, str(source)), label=str(source)
        )
    path = existing(source, "The model")
    if path.is_dir():
        return huggingface.read_folder(path, options)
    return read_checkpoint(path, options, choose_first=choose_first)


def _on_cpu(checkpoint: Checkpoint) -> dict:
    moved = {name: stored.cpu() for name, stored in checkpoint.distinct().items()}  # type: ignore[union-attr]
    return {name: moved[first] for name, first in checkpoint.first_names().items()}


def possible_models(
    checkpoint: Checkpoint, options: ModelOptions, *, shapes_only: bool = False
) -> Iterator[TorchModel]:
    """Load the checkpoint into each architecture that it could belong to, one at a time."""
    if checkpoint.module is not None:
        module = checkpoint.module if checkpoint.path or shapes_only else clone(checkpoint.module)
        if not shapes_only:
            module = module.cpu().eval()
            if any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in module.parameters()):
                module = module.float()
        yield TorchModel(module, replace(checkpoint, module=None))
        return
    for architecture in candidates(checkpoint, options):
        yield assemble(checkpoint, architecture, options, shapes_only=shapes_only)


def labelled_module(model: TorchModel) -> nn.Module:
    setattr(model.module, MANIFEST_ATTRIBUTE, model.manifest)
    return model.module
