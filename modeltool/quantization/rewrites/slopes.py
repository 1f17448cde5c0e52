"""Hard gates with a slope of 1, which on integers are a single Add. Any other slope takes one more pass.

The convolution before takes the slope s over. With u = s · x, a gate is clip(u + offset, 0, 1). A hard-swish then gives
s times its value, which the convolutions after it divide out.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from modeltool.load.onnxfile.gains import note_factor
from modeltool.load.onnxfile.graph import is_constant, is_op, set_operand, sole_consumer
from modeltool.load.onnxfile.patterns import hard_terms, scalar_operand, source_of
from modeltool.quantization.layers import layers_of
from modeltool.quantization.rewrites.links import Link, Maker, links
from modeltool.quantization.rewrites.rewrite import Draft


def find(draft: Draft) -> Iterator[tuple[Link, list[ir.Node]]]:
    """The tensors that are to carry a slope, and the gates that then need none."""
    static = {layer.name for layer in layers_of(draft.graph) if draft.is_static(layer.node)}
    for link in list(links(draft, static.difference(draft.stored_integers))):
        gates = [maker.gated.gate for maker in link.makers if maker.gated]
        if _have_one_slope(gates) and link.bound == np.inf:
            yield link, gates
    for gate in [node for node in draft.graph if _have_one_slope([node])]:
        source = source_of(gate)
        if (layer := draft.editable(source.producer())) and draft.is_static(layer.node) and sole_consumer(source):
            yield Link([Maker(layer, source, None)]), [gate]


def _have_one_slope(gates: list[ir.Node]) -> bool:
    if not all(is_op(gate, "HardSigmoid") for gate in gates):
        return False
    slopes = {hard_terms(gate)[0] for gate in gates}
    return len(slopes) == 1 and min(slopes) > 0 and slopes != {1}


def apply(match: tuple[Link, list[ir.Node]], draft: Draft) -> None:
    link, gates = match
    slope, width = hard_terms(gates[0])[0], len(link.makers[0].layer.stored)
    for layer in (maker.layer for maker in link.makers):
        bias = layer.bias()
        draft.set_weights(layer, layer.stored * slope, None if bias is None else bias * slope)
        note_factor(layer.node, slope)
    for gate in gates:
        gate.attributes["alpha"] = ir.AttrFloat32("alpha", 1.0)
    for node in link.shifts:
        shift = np.float32(slope * (scalar_operand(node, "Add") or 0))
        set_operand(node, is_constant(node.inputs[1]), draft.builder.constant(f"{node.outputs[0].name}.shift", shift))
    for reader in link.readers:
        layer = reader.layer
        factors = np.ones(layer.groups * layer.stored.shape[1])
        factors[reader.offset : reader.offset + width] = 1 / slope
        draft.set_weights(layer, layer.stored * layer.by_input(factors))
