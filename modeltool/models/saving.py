"""Writing a command's result, with one more step in its manifest."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from modeltool.checkpoint.assemble import TorchModel, save
from modeltool.checkpoint.read import Checkpoint
from modeltool.core.files import staged
from modeltool.onnxfile.model import OnnxModel
from modeltool.onnxfile.write import write_onnx


def after_step(result: Checkpoint, source: Checkpoint, step: str, **settings: Any) -> Checkpoint:
    return replace(result, manifest=result.manifest.after(step, source.origin, **settings), path=None)


def save_model(model: TorchModel | OnnxModel | Checkpoint, output: Path | None) -> str | None:
    """Returns the name of an ONNX model's external data file, where it needs one."""
    if output is None:
        return None
    if isinstance(model, OnnxModel):
        with staged(output) as scratch:
            return write_onnx(model.ir_model, model.manifest, scratch)
    save(model.checkpoint if isinstance(model, TorchModel) else model, output)
    return None


def size_of(path: Path) -> int:
    data = path.with_name(f"{path.name}.data")
    return path.stat().st_size + (data.stat().st_size if data.exists() else 0)
