"""Models from the Hugging Face Hub, and folders in its layout, with their own preprocessing."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from modeltool.checkpoint.read import Checkpoint, from_module, read_checkpoint
from modeltool.core.errors import InputError, brief, missing_extra, some
from modeltool.core.manifest import Architecture, Manifest
from modeltool.core.options import ModelOptions
from modeltool.core.spec import FREE, InputSpec, Preprocess, TensorSpec
from modeltool.core.usercode import user_code

_PIL_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box"}
# Settings that would make transformers fetch or import something.
_UNSAFE_SETTING = re.compile(r"auto_map|_implementation|name_or_path|pretrained|quantization|checkpoint")


def download(reference: str) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    from modeltool.core.messages import show_progress

    if not show_progress.get():
        disable_progress_bars()
    name, _, revision = reference.removeprefix("hf:").partition("@")
    try:
        for patterns in (["*.json", "model*.safetensors"], ["pytorch_model*.bin"]):
            folder = Path(snapshot_download(name, revision=revision or None, allow_patterns=patterns))
            if any(folder.glob("*.safetensors")):
                break
    except Exception as error:  # the hub client raises HTTP, file-system and validation errors alike
        raise InputError(
            f"Cannot fetch '{reference}' from Hugging Face ({brief(error, 120)}). Check the name "
            "(hf:owner/name) and the network; a private model needs HF_TOKEN."
        ) from error
    return folder


def read_folder(folder: Path, options: ModelOptions, hub_name: str | None = None) -> Checkpoint:
    config = _json(folder / "config.json")
    own_choice = options.arch is not None or options.rename or options.drop
    if "model_type" in config and "architecture" not in config and not own_choice:
        return _read_transformers(folder, hub_name or str(folder), config)
    checkpoint = read_checkpoint(folder, options)
    if "architecture" not in config or checkpoint.manifest.architectures:
        return checkpoint
    settings = config.get("pretrained_cfg", config)
    args = {**config.get("model_args", {}), "num_classes": config.get("num_classes", 1000)}
    if (channels := settings.get("input_size", [3])[0]) != 3:
        args["in_chans"] = channels
    if "global_pool" in config:
        args["global_pool"] = config["global_pool"]
    name = ".".join(filter(None, [config["architecture"], settings.get("tag")]))
    inputs = timm_inputs(settings, "the model's config.json")
    if isinstance(config.get("label_names"), list):
        inputs = replace(inputs, classes=tuple(map(str, config["label_names"])))
    return replace(checkpoint, manifest=Manifest((Architecture(f"timm:{name}", args),), inputs))


def timm_inputs(settings: Mapping[str, Any], origin: str, assumed: bool = False) -> InputSpec:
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
        assumed=assumed,
    )
    return InputSpec((TensorSpec("input", (1, channels, height, width)),), preprocess)


def _json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"'{path}' is not a JSON object ({brief(error)}). Download it again.") from error


@contextmanager
def _transformers() -> Iterator[Any]:
    try:
        import transformers
    except ImportError:
        raise missing_extra("A transformers model", "transformers") from None
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        transformers.logging.set_verbosity(level)


def _safe(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {key: _safe(value) for key, value in settings.items() if not _UNSAFE_SETTING.search(key)}


def _class_and_config(library: Any, name: str, settings: dict[str, Any]) -> tuple[Any, Any]:
    model_class = getattr(library, name, None)
    if not (isinstance(model_class, type) and issubclass(model_class, library.PreTrainedModel)):
        raise InputError(f"transformers has no model class '{name}'. Pass its code with --arch file.py:Class.")
    return model_class, model_class.config_class.from_dict(_safe(settings))  # type: ignore[attr-defined]


def build(name: str, settings: dict[str, Any]) -> nn.Module:
    with _transformers() as library:
        model_class, config = _class_and_config(library, name, settings)
        return model_class(config)


def _read_transformers(folder: Path, reference: str, settings: dict[str, Any]) -> Checkpoint:
    """Load through transformers, which knows how its older key names map to today's."""
    name = (settings.get("architectures") or ["none named in config.json"])[0]
    with _transformers() as library, user_code(f"Loading '{folder}' with transformers"):
        model_class, config = _class_and_config(library, name, settings)
        config.use_cache = False  # a decoder would return its cache, which is not a tensor
        module, account = model_class.from_pretrained(folder, config=config, output_loading_info=True)
    if account["missing_keys"]:
        raise InputError(f"'{folder}' lacks weights that {name} needs: {some(sorted(account['missing_keys']))}.")
    labels = settings.get("id2label", {})
    classes = tuple(labels.get(str(number), str(number)) for number in range(len(labels))) or None
    inputs = replace(_transformers_inputs(folder, reference, settings, module.main_input_name), classes=classes)
    manifest = Manifest((Architecture(f"transformers:{name}", _safe(settings)),), inputs)
    return replace(from_module(module, manifest), path=folder, label=str(folder), format="transformers folder")


def _transformers_inputs(folder: Path, reference: str, settings: dict[str, Any], main_input: str) -> InputSpec:
    if main_input == "input_ids":
        tensors = tuple(TensorSpec(name, (1, FREE), "int64") for name in ("input_ids", "attention_mask"))
        return InputSpec(tensors).with_tokenizer(reference)
    processor = _json(folder / "preprocessor_config.json")
    if main_input != "pixel_values" or "size" not in processor:
        return InputSpec()

    def sides(size: Any) -> tuple[int, ...]:
        if isinstance(size, int):
            return size, size
        return (size["height"], size["width"]) if "height" in size else (size["shortest_edge"],)

    resize = sides(processor["size"])
    crop = sides(processor["crop_size"]) if processor.get("do_center_crop") else None
    if "crop_pct" in processor and resize[0] < 384:  # the rule of ConvNeXt's processor, which ResNet shares
        resize, crop = (int(resize[0] / processor["crop_pct"]),), (resize[0], resize[0])
    elif crop and isinstance(processor["size"], int):
        resize = resize[:1]
    normalises = processor.get("do_normalize", True)
    preprocess = Preprocess(
        # Batches and ONNX files need one size, so a free aspect ratio becomes a square.
        resize=resize if crop else (resize[0], resize[-1]),
        crop=crop,
        interpolation=_PIL_FILTERS.get(processor.get("resample", 2), "bilinear"),
        pixel_max=round(255 * processor.get("rescale_factor", 1 / 255), 9),
        mean=tuple(processor.get("image_mean", [0.5])) if normalises else None,
        std=tuple(processor.get("image_std", [0.5])) if normalises else None,
        origin="the model's preprocessor_config.json",
    )
    shape = (1, settings.get("num_channels", 3), *(preprocess.size or ()))
    return InputSpec((TensorSpec(main_input, shape),), preprocess)
