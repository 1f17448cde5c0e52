"""The weights that an ONNX file keeps in files beside it."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from modeltool.core.errors import InputError
from modeltool.core.formats import cut_off
from modeltool.load.onnxfile.graph import stored_tensors


class _BrieflyMapped(ir.ExternalTensor):
    """Its file is mapped only while one of its arrays lives. Windows neither renames nor removes a mapped file."""

    def numpy(self) -> np.ndarray:
        return _same_data(ir.ExternalTensor, self).numpy()

    def __array__(self, dtype: Any = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def tobytes(self) -> bytes:
        return _same_data(ir.ExternalTensor, self).tobytes()


def _same_data(kind: type[ir.ExternalTensor], tensor: ir.ExternalTensor) -> ir.ExternalTensor:
    place = (tensor.location, tensor.offset, tensor.length)
    return kind(*place, tensor.dtype, shape=tensor.shape, name=tensor.name or "", base_dir=tensor.base_dir)


def map_briefly(ir_model: ir.Model) -> ir.Model:
    """Stop the model's initializers from keeping their files mapped, and a descriptor open for each."""
    for graph in ir_model.graphs():
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = _same_data(_BrieflyMapped, value.const_value)
    return ir_model


def load_graph(file: Path) -> ir.Model:
    """A file as it is, whose weights are read when they are asked for and do not add up in memory."""
    return map_briefly(ir.load(file))


def external_tensors(ir_model: ir.Model) -> list[ir.ExternalTensor]:
    return [tensor for tensor in stored_tensors(ir_model).values() if isinstance(tensor, ir.ExternalTensor)]


def external_files(ir_model: ir.Model) -> set[Path]:
    return {Path(tensor.path) for tensor in external_tensors(ir_model)}


def check_data_file(tensor: ir.ExternalTensor, path: Path) -> None:
    file = path.parent / tensor.location
    # A hub cache links the model and its data into one other folder.
    if not any(file.resolve().is_relative_to(home) for home in (path.parent.resolve(), path.resolve().parent)):
        raise InputError(
            f"'{path}' keeps its weights in '{tensor.location}', outside its own folder, where a model file may not "
            "point. Save it again with its data file beside it."
        )
    if not file.is_file():
        raise InputError(f"'{path}' keeps its weights in '{file.name}', which is missing. Copy it too.")
    if file.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        raise cut_off(file)
