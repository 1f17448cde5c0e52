"""Shielding the epsilon of a normalisation from onnxscript's optimizer, which takes any number up to 1e-8 for zero."""

from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir

from modeltool.load.onnxfile.graph import is_op

_TAKEN_FOR_ZERO = 1e-8


@contextmanager
def keeping_epsilons(graph: ir.Graph) -> Iterator[None]:
    """Spell each Add of an epsilon as Sum for a while. Without it, a constant row gives NaN and no LayerNorm fuses."""
    adds = [node for node in graph.all_nodes() if is_op(node, "Add") and any(map(_is_epsilon, node.inputs))]
    for node in adds:
        node.op_type = "Sum"
    yield
    for node in adds:
        node.op_type = "Add"


def _is_epsilon(value: ir.Value | None) -> bool:
    if value is not None and is_op(maker := value.producer(), "Cast", "CastLike"):
        return _is_epsilon(maker.inputs[0])  # type: ignore[union-attr]
    tensor = ir.convenience.get_const_tensor(value) if value else None
    return tensor is not None and tensor.size == 1 and 0 < abs(tensor.numpy().item()) <= _TAKEN_FOR_ZERO
