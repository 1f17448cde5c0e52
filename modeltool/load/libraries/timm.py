"""timm's image models."""

import re
from dataclasses import replace
from typing import Any

from torch import nn

from modeltool.core.errors import InputError, nearest
from modeltool.core.manifest import Architecture, Manifest
from modeltool.core.provenance import Source
from modeltool.core.spec import InputSpec, Preprocess, TensorSpec
from modeltool.core.usercode import user_code
from modeltool.load.checkpoint.read import Checkpoint
from modeltool.load.libraries import index
from modeltool.load.libraries.family import Args, Family


def is_registered(name: object) -> bool:
    """Whether timm builds this from its own code. A name with a source, as `hf-hub:`, would be fetched."""
    import timm

    return isinstance(name, str) and re.fullmatch(r"\w+(\.[\w.-]+)?", name) is not None and timm.is_model(name)


def _build(name: str, args: dict[str, Any]) -> nn.Module:
    import timm

    if not is_registered(name):
        raise InputError(f"timm {timm.__version__} has no '{name}'.{nearest(name, timm.list_models())}")
    if name not in timm.list_pretrained():
        name = name.partition(".")[0]
    return timm.create_model(name, **args | {"pretrained": False})


def _default_inputs(name: str, args: Args, module: Any) -> InputSpec:
    config = getattr(module, "pretrained_cfg", {})
    size = args.get("img_size") or config.get("input_size", (3, 224, 224))[1:]
    shape = (args.get("in_chans", 3), *((size, size) if isinstance(size, int) else size))
    return _inputs({**config, "input_size": shape}, f"the defaults of timm:{name}", Source.ASSUMED)


def _describe(checkpoint: Checkpoint, config: Args) -> Manifest | None:
    if "architecture" not in config:
        return _as_trained(checkpoint) if "gp" in checkpoint.notes.settings else None
    settings = config.get("pretrained_cfg", config)
    args = {**config.get("model_args", {}), "num_classes": config.get("num_classes", 1000)}
    if (channels := settings.get("input_size", [3])[0]) != 3:
        args["in_chans"] = channels
    if "global_pool" in config:
        args.setdefault("global_pool", config["global_pool"])
    name = ".".join(filter(None, [config["architecture"], settings.get("tag")]))
    inputs = _inputs(settings, "the model's config.json")
    if isinstance(config.get("label_names"), list):
        inputs = replace(inputs, classes=tuple(map(str, config["label_names"])))
    return Manifest((Architecture(f"timm:{name}", args),), inputs)


def _as_trained(checkpoint: Checkpoint) -> Manifest | None:
    """Read the `args` that timm's train.py saves. They hold what no tensor shows, such as the pooling."""
    import timm

    noted = {key: value for key, value in checkpoint.notes.settings.items() if value is not None}
    if not is_registered(name := noted.get("model")):
        return None
    matches = (match for view in checkpoint.without_prefixes() for match in index.matches(view.shapes))
    args = next((args for entry, args in matches if entry.name == f"timm:{str(name).partition('.')[0]}"), {})
    args |= {key: noted[key] for key in ("num_classes", "in_chans", "bn_eps") if key in noted}
    args |= {"global_pool": noted["gp"]} if "gp" in noted else {}
    with user_code(f"Reading the training arguments in '{checkpoint.label}'"):
        args |= noted.get("model_kwargs", {})
        defaults = timm.models.get_pretrained_cfg(name)
        settings = timm.data.resolve_data_config(
            noted | args, defaults.to_dict() if defaults else {"crop_mode": "center"}
        )
        return Manifest((Architecture(f"timm:{name}", args),), _inputs(settings, "the checkpoint's training settings"))


def _inputs(settings: Args, origin: str, source: Source = Source.STATED) -> InputSpec:
    channels, height, width = settings.get("input_size", (3, 224, 224))
    resize = tuple(int(side / settings.get("crop_pct", 0.875)) for side in (height, width))
    fits = len(settings.get("mean", ())) == channels
    preprocess = Preprocess(
        resize=resize if settings.get("crop_mode") == "squash" or height != width else resize[:1],
        crop=(height, width),
        interpolation=settings.get("interpolation", "bicubic"),
        mean=tuple(settings["mean"]) if fits else None,
        std=tuple(settings["std"]) if fits else None,
        origin=origin,
        source=source if fits else Source.GUESSED,
        size_source=source,
        unsupported="border crop" if settings.get("crop_mode") == "border" else None,
    )
    return InputSpec((TensorSpec("input", (1, channels, height, width)),), preprocess)


FAMILY = Family("timm", _build, default_inputs=_default_inputs, describe=_describe)
