"""The rotary position embeddings of a graph. A frequency is the angle that a pair of channels turns by each token."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx_ir as ir
import torch

# The input that holds the table of cosines. The sines follow it.
_COSINES_AT = {
    ("com.microsoft", "GroupQueryAttention"): 7,
    ("com.microsoft", "RotaryEmbedding"): 2,
    ("", "RotaryEmbedding"): 1,
}
_SLOWEST = 1e-5  # float16 holds a lower frequency too coarsely to compare


def rotary_frequencies(graph: ir.Graph) -> list[np.ndarray]:
    """Those of each pair of constant tables, for short texts."""
    found = []
    for pair in _pairs(graph):
        tables = [ir.convenience.get_const_tensor(_by_length(value)[0]) for value in pair]
        rows = [table.numpy()[1].astype(np.float64) for table in tables if table is not None]
        if len(rows) == 2:
            found.append(np.arctan2(rows[1], rows[0]))
    return found


def frequency_error(found: np.ndarray, wanted: np.ndarray) -> float:
    """By how many percent the worst frequency is off."""
    found, wanted = found[: len(wanted)], wanted[: len(found)]
    return float(100 * np.max(np.abs(found - wanted) / np.maximum(wanted, _SLOWEST)))


def set_tables(graph: ir.Graph, originals: Callable[[int], Sequence[Sequence[torch.Tensor]]]) -> None:
    """Fill the tables with the original's. `originals` gives each layer's cosines and sines for a length of text."""
    for pair, layer in _pairs(graph).items():
        for part, value in enumerate(pair):
            for table in _by_length(value):
                stored = ir.convenience.get_const_tensor(table)
                assert stored is not None
                positions, channels = stored.shape.numpy()
                _overwrite(table, originals(positions)[layer][part][0, :, :channels].cpu().numpy())


def _overwrite(table: ir.Value, array: np.ndarray) -> None:
    stored, constant = table.const_value, table.producer()
    if isinstance(stored, ir.ExternalTensor):  # in place, so that gigabytes of weights need not be written again
        with open(stored.path, "r+b") as file:
            file.seek(stored.offset or 0)
            file.write(array.tobytes())
    elif constant is not None:
        constant.attributes.add(ir.AttrTensor("value", ir.tensor(np.ascontiguousarray(array))))
    else:
        table.const_value = ir.tensor(np.ascontiguousarray(array), name=table.name)


def _pairs(graph: ir.Graph) -> dict[tuple[ir.Value, ...], int]:
    """Each pair of tables, and the first attention layer that reads it."""
    found: dict[tuple[ir.Value, ...], int] = {}
    for layer, node in _with_layers(graph):
        at = _COSINES_AT.get((node.domain, node.op_type))
        pair = tuple(value for value in node.inputs[at : at + 2] if value and value.name) if at else ()
        if len(pair) == 2:
            found.setdefault(pair, layer)
    return found


def _with_layers(graph: ir.Graph) -> Iterator[tuple[int, ir.Node]]:
    """Each node, and how many attention layers come before it."""
    layer = 0
    for node in graph:
        yield layer, node
        if node.op_type == "GroupQueryAttention":
            layer += 1


def _by_length(table: ir.Value) -> list[ir.Value]:
    """The table itself; or with LongRoPE, where an If chooses, that for short texts and that for long ones."""
    node = table.producer()
    if node is None or node.op_type != "If":
        return [table]
    at = node.outputs.index(table)
    return [node.attributes[branch].as_graph().outputs[at] for branch in ("else_branch", "then_branch")]
