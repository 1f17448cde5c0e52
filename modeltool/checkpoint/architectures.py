"""Building an architecture by name, and what its library says about its inputs."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from modeltool.checkpoint import huggingface
from modeltool.checkpoint.detect import is_library
from modeltool.core.errors import InputError, nearest
from modeltool.core.manifest import Architecture
from modeltool.core.spec import InputSpec, Preprocess, TensorSpec
from modeltool.core.usercode import import_callable, user_code

_FETCHES = re.compile(r"pretrained|checkpoint|weights|cache|path|file|url|hub")
_LARGEST_ARGUMENT = 2**22
_INITIALISERS = re.compile(r"(\w*(normal|uniform|fill|zero|erfinv|clamp|constant|orthogonal)\w*|mul|add)_")


def build(architecture: Architecture, factory: Any = None) -> nn.Module:
    """Build the module with fresh weights. Only `factory`, the user's own --arch, is ever imported."""
    library, _, name = architecture.name.partition(":")
    args = dict(architecture.args)
    with user_code(f"Building {architecture.name}"), warnings.catch_warnings(), torch.random.fork_rng([]):
        warnings.simplefilter("ignore")
        if factory is not None and not is_library(factory):
            module = _build_own(factory, args)
        elif library == "transformers":
            module = huggingface.build(name, args)
        else:
            module = _build_timm(name, args) if library == "timm" else _build_torchvision(name, args)
    if not isinstance(module, nn.Module):
        raise InputError(f"{architecture.name} returned a {type(module).__name__}, not a torch.nn.Module.")
    return module


def _build_own(factory: Any, args: dict[str, Any]) -> Any:
    if isinstance(factory, str) and ":" not in factory:
        raise InputError(
            f"--arch '{factory}' does not say where it comes from. Write torchvision:{factory}, "
            f"timm:{factory} or path/file.py:Factory."
        )
    return import_callable(factory, "--arch")(**args)


def check_recorded(architecture: Architecture, source: str) -> None:
    """Refuse recorded arguments that could fetch or run something. A file may only describe shapes."""

    def is_plain(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return len(value) <= 256 and all(map(is_plain, value))
        if isinstance(value, str):
            return re.fullmatch(r"\w{0,40}", value) is not None
        return value is None or (isinstance(value, int | float) and abs(value) <= _LARGEST_ARGUMENT)

    if not architecture.name.startswith("transformers:"):
        for key, value in architecture.args.items():
            if _FETCHES.search(key) or not is_plain(value):
                raise InputError(
                    f"'{source}' records the argument '{key}', which a file may not choose. If you trust it, "
                    f"pass --arch {architecture.name} --arch-arg {key}=VALUE yourself."
                )


def _build_timm(name: str, args: dict[str, Any]) -> nn.Module:
    import timm

    if not re.fullmatch(r"\w+(\.[\w.-]+)?", name) or not timm.is_model(name):
        raise InputError(f"timm {timm.__version__} has no '{name}'.{nearest(name, timm.list_models())}")
    if name not in timm.list_pretrained():
        name = name.partition(".")[0]
    return timm.create_model(name, **args | {"pretrained": False})


def _build_torchvision(name: str, args: dict[str, Any]) -> nn.Module:
    from torchvision import models

    if name not in models.list_models():
        raise InputError(f"torchvision has no '{name}'.{nearest(name, models.list_models())}")
    builder = models.get_model_builder(name)
    if re.search("detection|segmentation", builder.__module__):
        args["weights_backbone"] = None  # the default would download them
    if name in ("googlenet", "inception_v3"):
        args.setdefault("init_weights", False)
    channels = args.pop("in_chans", 3)
    module = builder(**args | {"weights": None})
    if channels != 3:  # torchvision has no such argument; people replace the first convolution
        stem: Any = next(one for one in module.modules() if isinstance(one, nn.modules.conv._ConvNd))
        stem.in_channels = channels
        stem.weight = nn.Parameter(stem.weight.new_zeros(stem.out_channels, channels, *stem.kernel_size))
    return module


class _SkipInitialisers(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else kwargs.get("tensor")
        if getattr(first, "is_meta", False) and _INITIALISERS.fullmatch(getattr(func, "__name__", "")):
            return first
        return func(*args, **kwargs)


@contextmanager
def without_memory() -> Iterator[None]:
    """Build modules with shapes but no values inside this block."""
    with torch.device("meta"), _SkipInitialisers():
        yield


def default_inputs(architecture: Architecture, module: nn.Module) -> InputSpec:
    """How the library's own weights for this architecture expect their input."""
    library, _, name = architecture.name.partition(":")
    channels = architecture.args.get("in_chans", 3)
    origin = f"the defaults of {architecture.name}"
    if library == "timm":
        config: Mapping[str, Any] = getattr(module, "pretrained_cfg", {})
        size = architecture.args.get("img_size") or config.get("input_size", (3, 224, 224))[1:]
        size = (size, size) if isinstance(size, int) else size
        return huggingface.timm_inputs({**config, "input_size": (channels, *size)}, origin, assumed=True)
    if library != "torchvision":
        return InputSpec()
    from torchvision import models

    task = models.get_model_builder(name).__module__
    if "optical_flow" in task:
        return InputSpec(tuple(TensorSpec(f"image{frame}", (1, 3, 128, 128)) for frame in (1, 2)))
    if "video" in task:
        return InputSpec((TensorSpec("input", (1, channels, 16, 224, 224)),))
    if "detection" in task:  # these resize and normalise inside the model
        return InputSpec((TensorSpec("input", (1, channels, 480, 640)),), Preprocess(origin=origin))
    preset = next(iter(models.get_model_weights(name))).transforms()
    crop = tuple(getattr(preset, "crop_size", ())) * 2 or None
    preprocess = Preprocess(
        resize=tuple(preset.resize_size) if crop else None,
        crop=crop,
        interpolation=preset.interpolation.value,
        mean=tuple(preset.mean) if channels == 3 else None,
        std=tuple(preset.std) if channels == 3 else None,
        origin=origin,
        assumed=True,
    )
    return InputSpec((TensorSpec("input", (1, channels, *(crop or (224, 224)))),), preprocess)
