"""What a model's outputs depend on: the gradient of a random projection of them, at the tensors around its layers."""

from collections.abc import Callable, Collection

import onnx_ir as ir
import torch
from torch import Tensor

from modeltool.core.examples import Arrays
from modeltool.pruning.graphs import Graph
from modeltool.quantization.trainable.interpreter import Run

# From a batch's outputs, the weight of each value's squared error.
Weigh = Callable[[list[Tensor]], list[Tensor]]


class _Watched(Run):
    def __init__(self, graph: Graph, inputs: Arrays, readers: Collection[ir.Node]) -> None:
        super().__init__(graph.interpreter, graph.interpreter.tensors(inputs), {})
        self._readers, self._layers = readers, {layer.node for layer in graph.layers}
        self.read_by: dict[ir.Node, Tensor] = {}
        self.made_by: dict[ir.Node, Tensor] = {}

    def read(self, node: ir.Node, position: int, value: ir.Value) -> Tensor:
        found = self.values[value]
        if position == 0 and node in self._readers:  # a view of its own gets the gradient through this reader alone
            found = self.read_by[node] = found.view_as(found)
        return found

    def write(self, value: ir.Value, result: Tensor) -> None:
        if (node := value.producer()) in self._layers and node is not None:
            self.made_by[node] = result.requires_grad_()
        super().write(value, result)


def at_inputs(
    graph: Graph, inputs: Arrays, weigh: Weigh, random: torch.Generator
) -> dict[ir.Node, tuple[Tensor, Tensor]]:
    """For each layer that reads channels that can go: its input, and the gradient there."""
    run = _Watched(graph, inputs, {layer.node for layer in graph.readers()})
    gradients = _gradients(run, run.read_by, weigh, random)
    return {node: (run.read_by[node].detach(), gradient) for node, gradient in gradients.items()}


def at_outputs(graph: Graph, inputs: Arrays, weigh: Weigh, random: torch.Generator) -> dict[ir.Node, Tensor]:
    run = _Watched(graph, inputs, ())
    return _gradients(run, run.made_by, weigh, random)


@torch.enable_grad()
def _gradients(
    run: Run, watched: dict[ir.Node, Tensor], weigh: Weigh, random: torch.Generator
) -> dict[ir.Node, Tensor]:
    """With random signs, the square of a gradient's product with a change estimates the change's weighted error."""
    outputs, terms = run.outputs(), []
    for output, weights in zip(outputs, weigh([output.detach() for output in outputs]), strict=True):
        if output.requires_grad:
            signs = (2 * torch.randint(2, output.shape, generator=random) - 1).to(output.device)
            terms.append((output.nan_to_num(0, 0, 0) * signs * weights.sqrt()).sum())
    found = torch.autograd.grad(torch.stack(terms).sum(), list(watched.values()), materialize_grads=True)
    return {node: gradient.nan_to_num(0, 0, 0) for node, gradient in zip(watched, found, strict=True)}
