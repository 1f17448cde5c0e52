"""Running a calibrated graph in torch, with every rounding of its plan."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx.reference import ReferenceEvaluator
from torch import Tensor, nn

from modeltool.backends.graph_runner import fixed_batch
from modeltool.core.errors import InputError, some
from modeltool.load.checkpoint.student import Student, Trained
from modeltool.load.onnxfile.describe import node_tensors
from modeltool.load.onnxfile.graph import RECURRENT_TYPES, constant, graph_inputs, is_op, key, layer_name
from modeltool.options.filters import TensorInfo
from modeltool.quantization.calibrated import Calibrated
from modeltool.quantization.layers import Layer
from modeltool.quantization.plan import Plan
from modeltool.quantization.qdq import embeddings
from modeltool.quantization.qdq.drift import is_linear_resize, truncated
from modeltool.quantization.qdq.dynamic import lowest_value
from modeltool.quantization.qdq.placement import has_int8_kernels
from modeltool.quantization.trainable.operators import OPERATORS
from modeltool.quantization.trainable.rounding import RoundedLayer, RoundedTensor, rounded_by_row

_USUAL_RATE = 0.002  # of the gains, the biases and the ranges
_WEIGHT_RATE = 5  # weights are counted in steps, and must cross half of one to change at all


class Simulation(nn.Module):
    def __init__(self, calibrated: Calibrated, plan: Plan, device: torch.device) -> None:
        super().__init__()
        graph, placement = calibrated.model.graph, calibrated.place(plan)
        self.calibrated, self.graph, self.rounds = calibrated, graph, True
        self.specs = graph_inputs(calibrated.model.ir_model)
        _require_gradients(graph, placement.layers, self.specs)
        solutions, layers = calibrated.solutions(graph, placement, plan), {}
        for layer in placement.layers:
            solution, grid = solutions[layer.node], calibrated.grids.get(layer.input.name or "")
            limits = calibrated.limits(layer, solution.bits, layer.node in placement.on_integers, device)
            limits = replace(limits, pair=None) if solution.as_unsigned else limits
            step = grid.scale if grid and layer.node in placement.integer else None
            layers[layer.node] = RoundedLayer(layer, solution, limits, step)
        grids = {value: calibrated.grids[value.name or ""] for value in placement.grids}
        # A runtime fuses a Clip only while the grid stays inside it, and exact pixels have steps of 1.
        fixed = {grid for value, grid in grids.items() if is_op(value.producer(), "Clip", "Sigmoid", "HardSigmoid")}
        rounders = {grid: RoundedTensor(grid, grid not in fixed and grid.scale != 1) for grid in grids.values()}
        self.trained = nn.ModuleList([*layers.values(), *rounders.values()]).to(device)
        self.layers, self.rounders = layers, {value: rounders[grid] for value, grid in grids.items()}
        self.rounded_uses = {tuple(use) for value in grids for use in placement.rounded_uses(value)}
        self.row_grids = {
            layer.node: (calibrated.zero_point(layer), lowest_value(layer.input)) for layer in placement.dynamic
        }
        arrays = {value: constant(value) for value in graph.initializers.values()}
        self.constants = {value: torch.tensor(array, device=device) for value, array in arrays.items()}
        self.tables = {
            node: torch.tensor(np.multiply(*embeddings.rounded_table(node, bits)), device=device)
            for node in embeddings.lookups(graph)
            if (bits := plan.layers[layer_name(node)].bits)
        }
        self.others = {node: _evaluator(node) for node in graph if not is_op(node, *OPERATORS)}

    def forward(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        names = [spec.name for spec in self.specs]
        given = [inputs[name] for name in names] if inputs.keys() >= set(names) else list(inputs.values())
        given = [tensor.to(getattr(torch, spec.dtype)) for tensor, spec in zip(given, self.specs, strict=True)]
        operands, count = dict(self._operands()) if self.rounds else {}, len(given[0])
        if (size := fixed_batch(self.specs)) in (None, count):
            return self._run(given, operands)
        rows = [[min(at, count - 1) for at in range(start, start + size)] for start in range(0, count, size)]
        parts = [self._run([tensor[chosen] for tensor in given], operands) for chosen in rows]
        return [torch.cat(column)[:count] for column in zip(*parts, strict=True)]

    def _operands(self) -> Iterator[tuple[tuple[ir.Node, int], Tensor]]:
        """The rounded weights and the trained biases, by the node and the position that read them."""
        yield from (((node, 0), table) for node, table in self.tables.items())
        for node, rounded in self.layers.items():
            yield (node, 1), rounded.weight()
            if (slot := rounded.layer.bias_slot) is not None and (bias := rounded.real_bias()) is not None:
                yield slot, bias

    def _run(self, inputs: list[Tensor], operands: dict[tuple[ir.Node, int], Tensor]) -> list[Tensor]:
        values = self.constants | dict(zip(self.graph.inputs, inputs, strict=True))
        rounded: dict[ir.Value, Tensor] = {}
        readers_left = {value: len(value.uses()) for node in self.graph for value in node.outputs}

        def read(node: ir.Node, position: int) -> Tensor | None:
            value = node.inputs[position] if position < len(node.inputs) else None
            if value is None or (node, position) in operands:
                return operands.get((node, position))
            found = values[value]
            if self.rounds and (node, position) in self.rounded_uses:
                found = rounded[value] = rounded[value] if value in rounded else self.rounders[value](found)
            if self.rounds and position == 0 and node in self.row_grids:
                found = rounded_by_row(found, *self.row_grids[node])
            readers_left[value] = readers_left.get(value, -1) - 1
            if not readers_left[value] and not value.is_graph_output():  # or every tensor would stay to the end
                del values[value]
                rounded.pop(value, None)
            return found

        for node in self.graph:
            given = [read(node, position) for position in range(max(len(node.inputs), 3 * ((node, 2) in operands)))]
            results: Any = self._other(node, given) if node in self.others else OPERATORS[node.op_type](node, *given)
            if self.rounds and is_linear_resize(node) and (rounder := self.rounders.get(node.outputs[0])):
                results = results + self._cut_off(node, results.detach(), rounder)
            values.update(zip(node.outputs, [results] if isinstance(results, Tensor) else results, strict=False))
        return [values[value] for value in self.graph.outputs]

    def _cut_off(self, node: ir.Node, resized: Tensor, rounder: RoundedTensor) -> Tensor | float:
        """The error of a Resize that runs on the bytes themselves."""
        options, is_on_bytes = self.calibrated.options, self.rounders.get(node.inputs[0]) is rounder  # type: ignore[arg-type]
        if not (is_on_bytes and has_int8_kernels(options) and (node, 0) in self.rounded_uses):
            return 0.0
        return truncated(resized, rounder.grid(), options.deployment.signed) - resized

    def _other(self, node: ir.Node, inputs: list[Tensor | None]) -> list[Tensor]:
        """An operator that needs no gradient, such as those on shapes and masks, in ONNX's own implementation."""
        given = zip(node.inputs, inputs, strict=True)
        pairs = [(value.name, tensor) for value, tensor in given if value and tensor is not None]
        results = self.others[node].run(None, {name: tensor.detach().cpu().numpy() for name, tensor in pairs})
        return [torch.tensor(np.asarray(result), device=pairs[0][1].device) for result in results]

    def student(self) -> Student:
        tensors = []
        for node, rounded in self.layers.items():
            info, is_prunable = node_tensors(node)[0][0], rounded.layer.has_patches
            vector = replace(info, shape=(len(rounded.latent),))
            tensors.append(Trained(info, rounded.latent, rounded.step, _WEIGHT_RATE, is_prunable=is_prunable))
            tensors.append(Trained(replace(vector, name=f"{info.layer}.scale"), rounded.log_gain))
            if rounded.bias is not None:
                tensors.append(Trained(replace(vector, name=f"{info.layer}.bias"), rounded.bias, rounded.bias_unit))
        for rounder, value in {rounder: value for value, rounder in self.rounders.items()}.items():
            owner = layer_name(maker) if (maker := value.producer()) else value.name
            if rounder.log_gain.requires_grad:
                tensors.append(Trained(TensorInfo(f"{owner}.range", (), "float32"), rounder.log_gain))
        return Student(self, tensors, _USUAL_RATE, self._constrain)

    def _constrain(self) -> None:
        for rounded in self.layers.values():
            rounded.constrain()

    def result(self) -> Calibrated:
        """What builds the model as it stands now."""
        grids = {value.name or "": rounder.grid() for value, rounder in self.rounders.items()}
        solutions = {key(node): rounded.solution() for node, rounded in self.layers.items()}
        return replace(self.calibrated, grids=self.calibrated.grids | grids, trained=solutions)


def _evaluator(node: ir.Node) -> Any:
    inputs, outputs = ([onnx.helper.make_empty_tensor_value_info(name) for name in names] for names in (
        dict.fromkeys(value.name or "" for value in node.inputs if value), [value.name or "" for value in node.outputs]
    ))  # fmt: skip
    graph = onnx.helper.make_graph([ir.serde.serialize_node(node)], "node", inputs, outputs)
    return ReferenceEvaluator(graph, opsets=dict(node.graph.opset_imports) if node.graph else None)


def _require_gradients(graph: ir.Graph, layers: list[Layer], specs: Any) -> None:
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
