"""Training a pruned graph to give the original's outputs, and the original's values at a few places inside."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from modeltool.backends.base import Runner
from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.core.examples import Arrays
from modeltool.load.checkpoint.student import Student, Trained
from modeltool.load.onnxfile.describe import node_tensors
from modeltool.load.onnxfile.graph import is_op
from modeltool.pruning.graphs import Graph, Kept
from modeltool.quantization.layers import Layer
from modeltool.quantization.trainable.interpreter import Place, Run
from modeltool.training.batches import Batches
from modeltool.training.losses import Objective
from modeltool.verify.decisions.base import Seen

# Weights move in units of their own spread. Those of a dense layer read correlated inputs, so a step goes further.
_USUAL_RATE, _DENSE_RATE = 0.008, 0.25
_HINTS, _FIRST_HINT = 5, 0.4  # how many places, and from which share of the layers on
_WEIGHT_OF_HINTS = 3.0
_OF_THE_BACKGROUND = 0.002  # the weight of a box that scores 0, against one that scores 1


@dataclass(eq=False)
class PruningObjective(Objective):
    """Distillation with hints. A detector's boxes count by their scores, since a narrow model cannot fit them all."""

    hints: Mapping[str, Kept | None] = field(default_factory=dict)  # each tensor, and what is left of it
    hinting: Runner | None = None  # gives the original's outputs, and then those tensors

    def __call__(self, outputs: list[Tensor], inputs: Arrays, targets: Sequence[np.ndarray]) -> Tensor:
        names = list(self.reference.batches[0].outputs)
        if len(outputs) == len(names) or self.hinting is None:
            return super().__call__(outputs, inputs, targets)
        taught = list(self.hinting(inputs).values())
        loss = self.distillation(dict(zip(names, outputs, strict=False)), dict(zip(names, taught, strict=False)))
        for kept, found, array in zip(self.hints.values(), outputs[len(names) :], taught[len(names) :], strict=True):
            wanted = torch.from_numpy(array).to(found.device)
            wanted = kept.of(wanted) if kept else wanted
            if (padding := Seen(inputs, {}).padding(array)) is not None:
                is_used = torch.from_numpy(~padding).to(found.device)
                found, wanted = found[is_used], wanted[is_used]
            variance = (wanted - wanted.mean(0)).square().mean() if len(wanted) > 1 else wanted.var()
            loss = loss + _WEIGHT_OF_HINTS / len(self.hints) * (found - wanted).square().mean() / (variance + 1e-20)
        return loss

    def value_weights(self, taught: Arrays, device: torch.device) -> dict[str, Tensor]:
        weights = super().value_weights(taught, device)
        factors = self._near_objects(taught)
        return weights | {name: weights[name] * torch.from_numpy(factors[name]).to(device) for name in factors}

    def weigh(self, outputs: list[Tensor]) -> list[Tensor]:
        """The weight of each value's squared error, going by these outputs themselves."""
        arrays = {name: one.cpu().numpy() for name, one in zip(self.reference.batches[0].outputs, outputs, strict=True)}
        return list(self.value_weights(arrays, outputs[0].device).values())

    def _near_objects(self, taught: Arrays) -> Arrays:
        """For each output that holds boxes, a factor on each value: 1 on average, and large where a box scores."""
        seen, factors = Seen({"": next(iter(taught.values()))}, taught), {}
        for spec, decoder in self.reference.readings:
            sections = [section for section in decoder.sections(spec) if section.take(seen).size] if spec.boxes else []
            scores = [section.take(seen).max(-1) for section in sections if section.is_probability]
            if not scores or len(spec.outputs) > 1:
                continue
            name, chances = spec.outputs[0], np.prod(scores, 0) + _OF_THE_BACKGROUND
            places = Seen(seen.inputs, {name: np.arange(taught[name].size).reshape(taught[name].shape)})
            factors[name] = np.ones(taught[name].shape, np.float32)
            for section in (section for section in sections if not section.scores):
                factors[name].ravel()[section.take(places)] = (chances / chances.mean())[..., None]
        return factors


def with_hints(batches: Batches, graph: Graph, original: Graph) -> Batches:
    """The batches for training this graph."""
    objective = batches.objective
    assert isinstance(objective, PruningObjective)
    hints = {value.name or "": graph.kept.get(value.name or "") for value in _block_outputs(graph)}
    hinting = OnnxRunner(original.model, str(original.device), inner=[*original.model.output_names, *hints])
    return replace(batches, objective=replace(objective, hints=hints, hinting=hinting))


