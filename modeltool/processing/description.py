"""STEM.model.json: all that an application must know to use a model file. model.schema.json defines it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from modeltool.core.manifest import Manifest
from modeltool.core.output_spec import OutputSpec
from modeltool.core.spec import FREE, InputSpec, TensorSpec
from modeltool.core.steps import Step
from modeltool.load.data.settings import image_shape, is_channels_last
from modeltool.processing.after import MapsToPicture
from modeltool.processing.plan import for_answers, has_more_than_boxes, steps_after, steps_before
from modeltool.verify.decisions.base import Seen
from modeltool.verify.decisions.classes import IMAGENET_CLASSES

DESCRIPTION_VERSION = 1


def class_names(manifest: Manifest, count: int | None, label: str = "") -> tuple[str, ...] | None:
    """The names that the model records. timm's ImageNet weights record none, and timm knows them."""
    sources = (label, *manifest.origins)
    if manifest.inputs.classes or count != IMAGENET_CLASSES:
        return manifest.inputs.classes
    if not any(source.startswith("hf:timm/") and source.partition("@")[0].endswith("in1k") for source in sources):
        return None
    from timm.data import ImageNetInfo

    return tuple(ImageNetInfo().label_descriptions())


def describe(
    manifest: Manifest, model_format: str, stored: tuple[Sequence[TensorSpec], ...], seen: Seen, is_end_to_end: bool
) -> dict[str, Any]:
    """Describe a model, given its inputs and outputs as the file has them and what it made of one sample."""
    spec, (inputs, outputs) = next(iter(manifest.outputs), None), stored
    spec = spec if spec and spec.is_certain else None
    own = for_answers(manifest.inputs, spec) if spec else manifest.inputs
    after = steps_after(spec, seen, own.preprocess) if spec else None
    turned = {tensor.name for tensor in outputs if model_format == "tflite" and len(tensor.shape) == 4}
    after = after and [_turned(step, turned) for step in after]
    steps = {
        "before": _before(own if is_end_to_end else replace(own, tensors=tuple(inputs))),
        "after": _after(after, spec),
    }
    return {
        "version": DESCRIPTION_VERSION,
        "format": model_format,
        "inputs": [_tensor(tensor, _layout(tensor, is_end_to_end)) for tensor in inputs],
        "outputs": [_tensor(tensor, _output_layout(tensor, spec, tensor.name in turned)) for tensor in outputs],
        "kind": spec and spec.kind,
        "classes": class_names(manifest, spec and spec.classes),  # type: ignore[arg-type]
        **({"before": [], "after": [], "inside": steps} if is_end_to_end else steps),
        "preprocessing_is_assumed": bool(own.preprocess and own.preprocess.assumed),
        "has_further_columns": has_more_than_boxes(after or ()),
    }


def _turned(step: Step, outputs: set[str]) -> Step:
    return replace(step, layout="NHWC") if isinstance(step, MapsToPicture) and step.output in outputs else step


def _tensor(tensor: TensorSpec, layout: str | None) -> dict[str, Any]:
    shape = [None if size == FREE else size for size in tensor.shape]
    return {"name": tensor.name, "dtype": tensor.dtype, "shape": shape, "layout": layout}


def _layout(tensor: TensorSpec, is_end_to_end: bool) -> str | None:
    if is_end_to_end or image_shape(tensor) is None:
        return "HWC" if is_end_to_end else None
    return "NHWC" if is_channels_last(tensor) else "NCHW"


def _output_layout(tensor: TensorSpec, spec: OutputSpec | None, is_turned: bool) -> str | None:
    if len(tensor.shape) == 4 and (is_turned or (spec and spec.kind in ("masks", "images"))):
        return "NHWC" if is_turned or (spec and spec.axis != 1) else "NCHW"
    return "HW" if tensor.name == "mask" and len(tensor.shape) == 2 else None


def _before(inputs: InputSpec) -> list[dict[str, Any]] | None:
    settings, processor = inputs.preprocess, inputs.tokenizer
    if (steps := steps_before(inputs)) is not None:
        return [step.describe() for step in steps]
    if settings and (name := settings.function or settings.unsupported):
        return [{"step": "call", "function": name}]
    if inputs.takes_tokens:
        embedder = inputs.embedder
        text = {"prefix": embedder.prompt if embedder else "", "lower_case": bool(embedder and embedder.lower_case)}
        return [{"step": "tokenize", "tokenizer": processor, "max_tokens": inputs.max_tokens, **text}]
    if inputs.sample_rate:
        features = [{"step": "extract_features", "extractor": processor}] * inputs.has_processor
        return [{"step": "read_sound", "sample_rate": inputs.sample_rate}, *features]
    return [{"step": "take_columns", "columns": list(inputs.columns)}] if inputs.columns else None


def _after(steps: Sequence[Step] | None, spec: OutputSpec | None) -> list[dict[str, Any]] | None:
    if spec and spec.decoder == "ctc":
        return [{"step": "decode_ctc", "output": spec.outputs[0], "blank": spec.background}]
    return None if steps is None else [step.describe() for step in steps]
