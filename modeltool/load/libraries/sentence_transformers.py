"""sentence-transformers models: a transformers encoder, then the library's own pooling and further modules.

Those modules hang on the encoder, and a hook runs them, so every layer keeps the name that transformers gives it.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from modeltool.core.errors import InputError, missing_extra
from modeltool.core.manifest import Architecture
from modeltool.core.spec import Embedder
from modeltool.core.usercode import user_code
from modeltool.load.checkpoint.hub import read_config
from modeltool.load.checkpoint.read import Checkpoint
from modeltool.load.libraries import transformers
from modeltool.load.libraries.family import Family
from modeltool.load.offline import offline_transformers


def _library() -> Any:
    try:
        import sentence_transformers
    except ImportError:
        raise missing_extra("A sentence-transformers model", "sentence-transformers") from None
    return sentence_transformers


def is_embedder(folder: Path) -> bool:
    """Whether the folder holds a pipeline that makes embeddings. A cross-encoder is a plain transformers model."""
    if not (folder / "modules.json").is_file():
        return False
    kind = read_config(folder, "config_sentence_transformers.json").get("model_type", "SentenceTransformer")
    if kind not in ("SentenceTransformer", "CrossEncoder"):
        raise InputError(f"'{folder}' holds a {kind}. Of sentence-transformers, only dense and cross-encoders load.")
    return kind == "SentenceTransformer"


def read_folder(folder: Path, reference: str) -> Checkpoint:
    with offline_transformers(), user_code(f"Loading '{reference}' with sentence-transformers"):
        safely = {"local_files_only": True, "model_kwargs": {"weights_only": True}}
        model = _library().SentenceTransformer(str(folder), device="cpu", **safely)
        first, *modules = model
        if type(first).__name__ != "Transformer" or not modules:
            raise InputError(f"'{reference}' starts with a {type(first).__name__}, not a Transformer and its pooling.")
        prompts = {name: model.prompts.get(name) for name in (model.default_prompt_name, "query", "document")}
        prompt = prompts[model.default_prompt_name] or ""
        pipeline = {
            "modules": [[type(module).__name__, module.get_config_dict()] for module in modules],
            "prompt_length": int(model.preprocess(["a"], prompt=prompt).get("prompt_length", 0)) if prompt else 0,
            "width": model.truncate_dim,
        }
        encoder_folder = folder / json.loads((folder / "modules.json").read_bytes())[0]["path"]
    # transformers reads the encoder again, since only it reports the weights that the file lacks.
    settings = first.model.config.to_dict() | {"architectures": [type(first.model).__name__]}
    source = reference if encoder_folder == folder else str(encoder_folder)
    encoder = transformers.read_folder(encoder_folder, source, settings, lambda base: _attach(base, modules, pipeline))
    query, document = (prompts[name] or prompt for name in ("query", "document"))
    if not query == document == prompt and not all(getattr(module, "include_prompt", True) for module in modules):
        raise InputError(f"'{reference}' pools without its prompts, whose lengths differ. One graph cannot do that.")
    embedder = Embedder(prompt, query, document, getattr(first, "do_lower_case", False), model.similarity_fn_name)
    (base,), inputs = encoder.manifest.architectures, encoder.manifest.inputs
    inputs = replace(
        inputs, tensors=inputs.tensors[:2], classes=None, max_tokens=model.max_seq_length, embedder=embedder
    )
    architecture = Architecture(f"sentence-{base.name}", base.args | {"pipeline": pipeline})
    return replace(
        encoder, manifest=replace(encoder.manifest, architectures=(architecture,), inputs=inputs), path=folder
    )


def _attach(encoder: Any, modules: list[nn.Module], pipeline: dict[str, Any]) -> nn.Module:
    encoder.pipeline, encoder.pipeline_settings = nn.Sequential(*modules).float(), pipeline
    encoder.register_forward_hook(_embed, with_kwargs=True)
    return encoder


def _embed(encoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> dict[str, torch.Tensor]:
    features = dict(zip(("input_ids", "attention_mask"), args, strict=False)) | kwargs
    features |= {"token_embeddings": output[0], "prompt_length": encoder.pipeline_settings["prompt_length"]}
    features |= {"all_layer_embeddings": output.hidden_states} if output.hidden_states else {}
    embedding = encoder.pipeline(features)["sentence_embedding"]
    width = encoder.pipeline_settings["width"]
    return {"sentence_embedding": embedding[:, :width] if width else embedding, "last_hidden_state": output[0]}


def _build(name: str, args: dict[str, Any]) -> nn.Module:
    pipeline, modules = args.pop("pipeline"), []
    for kind, settings in pipeline["modules"]:
        if kind not in ("Pooling", "Dense", "Normalize", "LayerNorm", "Dropout", "WeightedLayerPooling"):
            raise InputError(f"A checkpoint cannot rebuild a {kind} module. Start from the model's own folder.")
        if activation := settings.get("activation_function"):
            settings = settings | {"activation_function": getattr(nn, activation.rpartition(".")[2])()}
        modules.append(getattr(_library().sentence_transformer.modules, kind)(**settings))
    return _attach(transformers.FAMILY.build(name, args), modules, pipeline)


FAMILY = Family("sentence-transformers", _build, transformers.FAMILY.unsafe)
