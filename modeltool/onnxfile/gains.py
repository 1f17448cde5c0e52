"""A note on a node whose output channels were multiplied by gains, so that its output can still be compared.

Gains are powers of 2^(1/8), and the note has one character for each channel.
"""

import numpy as np
import onnx_ir as ir

_KEY, _STEPS_AN_OCTAVE, _FIRST = "modeltool.gains", 8, ord("0")


def note_gains(node: ir.Node, gains: np.ndarray) -> np.ndarray:
    """Record gains of 1 to 256 on the node, and return them as the note rounds them."""
    steps = (np.log2(gains) * _STEPS_AN_OCTAVE).round().astype(np.uint8)
    node.metadata_props[_KEY] = (steps + _FIRST).tobytes().decode()
    return _gains(node).astype(np.float32)


def _gains(node: ir.Node) -> np.ndarray:
    return 2 ** (
        (np.frombuffer(node.metadata_props.get(_KEY, "").encode(), np.uint8) - float(_FIRST)) / _STEPS_AN_OCTAVE
    )


def without_gains(node: ir.Node, output: np.ndarray) -> np.ndarray:
    gains = _gains(node)
    return (
        output / gains.reshape(-1, *[1] * (output.ndim - 2))
        if len(gains) and output.shape[1:2] == gains.shape
        else output
    )
