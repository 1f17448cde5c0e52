"""Running a calibrated graph in torch, with every rounding of its plan."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from modeltool.load.checkpoint.student import Student, Trained
from modeltool.load.onnxfile.describe import node_tensors
from modeltool.load.onnxfile.graph import is_op, key, layer_name
from modeltool.options.filters import TensorInfo
from modeltool.quantization.calibrated import Calibrated
from modeltool.quantization.plan import Plan
from modeltool.quantization.qdq import embeddings
from modeltool.quantization.qdq.drift import is_linear_resize, truncated
from modeltool.quantization.qdq.dynamic import lowest_value
from modeltool.quantization.qdq.placement import has_int8_kernels
from modeltool.quantization.trainable.interpreter import Interpreter, Place, Run
from modeltool.quantization.trainable.rounding import RoundedLayer, RoundedTensor, rounded_by_row

_USUAL_RATE = 0.002  # of the gains, the biases and the ranges
_WEIGHT_RATE = 5  # weights are counted in steps, and must cross half of one to change at all


class Simulation(nn.Module):
    def __init__(self, calibrated: Calibrated, plan: Plan, device: torch.device) -> None:
        super().__init__()
        graph, placement = calibrated.model.graph, calibrated.place(plan)
        self.calibrated = calibrated
        self.interpreter = Interpreter(calibrated.model.ir_model, placement.layers, device)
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
        self.tables = {
            node: torch.tensor(np.multiply(*embeddings.rounded_table(node, bits)), device=device)
            for node in embeddings.lookups(graph)
            if (bits := plan.layers[layer_name(node)].bits)
        }

    def forward(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        operands, interpreter = dict(self._operands()), self.interpreter
        return interpreter.in_parts(
            interpreter.tensors(inputs), lambda part: _RoundedRun(self, part, operands).outputs()
        )

    def _operands(self) -> Iterator[tuple[Place, Tensor]]:
        """The rounded weights and the trained biases, by the node and the position that read them."""
        yield from (((node, 0), table) for node, table in self.tables.items())
        for node, rounded in self.layers.items():
            yield (node, 1), rounded.weight()
            if (slot := rounded.layer.bias_slot) is not None and (bias := rounded.real_bias()) is not None:
                yield slot, bias

    def cut_off(self, node: ir.Node, resized: Tensor, rounder: RoundedTensor) -> Tensor | float:
        """The error of a Resize that runs on the bytes themselves."""
        options, is_on_bytes = self.calibrated.options, self.rounders.get(node.inputs[0]) is rounder  # type: ignore[arg-type]
        if not (is_on_bytes and has_int8_kernels(options) and (node, 0) in self.rounded_uses):
            return 0.0
        return truncated(resized, rounder.grid(), options.deployment.signed) - resized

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


class _RoundedRun(Run):
    """A run in which each tensor is rounded where the deployed model rounds it."""

    def __init__(self, simulation: Simulation, inputs: list[Tensor], operands: Mapping[Place, Tensor]) -> None:
        super().__init__(simulation.interpreter, inputs, operands)
        self.simulation, self._rounded = simulation, dict[ir.Value, Tensor]()

    def read(self, node: ir.Node, position: int, value: ir.Value) -> Tensor:
        simulation, found = self.simulation, self.values[value]
        if (node, position) in simulation.rounded_uses:
            if value not in self._rounded:
                self._rounded[value] = simulation.rounders[value](found)
            found = self._rounded[value]
        if position == 0 and node in simulation.row_grids:
            found = rounded_by_row(found, *simulation.row_grids[node])
        return found

    def write(self, value: ir.Value, result: Tensor) -> None:
        node, rounder = value.producer(), self.simulation.rounders.get(value)
        if node is not None and rounder is not None and is_linear_resize(node):
            result = result + self.simulation.cut_off(node, result.detach(), rounder)
        super().write(value, result)

    def drop(self, value: ir.Value) -> None:
        super().drop(value)
        self._rounded.pop(value, None)
