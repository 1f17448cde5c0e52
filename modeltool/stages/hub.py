"""A folder in the Hugging Face Hub's layout, which Transformers.js and sentence-transformers' ONNX backend open."""

import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from modeltool.core.errors import InputError
from modeltool.core.model import narrowed
from modeltool.load.data import processors
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.onnxfile.read import read_onnx
from modeltool.options.settings import Settings
from modeltool.stages.artifact import Artifact, Stage

FLOAT_FILE, QUANTIZED_FILE = "onnx/model.onnx", "onnx/model_quantized.onnx"
# Only what those readers use is copied: a training folder also holds logs and paths, which must not ship.
_COPIED = ("config.json", "*processor_config.json", "tokenizer.*", "tokenizer_config.json", "special_tokens_map.json",
           "added_tokens.json", "vocab.*", "merges.txt", "*.model", "modules.json", "sentence_*_config.json",
           "config_sentence_transformers.json")  # fmt: skip


@dataclass(frozen=True, eq=False, kw_only=True)
class HubFolder(OnnxModel):
    """A quantized graph that is saved with its float graph and its settings."""

    floating: OnnxModel
    source: Path  # the original's folder

    model_format: ClassVar[str] = "hub"

    def save(self, output: Path) -> None:
        (output / "onnx").mkdir(parents=True)
        for file in settings_files(self.source):
            (copy := output / file.relative_to(self.source)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        if self.inputs.takes_tokens and not (output / "tokenizer.json").exists():  # Transformers.js needs it
            processors.tokenizer(self.floating.inputs).save_pretrained(output)
        self.floating.save(output / FLOAT_FILE)
        super().save(output / QUANTIZED_FILE)


def read_hub_folder(folder: Path) -> OnnxModel:
    return read_onnx(folder / QUANTIZED_FILE)


def settings_files(source: Path) -> list[Path]:
    """The config, the processor's files, and the modules that follow a sentence-transformers encoder."""
    listing = source / "modules.json"
    modules = [entry["path"] for entry in json.loads(listing.read_bytes())[1:]] if listing.exists() else []
    inside = [name for name in modules if name and name == Path(name).name != ".."]
    found = [file for pattern in _COPIED for file in source.glob(pattern)]
    found += [file for name in inside for file in (source / name).glob("*")]
    return sorted({file for file in found if file.is_file()})


def hub_source(model: Any, settings: Settings) -> Path:
    """The model's own folder. Whatever would make the result differ from what that folder describes is refused."""
    if (
        model.path is None
        or not (model.path / "config.json").is_file()
        or "transformers" not in model.checkpoint.format
    ):
        raise InputError("--format hub needs a transformers or sentence-transformers model: hf:NAME, or its folder.")
    preprocess = model.inputs.preprocess
    changes = {
        "--uint8-input": settings.quantize.uint8_input,
        "--outputs": settings.model.outputs,
        "--output-name": settings.export.output_name,
        "--tokenizer": settings.data.tokenizer,
        "the flags that change the image processor": preprocess and preprocess.origin.startswith("the options"),
    }
    for flag in (flag for flag, is_given in changes.items() if is_given):
        raise InputError(f"The readers of a Hub folder use the model's own inputs and outputs. Leave out {flag}.")
    return model.path


def as_hub_folder(stages: list[Stage], source: Path) -> list[Stage]:
    """The stages, and one more that puts their float and their quantized model into a folder."""
    export = next(stage for stage in stages if stage.name == "export")
    floating: list[OnnxModel] = []

    def export_and_keep(artifact: Artifact) -> tuple[Artifact, Any]:
        artifact, report = export.run(artifact)
        floating.append(narrowed(artifact.model, OnnxModel))
        return artifact, report

    def collect(artifact: Artifact) -> tuple[Artifact, None]:
        model = narrowed(artifact.model, OnnxModel)
        folder = HubFolder(model.ir_model, model.manifest, model.label, floating=floating[0], source=source)
        return replace(artifact, model=folder), None

    return [
        *(replace(stage, run=export_and_keep) if stage is export else stage for stage in stages),
        Stage("hub", collect),
    ]
