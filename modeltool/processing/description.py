"""STEM.model.json: all that an application must know to use a model file. model.schema.json defines it."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from modeltool.core.manifest import Manifest
from modeltool.core.provenance import Source
from modeltool.core.spec import FREE, InputSpec, TensorSpec
from modeltool.core.steps import Step
from modeltool.load.data.audio import takes_sound
from modeltool.load.data.image_steps import Normalise
from modeltool.load.data.settings import is_channels_last
from modeltool.load.onnxfile.graph import graph_inputs, tensor_spec
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.tflite import LiteRtModel, Port
from modeltool.processing.after import MapsToPicture
from modeltool.processing.heads import Head, heads_of
from modeltool.processing.layouts import layouts_of
from modeltool.processing.names import class_names
from modeltool.processing.plan import for_answers, has_more_than_boxes, is_normalisation_guessed, steps_before
from modeltool.verify.decisions.base import Seen

DESCRIPTION_VERSION = 1
Document = dict[str, Any]


def describe(model: OnnxModel | LiteRtModel, manifest: Manifest, seen: Seen) -> Document:
    """Describe a file, given what its model made of one sample. What is only guessed is left out.

    Of an end-to-end file, `manifest` and `seen` are those of the model inside.
    """
    turned: set[str] = set()
    ports: tuple[Sequence[Port], Sequence[Port]] = (), ()
    if isinstance(model, OnnxModel):
        inputs, outputs = list(graph_inputs(model.ir_model)), [tensor_spec(value) for value in model.graph.outputs]
    else:
        ports = model.ports
        inputs, outputs = ([port.stored for port in side] for side in ports)
        turned = {port.stored.name for side in model.ports for port in side if port.is_turned}
    own = for_answers(manifest.inputs, next(iter(manifest.outputs), None))
    heads, names = heads_of(manifest.outputs, seen, own.preprocess), class_names(manifest, manifest.outputs)
    entries = [_head(head, names.get(head.name), turned) for head in heads]
    main = entries[0] if entries else {"kind": None, "classes": None, "after": None}
    steps: Document = {"before": describe_before(own, turned, ports[0]), "after": main["after"]}
    layouts: Document = {**layouts_of(model)}
    if model.manifest.inner is not None:
        steps = {"before": [], "after": [], "inside": steps}
        layouts |= {"image": "HWC"} | {head.key("mask"): "HW" for head in heads}
    else:
        layouts = manifest.layouts | _by_meaning(inputs, heads) | layouts
    return {
        "version": DESCRIPTION_VERSION,
        "format": model.model_format,
        "inputs": [_tensor(tensor, layouts) | _scales(tensor, ports[0]) for tensor in inputs],
        "outputs": [_tensor(tensor, layouts) | _scales(tensor, ports[1], is_output=True) for tensor in outputs],
        "kind": main["kind"],
        "classes": main["classes"] if heads and heads[0].steps else main["classes"] or manifest.inputs.classes,
        **steps,
        "heads": entries,
        "sources": _sources(own, heads, manifest),
        "preprocessing_is_assumed": bool(own.preprocess and own.preprocess.assumed),
        "has_further_columns": any(has_more_than_boxes(head.steps) for head in heads),
    }


def _head(head: Head, names: Sequence[str] | None, turned: Collection[str]) -> Document:
    spec = head.spec
    after = [_turned(step, turned).describe() for step in head.steps]
    if spec.decoder == "ctc" and spec.source.is_usable:
        after = [{"step": "decode_ctc", "output": head.name, "blank": spec.background}]
    return {
        "outputs": list(spec.outputs),
        "kind": spec.kind if spec.source.is_usable else None,
        "source": spec.source.value,
        "classes": names,
        "after": after or None,
    }


def _sources(inputs: InputSpec, heads: Sequence[Head], manifest: Manifest) -> dict[str, str]:
    sources: dict[str, Source] = {"task": heads[0].spec.source} if heads else {}
    if inputs.preprocess:
        sources |= {"normalisation": inputs.preprocess.source, "size": inputs.preprocess.size_source}
    if inputs.classes:
        sources["classes"] = inputs.classes_source
    if any(architecture.has_assumed_pooling for architecture in manifest.architectures):
        sources["pooling"] = Source.ASSUMED
    return {fact: source.value for fact, source in sources.items()}


def _turned(step: Step, outputs: Collection[str]) -> Step:
    return replace(step, layout="NHWC") if isinstance(step, MapsToPicture) and step.output in outputs else step


def _by_meaning(inputs: Sequence[TensorSpec], heads: Sequence[Head]) -> dict[str, str]:
    """The layouts of pictures and of masks, for where the graph shows none."""
    layouts = {}
    for tensor in inputs:
        if is_channels_last(tensor):
            layouts[tensor.name] = "NHWC"
        elif len(tensor.shape) == 4 and tensor.shape[1] in (1, 3):
            layouts[tensor.name] = "NCHW"
    for head in heads:
        if head.spec.kind in ("masks", "images") and head.spec.source.is_usable:
            layouts[head.name] = "NCHW" if head.spec.axis == 1 else "NHWC"
    return layouts


def _tensor(tensor: TensorSpec, layouts: Document) -> Document:
    shape = [None if size == FREE else size for size in tensor.shape]
    layout = layouts.get(tensor.name)
    fits = layout is not None and len(layout) == len(shape)
    return {"name": tensor.name, "dtype": tensor.dtype, "shape": shape, "layout": layout if fits else None}


def _scales(tensor: TensorSpec, ports: Sequence[Port], is_output: bool = False) -> Document:
    """Of integers that stand for real numbers. An input's change of units is part of its normalisation."""
    port = next((port for port in ports if port.stored.name == tensor.name), None)
    if port is None or not port.scale:
        return {}
    scales: Document = {"scale": port.scale, "zero_point": port.zero_point}
    if is_output and port.factor is not None:
        scales["factors"] = port.factor.tolist()
    return scales


