"""Where a command's result goes."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from modeltool.core.errors import InputError
from modeltool.core.files import PathLike, check_output, existing
from modeltool.core.formats import PROGRAMS, sniff


def is_named(source: object) -> bool:
    """Whether the model is given by a path or a hub name, and not as a live module."""
    return isinstance(source, str | os.PathLike)


def is_file(source: Any) -> bool:
    return is_named(source) and not str(source).startswith("hf:")


def is_program(source: Any) -> bool:
    """Whether the source is a TorchScript or torch.export archive."""
    return is_file(source) and sniff(existing(source, "The model")) in PROGRAMS


def is_onnx(source: Any) -> bool:
    """Whether the source opens as an ONNX graph: an ONNX file, or a program, which is converted."""
    return is_file(source) and sniff(existing(source, "The model")) in ("onnx", *PROGRAMS)


def format_of(output: PathLike | None) -> str | None:
    """The format that an output's suffix asks for, if it is one of ours: onnx or pth."""
    suffix = Path(output or "").suffix
    return "onnx" if suffix == ".onnx" else "pth" if suffix in (".pth", ".pt", ".ckpt", ".safetensors") else None


def stem(source: Any) -> str:
    if not is_file(source):
        return str(source).partition("@")[0].rpartition("/")[2] if is_named(source) else "model"
    path = Path(source).expanduser().absolute()
    if path.is_dir():
        return path.resolve().name
    return Path(path.stem).stem if path.name.endswith((".pth.tar", ".pt.tar")) else path.stem


def output_path(source: Any, output: PathLike | None, ending: str, other_inputs: Iterable[object] = ()) -> Path | None:
    """Where the result goes: `output`, or beside the model, or here for a hub model. None for a live module."""
    if output is None and not is_named(source):
        return None
    if output is None:
        folder = Path(source).expanduser().parent if is_file(source) else Path()
        output = folder / f"{stem(source)}{ending}"
    path = Path(output).expanduser()
    if format_of(path) == ("pth" if ending.endswith(".onnx") else "onnx"):
        kind = "an ONNX file" if ending.endswith(".onnx") else "a checkpoint"
        raise InputError(f"The result is {kind}, so it cannot be named '{path.name}'. Give -o another suffix.")
    inside = list(Path(source).iterdir()) if is_file(source) and Path(source).is_dir() else []
    return check_output(path, [source, *inside, *other_inputs])


def require_output(path: Path | None) -> Path:
    if path is None:
        raise InputError("A live module has no file name to go by. Pass output='model.onnx'.")
    return path
