"""Telling what kind of model a name stands for."""

import os
from pathlib import Path
from typing import Any


def is_named(source: object) -> bool:
    """Whether the model is given by a path or a hub name, and not as a live module."""
    return isinstance(source, str | os.PathLike)


def is_file(source: Any) -> bool:
    return is_named(source) and not str(source).startswith("hf:")


def stem(source: Any) -> str:
    if not is_file(source):
        return str(source).partition("@")[0].rpartition("/")[2] if is_named(source) else "model"
    path = Path(source).expanduser().absolute()
    if path.is_dir():
        return path.resolve().name
    return Path(path.stem).stem if path.name.endswith((".pth.tar", ".pt.tar")) else path.stem
