"""Holding the constants in a folder's graphs to the original's. A wrong one can cost less KL than plain rounding."""

import re

import numpy as np

from modeltool.backends.genai.nbits import integer_matrices
from modeltool.backends.genai.rotary import frequency_error, rotary_frequencies
from modeltool.backends.genai.runner import GenaiGenerator
from modeltool.backends.torch.generator import TorchGenerator
from modeltool.load.onnxfile.external import load_graph

Generator = GenaiGenerator | TorchGenerator

_COMPARED_ROWS = 4096
_USUAL_GAINS = (0.8, 1.25)


def inspect_integers(reference: Generator, other: Generator) -> tuple[int, tuple[str, ...]]:
    """The fewest bits, and the layers whose scales are wrong."""
    widths, wrong, graphs = {32}, [], other.model.graphs if isinstance(other, GenaiGenerator) else ()
    for bits, matrix in (found for graph in graphs for found in integer_matrices(graph, _COMPARED_ROWS)):
        widths.add(bits)
        if isinstance(reference, TorchGenerator):
            name, _, weights = reference.source(matrix)
            stored = matrix[: len(weights)]
            product = np.vdot(stored, weights) if stored.shape == weights.shape else 0
            is_alike = product > 0.95 * np.linalg.norm(stored) * np.linalg.norm(weights)
            if is_alike and not _USUAL_GAINS[0] < product / np.vdot(weights, weights) < _USUAL_GAINS[1]:
                wrong.append(name)
    # Tools such as AWQ move gains between layers on purpose, and then do so in block after block.
    is_on_purpose = len({re.sub(r"\D+$", "", name) for name in wrong}) > 2
    return min(widths), () if is_on_purpose else tuple(wrong)


def rotary_error(reference: Generator, other: Generator) -> float | None:
    """By how many percent a rotary frequency is off at most. Each table is held to the nearest of the original's."""
    wanted, found = _frequencies(reference), _frequencies(other)
    if not wanted or not found:
        return None
    return max(min(frequency_error(table, candidate) for candidate in wanted) for table in found)


def _frequencies(generator: Generator) -> list[np.ndarray]:
    if isinstance(generator, TorchGenerator):
        return generator.rotary_frequencies()
    return [found for file in generator.model.graphs for found in rotary_frequencies(load_graph(file).graph)]
