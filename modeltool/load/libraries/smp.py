"""segmentation-models-pytorch: one of its decoders on one of its encoders."""

from dataclasses import replace
from typing import Any

from torch import nn

from modeltool.core.errors import InputError, nearest
from modeltool.core.manifest import Architecture, Manifest
from modeltool.core.provenance import Source
from modeltool.core.spec import InputSpec, Preprocess
from modeltool.load.checkpoint.read import Checkpoint
from modeltool.load.libraries.building import have_same_shapes, shapes_of
from modeltool.load.libraries.family import Args, Family, among, installed, stated_arguments
from modeltool.load.libraries.index import Shapes
from modeltool.load.stated import Statements

_HEAD = "segmentation_head.0.weight"
# These decoders dilate their encoder, to a stride that changes no tensor's shape.
_STRIDES = {"DeepLabV3": (8, 16), "DeepLabV3Plus": (16, 8), "PAN": (16, 32)}
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def _library() -> Any:
    return installed("segmentation_models_pytorch", "segmentation-models-pytorch")


def _decoders() -> dict[str, Any]:
    return {kind.__name__: kind for kind in _library().MODEL_ARCHITECTURES_MAPPING.values()}


def _build(name: str, args: dict[str, Any]) -> nn.Module:
    if name not in _decoders():
        raise InputError(f"segmentation-models-pytorch has no '{name}'.{nearest(name, _decoders())}")
    return _decoders()[name](**args | {"encoder_weights": None})


def _default_inputs(name: str, args: Args, _: Any) -> InputSpec:
    """Assume the normalisation of its ImageNet encoders. It takes many sizes, so the data decides that."""
    if args.get("in_channels", 3) != 3:
        return InputSpec(preprocess=Preprocess())
    numbers: dict[str, Any] = _IMAGENET
    return InputSpec(preprocess=Preprocess(**numbers, origin=f"the defaults of smp:{name}", source=Source.ASSUMED))


def _describe(_: Checkpoint, config: Args) -> Manifest | None:
    if "_model_class" not in config or "encoder_name" not in config:
        return None
    args = {key: value for key, value in config.items() if key not in ("_model_class", "encoder_weights")}
    return Manifest((Architecture(f"smp:{config['_model_class']}", args),))


def _match(checkpoint: Checkpoint, known: Args) -> list[Architecture]:
    """Build each encoder without memory, and then each decoder on those that fit."""
    view = next((view for view in checkpoint.without_prefixes() if _HEAD in view.tensors), None)
    encoder = {} if view is None else view.renamed("encoder.").shapes
    stem = next((shape for shape in encoder.values() if len(shape) == 4), None)
    if view is None or stem is None:
        return []
    names = [known["encoder_name"]] if "encoder_name" in known else _fitting_encoders(encoder, stem[1])
    stated = {key: value for key, value in known.items() if key != "name"}
    sizes = {"in_channels": stem[1], "classes": view.shapes[_HEAD][0]}
    choices = [{"encoder_name": name} | sizes | stated for name in names]
    decoders = [known["name"]] if "name" in known else _decoders()
    fitting = [
        (name, args)
        for args in choices
        for name in decoders
        if have_same_shapes(view.shapes, shapes_of(_build, name, args))
    ]
    return [
        Architecture(f"smp:{name}", stride | args)
        for name, args in fitting
        for stride in [{"encoder_output_stride": value} for value in _STRIDES.get(name, ())] or [{}]
    ]


def _fitting_encoders(shapes: Shapes, channels: int) -> list[str]:
    library, names, ruled_out = _library().encoders, [], set()
    for name, entry in library.encoders.items():
        if entry["encoder"] not in ruled_out and (own := shapes_of(library.get_encoder, name, channels)):
            names += [name] if have_same_shapes(shapes, own) else []
            # The encoders of one class differ in depth and width, and start with a part of the same name.
            is_kin = next(iter(own)).split(".")[0] in {key.split(".")[0] for key in shapes}
            ruled_out |= set() if is_kin else {entry["encoder"]}
    return names


def _as_stated(architecture: Architecture, stated: Statements, own: Args) -> Architecture:
    keys = {"activation": ("(final_|output_)?activation", among("sigmoid", "softmax", "softmax2d", "logsoftmax"))}
    if architecture.name.partition(":")[2] in _STRIDES:
        keys["encoder_output_stride"] = ("(encoder_)?output_stride", among(8, 16, 32))
    if "DeepLab" in architecture.name:
        keys["decoder_atrous_rates"] = ("(decoder_)?atrous_rates", _three_rates)
    return replace(architecture, args=architecture.args | dict(stated_arguments(stated, own, keys)))


def _three_rates(value: Any) -> list[int] | None:
    return list(value) if isinstance(value, list | tuple) and list(map(type, value)) == [int] * 3 else None


FAMILY = Family("smp", _build, default_inputs=_default_inputs, describe=_describe, match=_match, as_stated=_as_stated)
