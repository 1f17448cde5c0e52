"""Recording a step in a model's manifest, and measuring its file."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from modeltool.load.checkpoint.read import Checkpoint


def after_step(result: Checkpoint, source: Checkpoint, step: str, **settings: Any) -> Checkpoint:
    return replace(result, manifest=result.manifest.after(step, source.origin, **settings), path=None)


def data_file(path: Path) -> Path | None:
    """The file beside an ONNX model that holds its weights, where they need one."""
    data = path.with_name(f"{path.name}.data")
    return data if data.exists() else None


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, data_file(path)) if file)
