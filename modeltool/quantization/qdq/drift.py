"""The mean error that rounding leaves in each channel of an activation, taken out by the layers that read it.

SiLU and hard-swish put most values into a narrow lobe below zero, and a coarse grid rounds all of those the same way.
A squeeze-and-excite gate passes that error on, and shrinks many values until they round to zero. ONNX Runtime's linear
Resize on bytes rounds toward zero. The layers behind average random noise away, but pass such a mean on whole.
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
    """The outputs, on integers, of x · gate(x), of a product that a convolution reads, and of a linear Resize."""
    return [
        node.outputs[0]
        for node in placement.integer
        if _gated_input(node.outputs[0], placement)
        or (is_op(node, "Mul") and len(activations(node)) == 2 and _feeds_convolution(node, placement))
        or (is_linear_resize(node) and target.is_onnxruntime)
    ]


def sources_of(value: ir.Value, placement: Placement) -> list[ir.Value]:
    """The tensors from which the rounding of a drifting one is worked out."""
    if is_linear_resize(node := value.producer()) or node is None:
        return [value]
    if before := _gated_input(value, placement):
        return [before]
    return [_gated_input(factor, placement) or factor for factor in activations(node)]


def measure_drift(
    runs: Iterable[Arrays],
    watched: list[ir.Value],
    placement: Placement,
    grids: Mapping[str, ActivationGrid],
    is_signed: bool,
) -> dict[str, np.ndarray]:
    """The mean error by channel of each watched tensor, from rounding its sources and itself."""

    def exact_and_rounded(value: ir.Value, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """From the values of the tensor's source."""
        grid = grids[value.name or ""]
        if (before := _gated_input(value, placement)) is None or (gated := self_gate(before)) is None:
            return x, _rounded(x, grid)
        coarse = _rounded(x, grids[before.name or ""])
        gate = _rounded(_gate(coarse, gated), grids[gated.gate.outputs[0].name or ""])
        return x * _gate(x, gated), _rounded(coarse * gate, grid)

    def error(value: ir.Value, sources: list[torch.Tensor]) -> torch.Tensor:
        node, grid = value.producer(), grids[value.name or ""]
        if node is None or is_linear_resize(node):
            return truncated(sources[0], grid, is_signed) - sources[0].clamp(*grid.ends)
        if len(sources) == 1:
            exact, rounded = exact_and_rounded(value, sources[0])
            return rounded - exact
        (x, rounded_x), (y, rounded_y) = map(exact_and_rounded, activations(node), sources)
        return _rounded(rounded_x * rounded_y, grid) - x * y

    found: dict[ir.Value, list[torch.Tensor]] = {}
    for arrays in runs:
        for value in watched:
            whole = [torch.from_numpy(arrays[source.name or ""]) for source in sources_of(value, placement)]
            rows = [x.flatten(2) for x in torch.broadcast_tensors(*whole)]
            some = [x[..., :: x.shape[2] // _PIXELS_A_SAMPLE | 1] for x in rows]
            found.setdefault(value, []).append(error(value, some).mean(2))
    return {value.name or "": _trusted_mean(torch.cat(rows)) for value, rows in found.items()}


def _gated_input(value: ir.Value, placement: Placement) -> ir.Value | None:
    """If the tensor is x · gate(x) on integers, and a convolution made x: that x."""
    node = value.producer()
    for x in activations(node) if node and node in placement.integer and is_op(node, "Mul") else ():
        if is_op(x.producer(), "Conv") and (gated := self_gate(x)) and gated.product is node:
            return x
    return None


def _feeds_convolution(node: ir.Node, placement: Placement) -> bool:
    return any(is_op(reader, "Conv") and reader in placement.integer for reader in node.successors())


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
        has_8_bits = node in placement.integer and node not in placement.wide_nodes
        if (own := drift.get(output.name or "")) is not None and has_8_bits:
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
