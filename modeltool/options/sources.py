"""What the public functions take as a model and as data."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from modeltool.core.files import PathLike

if TYPE_CHECKING:
    from torch.nn import Module
else:  # commands on ONNX files import no torch
    Module = Any


class _Indexed(Protocol):
    def __getitem__(self, index: Any, /) -> Any: ...


ModelSource: TypeAlias = PathLike | Module
"""A checkpoint, an ONNX file, a folder, 'hf:owner/name', or a live module."""
DataSource: TypeAlias = PathLike | Iterable[Any] | _Indexed
"""A path, 'file.py:factory', arrays, an (inputs, labels) pair, a Dataset or a DataLoader."""
