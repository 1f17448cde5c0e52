"""The mean error that rounding leaves in each channel of an activation, taken out by the layers that read it.

SiLU and hard-swish put most values into a narrow lobe below zero, and a coarse grid rounds all of those the same way.
ONNX Runtime's linear Resize on bytes rounds toward zero. The layers behind average random noise away, but pass such a
mean on whole.
"""

from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir
import torch

from modeltool.core.examples import Arrays
from modeltool.core.targets import Target
from modeltool.load.onnxfile.graph import attribute, is_op
from modeltool.load.onnxfile.patterns import SelfGate, hard_terms, norm_terms, self_gate
from modeltool.quantization.layers import Layer, is_layer
from modeltool.quantization.numerics.ranges import ActivationGrid
from modeltool.quantization.qdq.placement import Placement, activations

_KEEP_MEANS = ("Resize", "AveragePool", "GlobalAveragePool", "MaxPool", "Pad", "Add")
_PIXELS_A_SAMPLE = 2048


def drifting_tensors(placement: Placement, target: Target) -> list[ir.Value]:
    """The rounded outputs of convolutions that go into x · gate(x) on integers, and those of linear Resizes."""
    gates = {value: self_gate(value) for value in placement.grids if is_op(value.producer(), "Conv")}
    gated = [value for value, found in gates.items() if found and found.product in placement.integer]
    return gated + [node.outputs[0] for node in placement.integer if is_linear_resize(node) and target.is_onnxruntime]


def measure_drift(
    runs: Iterable[Arrays], watched: list[ir.Value], grids: Mapping[str, ActivationGrid], is_signed: bool
) -> dict[str, np.ndarray]:
    """The mean error by channel of each Resize, and of each gated activation from rounding its input and itself."""
    found: dict[ir.Value, list[torch.Tensor]] = {}
    for arrays in runs:
        for value in watched:
            x, grid = torch.from_numpy(arrays[value.name or ""]).flatten(2), grids[value.name or ""]
            x = x[..., :: x.shape[2] // _PIXELS_A_SAMPLE | 1]
            if is_linear_resize(value.producer()) or (gated := self_gate(value)) is None:
                output, error = value, truncated(x, grid, is_signed) - x.clamp(*grid.ends)
            else:
                output, coarse = gated.product.outputs[0], _rounded(x, grid)
                gate = _rounded(_gate(coarse, gated), grids[gated.gate.outputs[0].name or ""])
                error = _rounded(coarse * gate, grids[output.name or ""]) - x * _gate(x, gated)
            found.setdefault(output, []).append(error.mean(2))
    return {value.name or "": _trusted_mean(torch.cat(rows)) for value, rows in found.items()}


def is_linear_resize(node: ir.Node | None) -> bool:
    return node is not None and is_op(node, "Resize") and attribute(node, "mode") == "linear"


def truncated(values: torch.Tensor, grid: ActivationGrid, is_signed: bool) -> torch.Tensor:
    """The values with their codes cut toward zero. A thousandth of a step keeps whole codes whole."""
    zero_point = grid.zero_point - is_signed * (grid.levels + 1) // 2
    codes = values.clamp(*grid.ends) / grid.scale + zero_point
    return ((codes + 1e-3 * codes.sign()).trunc() - zero_point) * grid.scale


def _rounded(values: torch.Tensor, grid: ActivationGrid) -> torch.Tensor:
    return (values / grid.scale).round_().mul_(grid.scale).clamp_(*grid.ends)


def _gate(x: torch.Tensor, gated: SelfGate) -> torch.Tensor:
    if terms := norm_terms(gated.norm):
        scale, shift = (torch.tensor(term, dtype=x.dtype)[:, None] for term in terms)
        x = x * scale + shift
    slope, offset = hard_terms(gated.gate) if is_op(gated.gate, "HardSigmoid") else (1, 0)
    return x.sigmoid() if is_op(gated.gate, "Sigmoid") else (x * slope + offset).clamp_(0, 1)


def _trusted_mean(rows: torch.Tensor) -> np.ndarray:
    """The mean over the samples, shrunk where it is no larger than its own standard error."""
    mean = rows.mean(0)
    doubt = rows.var(0) / len(rows) if len(rows) > 1 else mean**2
    return (mean * (1 - doubt / (mean**2 + 1e-30)).clamp(min=0)).numpy()


def bias_shifts(
    graph: ir.Graph, placement: Placement, drift: Mapping[str, np.ndarray], widths: Mapping[str, int]
) -> dict[ir.Node, np.ndarray]:
    """Follow the mean errors to the convolutions that read them. Gives what each one's output gains from them."""
    errors: dict[ir.Value, np.ndarray] = {}
    shifts = {}
    for node in graph if drift else ():
        output, inputs = node.outputs[0], activations(node)
        carried = [errors[value] for value in inputs if value in errors]
        if (own := drift.get(output.name or "")) is not None and node in placement.integer:
            is_resized = is_op(node, "Resize") and carried and len(carried[0]) == len(own)
            errors[output] = own + (carried[0] if is_resized else 0)
        elif not carried:
            continue
        elif is_layer(node) and (layer := Layer(node)).is_conv:
            if len(carried[0]) == layer.groups * layer.stored.shape[1]:
                shifts[node] = (layer.stored * layer.by_input(carried[0])).reshape(len(layer.stored), -1).sum(1)
        elif is_op(node, "Concat") and attribute(node, "axis") == 1 and all(value.name in widths for value in inputs):
            errors[output] = np.concatenate([errors.get(value, np.zeros(widths[value.name or ""])) for value in inputs])
        elif is_op(node, *_KEEP_MEANS) and len({len(means) for means in carried}) == 1:
            errors[output] = np.sum(carried, axis=0)
        elif terms := norm_terms(node):
            errors[output] = carried[0] * terms[0]
    return shifts
