"""Training a pruned graph to give the original's outputs, and the original's values at a few places inside."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.nn import functional

from modeltool.backends.costs import macs
from modeltool.core.examples import Arrays
from modeltool.load.checkpoint.student import Student, Trained
from modeltool.load.onnxfile.describe import node_tensors
from modeltool.load.onnxfile.graph import is_op
from modeltool.options.regime import Optimizer
from modeltool.pruning.graphs import Graph, Kept
from modeltool.pruning.recipe import Recipe, recipe_for
from modeltool.quantization.layers import Layer
from modeltool.quantization.trainable.interpreter import Interpreter, Place, Run
from modeltool.training import soap
from modeltool.training.losses import Objective
from modeltool.verify.decisions.base import Seen

# Weights move in units of their own spread. Those of a dense layer read correlated inputs, so a step goes further.
_DENSE_RATE = 0.25
# As Adam's, from which the trainer works out the optimizer's own. Twice SOAP's gains in a short run. In a long one the
# weights then drift in directions that the inputs hardly have, which makes the model fragile under rounding.
_USUAL_RATES = {"soap": 0.008, "adam": 0.004}
_HINTS, _FIRST_HINT = 5, 0.4  # how many places, and from which share of the layers on
_SHARE_FOR_BFLOAT16, _SHARE_FOR_SOAP = 0.05, 0.3
_OF_THE_BACKGROUND = 0.002  # the weight of a box that scores 0, against one that scores 1


@dataclass(eq=False)
class PruningObjective(Objective):
    """Distillation with hints. A detector's boxes count by their scores, since a narrow model cannot fit them all."""

    hints: Mapping[str, Kept | None] = field(default_factory=dict)  # each tensor, and what is left of it
    original: Graph | None = None
    in_bfloat16: bool = False

    @property
    def recipe(self) -> Recipe:
        return recipe_for(self.reference.batches[0].outputs)

    def __call__(self, outputs: list[Tensor], inputs: Arrays, targets: Sequence[np.ndarray]) -> Tensor:
        count = len(self.reference.batches[0].outputs)
        if len(outputs) == count:
            return super().__call__(outputs, inputs, targets)
        taught = self.taught(inputs)
        loss = self.of_outputs(outputs[:count], taught[:count])
        for kept, found, whole in zip(self.hints.values(), outputs[count:], taught[count:], strict=True):
            found, wanted = found.float(), (kept.of(whole) if kept else whole).float()
            if (padding := Seen(inputs, {}).padding(np.broadcast_to(0, wanted.shape))) is not None and padding.any():
                is_used = torch.from_numpy(~padding).to(found.device)
                found, wanted = found[is_used], wanted[is_used]
            error = functional.mse_loss(found, wanted) / _variance(wanted)
            loss = loss + self.recipe.weight_of_hints * error / len(self.hints)
        return loss

    @torch.no_grad()
    def taught(self, inputs: Arrays) -> list[Tensor]:
        """The original's outputs, and then its hints."""
        assert self.original is not None
        with torch.autocast(self.original.device.type, torch.bfloat16, self.in_bfloat16):
            return _outputs_and_hints(self.original.interpreter, inputs, {}, self.hints)

    def of_outputs(self, outputs: list[Tensor], taught: list[Tensor]) -> Tensor:
        names = list(self.reference.batches[0].outputs)
        arrays = [(one.float() if one.is_floating_point() else one).cpu().numpy() for one in taught]
        return self.distillation(dict(zip(names, outputs, strict=True)), dict(zip(names, arrays, strict=True)))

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


def _variance(values: Tensor) -> Tensor:
    """Of each value across the samples, on average."""
    return ((values - values.mean(0)).square().mean() if len(values) > 1 else values.var()) + 1e-20


def objective_for(graph: Graph, original: Graph, plain: Objective, probe: Arrays, loss: float) -> PruningObjective:
    """The objective for training this graph, which has this `loss` now.

    bfloat16 doubles the steps on a CPU that has it. It is used where its own error is small beside that loss.
    """
    hints = {value.name or "": graph.kept.get(value.name or "") for value in _block_outputs(graph)}
    exact = PruningObjective(plain.teacher, plain.reference, plain.weights, hints=hints, original=original)
    if graph.device.type != "cpu" or not torch.cpu.get_capabilities().get("avx512_bf16"):
        return exact
    fast, count = replace(exact, in_bfloat16=True), len(plain.reference.batches[0].outputs)
    error = exact.of_outputs(fast.taught(probe)[:count], exact.taught(probe)[:count])
    return fast if error < _SHARE_FOR_BFLOAT16 * loss else exact


def optimizer_for(graph: Graph, original: Graph, batch_size: int) -> Optimizer:
    """SOAP gains more in a step than Adam. But on short texts its rotations take longer than the step itself."""

    def work(one: Graph) -> float:
        return sum(macs(layer.node, one.shape) for layer in one.layers) * batch_size / (one.fixed_batch or 1)

    rotations = sum(soap.macs_of_a_step(layer.stored.shape) for layer in graph.layers)
    return "soap" if rotations < _SHARE_FOR_SOAP * (work(original) + 3 * work(graph)) else "adam"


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
    def __init__(
        self, interpreter: Interpreter, inputs: list[Tensor], operands: Mapping[Place, Tensor], hints: Collection[str]
    ) -> None:
        super().__init__(interpreter, inputs, operands)
        self.hints: dict[str | None, Tensor] = dict.fromkeys(hints, inputs[0])

    def write(self, value: ir.Value, result: Tensor) -> None:
        if value.name in self.hints:
            self.hints[value.name] = result
        super().write(value, result)


def _outputs_and_hints(
    interpreter: Interpreter,
    inputs: Mapping[str, Tensor] | Arrays,
    operands: Mapping[Place, Tensor],
    hints: Collection[str],
) -> list[Tensor]:
    def run(part: list[Tensor]) -> list[Tensor]:
        hinting = _Hinting(interpreter, part, operands, hints)
        return [*hinting.outputs(), *hinting.hints.values()]

    return interpreter.in_parts(interpreter.tensors(inputs), run)


class TrainedGraph(nn.Module):
    """A float graph whose layers' weights and biases are parameters."""

    def __init__(self, graph: Graph, hints: Collection[str], probe: Arrays) -> None:
        super().__init__()
        self.graph, self.hints, self.tensors = graph, hints, dict[Place, Trained]()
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
        hints = self.hints if torch.is_grad_enabled() else ()
        return _outputs_and_hints(self.graph.interpreter, inputs, self._operands(), hints)

    def student(self, optimizer: Optimizer) -> Student:
        return Student(self, list(self.tensors.values()), _USUAL_RATES[optimizer])

    @torch.no_grad()
    def result(self) -> Graph:
        return self.graph.changed({place: tensor.cpu().numpy() for place, tensor in self._operands().items()})


@torch.no_grad()
def _output_spreads(graph: Graph, inputs: Arrays) -> dict[Layer, Tensor]:
    """The standard deviation of each layer's channels, which is the unit in which their biases move."""
    run, spreads = Run(graph.interpreter, graph.interpreter.tensors(inputs), {}), {}
    for layer in graph.learned_layers:
        run.up_to(layer.node)
        rows = layer.rows(run.step()[0])
        spreads[layer] = _not_tiny(rows.std(0) if len(rows) > 1 else rows[0].abs())
    return spreads


def _not_tiny(units: Tensor) -> Tensor:
    return units.clamp(min=float(units.mean()) / 10 + 1e-12)
