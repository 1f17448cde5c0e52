"""Notes on a node whose output channels were rewritten, so that its output can still be compared with the original.

In the order in which they happen: an affine map is folded in, channels move, and channels are multiplied by gains.
Gains are powers of 2^(1/8), and their note has one character for each channel.
"""

import json

import numpy as np
import onnx_ir as ir

_GAINS, _AFFINE, _PLACES = "modeltool.gains", "modeltool.affine", "modeltool.places"
_AFFINE_OF_ROWS = "modeltool.affine_of_rows"
TOKENS_FIRST = "modeltool.tokens_first"  # on a node that has its first two axes swapped, or that swaps them
_STEPS_AN_OCTAVE, _FIRST = 8, ord("0")


def note_affine(node: ir.Node, scale: np.ndarray, shift: np.ndarray, along_last_axis: bool = False) -> None:
    numbers = [[float(f"{x:.6g}") for x in value.flat] for value in (scale, shift)]
    node.metadata_props[_AFFINE_OF_ROWS if along_last_axis else _AFFINE] = json.dumps(numbers)


def note_factor(node: ir.Node, factor: float) -> None:
    """Record that all channels were multiplied by one number, at any time. It commutes with moves and with gains."""
    scale, shift = map(np.array, json.loads(node.metadata_props.get(_AFFINE, "[[1], [0]]")))
    note_affine(node, scale * factor, shift * factor)


def note_places(node: ir.Node, places: np.ndarray) -> None:
    """Record the new index of each present channel. The note holds runs of indices, as their start and stop."""
    places = places if (earlier := _places(node)) is None else places[earlier]
    runs = np.split(places, np.flatnonzero(np.diff(places) != 1) + 1)
    node.metadata_props[_PLACES] = json.dumps([[int(run[0]), int(run[-1]) + 1] for run in runs], separators=(",", ":"))


def note_gains(node: ir.Node, gains: np.ndarray) -> np.ndarray:
    """Record gains from 1 to 256, and return the nearest that the note can hold."""
    steps = (np.log2(gains) * _STEPS_AN_OCTAVE).round().astype(np.uint8)
    node.metadata_props[_GAINS] = (steps + _FIRST).tobytes().decode()
    return _gains(node).astype(np.float32)


def _places(node: ir.Node) -> np.ndarray | None:
    runs = json.loads(node.metadata_props.get(_PLACES, "[]"))
    return np.concatenate([np.arange(*run) for run in runs]) if runs else None


def _gains(node: ir.Node) -> np.ndarray:
    steps = np.frombuffer(node.metadata_props.get(_GAINS, "").encode(), np.uint8) - float(_FIRST)
    return 2 ** (steps / _STEPS_AN_OCTAVE)


def without_gains(node: ir.Node, output: np.ndarray) -> np.ndarray:
    """The node's output as it was before any rewrite."""
    if TOKENS_FIRST in node.metadata_props and output.ndim == 3:
        output = output.swapaxes(0, 1)
    by_channel, gains, places = (-1, *[1] * (output.ndim - 2)), _gains(node), _places(node)
    if len(gains) and output.shape[1:2] == gains.shape:
        output = output / gains.reshape(by_channel)
    if places is not None:
        output = output[:, places]
    for note, layout in ((_AFFINE, by_channel), (_AFFINE_OF_ROWS, (-1,))):
        if note in node.metadata_props:
            scale, shift = (np.reshape(numbers, layout) for numbers in json.loads(node.metadata_props[note]))
            output = (output - shift) / scale
    return output
