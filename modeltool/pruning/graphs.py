"""A graph on its way through pruning: its shapes, its coupled channels, and what is left of the original."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from modeltool.backends.costs import ShapeOf
from modeltool.backends.graph_runner import fixed_batch
from modeltool.core.examples import Arrays
from modeltool.load.data.dataset import Data
from modeltool.load.onnxfile.graph import Builder, copy_of, is_op, operand
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.options.groups import QuantizeOptions
from modeltool.pruning.branches import branches_of
from modeltool.pruning.surgery import cut, replace_operand
from modeltool.quantization.channels.groups import Coupling, Group, coupling_of
from modeltool.quantization.fixed_weights import fixed_layers
from modeltool.quantization.layers import Layer, layers_of
from modeltool.quantization.plan import Plan
from modeltool.quantization.rewrites.prepare import OF_ANY_TRANSFORMER, run_rewrite
from modeltool.quantization.rewrites.rewrite import Draft
from modeltool.quantization.simplification.gemm import make_gemms_plain
from modeltool.quantization.simplification.simplify import simplified
from modeltool.quantization.trainable.interpreter import Interpreter, Place, Run


@dataclass(frozen=True, eq=False)
class Kept:
    """Which of the original's channels a tensor still has."""

    axis: int
    channels: np.ndarray

    def of(self, original: Tensor) -> Tensor:
        return original.index_select(self.axis, torch.from_numpy(self.channels).to(original.device))


@dataclass(frozen=True, eq=False)
class Graph:
    """Tensors keep their names through pruning, so a name finds the same place in the original."""

    model: OnnxModel
    sample: Arrays  # a typical one, as a batch of one
    device: torch.device
    fixed: Mapping[str, str] = field(default_factory=dict)  # tensors that must keep their channels, and why
    kept: Mapping[str, Kept] = field(default_factory=dict)  # of each tensor that has lost some

    @functools.cached_property
    def layers(self) -> list[Layer]:
        return layers_of(self.model.graph)

    @functools.cached_property
    def learned_layers(self) -> list[Layer]:
        """Those that may change. The quantizer spares the weights of a formula only as long as it can tell them."""
        of_formulas = fixed_layers(self.layers)
        return [layer for layer in self.layers if layer.name not in of_formulas]

    @functools.cached_property
    def interpreter(self) -> Interpreter:
        return Interpreter(self.model.ir_model, self.layers, self.device)

    @property
    def fixed_batch(self) -> int | None:
        return fixed_batch(self.model.input_specs)

    def batch_of(self, count: int) -> Arrays:
        """The sample so many times, or as many as the graph's fixed batch holds."""
        return {name: array.repeat(self.fixed_batch or count, 0) for name, array in self.sample.items()}

    @functools.cached_property
    def shape(self) -> ShapeOf:
        """Each tensor's shape on one sample."""
        return self._shapes(1)

    @functools.cached_property
    def shape_in_a_batch(self) -> ShapeOf:
        """The same on two. With one, an axis of samples could be mistaken for one that broadcasts."""
        return self._shapes(2)

    def _shapes(self, count: int) -> ShapeOf:
        run = _Shapes(self.interpreter, self.interpreter.tensors(self.batch_of(count)))
        with torch.no_grad():
            run.outputs()
        return lambda value: run.shapes.get(value, ())

    @functools.cached_property
    def coupling(self) -> Coupling:
        return coupling_of(self.model.graph, self.shape_in_a_batch, self.fixed)

    @functools.cached_property
    def branches(self) -> dict[Group, set[ir.Node]]:
        """The groups that can go whole, and the nodes that go with each."""
        return branches_of(self.model.graph, self.coupling, self.shape_in_a_batch)

    def readers(self) -> list[Layer]:
        """The layers in which channels that can go come to an end."""
        ends = {(entry.node, entry.follows) for entry in self.coupling.operands}
        return [layer for layer in self.layers if (layer.node, layer.input) in ends]

    def changed(self, operands: Mapping[Place, np.ndarray], gone: Sequence[int] | np.ndarray = ()) -> "Graph":
        """The graph with these constants, and then without these units."""
        gone, kept = np.asarray(gone, np.int64), dict(self.kept)
        ir_model = cut(self.model.ir_model, self.coupling, gone, self.shape_in_a_batch, self.shape, operands)
        for value, channels in self.coupling.tensors.items():
            if not (stays := ~np.isin(channels.units, gone)).all():
                earlier = kept.get(value.name or "", Kept(channels.axis, np.arange(len(stays))))
                kept[value.name or ""] = Kept(channels.axis, earlier.channels[stays])
        return replace(self, model=replace(self.model, ir_model=ir_model, path=None), kept=kept)


class _Shapes(Run):
    def __init__(self, interpreter: Interpreter, inputs: list[Tensor]) -> None:
        super().__init__(interpreter, inputs, {})
        self.shapes = {value: tuple(tensor.shape) for value, tensor in self.values.items()}

    def write(self, value: ir.Value, result: Tensor) -> None:
        self.shapes[value] = tuple(result.shape)
        super().write(value, result)


def rewritten(graph: Graph, data: Data) -> Graph:
    """The graph without the work that its outputs do not need, such as all but one token of a last block."""
    model = replace(graph.model, ir_model=copy_of(graph.model.ir_model))
    draft = Draft(model, Builder(model.graph), Plan({}), (), (), (), data, QuantizeOptions())
    records = [run_rewrite(rewrite, draft) for rewrite in OF_ANY_TRANSFORMER]
    return replace(graph, model=model) if any(record.applied for record in records) else graph


def plain_graph(model: OnnxModel, sample: Arrays, device: torch.device) -> Graph:
    """The model in the quantizer's plain form, with a bias on each layer that can hold one."""
    ir_model = simplified(model)
    make_gemms_plain(ir_model)
    builder = Builder(ir_model.graph)
    for layer in layers_of(ir_model.graph):
        if is_op(layer.node, "Conv", "Gemm") and operand(layer.node, 2) is None:
            replace_operand(layer.node, 2, layer.bias_or_zeros(), builder)
    graph = Graph(replace(model, ir_model=ir_model, path=None), sample, device)
    read = [layer.input.name or "" for layer in graph.layers if layer not in graph.learned_layers]
    return replace(graph, fixed=dict.fromkeys(read, "the weights that read its channels come from a formula"))
