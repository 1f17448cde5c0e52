"""The shape that every rewrite has, and the model that rewrites work on."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from modeltool.backends.costs import Costs
from modeltool.backends.deployed import costs_of
from modeltool.backends.graph_runner import fixed_batch
from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.load.data.dataset import Data
from modeltool.load.data.roles import set_aside
from modeltool.load.onnxfile.graph import Builder, copy_of, graph_inputs, redirect, set_operand
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.options.groups import QuantizeOptions
from modeltool.quantization.layers import Layer, is_layer
from modeltool.quantization.numerics.ranges import ActivationGrid
from modeltool.quantization.plan import STATIC, Plan
from modeltool.quantization.qdq.statistics import in_small_runs
from modeltool.quantization.samples import finite_inputs

Tensors = Mapping[str, torch.Tensor]
FEW_SAMPLES = 24
_MAY_GIVE_SEQUENCES = ("If", "Loop", "Optional", "SplitToSequence", "SequenceConstruct", "SequenceEmpty",
                       "SequenceErase", "SequenceInsert", "SequenceMap", "ZipMap")  # fmt: skip


@dataclass(eq=False)
class Draft:
    """A float model that is being rewritten in place, and what the rewrites have settled so far."""

    model: OnnxModel
    builder: Builder
    plan: Plan
    pinned: Collection[str]  # the layers whose precision the user chose
    open_modes: Collection[str]  # the layers that may take static or dynamic activations
    stored_integers: Collection[str]  # the layers that must keep their weights
    data: Data
    options: QuantizeOptions
    grids: dict[str, ActivationGrid] = field(default_factory=dict)  # of the tensors that need no calibration
    zero_points: dict[str, int] = field(default_factory=dict)  # for dynamic scaling, by the layer's key
    smoothed: int = 0  # tensors
    unsmoothed: set[str] = field(default_factory=set)  # layers that a rewrite made dense, and whose input is settled
    shapes: dict[ir.Value, tuple[int, ...]] = field(default_factory=dict)  # kept by `shape`; clear when they change

    @property
    def graph(self) -> ir.Graph:
        return self.model.graph

    @property
    def costs(self) -> Costs:
        return costs_of(self.options.deployment)

    def is_static(self, node: ir.Node | None) -> bool:
        """Whether the node is a layer that is to run on integers with calibrated activations."""
        precision = self.plan.layers.get(Layer(node).name) if node is not None and is_layer(node) else None
        return precision is not None and precision.mode == STATIC

    def editable(self, node: ir.Node | None) -> Layer | None:
        """The node as a convolution, if it is one whose weights may change."""
        layer = Layer(node) if node is not None and is_layer(node) else None
        return layer if layer and layer.is_conv and layer.name not in self.stored_integers else None

    def set_weights(self, layer: Layer, weight: np.ndarray, bias: np.ndarray | None = None) -> None:
        for position, role, array in ((1, "weight", weight), (2, "bias", bias)):
            if array is not None:
                array = np.ascontiguousarray(array, np.float32)
                set_operand(layer.node, position, self.builder.constant(f"{layer.name}.{role}", array))

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Make all that reads `old` read `new`, which has its shape, and remove the nodes that this leaves unread."""
        new.type, new.shape = new.type or old.type, new.shape or old.shape
        if old in self.shapes:
            self.shapes[new] = self.shapes[old]
        redirect(old, new, self.builder)
        unread = [old.producer()]
        for node in unread:
            if node and node.graph and not any(value.uses() or value.is_graph_output() for value in node.outputs):
                unread += [value.producer() for value in node.inputs if value]
                self.graph.remove(node, safe=True)

    def integers(self, wish: str, values: Any) -> ir.Value:
        return self.builder.constant(wish, np.array(values, np.int64))

    def shape(self, value: ir.Value) -> tuple[int, ...]:
        """The tensor's shape on a batch of two samples. Files often record none, so the model is run to see."""
        if value.const_value is not None:
            return tuple(value.const_value.shape.numpy())
        if value not in self.shapes:
            unseen = [value, *(output for node in self.graph for output in node.outputs)]  # or each would cost a run
            self.shapes = dict.fromkeys(unseen, ()) | self._observed_shapes()
        return self.shapes[value]

    def _observed_shapes(self) -> dict[ir.Value, tuple[int, ...]]:
        self.graph.sort()
        copy = copy_of(self.model.ir_model)
        builder, names = Builder(copy.graph), {}
        first_axis = builder.constant("axis", np.zeros(1, np.int64))  # so that no runner takes a shape for a batch
        for ours, theirs in zip(_tensors(self.graph), _tensors(copy.graph), strict=True):
            sizes = builder.node("Shape", [theirs], f"{theirs.name}_shape")
            names[ours] = builder.node("Unsqueeze", [sizes, first_axis], f"{theirs.name}_row").name
        runner = OnnxRunner(replace(self.model, ir_model=copy), inner=map(str, names.values()), optimise=False)
        found = runner(next(finite_inputs(self.data.in_batches_of(fixed_batch(graph_inputs(copy)) or 2))))
        return {value: tuple(found[str(name)][0].tolist()) for value, name in names.items()}

    def two_parts(self, values: list[ir.Value], count: int = FEW_SAMPLES) -> list[Iterator[Tensors]]:
        """These tensors on most of so many samples, and on a few others."""
        runner = OnnxRunner(self.model, inner=[value.name or "" for value in values])

        def tensors(part: Data) -> Iterator[Tensors]:
            for _, arrays in in_small_runs(runner, finite_inputs(part)):
                yield {name: torch.from_numpy(array) for name, array in arrays.items()}

        return list(map(tensors, set_aside(self.data.at_most(count), 1 / 3, FEW_SAMPLES // 3)))


def _tensors(graph: ir.Graph) -> list[ir.Value]:
    made = [value for node in graph if node.op_type not in _MAY_GIVE_SEQUENCES for value in node.outputs if value.name]
    return [value for value in (*graph.inputs, *made) if value.type is None or isinstance(value.type, ir.TensorType)]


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
    suits: Callable[[QuantizeOptions], bool] = lambda _: True  # many only shape the graph for one runtime's kernels
    is_tunable: bool = False  # on some machines the model may be faster without it


@dataclass(frozen=True)
class RewriteRecord:
    name: str
    applied: int  # places
    skipped: tuple[Skipped, ...]
