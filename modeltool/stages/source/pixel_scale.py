"""Telling from a model's response whether it takes pixels of about 0 to 1, or of 0 to 255.

No integer grid serves both, so this must be settled before anything is calibrated on pictures.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch
from torch import nn

from modeltool.backends.base import Runner
from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.backends.torch.runner import TorchRunner
from modeltool.core.examples import Arrays, seeded_inputs
from modeltool.core.model import Model
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.load.onnxfile.graph import constant, is_constant, is_op, sole_consumer
from modeltool.load.onnxfile.model import OnnxModel

# With its BN, a first layer gives values of about 1. In nine trained networks it multiplied unit pixels by 0.25 to 9,
# and by 0.003 to 0.035 once they were rescaled to take 0..255.
_LEAST_GAIN = 0.07
_FLAT, _ABSURD = 0.3, 50  # standard deviations over the pictures, of the output's value that varies most
_TIMES_LIVELIER = 10
_PATCH = 32
_MOSTLY_VARYING = 0.65  # most of a trained classifier's scores differs from picture to picture
_UNMOVED = 0.1  # of the variation between pictures; behind an instance norm, the scale changes nothing


@dataclass(frozen=True)
class _FirstLayer:
    respond: Callable[[Arrays], np.ndarray]  # behind any normalisation before it, and any BN after it
    filters: np.ndarray | None  # of a convolution, a row for each


def doubt_about_scale(model: Model, runner: Runner, unit: Sequence[Arrays], raw: Sequence[Arrays]) -> str | None:
    """Why the model may take 0..255, or None if its response speaks for pixels of unit size.

    `unit` and `raw` hold the same pictures under the normalisations of each scale: first the plain one, and last
    one that takes off the mean.
    """
    layer = _first_layer(model, unit[0])
    if layer is not None and (gain := _gain(layer, unit[0])) < _LEAST_GAIN:
        return f"its first layer scales pixels down by {1 / max(gain, 1e-6):.0f}"
    # Without BN, the first layer's weights have the usual size at either scale, and only the outputs can tell.
    count = len(next(iter(unit[0].values())))
    found = [[_floats(runner(inputs), count) for inputs in side] for side in (unit, raw)]
    are_scores = all(array[0].size == max(array.shape[1:], default=1) for array in found[0][0])
    on_unit, on_raw = ([_rows(arrays, count) for arrays in side] for side in found)
    if any(rows.shape != on_unit[0].shape or not rows.size for rows in (*on_unit, *on_raw)):
        return None
    if np.std(on_raw[0] - on_unit[0]) < _UNMOVED * _variation(on_unit[0]):
        return "it gives the same outputs at either scale"
    # An untrained model's outputs also grow with its inputs, and it has no scale to be wrong about. So either the
    # outputs or the filters must look trained.
    for small, large in ((on_unit[0], on_raw[0]), (on_unit[-1], on_raw[-1])):
        least = max(_MOSTLY_VARYING, 2 * _varying_share(small), *map(_varying_share, on_unit))
        if are_scores and _varying_share(large) > least and _largest_spread(large) < _ABSURD:
            return "its outputs tell the pictures apart far better at that scale"
    spread = max(map(_largest_spread, on_unit))
    is_flat = spread < _FLAT and max(map(_largest_spread, on_raw)) > _TIMES_LIVELIER * spread
    if is_flat and layer is not None and layer.filters is not None and _are_trained(layer.filters):
        return "its outputs hardly vary on smaller values"
    return None


def scales_pixels_down(model: Model) -> bool:
    """Whether the first layer is made for values up to 255, by its response to an invented picture of flat patches."""
    inputs = seeded_inputs(model.inputs.tensors, None, 0)
    name, noise = next(iter(inputs.items()))
    corners = (np.arange(side) // _PATCH * _PATCH if side > _PATCH else np.arange(side) for side in noise.shape)
    inputs[name] = np.random.default_rng(0).random(noise.shape).astype(noise.dtype)[np.ix_(*corners)]
    layer = _first_layer(model, inputs)
    return layer is not None and _gain(layer, inputs) < _LEAST_GAIN


def _gain(layer: _FirstLayer, inputs: Arrays) -> float:
    """By how much the layer's response to the pictures differs from that to black ones, for each unit of input."""
    name, pixels = next(iter(inputs.items()))
    if not pixels.any():
        return np.inf
    change = layer.respond(inputs).astype(np.float64) - layer.respond(inputs | {name: np.zeros_like(pixels)})
    return float(np.sqrt(np.square(change).mean() / np.square(pixels, dtype=np.float64).mean()))


