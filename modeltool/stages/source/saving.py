"""Recording a step in a model's manifest, and looking at the model as a file."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from modeltool.load.checkpoint.read import Checkpoint
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.onnxfile.read import read_onnx


def after_step(result: Checkpoint, source: Checkpoint, step: str, **settings: Any) -> Checkpoint:
    return replace(result, manifest=result.manifest.after(step, source.origin, **settings), path=None)


@contextmanager
def as_written(model: OnnxModel, output: Path) -> Iterator[OnnxModel]:
    """The model read back from a scratch file, to check what `output` would hold before it exists."""
    with tempfile.TemporaryDirectory(prefix="modeltool-") as scratch:
        model.save(trial := Path(scratch, output.name))
        yield replace(read_onnx(trial), label=str(output))


def data_file(path: Path) -> Path | None:
    """The file beside an ONNX model that holds its weights, where they need one."""
    data = path.with_name(f"{path.name}.data")
    return data if data.exists() else None


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, data_file(path)) if file)