def _block_outputs(graph: Graph) -> list[ir.Value]:
    """A few tensors in the later part of the graph, by preference those from which a skip path starts."""
    later = graph.layers[int(_FIRST_HINT * len(graph.layers)) :]
    read = [layer.input for layer in later if layer.input.producer() and not layer.input.is_graph_output()]
    count = graph.fixed_batch or 2
    read = [value for value in dict.fromkeys(read) if graph.shape_in_a_batch(value)[0] == count]
    forks = [value for value in read if sum(not is_op(node, "Shape") for node in value.consumers()) > 1]
    places = forks if len(forks) >= _HINTS - 1 else read
    chosen = np.unique(np.linspace(0, len(places) - 1, min(_HINTS, len(places))).round().astype(int))
    return [places[at] for at in chosen]


class _Hinting(Run):
    def __init__(self, module: "TrainedGraph", inputs: list[Tensor], operands: Mapping[Place, Tensor]) -> None:
        super().__init__(module.graph.interpreter, inputs, operands)
        self.hints: dict[str | None, Tensor] = dict.fromkeys(module.hints, inputs[0])

    def write(self, value: ir.Value, result: Tensor) -> None:
        if value.name in self.hints:
            self.hints[value.name] = result
        super().write(value, result)


class TrainedGraph(nn.Module):
    """A float graph whose layers' weights and biases are parameters."""

    def __init__(self, graph: Graph, batches: Batches, probe: Arrays) -> None:
        super().__init__()
        assert isinstance(batches.objective, PruningObjective)
        self.graph, self.hints, self.tensors = graph, list(batches.objective.hints), dict[Place, Trained]()
        for layer, spread in _output_spreads(graph, probe).items():
            info, rate = node_tensors(layer.node)[0][0], _DENSE_RATE if layer.is_dense else 1.0
            weight = torch.tensor(layer.stored, device=graph.device)
            others = [axis for axis in range(weight.ndim) if axis != layer.output_axis]
            unit = _not_tiny(weight.square().mean(others, keepdim=True).sqrt())
            self.tensors[layer.node, 1] = Trained(info, nn.Parameter(weight / unit), unit, rate)
            if layer.bias_slot is not None and (bias := layer.bias()) is not None and len(bias) == len(spread):
                info = replace(info, name=f"{info.layer}.bias", shape=bias.shape)
                values = nn.Parameter(torch.tensor(bias, device=graph.device) / spread)
                self.tensors[layer.bias_slot] = Trained(info, values, spread, rate)
        self.trained = nn.ParameterList(tensor.parameter for tensor in self.tensors.values())

    def _operands(self) -> dict[Place, Tensor]:
        return {place: tensor.parameter * tensor.unit for place, tensor in self.tensors.items()}

    def forward(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        """The outputs. Only a step of training gets the hints after them, so the best state is chosen without."""
        operands, interpreter = self._operands(), self.graph.interpreter

        def run(part: list[Tensor]) -> list[Tensor]:
            hinting = _Hinting(self, part, operands)
            outputs = hinting.outputs()
            return [*outputs, *hinting.hints.values()] if torch.is_grad_enabled() else outputs

        return interpreter.in_parts(interpreter.tensors(inputs), run)

    def student(self) -> Student:
        return Student(self, list(self.tensors.values()), _USUAL_RATE)

    @torch.no_grad()
    def result(self) -> Graph:
        return self.graph.changed({place: tensor.cpu().numpy() for place, tensor in self._operands().items()})


@torch.no_grad()
def _output_spreads(graph: Graph, inputs: Arrays) -> dict[Layer, Tensor]:
    """The standard deviation of each layer's channels, which is the unit in which their biases move."""
    run, spreads = Run(graph.interpreter, graph.interpreter.tensors(inputs), {}), {}
    for layer in graph.layers:
        run.up_to(layer.node)
        rows = layer.rows(run.step()[0])
        spreads[layer] = _not_tiny(rows.std(0) if len(rows) > 1 else rows[0].abs())
    return spreads


def _not_tiny(units: Tensor) -> Tensor:
    return units.clamp(min=float(units.mean()) / 10 + 1e-12)
