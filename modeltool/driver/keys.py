"""Digests of what a stage depends on. They follow content, never a path or a time."""

import functools
import hashlib
import inspect
import os
import sys
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from modeltool.core.cpu import this_cpu
from modeltool.core.files import sha256
from modeltool.core.model import Model, digest
from modeltool.core.usercode import import_callable
from modeltool.core.version import VERSION
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.load.data.dataset import Data
from modeltool.load.data.source import Source
from modeltool.load.libraries.table import is_library
from modeltool.options.settings import Settings

_PACKAGE = Path(__file__).resolve().parent.parent
_LIBRARY_FOLDERS = [_PACKAGE, *(Path(sysconfig.get_path(kind)).resolve() for kind in ("stdlib", "purelib", "platlib"))]
_LIBRARIES = ("torch", "torchvision", "timm", "transformers", "onnx", "onnx-ir", "onnxscript", "onnxruntime",
              "onnxruntime-gpu", "openvino", "ai-edge-litert", "numpy", "pillow")  # fmt: skip


def versions() -> dict[str, str]:
    found = {name: distribution.version for name in _LIBRARIES for distribution in metadata.distributions(name=name)}
    return {"modeltool": VERSION, "python": sys.version.split()[0], **found}


@functools.cache
def environment() -> str:
    """A digest of our code, the libraries' versions, and the CPU, whose kernels decide the last bits."""
    return digest(versions(), this_cpu().features, [sha256(path) for path in sorted(_PACKAGE.rglob("*.py"))])


@dataclass(frozen=True)
class UserCode:
    """The user's functions and layers, and the folders from which they may import more."""

    files: frozenset[Path]
    roots: frozenset[Path]

    def imported(self) -> set[Path]:
        """Their own files, and every file that has been imported from beside them so far."""
        modules = (vars(module).get("__file__") for module in list(sys.modules.values()) if module and self.roots)
        paths = [(_resolved(os.path.dirname(os.path.abspath(name))), name) for name in modules if isinstance(name, str)]
        folders = {folder for folder in {folder for folder, _ in paths} if self._holds(folder)}
        beside = {Path(name).resolve() for folder, name in paths if folder in folders}
        return {path for path in beside | self.files if path.is_file()}

    def _holds(self, folder: Path) -> bool:
        return any(
            not any(folder.is_relative_to(library) and not root.is_relative_to(library) for library in _LIBRARY_FOLDERS)
            for root in self.roots
            if folder.is_relative_to(root)
        )

    def digest(self) -> str:
        return digest(sorted(map(sha256, self.imported())))


@functools.cache
def _resolved(folder: str) -> Path:
    return Path(folder).resolve()  # cached, since thousands of modules are imported


def user_code(model: Model, settings: Settings, references: Iterable[Any], near: Path) -> UserCode:
    given = [settings.model.arch, settings.data.preprocess, settings.score.metric, settings.score.decode, *references]
    named = [
        source
        for source in given
        if isinstance(source, str) and not source.startswith("hf:") and not is_library(source)
    ]
    things: list[Any] = [import_callable(name, "the code") for name in named if ":" in name and not Path(name).exists()]
    roots = {near.resolve(), *(_root(path) for thing in things if (path := _file(thing)))} if things else set()
    things += {type(part) for part in model.module.modules()} if isinstance(model, TorchModel) else ()
    return UserCode(frozenset(filter(None, map(_file, things))), frozenset(roots) - set(_LIBRARY_FOLDERS))


def _file(thing: Any) -> Path | None:
    name = getattr(inspect.getmodule(thing), "__file__", None)
    return Path(name).resolve() if name else None


def _root(path: Path) -> Path:
    """The folder of the outermost package that holds the file, or the file's own."""
    folder = path.parent
    while (folder / "__init__.py").is_file() and (folder.parent / "__init__.py").is_file():
        folder = folder.parent
    return folder


def data_digest(data: Data | None) -> str | None:
    """A digest of the samples and their labels, in their order."""
    if data is None:
        return None
    if len(data.heads) > 1:
        return digest({name: data_digest(data.of_head(name)) for name in data.heads})
    hasher, source = hashlib.sha256(), data.source

    def add(value: Any) -> None:
        content = value if isinstance(value, bytes) else np.asarray(value).tobytes()
        hasher.update(hashlib.sha256(content).digest())

    if isinstance(source, Source) and data.indices is not None:
        for at in data.indices.tolist():
            try:
                values = [*source.inputs(at).values(), *([source.target(at)] if source.target else [])]
            except OSError:  # reading the data reports or skips it
                values = []
            for value in (*values, *([] if source.labels is None else [source.labels[at]])):
                add(value)
        return digest(hasher.hexdigest(), source.class_names, source.index_names, source.coco)
    for batch in data.batches():
        for value in (*batch.inputs.values(), *(batch.targets or ())):
            add(value)
    return hasher.hexdigest()