def _floats(outputs: Arrays, count: int) -> list[np.ndarray]:
    return [array for array in outputs.values() if array.dtype.kind == "f" and array.shape[:1] == (count,)]


def _rows(arrays: Sequence[np.ndarray], count: int) -> np.ndarray:
    """The outputs side by side, with a row for each picture."""
    return np.nan_to_num(np.hstack([np.empty((count, 0), np.float32), *(array.reshape(count, -1) for array in arrays)]))


def _largest_spread(rows: np.ndarray) -> float:
    return float(rows.std(0, dtype=np.float64).max())


def _variation(rows: np.ndarray) -> float:
    return float(np.sqrt(rows.var(0, dtype=np.float64).mean()))


def _varying_share(rows: np.ndarray) -> float:
    return _variation(rows) / (float(np.sqrt(np.square(rows, dtype=np.float64).mean())) or 1)


def _are_trained(filters: np.ndarray) -> bool:
    """Whether the filters' energies differ far more than those of independent random weights, by √(2 / taps)."""
    energies = np.square(filters, dtype=np.float64).sum(1)
    return bool(energies.std() > 2 * np.sqrt(2 / filters.shape[1]) * energies.mean())


def _first_layer(model: Model, inputs: Arrays) -> _FirstLayer | None:
    if isinstance(model, OnnxModel):
        return _of_graph(model)
    return _of_module(model, inputs) if isinstance(model, TorchModel) else None


def _of_graph(model: OnnxModel) -> _FirstLayer | None:
    reached: set[ir.Value | None] = {model.graph.inputs[0]}
    for node in model.graph:
        if reached.isdisjoint(node.inputs):
            continue
        if is_op(node, "Conv", "Gemm", "MatMul"):
            runner, weight = OnnxRunner(model, inner=[_after_scaling(node).name or ""]), constant(node.inputs[1])
            filters = weight.reshape(len(weight), -1) if weight is not None and is_op(node, "Conv") else None
            return _FirstLayer(functools.partial(_sole_output, runner), filters)
        reached.update(() if is_op(node, "Shape") else node.outputs)
    return None


def _sole_output(runner: Runner, inputs: Arrays) -> np.ndarray:
    return next(iter(runner(inputs).values()))


def _after_scaling(node: ir.Node) -> ir.Value:
    """The layer's output behind its BN, which some exporters spell as a Mul and an Add."""
    value = node.outputs[0]
    while (step := sole_consumer(value)) and is_op(step, "BatchNormalization", "Add", "Sub", "Mul", "Div", "Transpose"):
        if not all(operand is value or is_constant(operand) for operand in step.inputs):
            break
        value = step.outputs[0]
    return value


def _of_module(model: TorchModel, inputs: Arrays) -> _FirstLayer | None:
    if isinstance(model.module, torch.jit.ScriptModule):
        return None
    layers = [part for part in model.module.modules() if isinstance(part, nn.Conv2d | nn.Linear | nn.BatchNorm2d)]

    def run(inputs: Arrays) -> list[tuple[nn.Module, np.ndarray]]:
        """The first layer that is no BN, and then its BN, each with its output."""
        seen: list[tuple[nn.Module, np.ndarray]] = []
        calls: list[nn.Module] = []

        def note(part: nn.Module, _: object, output: torch.Tensor) -> None:
            is_norm = isinstance(part, nn.BatchNorm2d)
            if (not seen and not is_norm) or (len(seen) == 1 and is_norm and calls[-1] is seen[0][0]):
                seen.append((part, output.float().numpy().copy()))
            calls.append(part)

        hooks = [part.register_forward_hook(note) for part in layers]
        try:
            TorchRunner(model)(inputs)
        finally:
            for hook in hooks:
                hook.remove()
        return seen

    if not (seen := run(inputs)):
        return None
    first = seen[0][0]
    filters = first.weight.detach().float().flatten(1).numpy() if isinstance(first, nn.Conv2d) else None
    return _FirstLayer(lambda inputs: run(inputs)[-1][1], filters)
