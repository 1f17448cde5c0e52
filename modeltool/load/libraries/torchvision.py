"""torchvision's classifiers, segmenters, detectors, video and optical flow models."""

import inspect
import sys
from typing import Any

from torch import nn

from modeltool.core.errors import InputError, nearest
from modeltool.core.provenance import Source
from modeltool.core.spec import InputSpec, Preprocess, TensorSpec
from modeltool.load.libraries.family import Args, Family


def _build(name: str, args: dict[str, Any]) -> nn.Module:
    from torchvision import models

    if name not in models.list_models():
        raise InputError(f"torchvision has no '{name}'.{nearest(name, models.list_models())}")
    builder = models.get_model_builder(name)
    if "weights_backbone" in inspect.signature(builder).parameters:
        # SSDLite has a wider backbone if that started from ImageNet weights. They are never fetched.
        args["weights_backbone"] = "DEFAULT" if args.pop("imagenet_backbone", False) else None
    if name in ("googlenet", "inception_v3"):
        args.setdefault("init_weights", False)
    channels = args.pop("in_chans", 3)
    module = builder(**args | {"weights": None})
    if channels != 3:  # torchvision has no such argument; people replace the first convolution
        stem: Any = next(module for module in module.modules() if isinstance(module, nn.modules.conv._ConvNd))
        stem.in_channels = channels
        stem.weight = nn.Parameter(stem.weight.new_zeros(stem.out_channels, channels, *stem.kernel_size))
    return module


def detector_inputs(module: nn.Module, channels: int = 3) -> InputSpec:
    """Find a torchvision detector in the module, and give the size to which it would resize every image."""
    home = sys.modules.get("torchvision.models.detection.transform")  # not imported: there is no detector
    found: list[Any] = [part for part in module.modules() if home and isinstance(part, home.GeneralizedRCNNTransform)]
    if not found:
        return InputSpec()
    if fixed := found[0].fixed_size:
        size = (fixed[1], fixed[0])
    else:  # it keeps the aspect ratio, and one file has one size: that of a 4:3 photo, in whole strides
        height = found[0].min_size[-1]
        size = (height, max(height, min(height * 4 // 3, found[0].max_size) // 32 * 32))
    preprocess = Preprocess(
        resize=size,
        letterbox=not fixed,
        interpolation="linear",  # the transform interpolates without antialiasing
        origin="the detector's own transform",
        source=Source.STATED,
        size_source=Source.STATED,
    )
    return InputSpec((TensorSpec("input", (1, channels, *size)),), preprocess)


def _default_inputs(name: str, args: Args, module: Any) -> InputSpec:
    from torchvision import models

    channels, task = args.get("in_chans", 3), models.get_model_builder(name).__module__
    if (detector := detector_inputs(module, channels)).tensors:
        return detector
    if "optical_flow" in task:
        return InputSpec(tuple(TensorSpec(f"image{frame}", (1, 3, 128, 128)) for frame in (1, 2)))
    if "video" in task:
        return InputSpec((TensorSpec("input", (1, channels, 16, 224, 224)),))
    preset = next(iter(models.get_model_weights(name))).transforms()
    crop = tuple(getattr(preset, "crop_size", ())) * 2 or None
    preprocess = Preprocess(
        resize=tuple(preset.resize_size) if crop else None,
        crop=crop,
        interpolation=preset.interpolation.value,
        mean=tuple(preset.mean) if channels == 3 else None,
        std=tuple(preset.std) if channels == 3 else None,
        origin=f"the defaults of torchvision:{name}",
        source=Source.ASSUMED if channels == 3 else Source.GUESSED,
        size_source=Source.ASSUMED,
    )
    return InputSpec((TensorSpec("input", (1, channels, *(crop or (224, 224)))),), preprocess)


FAMILY = Family("torchvision", _build, default_inputs=_default_inputs)
