"""A folder for onnxruntime-genai with a chosen mix of the candidates."""

import shutil
from collections.abc import Collection
from pathlib import Path

import numpy as np

from modeltool.backends.genai.nbits import NBits, write_integers
from modeltool.backends.torch.generator import TorchGenerator
from modeltool.load.generative import GenaiModel, read_genai
from modeltool.load.onnxfile.external import load_graph
from modeltool.quantization.generative.candidates import Candidates


def write_folder(
    built: GenaiModel, original: TorchGenerator, candidates: Candidates, in_8_bits: Collection[str], folder: Path
) -> GenaiModel:
    """Copy the builder's float folder. A matrix that is not exactly a layer's, such as a table of positions, stays."""

    def integers(matrix: np.ndarray) -> NBits | None:
        layer, row, weights = original.source(matrix)
        if layer not in candidates.sizes or not np.array_equal(matrix, weights):
            return None
        return candidates.load(layer, slice(row, row + len(matrix)), 8 if layer in in_8_bits else 4)

    shutil.copytree(built.path, folder, ignore=shutil.ignore_patterns("*.onnx", "*.data", "cache"), dirs_exist_ok=True)
    for graph in built.graphs:
        write_integers(load_graph(graph), folder / graph.name, integers)
    return read_genai(folder, built.label)
