"""Recording a step in a model's manifest, and reading it back from the cache."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from modeltool.core.model import Model, narrowed
from modeltool.formats.base import Basis
from modeltool.formats.table import (
    format_at,
)
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.load.checkpoint.open import open_checkpoint
from modeltool.load.checkpoint.read import Checkpoint
from modeltool.load.onnxfile.read import read_onnx
from modeltool.options.groups import ModelOptions


def after_step(result: Checkpoint, source: Checkpoint, step: str, **settings: Any) -> Checkpoint:
    return replace(result, manifest=result.manifest.after(step, source.origin, **settings), path=None)


def data_file(path: Path) -> Path | None:
    """The file beside an ONNX model that holds its weights, where they need one."""
    data = path.with_name(f"{path.name}.data")
    return data if data.exists() else None


def restored(file: Path, source: Model) -> Model:
    """A stage's result from the cache, as the stage gave it. Its file is no origin of later models, so it has none."""
    if format_at(file).basis is Basis.GRAPH:
        return replace(read_onnx(file), label=source.label, path=None, samples=source.samples)
    checkpoint = replace(open_checkpoint(file, ModelOptions()), label=source.label, path=None)
    return narrowed(source, TorchModel).with_checkpoint(checkpoint)
