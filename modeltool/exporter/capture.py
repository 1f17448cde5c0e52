"""Turning a module into an ONNX graph with either of torch's exporters."""

import contextlib
import io
import logging
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import onnx_ir as ir
import torch
from torch import nn
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from modeltool.core.examples import Arrays
from modeltool.load.checkpoint.calling import call
from modeltool.load.onnxfile.graph import restore_lost_constants

Axes = Mapping[str, Mapping[int, str]]  # input name → axis → the name of its size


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


def with_torch_export(module: nn.Module, inputs: Arrays, outputs: Sequence[str], axes: Axes, opset: int) -> ir.Model:
    shapes = tuple(dict(axes[key]) for key in inputs)
    free = (shapes,) if any(shapes) else None
    model = _export(module, inputs, outputs, opset, dynamo=True, verbose=False, dynamic_shapes=free).model
    restore_lost_constants(model)
    return model


def with_torchscript(module: nn.Module, inputs: Arrays, outputs: Sequence[str], axes: Axes, opset: int) -> ir.Model:
    free = {name: dict(sizes) for name, sizes in axes.items()}
    with tempfile.TemporaryDirectory(prefix="modeltool-") as scratch:
        path = Path(scratch, "model.onnx")
        _export(module, inputs, outputs, opset, f=str(path), dynamo=False, dynamic_axes=free)
        return ir.external_data.load_to_model(ir.load(path))


def _causes(error: BaseException | None) -> list[BaseException]:
    return [] if error is None else [error, *_causes(error.__cause__)]


def root_cause(error: BaseException) -> str:
    """Return the innermost message of an exporter's error, without the pages of advice around it."""
    cause = _causes(error)[-1]
    text = re.sub(r"\x1b\[\d+m", "", str(cause)).strip().partition("\n")[0][:240]
    return f"{type(cause).__name__}: {text}"


def reads_values(error: BaseException) -> bool:
    """Whether the export failed because the model's code needs a tensor's value."""
    return any(
        isinstance(cause, GuardOnDataDependentSymNode | DataDependentOutputException) for cause in _causes(error)
    )
