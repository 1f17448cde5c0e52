"""The weights that an ONNX file keeps in files beside it."""

from pathlib import Path

import onnx_ir as ir

from modeltool.core.errors import InputError
from modeltool.core.formats import cut_off
from modeltool.load.onnxfile.graph import stored_tensors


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