def _in_file_units(step: Step, port: Port) -> Step:
    """((x − mean) / std − offset) / factor  =  (x − (mean + offset · std)) / (std · factor)."""
    if not isinstance(step, Normalise) or port.factor is None or port.offset is None:
        return step
    mean, std = np.array(step.mean), np.array(step.std)
    means, stds = mean + port.offset.ravel() * std, std * port.factor.ravel()
    return replace(step, mean=tuple(means.tolist()), std=tuple(stds.tolist()))


def describe_before(
    inputs: InputSpec, turned: Collection[str] = (), ports: Sequence[Port] = ()
) -> list[Document] | None:
    """The steps from a sample to the inputs. The file has the `turned` ones with their channels last."""
    settings, processor = inputs.preprocess, inputs.tokenizer
    if (steps := steps_before(inputs)) is not None:
        if is_normalisation_guessed(inputs):
            return None
        if inputs.tensors[0].name in turned:
            steps = [replace(step, layout="NHWC") if isinstance(step, Normalise) else step for step in steps]
        for port in ports:
            steps = [_in_file_units(step, port) for step in steps]
        return [step.describe() for step in steps]
    if settings and (name := settings.function or settings.unsupported):
        return [{"step": "call", "function": name}]
    if inputs.takes_tokens:
        embedder = inputs.embedder
        text = {"prefix": embedder.prompt if embedder else "", "lower_case": bool(embedder and embedder.lower_case)}
        if embedder and (embedder.query_prompt or embedder.document_prompt):
            text |= {"query_prefix": embedder.query_prompt, "document_prefix": embedder.document_prompt}
        return [{"step": "tokenize", "tokenizer": processor, "max_tokens": inputs.max_tokens, **text}]
    if takes_sound(inputs):
        reading = [{"step": "read_sound", "sample_rate": inputs.sample_rate}] if inputs.sample_rate else []
        features = [{"step": "extract_features", "extractor": processor}] if inputs.has_processor else []
        return [*reading, *features] or None
    return [{"step": "take_columns", "columns": list(inputs.columns)}] if inputs.columns else None
