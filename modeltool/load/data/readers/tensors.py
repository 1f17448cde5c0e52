"""Tensors saved with torch.save."""

import zipfile
from pathlib import Path

from modeltool.core.errors import InputError, brief
from modeltool.load.data.arrays import as_arrays, from_arrays
from modeltool.load.data.source import ReadRequest, Source


def read_tensors(path: Path, request: ReadRequest) -> Source:
    import torch

    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged or unsafe pickle can fail with any exception
        raise InputError(
            f"'{path}' does not hold plain tensors ({brief(error, 80)}). Save (inputs, labels) with torch.save."
        ) from error
    return from_arrays(as_arrays(tuple(saved) if isinstance(saved, list) else saved) or {}, request, path)
