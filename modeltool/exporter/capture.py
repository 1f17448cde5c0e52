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

import numpy as np
import onnx_ir as ir
import torch
from torch import nn

from modeltool.checkpoint.calling import call

Axes = Mapping[str, Mapping[int, str]]  # input name → axis → the name of its size


class _Flat(nn.Module):
    """Tensors in, a tuple of tensors out."""

    def __init__(self, inner: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.inner, self.names = inner, list(names)

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(call(self.inner, self.names, inputs).values())


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    """The exporters log, warn and print whole graphs, most of all when the other one would succeed."""
    level, sink = logging.root.manager.disable, io.StringIO()
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(sink), contextlib.redirect_stderr(sink):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def with_torch_export(
    module: nn.Module, inputs: Mapping[str, np.ndarray], outputs: Sequence[str], axes: Axes, opset: int
) -> ir.Model:
    shapes = tuple(dict(axes[key]) for key in inputs)
    with _silence():
        program = torch.onnx.export(
            _Flat(module, list(inputs)).eval(),
            tuple(map(torch.tensor, inputs.values())),
            dynamo=True,
            verbose=False,
            input_names=list(inputs),
            output_names=list(outputs),
            opset_version=opset,
            dynamic_shapes=(shapes,) if any(shapes) else None,
        )
    assert program is not None
    return program.model


def with_torchscript(
    module: nn.Module, inputs: Mapping[str, np.ndarray], outputs: Sequence[str], axes: Axes, opset: int
) -> ir.Model:
    with _silence(), tempfile.TemporaryDirectory(prefix="modeltool-") as scratch:
        path = Path(scratch, "model.onnx")
        torch.onnx.export(
            _Flat(module, list(inputs)).eval(),
            tuple(map(torch.tensor, inputs.values())),
            str(path),
            dynamo=False,
            input_names=list(inputs),
            output_names=list(outputs),
            opset_version=opset,
            dynamic_axes={name: dict(free) for name, free in axes.items()},
        )
        return ir.external_data.load_to_model(ir.load(path))


def root_cause(error: BaseException) -> str:
    """The exporters wrap an error in pages of advice. This is the innermost message."""
    chain: list[Any] = [error]
    while chain[-1].__cause__ is not None:
        chain.append(chain[-1].__cause__)
    text = re.sub(r"\x1b\[\d+m", "", str(chain[-1])).strip().partition("\n")[0][:240]
    return f"{type(chain[-1]).__name__}: {text}"
