"""The rotary position embeddings of a graph. A frequency is the angle that a pair of channels turns by each token."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

# The input that holds the table of cosines. The sines follow it.
_COSINES_AT = {
    ("com.microsoft", "GroupQueryAttention"): 7,
    ("com.microsoft", "RotaryEmbedding"): 2,
    ("", "RotaryEmbedding"): 1,
}
_SLOWEST = 1e-5  # float16 holds a lower frequency too coarsely to compare
_EXACT = 0.01  # percent


def rotary_frequencies(graph: ir.Graph) -> list[np.ndarray]:
    return [np.angle(turn) for _, _, turn in _tables(graph)]


def frequency_error(found: np.ndarray, wanted: np.ndarray) -> float:
    """By how many percent the worst frequency is off."""
    found, wanted = found[: len(wanted)], wanted[: len(found)]
    return float(100 * np.max(np.abs(found - wanted) / np.maximum(wanted, _SLOWEST)))


def match_frequencies(graph: ir.Graph, originals: Sequence[np.ndarray]) -> None:
    """Give each table the nearest of the original's frequencies. The builder's YaRN has a ramp of its own."""
    for cos, sin, turn in _tables(graph):
        fitting = [frequencies for frequencies in originals if len(frequencies) == len(turn)]
        wanted = min(fitting, key=lambda frequencies: frequency_error(np.angle(turn), frequencies), default=None)
        if wanted is not None and cos.const_value and frequency_error(np.angle(turn), wanted) > _EXACT:
            table = np.abs(turn) * np.exp(1j * np.outer(np.arange(cos.const_value.shape.numpy()[0]), wanted))
            for value, part in ((cos, table.real), (sin, table.imag)):
                value.const_value = ir.tensor(part.astype(np.float32), name=value.name)


def _tables(graph: ir.Graph) -> Iterator[tuple[ir.Value, ir.Value, np.ndarray]]:
    """Each pair of constant tables, and its row for position 1 as cos + i sin."""
    nodes = ((node, _COSINES_AT.get((node.domain, node.op_type))) for node in graph)
    for pair in dict.fromkeys(tuple(node.inputs[at : at + 2]) for node, at in nodes if at):
        values = [_for_short_texts(value) for value in pair if value]
        rows = [table.numpy()[1] for value in values if (table := ir.convenience.get_const_tensor(value)) is not None]
        if len(rows) == 2:
            yield values[0], values[1], rows[0].astype(np.float64) + 1j * rows[1].astype(np.float64)


def _for_short_texts(table: ir.Value) -> ir.Value:
    """LongRoPE has an If, whose first branch holds other tables for long texts."""
    if (node := table.producer()) and node.op_type == "If":
        return node.attributes["else_branch"].as_graph().outputs[node.outputs.index(table)]
    return table
