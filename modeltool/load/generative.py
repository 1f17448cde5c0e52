"""Models that generate text: a folder for onnxruntime-genai, and a transformers folder to make one from."""

import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from modeltool.core.errors import InputError
from modeltool.core.examples import Arrays
from modeltool.core.files import existing, note_inputs, sha256
from modeltool.core.manifest import Manifest
from modeltool.core.spec import InputSpec
from modeltool.load.checkpoint import hub
from modeltool.load.data import processors
from modeltool.load.onnxfile.read import read_onnx
from modeltool.load.paths import is_file, is_named
from modeltool.options.sources import ModelSource

GENAI_CONFIG = "genai_config.json"
_GENERATING = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "WithLMHeadModel")
_CONTEXT_KEYS = ("max_target_positions", "max_position_embeddings", "n_positions")


@dataclass(frozen=True, eq=False)
class _GenerativeFolder:
    """The part of the `Model` protocol that both kinds of folder answer alike."""

    path: Path
    label: str
    config: dict[str, Any]
    manifest: Manifest = field(default_factory=Manifest)
    samples: tuple[Arrays, ...] = ()

    generates: ClassVar[bool] = True
    input_specs: ClassVar[tuple[()]] = ()
    target: ClassVar[None] = None
    whole: ClassVar[None] = None

    @property
    def inputs(self) -> InputSpec:
        return self.manifest.inputs

    def with_inputs(self, inputs: InputSpec) -> Self:
        return replace(self, manifest=replace(self.manifest, inputs=inputs))

    def with_samples(self, samples: tuple[Arrays, ...]) -> Self:
        return replace(self, samples=samples)

    @property
    def size_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.path.iterdir() if file.is_file())

    @property
    def weight_bytes(self) -> int:
        return self.size_bytes

    def digest(self) -> str:
        return sha256(self.path)

    def save(self, output: Path) -> None:
        shutil.copytree(self.path, output, ignore=shutil.ignore_patterns(".*", "modeltool.json"))


@dataclass(frozen=True, eq=False)
class GenaiModel(_GenerativeFolder):
    """A folder for onnxruntime-genai. Its `config` is the `model` part of genai_config.json."""

    runtime: ClassVar[str] = "genai"
    model_format: ClassVar[str] = "genai"
    is_exported: ClassVar[bool] = True

    @property
    def is_quantized(self) -> bool:
        return any(read_onnx(graph).is_quantized for graph in self.graphs)

    @property
    def takes_sound(self) -> bool:
        return self.config.get("type") == "whisper"

    @property
    def context_length(self) -> int:
        return int(self.config["context_length"])

    @property
    def graphs(self) -> list[Path]:
        return [self.path / self.config[part]["filename"] for part in ("encoder", "decoder") if part in self.config]


@dataclass(frozen=True, eq=False)
class PretrainedModel(_GenerativeFolder):
    """A transformers folder whose weights are not loaded yet."""

    runtime: ClassVar[str] = "torch"
    model_format: ClassVar[str] = "transformers"
    is_exported: ClassVar[bool] = False
    is_quantized: ClassVar[bool] = False

    @property
    def takes_sound(self) -> bool:
        return self.config.get("model_type") == "whisper"

    @property
    def context_length(self) -> int:
        return int(next(filter(None, map(self.config.get, _CONTEXT_KEYS)), 1024))


Generative = GenaiModel | PretrainedModel


def is_genai(source: ModelSource) -> bool:
    return is_file(source) and Path(str(source), GENAI_CONFIG).expanduser().is_file()


def read_genai(path: Path, label: str = "") -> GenaiModel:
    config = hub.read_config(path, GENAI_CONFIG).get("model")
    if (
        not isinstance(config, dict)
        or "filename" not in config.get("decoder", ())
        or {"vision", "speech"} & set(config)
    ):
        raise InputError(f"'{path / GENAI_CONFIG}' describes neither a language model in one graph nor Whisper.")
    return GenaiModel(path, label or path.name, config)


def open_genai(source: ModelSource) -> GenaiModel:
    note_inputs((path := existing(str(source), "The model")).iterdir())
    return read_genai(path, str(source))


def _folder_of(source: ModelSource) -> Path:
    """The model's folder. Of a hub model, only the files that tell its kind are fetched."""
    if is_file(source):
        return Path(str(source)).expanduser()
    return hub.download(str(source), only=("config.json", "modules.json"))


def transformers_config(source: ModelSource) -> dict[str, Any]:
    """The config.json of a hub model or a folder, or nothing."""
    return hub.read_config(_folder_of(source)) if is_named(source) else {}


def is_pipeline(source: ModelSource) -> bool:
    """Whether sentence-transformers runs the model. It may wrap a language model, which then generates nothing."""
    return is_named(source) and (_folder_of(source) / "modules.json").is_file()


def writes_text(source: ModelSource) -> bool:
    """Whether the source is a transformers model whose answer is the text that it generates."""
    return generates(transformers_config(source)) and not is_pipeline(source)


def generates(config: dict[str, Any]) -> bool:
    return any(str(name).endswith(_GENERATING) for name in config.get("architectures") or ())


def open_generative(source: ModelSource) -> Generative:
    if is_genai(source):
        return open_genai(source)
    if not generates(config := transformers_config(source)):
        raise InputError(
            f"'{source}' does not generate text. Give hf:NAME, a transformers folder, or a folder with {GENAI_CONFIG}."
        )
    path = existing(str(source), "The model") if is_file(source) else hub.download(str(source))
    note_inputs(path.iterdir())
    return PretrainedModel(path, str(source), config)


def tokenizer_of(model: Generative) -> Any:
    return processors.tokenizer(InputSpec(tokenizer_folder=str(model.path)))
