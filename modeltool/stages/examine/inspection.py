"""What a model file holds."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from modeltool.backends.litert.runner import Delegation, LiteRtRunner
from modeltool.core.errors import InputError
from modeltool.core.manifest import Architecture, Manifest
from modeltool.core.messages import warn
from modeltool.core.model import Model, narrowed
from modeltool.core.report import Report
from modeltool.formats.base import Basis
from modeltool.formats.table import (
    format_at,
    is_program,
    read_model,
)
from modeltool.load.checkpoint.detect import candidates, detect
from modeltool.load.checkpoint.health import Finding, examine
from modeltool.load.checkpoint.open import open_checkpoint, possible_models
from modeltool.load.checkpoint.packed import Packed
from modeltool.load.checkpoint.programs import open_program
from modeltool.load.checkpoint.read import Checkpoint
from modeltool.load.checkpoint.roles import describe_tensors
from modeltool.load.onnxfile.describe import OnnxSummary, summarise
from modeltool.load.onnxfile.graph import stored_tensors
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.tflite import LiteRtModel, type_name
from modeltool.options.settings import Settings
from modeltool.options.sources import ModelSource
from modeltool.quantization.layers import layers_of


@dataclass(frozen=True, kw_only=True)
class InspectReport(Report):
    source: str
    format: str
    size_bytes: int | None
    tensors: int
    parameters: int
    dtypes: dict[str, int]
    health: tuple[Finding, ...]
    manifest: Manifest | None
    key: str | None = None
    candidate_keys: tuple[str, ...] = ()
    prefix: str = ""
    epoch: int | None = None
    scores: dict[str, float] = field(default_factory=dict)
    architectures: tuple[Architecture, ...] = ()
    evidence: str | None = None
    nearest: tuple[str, ...] = ()
    onnx: OnnxSummary | None = None
    tflite: OnnxSummary | None = None  # with shapes and types as the file has them
    delegation: Delegation | None = None


def inspect_source(source: ModelSource, settings: Settings) -> InspectReport:
    if is_program(source):
        return _inspect_checkpoint(open_program(source, settings.model).checkpoint, settings)
    kind = format_at(source)
    if kind.basis is Basis.MODULE:
        return _inspect_checkpoint(open_checkpoint(source, settings.model, choose_first=True), settings)
    model = read_model(source)
    if isinstance(model, LiteRtModel):
        return _inspect_tflite(model)
    if isinstance(model, OnnxModel):
        return replace(_inspect_onnx(model), format=kind.name)
    raise InputError(f"'{source}' is {kind.title}. Only compare, eval, bench, predict and run take that.")


def layer_weights(model: Model) -> Iterator[tuple[str, np.ndarray]]:
    """The name and the weights of each layer of a float graph."""
    for layer in layers_of(narrowed(model, OnnxModel).graph):
        yield layer.name, layer.stored


def _inspect_checkpoint(checkpoint: Checkpoint, settings: Settings) -> InspectReport:
    detection = detect(checkpoint)
    architectures, evidence = detection.candidates, detection.evidence
    if settings.model.arch is not None:
        next(possible_models(checkpoint, settings.model))  # fails unless the weights fit
        architectures, evidence = candidates(checkpoint, settings.model), "--arch, which the weights fit"
    distinct = checkpoint.distinct()
    infos = [info for info in describe_tensors(checkpoint, checkpoint.module) if info.name in distinct]
    kinds = (
        f"int{stored.layout.bits} (packed)" if isinstance(stored, Packed) else str(stored.dtype)[6:]
        for stored in distinct.values()
    )
    return InspectReport(
        source=checkpoint.label,
        format=checkpoint.format,
        size_bytes=checkpoint.path.stat().st_size if checkpoint.path and checkpoint.path.is_file() else None,
        tensors=len(checkpoint.tensors),
        parameters=sum(distinct[info.name].shape.numel() for info in infos if not info.is_buffer),
        dtypes=dict(Counter(kinds)),
        health=examine(checkpoint),
        manifest=checkpoint.manifest if checkpoint.manifest != Manifest() else None,
        key=checkpoint.key,
        candidate_keys=checkpoint.candidate_keys,
        prefix=checkpoint.prefix,
        epoch=checkpoint.notes.epoch,
        scores=checkpoint.notes.scores,
        architectures=architectures,
        evidence=evidence,
        nearest=() if architectures else detection.nearest,
    )


def _inspect_onnx(model: OnnxModel) -> InspectReport:
    tensors = {  # of the Constant nodes, only those that can be weights: the others hold shapes and axes
        value: tensor
        for value, tensor in stored_tensors(model.ir_model).items()
        if value.is_initializer() or (tensor.dtype.is_floating_point() and tensor.size > 1)
    }
    floats = (
        (value.name or "", tensor.numpy()) for value, tensor in tensors.items() if tensor.dtype.is_floating_point()
    )
    health = [Finding(name, "NaN", count) for name, array in floats if (count := int(np.isnan(array).sum()))]
    return InspectReport(
        source=model.label,
        format="onnx",
        size_bytes=model.size_bytes,
        tensors=len(tensors),
        parameters=sum(tensor.size for tensor in tensors.values()),
        dtypes=dict(Counter(tensor.dtype.numpy().name for tensor in tensors.values())),
        health=tuple(health),
        manifest=model.manifest if model.manifest.steps else None,
        architectures=model.manifest.architectures,
        evidence="the file's own record" if model.manifest.architectures else None,
        onnx=summarise(model.ir_model),
    )


def _inspect_tflite(model: LiteRtModel) -> InspectReport:
    stored = [(tensor, model.root.buffers[tensor.buffer].data) for tensor in model.root.subgraphs[0].tensors]
    stored = [(tensor, data) for tensor, data in stored if data is not None]
    floats = (
        (tensor.name.decode(), data.view(np.float32)) for tensor, data in stored if type_name(tensor) == "float32"
    )
    health = [Finding(name, "NaN", count) for name, array in floats if (count := int(np.isnan(array).sum()))]
    inputs, outputs = (tuple(port.stored for port in side) for side in model.ports)
    operators, layers = Counter(name for name, _ in model.operators), model.layer_types
    producer, integer = (model.root.description or b"").decode(), sum("int" in name for name in layers)
    try:
        delegation = LiteRtRunner(model).delegation()
    except InputError as error:
        delegation = None
        warn(str(error))
    return InspectReport(
        source=model.label,
        format="tflite",
        size_bytes=len(model.content),
        tensors=len(stored),
        parameters=sum(int(np.prod(tensor.shape)) for tensor, _ in stored),
        dtypes=dict(Counter(type_name(tensor) for tensor, _ in stored)),
        health=tuple(health),
        manifest=model.manifest if model.manifest.steps else None,
        architectures=model.manifest.architectures,
        evidence="the file's own record" if model.manifest.architectures else None,
        tflite=OnnxSummary(inputs, outputs, None, producer, dict(operators.most_common()), len(layers), integer),
        delegation=delegation,
    )
