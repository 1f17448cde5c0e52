"""onnxruntime-genai's builder, which makes the float graph with its cache, the config and the tokenizer."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from modeltool.backends.genai.runner import library
from modeltool.core.errors import InputError
from modeltool.load.generative import GenaiModel, PretrainedModel, generates, read_genai

# Apart, each projection can have its own bits. The embedding is tied again when the integers are written.
# A windowed cache would refuse every max_length below its window.
_OPTIONS = ("hf_token=false", "fuse_qkv=false", "shared_embeddings=false", "windowed_kv_cache=false")
_PARTS = {"vision_config": "also takes images", "quantization_config": "is quantized already"} | dict.fromkeys(
    ("num_experts", "num_local_experts"), "is a mixture of experts"
)


def require_buildable(source: Any, config: dict[str, Any]) -> None:
    """Refuse, by its config.json alone, a model that cannot become a folder of integers."""
    if not generates(config):
        raise InputError(f"'{source}' is no transformers model that generates text. Leave out --format genai.")
    # The builder names its architectures only in a chain of conditions, behind seconds of imports.
    code = Path(library().__file__).with_name("models").joinpath("builder.py").read_text(encoding="utf-8")
    name, known = config["architectures"][0], re.findall(r'== "(\w+For\w+)"', code)
    reasons = [f"onnxruntime-genai's builder has no {name}"] * (name not in known)
    reasons += [f"it {reason}" for key, reason in _PARTS.items() if config.get(key)]
    if reasons:
        onnx = "" if config.get("is_encoder_decoder") else "-o NAME.onnx writes one ONNX file with no cache, and "
        raise InputError(
            f"'{source}' cannot become a folder for onnxruntime-genai: {reasons[0]}. Whisper can, and so can dense "
            f"text models such as Llama, Mistral, Qwen, Gemma and Phi. For this one, {onnx}--format pth writes an "
            "integer checkpoint."
        )


def build(
    model: PretrainedModel, folder: Path, precision: str = "fp32", options: tuple[str, ...] = _OPTIONS
) -> GenaiModel:
    """Run the builder in a process of its own: it prints, and it imports its parts under names such as `loaders`."""
    command = [sys.executable, "-P", "-m", "onnxruntime_genai.models.builder", "-e", "cpu", "-p", precision]
    command += ["-i", str(model.path.absolute()), "-o", str(folder), "-c", str(folder / "cache"), "--extra_options"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1"}
    done = subprocess.run([*command, *options], capture_output=True, text=True, errors="replace", env=environment)
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2] if done.returncode > 0 else "it was killed, perhaps for memory"
        raise InputError(f"onnxruntime-genai's builder cannot convert '{model.label}': {reason}")
    return read_genai(folder, model.label)
