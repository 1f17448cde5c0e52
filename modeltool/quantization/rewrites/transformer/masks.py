"""A mask of padding that all blocks add to their scores, repeated for each query once.

The runtime's Add starts anew for each row that it broadcasts. In a short text that takes longer than the sums.
"""

from collections import defaultdict
from collections.abc import Iterator

import onnx_ir as ir

from modeltool.load.onnxfile.graph import is_constant, is_op
from modeltool.load.onnxfile.patterns import scalar_operand, source_of
from modeltool.quantization.layers import is_layer
from modeltool.quantization.qdq.placement import is_product
from modeltool.quantization.rewrites.rewrite import Draft

_LONGEST = 128  # tokens; longer rows lose nothing, and the square mask would crowd the cache
_MOVES = ("Reshape", "Transpose", "Split", "Slice", "Gather", "Squeeze", "Add", "Mul", "Div")


def find(draft: Draft) -> Iterator[tuple[ir.Value, list[ir.Node]]]:
    readers = defaultdict(list)
    for softmax in [node for node in draft.graph if is_op(node, "Softmax")]:
        add = source_of(softmax).producer()
        scores, mask = add.inputs if add and is_op(add, "Add") else (None, None)
        if add and scores and mask and not is_constant(mask) and _is_self_attention(scores):
            queries, keys = draft.shape(scores)[-2:]
            if 1 < queries == keys <= _LONGEST and draft.shape(mask)[-2:] == (1, keys):
                readers[mask].append(add)
    yield from ((mask, adds) for mask, adds in readers.items() if len(adds) > 1)


def apply(match: tuple[ir.Value, list[ir.Node]], draft: Draft) -> None:
    (mask, adds), builder = match, draft.builder
    name = f"{mask.name}_square"
    sizes = builder.node("Shape", [mask], f"{name}_shape")
    square = builder.node("Gather", [sizes, draft.integers(f"{name}.axes", [-1, -1])], f"{name}_sizes")
    repeated = builder.node("Expand", [mask, square], name)
    for add in adds:
        add.replace_input_with(1, repeated)


def _is_self_attention(scores: ir.Value) -> bool:
    """Whether queries and keys come from one tensor. Then they are equally many in any text, not only the samples."""
    node = scores.producer()
    if node and scalar_operand(node, "Mul", "Div"):
        node = source_of(node).producer()
    if node is None or not is_product(node):
        return False
    queries, keys = map(_projected, node.inputs)
    return queries is not None and queries is keys


def _projected(value: ir.Value | None) -> ir.Value | None:
    """The input of the layer that the tensor comes from."""
    node = value.producer() if value else None
    while node and is_op(node, *_MOVES) and not all(map(is_constant, node.inputs)):
        node = source_of(node).producer()
    return node.inputs[0] if node and is_layer(node) else None
