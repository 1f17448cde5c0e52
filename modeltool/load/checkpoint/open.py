"""From what the user names (a file, a folder, a hub name or a live module) to modules with weights."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from modeltool.core.errors import InputError
from modeltool.core.files import PathLike, existing
from modeltool.core.manifest import Manifest
from modeltool.load.checkpoint.assemble import TorchModel, assemble, for_inference
from modeltool.load.checkpoint.calling import keep_outputs
from modeltool.load.checkpoint.detect import candidates
from modeltool.load.checkpoint.hub import download, read_config
from modeltool.load.checkpoint.read import Checkpoint, from_module, read_checkpoint, unwrap
from modeltool.load.checkpoint.safe_construction import clone, tame, untame
from modeltool.load.libraries import sentence_transformers, transformers
from modeltool.load.libraries.table import FAMILIES, family_of
from modeltool.options.groups import ModelOptions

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
        return replace(_open_path(download(str(source)), str(source), options, choose_first), label=str(source))
    path = existing(source, "The model")
    return _open_path(path, str(path), options, choose_first)


def _open_path(path: Path, reference: str, options: ModelOptions, choose_first: bool) -> Checkpoint:
    config = _config_of(path)
    own_choice = options.arch is not None or options.rename or options.drop or not path.is_dir()
    if not own_choice and sentence_transformers.is_embedder(path):
        return sentence_transformers.read_folder(path, reference)
    if "model_type" in config and "architecture" not in config and not own_choice:
        return transformers.read_folder(path, reference, config)

    def usual_key(states: Mapping[str, Any]) -> str | None:
        preferred = (key for family in FAMILIES if (key := family.preferred_key(states)))
        return next(preferred, next(iter(states), None) if choose_first else None)

    checkpoint = read_checkpoint(path, options, usual_key, config)
    if checkpoint.manifest.architectures:
        return checkpoint
    described = (manifest for family in FAMILIES if (manifest := family.describe(checkpoint, config)))
    return replace(checkpoint, manifest=next(described, checkpoint.manifest))


def _config_of(path: Path) -> dict[str, Any]:
    """A config.json describes its folder, and the weights that have the Hub's names there, but no other file."""
    if path.is_dir():
        return read_config(path)
    return read_config(path.parent) if path.name in ("model.safetensors", "pytorch_model.bin") else {}


def _on_cpu(checkpoint: Checkpoint) -> dict:
    moved = {name: stored.cpu() for name, stored in checkpoint.distinct().items()}  # type: ignore[union-attr]
    return {name: moved[first] for name, first in checkpoint.first_names().items()}


def possible_models(
    checkpoint: Checkpoint, options: ModelOptions, *, shapes_only: bool = False
) -> Iterator[TorchModel]:
    """Load the checkpoint into each architecture that it could belong to, one at a time."""
    if checkpoint.module is None:
        architectures = candidates(checkpoint, options)
        models: Iterable[TorchModel] = (
            assemble(checkpoint, architecture, options, shapes_only=shapes_only) for architecture in architectures
        )
    else:
        module = checkpoint.module if checkpoint.path or shapes_only else clone(checkpoint.module)
        if checkpoint.path or not shapes_only:
            module = _ready(module, checkpoint)
        models = [TorchModel(module, replace(checkpoint, module=None))]
    for model in models:
        if options.outputs and not shapes_only:
            keep_outputs(model.module, options.outputs)
        yield model


def _ready(module: nn.Module, checkpoint: Checkpoint) -> nn.Module:
    """Put a module that came with its code into eval mode and float32, on the CPU."""
    module = for_inference(tame(module).cpu())
    for family in filter(None, (family_of(architecture.name) for architecture in checkpoint.manifest.architectures)):
        family.deploy(module)
    is_narrow = any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in module.parameters())
    return module.float() if is_narrow else module


def labelled_module(model: TorchModel) -> nn.Module:
    setattr(model.module, MANIFEST_ATTRIBUTE, model.manifest)
    return untame(model.module)
