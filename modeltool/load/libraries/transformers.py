"""transformers models, with their own preprocessing."""

import inspect
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from modeltool.core.errors import InputError, some
from modeltool.core.examples import seeded_inputs
from modeltool.core.manifest import Architecture, Manifest
from modeltool.core.provenance import Source
from modeltool.core.spec import FREE, InputSpec, Preprocess, TensorSpec
from modeltool.core.usercode import user_code
from modeltool.load.checkpoint.calling import call
from modeltool.load.checkpoint.read import Checkpoint, from_module
from modeltool.load.libraries import timm
from modeltool.load.libraries.family import Args, Family
from modeltool.load.libraries.processors import observe
from modeltool.load.offline import offline_transformers

# Settings that would make transformers fetch or import something.
_UNSAFE_SETTING = re.compile(r"auto_map|_implementation|name_or_path|pretrained|quantization|checkpoint")
_NAMES_A_MODEL = ("backbone", "architecture")


def _safe(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {key: _safe(value) for key, value in settings.items() if not _is_unsafe(key, value)}


def _is_unsafe(key: str, value: Any) -> bool:
    """Numbers fetch nothing, whatever their name, and SwinV2's `pretrained_window_sizes` change its function."""
    values = value if isinstance(value, list | tuple) else [value]
    return bool(_UNSAFE_SETTING.search(str(key))) and not all(type(item) in (int, float) for item in values)


def _other_model(settings: Any) -> str | None:
    """Find a backbone that the settings name, and that would have to come from the hub."""
    for key, value in settings.items() if isinstance(settings, dict) else ():
        is_foreign = key in _NAMES_A_MODEL and isinstance(value, str) and not timm.is_registered(value)
        if (
            found := value
            if is_foreign and (key == "backbone" or "/" in value or ":" in value)
            else _other_model(value)
        ):
            return found
    return None


def _class_and_config(library: Any, name: str, settings: dict[str, Any]) -> tuple[Any, Any]:
    model_class = getattr(library, name, None)
    if not (isinstance(model_class, type) and issubclass(model_class, library.PreTrainedModel)):
        raise InputError(f"transformers has no model class '{name}'. Pass its code with --arch file.py:Class.")
    if other := _other_model(settings):
        raise InputError(
            f"The config of this {name} names another model, '{other}', and a model file may not make modeltool "
            "fetch one. Save it again with save_pretrained, which writes out the `backbone_config`."
        )
    return model_class, model_class.config_class.from_dict(_safe(settings))  # type: ignore[attr-defined]


def _build(name: str, settings: dict[str, Any]) -> nn.Module:
    with offline_transformers() as library:
        model_class, config = _class_and_config(library, name, settings)
        return model_class(config)


def read_folder(
    folder: Path, reference: str, settings: dict[str, Any], extend: Callable[[Any], nn.Module] = lambda module: module
) -> Checkpoint:
    """Load through transformers, which knows how its older key names map to today's."""
    name = (settings.get("architectures") or ["none named in config.json"])[0]
    with offline_transformers() as library, user_code(f"Loading '{folder}' with transformers"):
        model_class, config = _class_and_config(library, name, settings)
        config.use_cache = False  # a decoder would return its cache, which is not a tensor
        module, account = model_class.from_pretrained(folder, config=config, output_loading_info=True)
        inputs, module = _inputs(library, folder, reference, module), extend(module)
    if (missing := sorted(account["missing_keys"])) and not _runs_without(module, missing, inputs):
        raise InputError(f"'{folder}' lacks weights that {name} needs: {some(missing)}.")
    labels = settings.get("id2label") or {}
    classes = tuple(labels.get(str(number), labels.get(number, str(number))) for number in range(len(labels))) or None
    manifest = Manifest((Architecture(f"transformers:{name}", _safe(settings)),), replace(inputs, classes=classes))
    return replace(from_module(module, manifest), path=folder, label=str(folder), format="transformers folder")


def load_generative(folder: Path, settings: dict[str, Any]) -> Any:
    """A model that generates text, in the type that it was saved in."""
    name = settings["architectures"][0]
    with offline_transformers() as library, user_code(f"Loading '{folder}' with transformers"):
        model_class, config = _class_and_config(library, name, settings)
        attention = "eager" if settings.get("attn_logit_softcapping") else None  # the default one drops the cap
        module, account = model_class.from_pretrained(
            folder, config=config, attn_implementation=attention, output_loading_info=True
        )
    if account["missing_keys"]:
        raise InputError(f"'{folder}' lacks weights that {name} needs: {some(sorted(account['missing_keys']))}.")
    return module.requires_grad_(False)


def _runs_without(module: nn.Module, missing: list[str], inputs: InputSpec) -> bool:
    """Whether only training uses these tensors, as with wav2vec2's mask: then NaN in them reaches no output."""
    state, arrays = module.state_dict(), seeded_inputs(inputs.tensors, None, 0)
    try:
        with torch.no_grad():
            for name in missing:
                state[name].fill_(torch.nan)
            outputs = call(module, list(arrays), [torch.as_tensor(array) for array in arrays.values()])
            for name in missing:
                state[name].zero_()
    except Exception:  # its inputs are not known, so nothing is proven
        return False
    return not any(tensor.isnan().any() for tensor in outputs.values())


def _inputs(library: Any, folder: Path, reference: str, module: Any) -> InputSpec:
    name, config = module.main_input_name, module.config
    has_processor = any((folder / file).is_file() for file in ("preprocessor_config.json", "processor_config.json"))
    if name == "input_ids":
        takes = inspect.signature(module.forward).parameters
        marks_pairs = getattr(config, "type_vocab_size", 0) > 1 or config.model_type in ("xlnet", "funnel")
        takes_pairs = marks_pairs and not re.search("ForTokenClassification|LM", type(module).__name__)
        names = [name, "attention_mask", *["token_type_ids"] * takes_pairs]
        tensors = tuple(TensorSpec(key, (1, FREE), "int64") for key in names if key in takes)
        return InputSpec(tensors, max_tokens=_positions(module)).with_tokenizer(reference)
    if name in ("input_values", "input_features") and has_processor:
        extractor = library.AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False)
        short, long = (extractor(torch.rand(n).numpy(), return_tensors="np")[name].shape for n in (8000, 16000))
        shape = tuple(size if size == other else FREE for size, other in zip(short, long, strict=True))
        return InputSpec((TensorSpec(name, shape),)).with_tokenizer(reference)
    if name != "pixel_values" or not has_processor:
        return InputSpec()
    channels = getattr(config, "num_channels", 3)
    try:
        preprocess = observe(library.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False), channels)
    except (ValueError, OSError, ImportError):  # a class that this transformers lacks, or the model's own code
        preprocess = Preprocess(
            origin="the model's image processor", source=Source.STATED, unsupported="preprocessor_config.json"
        )
    return InputSpec((TensorSpec(name, (1, channels, *(preprocess.size or (FREE, FREE)))),), preprocess)


def _positions(module: Any) -> int | None:
    """How many tokens the model has positions for. RoBERTa's start after its padding index."""
    table = getattr(getattr(module.base_model, "embeddings", None), "position_embeddings", None)
    count, padding = getattr(module.config, "max_position_embeddings", None), getattr(table, "padding_idx", None)
    return count - (0 if padding is None else padding + 1) if count and count > 0 else None


def _nothing_unsafe(_: Args) -> None:
    """A config is too rich to list what is allowed. `_class_and_config` takes out what is not."""


FAMILY = Family("transformers", _build, _nothing_unsafe)
