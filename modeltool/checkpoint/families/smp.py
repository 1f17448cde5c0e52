"""segmentation-models-pytorch: one of its decoders on one of its encoders."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn

from modeltool.checkpoint.families.building import without_memory
from modeltool.checkpoint.families.family import Args, Family, installed
from modeltool.checkpoint.families.index import Shapes, sorted_keys
from modeltool.checkpoint.read import Checkpoint
from modeltool.core.errors import InputError, nearest
from modeltool.core.manifest import Architecture, Manifest
from modeltool.core.spec import InputSpec, Preprocess

_HEAD = "segmentation_head.0.weight"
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
    numbers: dict[str, Any] = _IMAGENET if args.get("in_channels", 3) == 3 else {}
    return InputSpec(preprocess=Preprocess(**numbers, origin=f"the defaults of smp:{name}", assumed=True))


def _describe(_: Checkpoint, config: Args) -> Manifest | None:
    if "_model_class" not in config or "encoder_name" not in config:
        return None
    args = {key: value for key, value in config.items() if key not in ("_model_class", "encoder_weights")}
    return Manifest((Architecture(f"smp:{config['_model_class']}", args),))


def _match(checkpoint: Checkpoint) -> list[Architecture]:
    """Build each encoder without memory, and then each decoder on those that fit."""
    view = next((one for one in checkpoint.without_prefixes() if _HEAD in one.tensors), None)
    encoder = {} if view is None else view.renamed("encoder.").shapes
    stem = next((shape for shape in encoder.values() if len(shape) == 4), None)
    if view is None or stem is None:
        return []
    encoders = _library().encoders
    names = [name for name in encoders.get_encoder_names() if _fits(encoder, encoders.get_encoder, name, stem[1])]
    choices = [{"encoder_name": name, "in_channels": stem[1], "classes": view.shapes[_HEAD][0]} for name in names]
    fitting = [(name, args) for args in choices for name in _decoders() if _fits(view.shapes, _build, name, args)]
    return [Architecture(f"smp:{name}", args) for name, args in fitting]


def _fits(shapes: Shapes, build: Callable[..., nn.Module], *arguments: Any) -> bool:
    with contextlib.suppress(Exception), warnings.catch_warnings(), without_memory():  # not every pair can be built
        warnings.simplefilter("ignore")
        own = {name: tuple(tensor.shape) for name, tensor in build(*arguments).state_dict().items()}
        return sorted_keys(own) == sorted_keys(shapes) and all(own[name] == shapes[name] for name in sorted_keys(own))
    return False


FAMILY = Family("smp", _build, default_inputs=_default_inputs, describe=_describe, match=_match)
