"""Two things that torch's exporter spells in many passes, where ONNX Runtime needs one."""

from collections.abc import Iterator

import onnx_ir as ir

from modeltool.load.onnxfile.graph import attribute, is_op, sole_consumer
from modeltool.load.onnxfile.patterns import is_gelu_output, scalar_operand, source_of
from modeltool.quantization.rewrites.rewrite import Draft


def find_gelu(draft: Draft) -> Iterator[tuple[ir.Node, ir.Node]]:
    return unfused_gelus(draft.graph)


def unfused_gelus(graph: ir.Graph) -> Iterator[tuple[ir.Node, ir.Node]]:
    """x · (½ · (1 + erf)). The runtime finds a GELU only if the half comes first or last."""
    for half in [node for node in graph if scalar_operand(node, "Mul") == 0.5]:
        product = sole_consumer(half.outputs[0])
        if product and scalar_operand(source_of(half).producer(), "Add") == 1 and is_gelu_output(product.outputs[0]):
            yield half, product


def apply_gelu(match: tuple[ir.Node, ir.Node], draft: Draft) -> None:
    half, product = match
    x = next(value for value in product.inputs if value is not half.outputs[0])
    gate = source_of(half)
    number = next(value for value in half.inputs if value is not gate)
    for node, inputs in ((half, (x, gate)), (product, (half.outputs[0], number))):
        for position, value in enumerate(inputs):
            node.replace_input_with(position, value)


def find_keys(draft: Draft) -> Iterator[tuple[ir.Value, ir.Node]]:
    """Attention's keys, whose last two axes are swapped by a Reshape to three axes, a Transpose and a Reshape back."""
    for turn in [node for node in draft.graph if is_op(node, "Transpose")]:
        first, last = source_of(turn).producer(), sole_consumer(turn.outputs[0])
        is_swap = list(attribute(turn, "perm", ())) == [0, 2, 1]
        if is_swap and first and last and is_op(first, "Reshape") and is_op(last, "Reshape"):
            keys = source_of(first)
            shape = draft.shape(keys)
            keeps_axes = len(shape) == 4 and draft.shape(first.outputs[0])[1:] == shape[2:]
            is_restored = draft.shape(last.outputs[0]) == (*shape[:2], *shape[:1:-1])
            if keeps_axes and is_restored:
                yield keys, last


def apply_keys(match: tuple[ir.Value, ir.Node], draft: Draft) -> None:
    (keys, last), order = match, [0, 1, 3, 2]
    before = keys.producer()
    if before and is_op(before, "Transpose") and (earlier := attribute(before, "perm")):
        keys, order = source_of(before), [earlier[axis] for axis in order]
    draft.replace(last.outputs[0], draft.builder.node("Transpose", [keys], f"{keys.name}_turned", last, perm=order))
