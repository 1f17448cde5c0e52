"""Two models' outputs layer by layer, under the names of the user's modules."""

import math
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import nn

from modeltool.backends.onnxruntime.runner import exposing
from modeltool.backends.table import open_runner
from modeltool.core.examples import Arrays
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.load.checkpoint.calling import hooked
from modeltool.load.checkpoint.edits import batch_norms
from modeltool.load.onnxfile.gains import without_gains
from modeltool.load.onnxfile.graph import LAYER_TYPES, is_op, key, layer_name
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.verify.difference import EXACT_DB, differences
from modeltool.verify.parity import LayerDifference

# A layer's output; and where a BN layer reads it, also what it would be with that BN folded in.
Taps = dict[str, list[np.ndarray]]


def taps(model: TorchModel | OnnxModel, backend: str, inputs: Arrays) -> Taps:
    return _of_graph(model, backend, inputs) if isinstance(model, OnnxModel) else _of_module(model, backend, inputs)


def _of_graph(model: OnnxModel, backend: str, inputs: Arrays) -> Taps:
    graph = model.graph
    # Smoothing rescales what lies between a quantized model's layers, so only those count there.
    names = {layer_name(node) for node in graph if is_op(node, *LAYER_TYPES, "MatMulInteger") or not model.is_quantized}
    last = {layer_name(node): node for node in graph if layer_name(node) in names and key(node)}
    found = open_runner(exposing(model, map(key, last.values())), backend)(inputs)
    arrays = {name: node for name, node in last.items() if isinstance(found[key(node)], np.ndarray)}
    return {name: [without_gains(node, found[key(node)])] for name, node in arrays.items()}


def _of_module(model: TorchModel, backend: str, inputs: Arrays) -> Taps:
    runner: Any = open_runner(model, backend)
    norms = set(batch_norms(runner.module).values())
    names = {
        part: name
        for name, part in runner.module.named_modules()
        if (part in norms or not any(part.children())) and not isinstance(part, nn.Identity)
    }
    found, calls, makers = Taps(), Counter[str](), list[tuple[torch.Tensor, str]]()

    def leave(part: Any, arguments: tuple[Any, ...], output: Any) -> None:
        output = output[0] if isinstance(output, tuple) and output else output
        if not isinstance(output, torch.Tensor) or output.is_complex():
            return
        maker = next((name for tensor, name in reversed(makers) if arguments and tensor is arguments[0]), None)
        if part in norms and maker and part.running_var is not None:
            statistics = part.running_mean, part.running_var, part.weight, part.bias
            folded = nn.functional.batch_norm(arguments[0], *statistics, eps=getattr(part, "eps", 1e-5))
            found[maker].append(folded.cpu().numpy())
        calls[names[part]] += 1
        found[names[part]] = [output.detach().cpu().numpy().copy()]
        makers.append((output, names[part]))

    with hooked(names, lambda *_: None, leave):
        runner(inputs)
    return {name: arrays for name, arrays in found.items() if calls[name] == 1}


def layer_differences(reference: Taps, candidate: Taps) -> tuple[LayerDifference, ...]:
    """For the layers that both have, in the order in which the reference runs them."""
    rows = []
    for name, ours in reference.items():
        pairs = [(a, b) for a in ours for b in candidate.get(name, ()) if a.shape == b.shape and a.dtype.kind == "f"]
        found = [differences([({"": a}, {"": b})])[0] for a, b in pairs]
        figures = [
            (math.inf, -EXACT_DB) if layer.fault else (layer.max_relative_error, layer.fidelity_db) for layer in found
        ]
        rows += [LayerDifference(name, *min(figures))] if figures else []
    return tuple(rows)
