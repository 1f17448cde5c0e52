"""Running an ONNX graph in torch, node by node, with gradients."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx.reference import ReferenceEvaluator
from torch import Tensor

from modeltool.backends.base import Runner
from modeltool.backends.graph_runner import fixed_batch
from modeltool.core.devices import float32_precision
from modeltool.core.errors import InputError, brief, some
from modeltool.core.examples import Arrays
from modeltool.core.spec import TensorSpec
from modeltool.load.onnxfile.graph import RECURRENT_TYPES, constant, graph_inputs, is_op
from modeltool.quantization.layers import Layer
from modeltool.quantization.trainable.operators import OPERATORS
from modeltool.verify.difference import differences, worst_fidelity

Place = tuple[ir.Node, int]  # one input of a node
_SAME_DB = 50


class Interpreter:
    """A graph with its constants on a device. A gradient must be able to reach the outputs of `layers`."""

    def __init__(self, ir_model: ir.Model, layers: Sequence[Layer], device: torch.device) -> None:
        self.graph, self.device, self.specs = ir_model.graph, device, graph_inputs(ir_model)
        _require_gradients(self.graph, layers, self.specs)
        self.nodes = list(self.graph)
        self.constants = {
            value: torch.tensor(constant(value), device=device) for value in self.graph.initializers.values()
        }
        self.last_readers = {value: node for node in self.nodes for value in node.inputs if value is not None}
        self._evaluators = {node: _evaluator(node) for node in self.nodes if not is_op(node, *OPERATORS)}

    def tensors(self, inputs: Mapping[str, Tensor] | Arrays) -> list[Tensor]:
        """A batch in the order and the types of the graph's inputs."""
        names = [spec.name for spec in self.specs]
        given = [inputs[name] for name in names] if inputs.keys() >= set(names) else list(inputs.values())
        tensors = (one if isinstance(one, Tensor) else torch.tensor(one, device=self.device) for one in given)
        return [tensor.to(getattr(torch, spec.dtype)) for tensor, spec in zip(tensors, self.specs, strict=True)]

    def in_parts(self, inputs: list[Tensor], run: Callable[[list[Tensor]], list[Tensor]]) -> list[Tensor]:
        """Run a batch of any size, where the graph may take only one size."""
        count, size = len(inputs[0]), fixed_batch(self.specs)
        if size is None or size == count:
            return run(inputs)
        rows = [[min(at, count - 1) for at in range(start, start + size)] for start in range(0, count, size)]
        parts = [run([tensor[chosen] for tensor in inputs]) for chosen in rows]
        return [torch.cat(column)[:count] for column in zip(*parts, strict=True)]

    def evaluate(self, node: ir.Node, inputs: list[Tensor | None]) -> list[Tensor]:
        if node not in self._evaluators:
            results = OPERATORS[node.op_type](node, *inputs)
            return [results] if isinstance(results, Tensor) else list(results)
        # An operator that needs no gradient, such as those on shapes and masks, runs in ONNX's own implementation.
        given = zip(node.inputs, inputs, strict=True)
        feeds = {value.name: tensor.detach().cpu().numpy() for value, tensor in given if value and tensor is not None}
        return [
            torch.tensor(np.asarray(result), device=self.device) for result in self._evaluators[node].run(None, feeds)
        ]


class Run:
    """One batch on its way through a graph. `operands` stand in for the constants at these places.

    A tensor is dropped after its last reader. A subclass may change what a node reads and what it gives.
    """

    def __init__(self, interpreter: Interpreter, inputs: list[Tensor], operands: Mapping[Place, Tensor]) -> None:
        self.interpreter, self.operands, self._next = interpreter, operands, 0
        self.values = interpreter.constants | dict(zip(interpreter.graph.inputs, inputs, strict=True))

    def read(self, node: ir.Node, position: int, value: ir.Value) -> Tensor:
        return self.values[value]

    def write(self, value: ir.Value, result: Tensor) -> None:
        self.values[value] = result

    def drop(self, value: ir.Value) -> None:
        self.values.pop(value, None)

    def up_to(self, stop: ir.Node | None) -> None:
        """Run the nodes before this one, or all that are left."""
        nodes = self.interpreter.nodes
        while self._next < len(nodes) and nodes[self._next] is not stop:
            self.step()

    def step(self) -> list[Tensor]:
        """Run the next node, and give its results."""
        node, given = self.interpreter.nodes[self._next], list[Tensor | None]()
        for position, value in enumerate(node.inputs):
            if value is None or (node, position) in self.operands:
                given.append(self.operands.get((node, position)))
            else:
                given.append(self.read(node, position, value))
        if (node, len(given)) in self.operands:  # a bias that the graph does not have yet
            given.append(self.operands[node, len(given)])
        results = self.interpreter.evaluate(node, given)
        for value, result in zip(node.outputs, results, strict=False):
            self.write(value, result)
        for value in node.inputs:
            if value is not None and self.interpreter.last_readers[value] is node and not value.is_graph_output():
                self.drop(value)
        self._next += 1
        return results

    def outputs(self) -> list[Tensor]:
        self.up_to(None)
        return [self.values[value] for value in self.interpreter.graph.outputs]


def require_same_function(interpreter: Interpreter, reference: Runner, inputs: Arrays) -> None:
    """Torch must compute what the runtime does."""
    expected = reference(inputs)
    try:
        with torch.no_grad(), float32_precision():
            outputs = interpreter.in_parts(
                interpreter.tensors(inputs), lambda part: Run(interpreter, part, {}).outputs()
            )
    except (RuntimeError, ValueError, TypeError, IndexError, KeyError, NotImplementedError) as error:
        raise InputError(
            f"The model cannot be trained: torch does not run it ({brief(error)}). Use quantize."
        ) from error
    found = {name: output.cpu().numpy() for name, output in zip(expected, outputs, strict=True)}
    if worst_fidelity(differences([(expected, found)])) < _SAME_DB:
        raise InputError(
            "The model cannot be trained: torch computes one of its operators otherwise than the runtime does, "
            "such as a cubic Resize. Use quantize."
        )


def _evaluator(node: ir.Node) -> Any:
    inputs, outputs = ([onnx.helper.make_empty_tensor_value_info(name) for name in names] for names in (
        dict.fromkeys(value.name or "" for value in node.inputs if value), [value.name or "" for value in node.outputs]
    ))  # fmt: skip
    graph = onnx.helper.make_graph([ir.serde.serialize_node(node)], "node", inputs, outputs)
    return ReferenceEvaluator(graph, opsets=dict(node.graph.opset_imports) if node.graph else None)


def _require_gradients(graph: ir.Graph, layers: Sequence[Layer], specs: Sequence[TensorSpec]) -> None:
    """Refuse a graph with an operator that the gradient would have to cross, and that has no row."""
    reached, missing = {layer.node.outputs[0] for layer in layers}, []
    for node in graph:
        is_reached = not reached.isdisjoint(node.inputs) and not is_op(node, "Shape")
        holds_graphs = any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values())
        if not is_op(node, *OPERATORS) and (is_reached or holds_graphs or node.domain or is_op(node, *RECURRENT_TYPES)):
            missing.append(node.op_type)
        reached.update(node.outputs if is_reached else ())
    if missing:
        raise InputError(
            f"The model cannot be trained: modeltool has no gradient for its {some(dict.fromkeys(missing))}. "
            "Use quantize, which needs none."
        )
    if any(spec.batch_axis != 0 for spec in specs):
        raise InputError(
            "The model cannot be trained: one of its inputs does not have the samples first. Use quantize."
        )
