"""Recognising small groups of nodes by what they compute, however an exporter spelled them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modeltool.load.onnxfile.graph import attribute, constant, is_constant, is_op, operand, sole_consumer


def source_of(node: ir.Node) -> ir.Value:
    """The node's first input that is not a constant."""
    return next(value for value in node.inputs if value is not None and not is_constant(value))


def only_reader(value: ir.Value) -> ir.Node | None:
    """The one node that reads the tensor's values. Others may read its shape."""
    readers = [use.node for use in value.uses() if not is_op(use.node, "Shape")]
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None


def constant_operand(node: ir.Node | None, *types: str) -> np.ndarray | None:
    """The float32 constant of a binary operator of these types, whose other operand is computed."""
    if node is None or not is_op(node, *types) or sum(map(is_constant, node.inputs)) != 1:
        return None
    array = next(array for array in map(constant, node.inputs) if array is not None)
    is_commutative = is_op(node, "Add", "Mul")
    return array if array.dtype == np.float32 and (is_commutative or is_constant(node.inputs[1])) else None


def scalar_operand(node: ir.Node | None, *types: str) -> float | None:
    array = constant_operand(node, *types)
    return array.item() if array is not None and array.size == 1 else None


def by_channel(array: np.ndarray, rank: int) -> np.ndarray | None:
    """The constant as a vector, if against a tensor of this rank it varies along axis 1 at most."""
    shape = (1,) * (rank - array.ndim) + array.shape
    return array.reshape(-1) if len(shape) == rank and array.size == shape[1] else None


def norm_terms(node: ir.Node | None) -> tuple[np.ndarray, np.ndarray] | None:
    """The scale and the shift of a BatchNormalization with fixed statistics."""
    if node is None or not is_op(node, "BatchNormalization") or len(node.outputs) > 1 or is_constant(node.inputs[0]):
        return None
    arrays = [array for array in map(constant, node.inputs[1:]) if array is not None and array.dtype == np.float32]
    if len(arrays) != 4 or attribute(node, "training_mode", 0):
        return None
    weight, bias, mean, variance = (array.astype(np.float64) for array in arrays)
    scale = weight / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
    return scale, bias - mean * scale


def affine_terms(node: ir.Node | None, rank: int) -> tuple[np.ndarray, np.ndarray] | None:
    """The scale and the shift, each one number or one a channel, of a node that computes x · scale + shift."""
    array = constant_operand(node, "Add", "Sub", "Mul", "Div")
    vector = None if array is None else by_channel(array.astype(np.float64), rank)
    if node is None or vector is None or not np.isfinite(vector).all() or (is_op(node, "Div") and not vector.all()):
        return norm_terms(node)
    if is_op(node, "Mul", "Div"):
        return vector ** (1 if is_op(node, "Mul") else -1), np.zeros(1)
    return np.ones(1), vector if is_op(node, "Add") else -vector


def is_rectifier(node: ir.Node | None) -> bool:
    """A ReLU, or a Clip from 0: the range of the quantizer after it does its work."""
    if node is not None and is_op(node, "Clip"):
        low, high = operand(node, 1), operand(node, 2)
        return constant(low) == 0 and (high is None or is_constant(high))
    return is_op(node, "Relu")


def upper_bound(node: ir.Node) -> float:
    """The top of a rectifier."""
    return np.inf if (top := constant(operand(node, 2))) is None else top.item()


def clip_bounds(node: ir.Node | None) -> tuple[float, float]:
    """The values that a ReLU or a Clip keeps its output between. They are infinite for any other node."""
    if node is None or not is_op(node, "Relu", "Clip"):
        return -np.inf, np.inf
    if is_op(node, "Relu"):
        return 0, np.inf
    low = constant(operand(node, 1))
    return -np.inf if low is None else low.item(), upper_bound(node)


def pad_value(node: ir.Node | None) -> float:
    """What a Pad fills with, or 0 for any other node."""
    value = constant(operand(node, 2)) if node is not None and is_op(node, "Pad") else None
    return 0.0 if value is None else value.item()


def hard_terms(node: ir.Node) -> tuple[float, float]:
    """The slope and the offset of a HardSigmoid."""
    return attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)


@dataclass(frozen=True, eq=False)
class SelfGate:
    """x · gate(x): SiLU where the gate is a Sigmoid, and hard-swish where it is a HardSigmoid or a Clip."""

    gate: ir.Node
    product: ir.Node
    norm: ir.Node | None  # a BatchNormalization between x and the gate, which takes gains off the channels


def self_gate(value: ir.Value) -> SelfGate | None:
    """The activation x · gate(x), if nothing else reads this x."""
    readers = list(value.consumers())
    for first, product in (readers, readers[::-1]) if len(readers) == 2 and not value.is_graph_output() else ():
        norm = first if norm_terms(first) else None
        gate = sole_consumer(first.outputs[0]) if norm else first
        is_gate = is_op(gate, "Sigmoid", "HardSigmoid") or (norm is not None and is_rectifier(gate))
        if gate and is_gate and is_op(product, "Mul") and sole_consumer(gate.outputs[0]) is product:
            return SelfGate(gate, product, norm)
    return None


