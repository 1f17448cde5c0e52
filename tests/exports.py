"""torch.export takes seconds even for a tiny model, so tests may share its result for one and the same module."""

import hashlib
import io
import pickle
import sys
from pathlib import Path

import onnx
import onnx_ir as ir
import torch
from torch import nn

from modeltool.exporter.capture import with_torch_export

_graphs = {}


class _ByContent(pickle.Pickler):
    """Writes a tensor as its values, and a module's class as the text of the file that defines it."""

    def reducer_override(self, thing):
        if isinstance(thing, torch.Tensor):
            values = thing.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
            return str, (f"{thing.dtype} {thing.shape} {hashlib.sha256(values).hexdigest()}",)
        if isinstance(thing, type) and issubclass(thing, nn.Module):
            return str, (thing.__qualname__ + Path(thing.forward.__code__.co_filename).read_text(),)
        return NotImplemented


def _digest(*things):
    written = io.BytesIO()
    _ByContent(written).dump(things)
    return hashlib.sha256(written.getvalue()).digest()


def exported_once(module, inputs, outputs, axes, opset):
    shapes = {name: (array.shape, str(array.dtype)) for name, array in inputs.items()}
    try:
        key = _digest(module, repr((shapes, outputs, axes, opset)))
    except Exception:  # a module may hold anything, such as a lambda
        return with_torch_export(module, inputs, outputs, axes, opset)
    if key not in _graphs:
        graph, frozen = with_torch_export(module, inputs, outputs, axes, opset)
        _graphs[key] = ir.to_proto(graph).SerializeToString()
        return graph, frozen
    return ir.from_proto(onnx.load_from_string(_graphs[key])), []


def untraced(function):
    """Coverage's tracer is called for every frame, also of code that it does not measure. This spares a call that."""

    def call(*arguments, **keywords):
        tracer = sys.gettrace()
        sys.settrace(None)
        try:
            return function(*arguments, **keywords)
        finally:
            sys.settrace(tracer)

    return call
