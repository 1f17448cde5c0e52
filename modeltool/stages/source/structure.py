"""A checkpoint with as much of its architecture as is known, for commands that also work without one."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from modeltool.core.errors import InputError
from modeltool.core.manifest import Manifest
from modeltool.core.model import narrowed
from modeltool.formats.base import Basis
from modeltool.formats.table import (
    format_at,
    is_program,
    read_model,
    require_changeable,
)
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.load.checkpoint.detect import detect
from modeltool.load.checkpoint.open import open_checkpoint, possible_models
from modeltool.load.checkpoint.packed import Stored
from modeltool.load.checkpoint.programs import open_program
from modeltool.load.checkpoint.read import Checkpoint
from modeltool.load.checkpoint.roles import describe_tensors
from modeltool.load.data.settings import resolve_inputs
from modeltool.load.libraries.table import is_library
from modeltool.load.onnxfile.describe import node_tensors
from modeltool.load.onnxfile.graph import normalise
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.own_inputs import own_inputs
from modeltool.options.filters import TensorInfo
from modeltool.options.settings import Settings
from modeltool.options.sources import ModelSource


@dataclass(frozen=True)
class Structure:
    checkpoint: Checkpoint
    infos: list[TensorInfo]
    model: TorchModel | None = None  # its module may have shapes only
    is_certain: bool = False  # no look-alike fits as well


def open_structure(source: ModelSource, settings: Settings) -> Structure:
    if is_program(source):
        checkpoint = open_program(source, settings.model).checkpoint
        return Structure(checkpoint, describe_tensors(checkpoint, None))
    if format_at(source).basis is not Basis.MODULE:
        require_changeable(source)
        return _of_onnx(narrowed(read_model(source), OnnxModel))
    checkpoint, options = open_checkpoint(source, settings.model), settings.model
    is_given = options.arch is not None or checkpoint.module is not None
    found = (
        () if is_given else checkpoint.manifest.architectures if checkpoint.outline else detect(checkpoint).candidates
    )
    model = None
    if is_given or (found and is_library(found[0].name)):
        try:
            model = next(possible_models(checkpoint, options, shapes_only=True))
        except InputError:  # some code cannot build without values; a real fault shows again here
            model = next(possible_models(checkpoint, options))
    if model is None:
        if settings.filter.trainable is not None:
            raise InputError("A state dict does not say what is trainable or frozen. Pass its --arch.")
        return Structure(
            replace(checkpoint, manifest=_stated(checkpoint, settings)), describe_tensors(checkpoint, None)
        )
    inputs = own_inputs(model.checkpoint, model.module, settings)
    model = model.with_inputs(resolve_inputs(inputs, options.input_shape, settings.data))
    is_certain = is_given or len(found) == 1
    # One look-alike's defaults must not end up in a file as if they were known.
    doubtful = replace(_stated(checkpoint, settings), architectures=found)
    checkpoint = model.checkpoint if is_certain else replace(model.checkpoint, manifest=doubtful)
    return Structure(checkpoint, describe_tensors(checkpoint, model.module), model, is_certain)


def _stated(checkpoint: Checkpoint, settings: Settings) -> Manifest:
    """The manifest with what the checkpoint's entries say, which a file made from it will not have."""
    return replace(checkpoint.manifest, inputs=own_inputs(checkpoint, None, settings))


def _of_onnx(model: OnnxModel) -> Structure:
    normalise(model.ir_model)
    known: dict[Any, TensorInfo] = {}
    for info, value in (pair for node in model.graph.all_nodes() for pair in node_tensors(node)):
        is_taken = any(info.name == other.name for other in known.values())
        known.setdefault(value, replace(info, name=value.name or "") if is_taken else info)
    tensors: dict[str, Stored] = {}
    infos = []
    for name, value in model.graph.initializers.items():
        assert value.const_value is not None
        array = value.const_value.numpy()
        is_setting = array.dtype.name in ("int64", "bool") or not array.ndim or name.endswith(("scale", "zero_point"))
        infos.append(known.get(value) or TensorInfo(name, array.shape, array.dtype.name, is_buffer=is_setting))
        tensors[infos[-1].name] = torch.tensor(array if array.dtype.kind in "biuf" else array.astype("float32"))
    return Structure(Checkpoint(tensors, model.manifest, model.label), infos)
