"""Turning a module into an ONNX graph with either of torch's exporters."""

import contextlib
import io
import logging
import re
import tempfile
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import onnx_ir as ir
import torch
from torch import nn

from modeltool.core.examples import Arrays
from modeltool.load.checkpoint.calling import call
from modeltool.load.onnxfile.graph import restore_lost_constants

Axes = Mapping[str, Mapping[int, str]]  # input name → axis → the name of its size
Captured = tuple[ir.Model, list[str]]  # the graph, and the lines of code at which it follows only one path
_TO_PYTHON = ("__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy")


class _Flat(nn.Module):
    """Wraps a module so that it takes tensors and returns a tuple of tensors."""

    def __init__(self, inner: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.inner, self.names = inner, list(names)

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(call(self.inner, self.names, inputs).values())


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    """Hide what the exporters log, warn and print, which includes whole graphs when one fails."""
    level, sink = logging.root.manager.disable, io.StringIO()
    logging.disable(logging.CRITICAL)
    no_dump = mock.patch.object(torch._C, "_jit_onnx_log", create=True)  # it writes from C++, past any redirection
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(sink), contextlib.redirect_stderr(sink), no_dump:
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def _export(module: nn.Module, inputs: Arrays, outputs: Sequence[str], opset: int, **options: Any) -> Any:
    # A TorchScript module cannot be traced from outside, and the exporter flattens its results itself.
    flat = module if isinstance(module, torch.jit.ScriptModule) else _Flat(module, list(inputs)).eval()
    example = tuple(map(torch.tensor, inputs.values()))
    with _silence():
        return torch.onnx.export(
            flat, example, input_names=list(inputs), output_names=list(outputs), opset_version=opset, **options
        )


def with_torch_export(module: nn.Module, inputs: Arrays, outputs: Sequence[str], axes: Axes, opset: int) -> Captured:
    shapes = tuple(dict(axes[key]) for key in inputs)
    free = (shapes,) if any(shapes) else None
    model = _export(module, inputs, outputs, opset, dynamo=True, verbose=False, dynamic_shapes=free).model
    restore_lost_constants(model)
    return model, []


def with_torchscript(module: nn.Module, inputs: Arrays, outputs: Sequence[str], axes: Axes, opset: int) -> Captured:
    free = {name: dict(sizes) for name, sizes in axes.items()}
    with tempfile.TemporaryDirectory(prefix="modeltool-") as scratch, _frozen_values(len(inputs)) as frozen:
        path = Path(scratch, "model.onnx")
        _export(module, inputs, outputs, opset, f=str(path), dynamo=False, dynamic_axes=free)
        return ir.external_data.load_to_model(ir.load(path)), frozen


@contextlib.contextmanager
def _frozen_values(inputs: int) -> Iterator[list[str]]:
    """List the lines of code at which a trace takes a Python value from the inputs, and so keeps only one path."""
    places: list[str] = []

    def watched(name: str) -> Any:
        convert = getattr(torch.Tensor, name)

        def converting(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if torch.jit.is_tracing() and _comes_from_inputs(torch._C._get_value_trace(tensor), inputs):  # type: ignore[attr-defined]
                caller = traceback.extract_stack(limit=2)[0]
                if not (caller.line or "").startswith("assert"):
                    places.append(f"{Path(caller.filename).name}, line {caller.lineno}")
            return convert(tensor, *args, **kwargs)

        return converting

    with mock.patch.multiple(torch.Tensor, **{name: watched(name) for name in _TO_PYTHON}):
        yield places


def _comes_from_inputs(value: Any, inputs: int) -> bool:
    """Whether a traced value depends on more of the inputs than their sizes. The weights follow the inputs."""
    waiting, seen = [value], set()
    for value in waiting:
        if (kind := value.node().kind()) == "prim::Param" and value.offset() < inputs:
            return True
        if value.unique() not in seen and kind not in ("aten::size", "aten::numel", "aten::_shape_as_tensor"):
            seen.add(value.unique())
            waiting += value.node().inputs()
    return False


def root_cause(error: BaseException) -> str:
    """Return the innermost message of an exporter's error, without the pages of advice around it."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = re.sub(r"\x1b\[\d+m", "", str(error)).strip().partition("\n")[0][:240]
    return f"{type(error).__name__}: {text}"
