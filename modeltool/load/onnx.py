"""Applying a command's options to an ONNX or a LiteRT model: which outputs it gives, and what its inputs are."""

from dataclasses import replace

from modeltool.core.errors import InputError, some
from modeltool.core.examples import chosen_outputs
from modeltool.core.manifest import Manifest
from modeltool.core.spec import FREE, InputSpec, TensorSpec, parse_input_shapes, shape_text
from modeltool.load.checkpoint.hub import read_config
from modeltool.load.data.settings import resolve_inputs
from modeltool.load.onnxfile.graph import tensor_spec, tidy
from modeltool.load.onnxfile.inner import inner_model
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.stated import Statements, entries_of
from modeltool.load.stated_inputs import of_graph
from modeltool.load.tflite import LiteRtModel
from modeltool.options.settings import Settings


def onnx_with_options(stored: OnnxModel, settings: Settings) -> OnnxModel:
    model = with_outputs(inner_model(stored), settings.model.outputs)
    has_no_record = stored.manifest == Manifest(inputs=InputSpec(stored.inputs.tensors))
    if has_no_record and (record := {**stored.ir_model.metadata_props, **_config_beside(model)}):
        stated = Statements(list(entries_of(record)), model.label)
        widths = {size for value in model.graph.outputs for size in tensor_spec(value).shape[1:]}
        model = model.with_inputs(of_graph(model.inputs, stated, settings, widths))
    return model.with_inputs(_resolved_inputs(model, settings))


def _config_beside(model: OnnxModel) -> dict[str, object]:
    """The task and the classes in the transformers config that Optimum leaves beside a graph, or a folder above it."""
    logits = next((value for value in model.graph.outputs if value.name == "logits"), None)
    if model.path is None or logits is None:
        return {}
    folder = model.path.parent.parent if model.path.parent.name == "onnx" else model.path.parent
    try:
        config = read_config(folder)
    except InputError:  # it is another program's
        return {}
    names = config.get("id2label")
    if "model_type" not in config or not isinstance(names, dict) or len(names) not in tensor_spec(logits).shape[1:]:
        return {}
    return {"config": {key: config.get(key) for key in ("problem_type", "id2label")}}


def tflite_with_options(model: LiteRtModel, settings: Settings) -> LiteRtModel:
    names = settings.model.outputs
    is_done = model.manifest.steps and len(model.output_names) == len(names)
    kept = () if is_done else tuple(chosen_outputs(dict.fromkeys(model.output_names), names))
    return replace(model, kept_outputs=kept).with_inputs(_resolved_inputs(model, settings))


def _resolved_inputs(model: OnnxModel | LiteRtModel, settings: Settings) -> InputSpec:
    specs = model.input_specs
    is_fixed = bool(specs) and FREE not in specs[0].shape[1:]
    is_raw = bool(specs) and specs[0].dtype == "uint8"  # a shape from the config is that of the float model
    texts = () if is_raw else settings.model.input_shape
    stated = _with_shapes(model.inputs.tensors, texts, specs, model.label)
    # The first input may be an image, whose stated size also sets the resizing.
    shapes = (shape_text(stated[0].shape),) if texts and stated[0].shape and FREE not in stated[0].shape else ()
    first = resolve_inputs(replace(model.inputs, tensors=stated[:1]), shapes, settings.data, is_fixed)
    tensors = [replace(new, batch_axis=old.batch_axis) for new, old in zip(first.tensors, stated, strict=False)]
    return replace(first, tensors=(*tensors, *stated[1:]))


def _with_shapes(
    known: tuple[TensorSpec, ...], texts: tuple[str, ...], graph: tuple[TensorSpec, ...], label: str
) -> tuple[TensorSpec, ...]:
    """Apply --input-shape, by name or in order. It may set only the sizes that the graph leaves free."""
    result, names = list(known), [spec.name for spec in graph]
    for position, given in enumerate(parse_input_shapes(texts)):
        at = names.index(given.name) if given.name in names and "=" in texts[position] else position
        if at >= len(graph) or not _fits(given.shape, graph[at]):
            raise InputError(f"'{label}' takes {some(graph)}, which --input-shape {texts[position]} does not fit.")
        result[at] = replace(known[at], shape=given.shape)
    return tuple(result)


def _fits(shape: tuple[int, ...], spec: TensorSpec) -> bool:
    if len(shape) != len(spec.shape):
        return not spec.shape  # the graph declares none
    return all(own in (FREE, shape[axis]) or axis == spec.batch_axis for axis, own in enumerate(spec.shape))


def with_outputs(model: OnnxModel, names: tuple[str, ...]) -> OnnxModel:
    """Keep the named outputs, and the nodes that they need."""
    own = {value.name or "": value for value in model.graph.outputs}
    is_done = model.manifest.steps and len(own) == len(names)  # a file of ours, whose outputs may have been renamed
    if not names or is_done:
        return model
    kept = chosen_outputs(own, names)
    model.graph.outputs.clear()
    model.graph.outputs.extend(kept.values())
    tidy(model.ir_model)
    return replace(model, manifest=model.manifest.after("outputs", model.origin, names=list(names)), path=None)
