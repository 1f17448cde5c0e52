"""The grid of every rounded tensor, from the calibration statistics."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from modeltool.backends.onnxruntime.operators import MOVES
from modeltool.core.errors import InputError
from modeltool.core.targets import Target
from modeltool.load.onnxfile.graph import is_op
from modeltool.load.onnxfile.patterns import clip_bounds, hard_terms, is_rectifier, self_gate, upper_bound
from modeltool.options.groups import QuantizeOptions
from modeltool.quantization.numerics.ranges import WIDE_LEVELS, ActivationGrid, Curve
from modeltool.quantization.qdq.placement import Placement, is_product
from modeltool.quantization.qdq.statistics import CalibrationStatistics

_COARSER = 1.4  # a step this much larger is as noisy as rounding twice
_AROUND_ZERO = ActivationGrid(2**-15, 2**15, WIDE_LEVELS)
_OF_8_BITS = dict.fromkeys(("Sigmoid", "Softmax"), ActivationGrid(1 / 256, 0)) | {"Tanh": ActivationGrid(1 / 128, 128)}
_OF_INT16 = dict.fromkeys(_OF_8_BITS, _AROUND_ZERO)
_OF_UINT16 = dict.fromkeys(("Sigmoid", "Softmax"), ActivationGrid(2**-16, 0, WIDE_LEVELS)) | {"Tanh": _AROUND_ZERO}


def choose_grids(
    placement: Placement,
    statistics: CalibrationStatistics,
    known: Mapping[str, ActivationGrid],
    options: QuantizeOptions,
) -> dict[str, ActivationGrid]:
    """By the tensors' names. Those that are `known` for 8 bits need no statistics."""
    members, grids, bits = _members(placement), {}, options.activation_bits
    if options.deployment.has_only_integers:
        known = _fixed_grids(members, _OF_8_BITS) | {
            owner.name or "": known[str(value.name)] for value, owner in placement.grids.items() if value.name in known
        }
    sigmoids = [value for value in members if is_op(value.producer(), "Sigmoid") and options.deployment.fixes_sigmoid]
    known = {**known, **{value.name or "": ActivationGrid(1 / 256, 0) for value in sigmoids}}
    for owner, values in members.items():
        # A grid that reached past the bound of a Clip would keep the runtime from fusing it.
        is_bounded = any(is_op(value.producer(), "Clip", "Sigmoid", "HardSigmoid") for value in values)
        histogram = statistics.histograms[owner.name or ""]
        grids[owner] = (known.get(owner.name or "") if bits == 8 else None) or histogram.best_grid(
            bits, options.deployment.symmetric, is_bounded, _curve(owner)
        )
    # A Concat only copies the inputs that have its grid, and looks every other byte up in a table.
    for owner, values in reversed(members.items()):
        joins = [node for value in values for node in value.consumers() if is_op(node, "Concat")]
        joins = [node for node in joins if node not in placement.wide_nodes]
        offers = [grids[placement.grids[end]] for node in joins if (end := placement.integer.get(node))]
        fitting = [grid for grid in offers if grid != grids[owner] and _can_stand_in(grid, grids[owner], values)]
        if not statistics.histograms[owner.name or ""].counts.any() and not (fitting := offers):
            raise never_seen(owner)
        is_clipped = options.deployment.has_only_integers and any(is_op(value.producer(), "Clip") for value in values)
        if fitting and owner.name not in known and not is_clipped:
            grids[owner] = fitting[0]
    return {value.name or "": grids[owner] for value, owner in placement.grids.items()}


def choose_wide_grids(
    placement: Placement, statistics: CalibrationStatistics, target: Target
) -> dict[str, ActivationGrid]:
    """The grids of 16 bits, by the tensors' names. Signed ones have a zero point of 0."""
    members, grids = _members(placement), {}
    fixed = _fixed_grids(members, _OF_INT16 if target.signed else _OF_UINT16)
    for owner, values in members.items():
        makers = [node for value in values if (node := value.producer()) and not is_op(node, *MOVES, "Concat")]
        bounds = np.array([clip_bounds(node) for node in makers] or [(-np.inf, np.inf)])
        histogram = statistics.histograms[owner.name or ""]
        # A Concat may have inputs on other grids, and a Pad a value of its own.
        low, high = min(bounds.min(), histogram.low), max(bounds.max(), histogram.high)
        # Qualcomm's runtime cuts a product's second factor to 8 bits, unless its grid is symmetric.
        is_factor = any(is_product(use.node) and use.idx == 1 for value in values for use in value.uses())
        is_symmetric = target.signed or (is_factor and np.isinf(bounds).all())
        grids[owner] = fixed.get(owner.name or "") or histogram.wide_grid(is_symmetric, low, high)
    return {value.name or "": grids[owner] for value, owner in placement.grids.items()}


def _members(placement: Placement) -> dict[ir.Value, list[ir.Value]]:
    """The tensors that share each owner's grid."""
    members: dict[ir.Value, list[ir.Value]] = {}
    for value, owner in placement.grids.items():
        members.setdefault(owner, []).append(value)
    return members


def _fixed_grids(
    members: Mapping[ir.Value, list[ir.Value]], by_operator: Mapping[str, ActivationGrid]
) -> dict[str, ActivationGrid]:
    """By owner: those that a kernel prescribes for its output, unless that is joined with other tensors."""
    fixed = {}
    for owner, values in members.items():
        makers = [node.op_type for value in values if (node := value.producer()) and not is_op(node, *MOVES)]
        if len(makers) == 1 and makers[0] in by_operator:
            fixed[owner.name or ""] = by_operator[makers[0]]
    return fixed


def never_seen(value: ir.Value) -> InputError:
    return InputError(
        f"The tensor '{value.name}' is empty on the calibration samples, so it has no range. Use samples that fill it, "
        "such as a decoder's later steps."
    )


def _curve(value: ir.Value) -> Curve | None:
    """The SiLU or hard-swish that alone reads the tensor."""
    gated = self_gate(value)
    if gated is None or gated.norm is not None:
        return None
    if is_op(gated.gate, "Sigmoid"):
        return lambda x: x * (1 + np.tanh(x / 2)) / 2
    slope, offset = hard_terms(gated.gate)
    return lambda x: x * (slope * x + offset).clip(0, 1)


def _can_stand_in(grid: ActivationGrid, own: ActivationGrid, values: list[ir.Value]) -> bool:
    (low, high), (own_low, own_high) = grid.ends, own.ends
    rectifiers = [node for value in values if (node := value.producer()) and is_rectifier(node)]
    still_fuses = all(low == 0 and high <= upper_bound(node) for node in rectifiers)
    covers = low <= own_low + own.scale and high >= own_high - own.scale
    return still_fuses and covers and grid.scale <= _COARSER * own.scale
