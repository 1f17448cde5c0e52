"""Hard-swish, hard-sigmoid and PReLU, spelled with the operators that can run on integers."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modeltool.load.onnxfile.graph import constant, is_op, layer_name, sole_consumer
from modeltool.load.onnxfile.patterns import by_channel, is_rectifier, scalar_operand, source_of, upper_bound
from modeltool.quantization.rewrites.affine import as_norm
from modeltool.quantization.rewrites.rewrite import Draft, Skipped


@dataclass(frozen=True, eq=False)
class HardGate:
    """`end` is clip(x · slope + offset, 0, 1), times `gated` if there is one."""

    source: ir.Value
    slope: float
    offset: float
    gated: ir.Value | None
    end: ir.Node


def find_hard(draft: Draft) -> Iterator[HardGate]:
    for node in list(draft.graph):
        if is_op(node, "HardSwish") and draft.options.deployment.respells:
            yield HardGate(source_of(node), 1 / 6, 0.5, source_of(node), node)
        elif (added := scalar_operand(node, "Add")) is not None and (gate := _spelled_out(node, added)):
            yield gate


def _spelled_out(add: ir.Node, added: float) -> HardGate | None:
    """clip(x + 3, 0, 6) / 6, with any product before or after the division."""
    clip = sole_consumer(add.outputs[0])
    if clip is None or not is_rectifier(clip) or not 0 < (top := upper_bound(clip)) < np.inf:
        return None
    end, gated = sole_consumer(clip.outputs[0]), None
    if end is not None and is_op(end, "Mul") and all(constant(value) is None for value in end.inputs):
        gated = next((value for value in end.inputs if value is not clip.outputs[0]), None)
        end = sole_consumer(end.outputs[0])
    divisor = scalar_operand(end, "Div") or 1 / (scalar_operand(end, "Mul") or np.inf)
    if end is None or not np.isclose(divisor, top, rtol=1e-6):
        return None
    return HardGate(source_of(add), 1 / top, added / top, gated, end)


def apply_hard(match: HardGate, draft: Draft) -> None:
    old, builder = match.end.outputs[0], draft.builder
    value = builder.node("HardSigmoid", [match.source], f"{old.name}_gate", alpha=match.slope, beta=match.offset)
    if match.gated is not None:
        value = builder.node("Mul", [match.gated, value], f"{old.name}_gated", match.end)
    draft.replace(old, value)


def find_prelu(draft: Draft) -> Iterator[tuple[ir.Node, np.ndarray] | Skipped]:
    for node in [node for node in draft.graph if is_op(node, "PRelu")]:
        slopes, source = constant(node.inputs[1]), source_of(node)
        if slopes is None or slopes.dtype != np.float32 or len(draft.shape(source)) < 3:
            continue
        vector = by_channel(slopes, len(draft.shape(source)))
        if vector is None or (vector.max() > 1 and np.ptp(vector)):
            yield Skipped(layer_name(node), "its slopes are not one a channel, each at most 1")
        elif not np.ptp(vector) or draft.is_static(source.producer()):
            yield node, vector


def apply_prelu(match: tuple[ir.Node, np.ndarray], draft: Draft) -> None:
    """For slopes a ≤ 1, PReLU(x) = x + ReLU((a − 1) · x)."""
    (node, slopes), builder = match, draft.builder
    source, name = source_of(node), f"{node.outputs[0].name}_sloped"
    if np.ptp(slopes):
        lift = builder.node("Relu", [as_norm(source, slopes - 1, np.zeros(1), draft)], f"{name}_lift")
        value = builder.node("Add", [source, lift], name, node)
    else:
        value = builder.node("LeakyRelu", [source], name, node, alpha=float(slopes[0]))
    draft.replace(node.outputs[0], value)
