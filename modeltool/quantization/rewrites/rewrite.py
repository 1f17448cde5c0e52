"""The shape that every rewrite has, and the model that rewrites work on."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
import torch

from modeltool.core.options import QuantizeOptions
from modeltool.data.dataset import Data
from modeltool.onnxfile.graph import Builder
from modeltool.onnxfile.model import OnnxModel
from modeltool.quantization.numerics.ranges import ActivationGrid
from modeltool.quantization.plan import Plan
from modeltool.quantization.qdq.statistics import in_small_runs
from modeltool.quantization.samples import finite_inputs, set_aside
from modeltool.runners.onnx_runner import OnnxRunner

Tensors = Mapping[str, torch.Tensor]
_SAMPLES = 24


@dataclass(eq=False)
class Draft:
    """A float model that is being rewritten in place, and what the rewrites have settled so far."""

    model: OnnxModel
    builder: Builder
    plan: Plan
    open_modes: Collection[str]  # the layers that may take static or dynamic activations
    stored_integers: Collection[str]  # the layers that must keep their weights
    data: Data
    options: QuantizeOptions
    grids: dict[str, ActivationGrid] = field(default_factory=dict)  # of the tensors that need no calibration
    zero_points: dict[str, int] = field(default_factory=dict)  # for dynamic scaling, by the layer's key
    smoothed: int = 0  # tensors

    def two_parts(self, values: list[ir.Value]) -> list[Iterator[Tensors]]:
        """These tensors on a few samples, and on a few others."""
        runner = OnnxRunner(self.model, inner=[value.name or "" for value in values])

        def tensors(part: Data) -> Iterator[Tensors]:
            for _, arrays in in_small_runs(runner, finite_inputs(part)):
                yield {name: torch.from_numpy(array) for name, array in arrays.items()}

        return list(map(tensors, set_aside(self.data.at_most(_SAMPLES), 1 / 3, _SAMPLES // 3)))


@dataclass(frozen=True)
class Skipped:
    layer: str
    reason: str


@dataclass(frozen=True)
class Rewrite:
    """`find` yields a match or a `Skipped` for each candidate. A match is applied before the next is sought."""

    name: str
    find: Callable[[Draft], Iterable[Any]]
    apply: Callable[[Any, Draft], None]


@dataclass(frozen=True)
class RewriteRecord:
    name: str
    applied: int  # places
    skipped: tuple[Skipped, ...]