def activation_end(value: ir.Value) -> ir.Value | None:
    """The output of the SiLU, hard-swish, GELU or the like that alone reads this tensor."""
    after, gated = sole_consumer(value), self_gate(value)
    if after is not None and is_op(after, "HardSwish", "HardSigmoid", "Sigmoid", "Gelu", "LeakyRelu", "PRelu", "Mish"):
        return after.outputs[0]
    if gated is not None:
        return gated.product.outputs[0]
    erf = next((core for node in value.consumers() if is_op(core := sole_consumer(node.outputs[0]), "Erf")), None)
    steps = [erf]  # GELU, spelled as x · (1 + erf(x / √2)) / 2, with the half taken at any point
    while (
        steps[-1] is not None and len(steps) < 4 and is_op(after := sole_consumer(steps[-1].outputs[0]), "Add", "Mul")
    ):
        steps.append(after)
    return last.outputs[0] if len(steps) > 2 and len(value.uses()) == 2 and (last := steps[-1]) else None


def gelu_nodes(graph: ir.Graph) -> set[ir.Node]:
    """The scalar operators around each Erf or Tanh. A runtime finds a GELU there only if they stay as they are."""
    found: set[ir.Node | None] = set()
    for core in (node for node in graph if is_op(node, "Erf", "Tanh")):
        plus_one = sole_consumer(core.outputs[0])
        product = sole_consumer(plus_one.outputs[0]) if plus_one and scalar_operand(plus_one, "Add") == 1 else None
        if product is not None and is_op(product, "Mul"):
            found.update([sole_consumer(product.outputs[0]), product, *product.predecessors()])
            steps = [core]  # back to x, which is at most three operators away
            for _ in range(3):
                before = [producer for node in steps for producer in node.predecessors()]
                steps = [node for node in before if is_op(node, "Add", "Mul", "Div")]
                found.update(steps)
    return {node for node in found if node and scalar_operand(node, "Add", "Mul", "Div") is not None}


def is_gelu_output(value: ir.Value) -> bool:
    """Whether the tensor is x · (1 + erf(x / √2)) / 2, as one node or with the half taken at any point."""
    if is_op(value.producer(), "Gelu"):
        return True
    factors = _factors(value, 2)
    halves = [factor for factor in factors if is_constant(factor) and np.all(constant(factor) == 0.5)]
    sums = [node for factor in factors if (node := factor.producer()) and scalar_operand(node, "Add") == 1]
    if len(factors) != 3 or len(halves) != 1 or len(sums) != 1:
        return False
    erf = source_of(sums[0]).producer()
    scaled = source_of(erf).producer() if erf and is_op(erf, "Erf") else None
    slope = scalar_operand(scaled, "Mul") or 1 / (scalar_operand(scaled, "Div") or np.inf)
    return scaled is not None and abs(slope - 0.5**0.5) < 1e-3 and source_of(scaled) in factors


def spelled_gelus(graph: ir.Graph) -> Iterator[tuple[ir.Value, ir.Value]]:
    """The input and the output of each GELU in pieces."""
    for erf in (node for node in graph if is_op(node, "Erf")):
        end, scaling = erf.outputs[0], source_of(erf).producer()
        while is_op(after := sole_consumer(end), "Add", "Mul") and after and scaling:
            end = after.outputs[0]
            if is_gelu_output(end):
                yield source_of(scaling), end
                break


def _factors(value: ir.Value, depth: int) -> list[ir.Value]:
    node = value.producer()
    if node is None or not depth or not is_op(node, "Mul"):
        return [value]
    return [factor for operand in node.inputs if operand for factor in _factors(operand, depth - 1)]


def relevant_range(value: ir.Value) -> tuple[ir.Value | None, float | np.ndarray, float]:
    """The bounds beyond which the tensor's readers tell no values apart, after any tensor that they add first."""
    after, gated = sole_consumer(value), self_gate(value)
    if after is not None and is_op(after, "Add") and is_rectifier(sole_consumer(after.outputs[0])):
        other = next(other for other in after.inputs if other is not value)
        return (None, -np.inf, np.inf) if is_constant(other) else (other, 0, np.inf)
    if gated is not None:
        floor, terms = gate_bounds(gated.gate)[0], norm_terms(gated.norm)
        if terms is None:
            return None, floor, np.inf
        return None, (floor - terms[1]) / terms[0] if (terms[0] > 0).all() else -np.inf, np.inf
    if after is not None and is_op(after, "Sigmoid", "HardSigmoid"):
        return None, *gate_bounds(after)
    is_gelu = is_op(after, "Gelu") or (after is None and activation_end(value) is not None)  # GELU(−4) is −0.0001
    return None, -4 if is_gelu else -3 if is_op(after, "HardSwish") else -np.inf, np.inf


def gate_bounds(gate: ir.Node) -> tuple[float, float]:
    """The inputs beyond which a gate is shut, and wide open."""
    if is_op(gate, "Sigmoid"):
        return -8, 8  # SiLU(−8) is −0.003
    slope, offset = hard_terms(gate) if is_op(gate, "HardSigmoid") else (1, 0)
    return (-offset / slope, (1 - offset) / slope) if slope > 0 else (-np.inf, np.inf)
