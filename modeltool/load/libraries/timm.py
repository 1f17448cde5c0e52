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
from modeltool.load.libraries.building import have_same_shapes, shapes_of
from modeltool.load.libraries.family import Args, Family, among, simple_name, stated_arguments
from modeltool.load.stated import Statements

_UNSEEN_ARGUMENTS = {
    "global_pool": ("global_pool(ing)?|gp", among("avg", "max", "avgmax", "catavgmax", "token", "map")),
    "output_stride": ("output_stride", among(8, 16)),
}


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
    is_squashed = settings.get("crop_mode") == "squash"
    preprocess = Preprocess(
        resize=resize if is_squashed or height != width else resize[:1],
        cover=height != width and not is_squashed,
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


def _as_stated(architecture: Architecture, stated: Statements, own: Args) -> Architecture:
    import timm

    if not stated.entries or not is_registered(name := architecture.name.partition(":")[2]):
        return architecture
    args = dict(architecture.args)
    config = timm.models.get_pretrained_cfg(name.partition(".")[0])
    if config and config.fixed_input_size and "img_size" not in own and (size := stated.size()):
        args |= {} if size.value == tuple(config.input_size[1:]) else {"img_size": list(size.value)}
    # The tag names the weights that training started from, whose normalisation may differ from the default one.
    tagged = (re.split("[/:]", noted)[-1] for noted in stated.model_names())
    name = next((one for one in tagged if one.startswith(f"{name}.") and one in timm.list_pretrained()), name)
    return Architecture(f"timm:{name}", args | dict(stated_arguments(stated, own, _UNSEEN_ARGUMENTS)))


def _match(checkpoint: Checkpoint, known: Args) -> list[Architecture]:
    """Build the model that the file names. The index lacks those whose tensors depend on the size of the input."""
    names = [known["name"]] if "name" in known else checkpoint.notes.stated.model_names()
    if not names:
        return []
    import timm

    registered = {simple_name(name): name for name in timm.list_models()}
    own = {key: value for key, value in known.items() if key != "name"}
    found = []
    for name in dict.fromkeys(filter(None, map(registered.get, map(simple_name, names)))):
        architecture = _as_stated(Architecture(f"timm:{name}"), checkpoint.notes.stated, own)
        config = timm.models.get_pretrained_cfg(name)
        for view in checkpoint.without_prefixes():
            args = architecture.args | (_sizes(config, view.shapes) if config else {}) | own
            if have_same_shapes(view.shapes, shapes_of(_build, name, args)):
                found.append(Architecture(f"timm:{known['name']}" if "name" in known else architecture.name, args))
                break
    return found


def _sizes(config: Any, shapes: index.Shapes) -> dict[str, int]:
    """The numbers of classes and channels, from the layers that timm names as the last and the first."""
    last, first = (
        shapes.get(f"{name if isinstance(name, str) else (name or [''])[0]}.weight", ())
        for name in (config.classifier, config.first_conv)
    )
    channels = {"in_chans": first[1]} if len(first) == 4 and first[1] != 3 else {}
    return {"num_classes": last[0] if last else 0} | channels


FAMILY = Family("timm", _build, default_inputs=_default_inputs, describe=_describe, match=_match, as_stated=_as_stated)
