"""onnxruntime-genai's builder, which makes the float graph with its cache, the config and the tokenizer."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from modeltool.backends.genai.library import library
from modeltool.core.errors import InputError
from modeltool.load.generative import GenaiModel, PretrainedModel, generates, read_genai
from modeltool.load.offline import offline_transformers

# Apart, each projection can have its own bits. The embedding is tied again when the integers are written.
# A windowed cache would refuse every max_length below its window.
_OPTIONS = ("hf_token=false", "fuse_qkv=false", "shared_embeddings=false", "windowed_kv_cache=false")
_PARTS = {
    "vision_config": "also takes images",
    "audio_config": "also takes sound",
    "text_config": "has other parts beside its language model",
    "quantization_config": "is quantized already",
    "num_experts": "is a mixture of experts",
    "num_local_experts": "is a mixture of experts",
}


def architectures() -> list[str]:
    """The builder names them only in a chain of conditions, behind seconds of imports."""
    code = Path(library().__file__).with_name("models").joinpath("builder.py").read_text(encoding="utf-8")
    return sorted(set(re.findall(r'== "(\w+For\w+)"', code)))


def require_buildable(source: Any, config: dict[str, Any]) -> None:
    """Refuse, by its config.json alone, a model that cannot become a folder of integers."""
    if not generates(config):
        raise InputError(f"'{source}' is no transformers model that generates text. Leave out --format genai.")
    if reason := next(_obstacles(config), None):
        raise InputError(
            f"'{source}' cannot become a folder for onnxruntime-genai: {reason}. Whisper can, and so can dense "
            f"text models such as Llama, Mistral, Qwen, Gemma and Phi. {_other_ways(config)}"
        )


def _obstacles(config: dict[str, Any]) -> Iterator[str]:
    name = config["architectures"][0]
    if name not in architectures():
        yield f"onnxruntime-genai's builder has no {name}"
    for key, reason in _PARTS.items():
        if config.get(key):
            yield f"it {reason}"
    with offline_transformers() as transformers:
        if not hasattr(transformers, name):
            yield f"transformers has no {name}, and a model's own code never runs"


def _other_ways(config: dict[str, Any]) -> str:
    onnx = "" if config.get("is_encoder_decoder") else "-o NAME.onnx writes one ONNX file with no cache, and "
    return f"For this one, {onnx}--format pth writes an integer checkpoint."


def cannot_convert(model: PretrainedModel, reason: str) -> InputError:
    failure = f"onnxruntime-genai's builder cannot convert '{model.label}'"
    return InputError(f"{failure}: {reason}. {_other_ways(model.config)}")


def build(
    model: PretrainedModel, folder: Path, precision: str = "fp32", options: tuple[str, ...] = _OPTIONS
) -> GenaiModel:
    """Run the builder in a process of its own: it prints, and it imports its parts under names such as `loaders`."""
    command = [sys.executable, "-P", "-m", "modeltool.backends.genai.launch", "-e", "cpu", "-p", precision]
    command += ["-i", str(model.path.absolute()), "-o", str(folder), "-c", str(folder / "cache"), "--extra_options"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1"}
    done = subprocess.run([*command, *options], capture_output=True, text=True, errors="replace", env=environment)
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2] if done.returncode > 0 else "it was killed, perhaps for memory"
        raise cannot_convert(model, reason)
    return read_genai(folder, model.label)
