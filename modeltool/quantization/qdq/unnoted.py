"""Working out the corrections in a file from before the quantizer noted them, by measuring again what it measured."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import IdentityEliminationPass

from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.core.messages import warn
from modeltool.load.data.dataset import Data
from modeltool.load.onnxfile.graph import Builder, constant, is_op, key, operand, tidy
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.quantization.numerics.ranges import LEVELS, ActivationGrid
from modeltool.quantization.qdq.corrections import are_all_noted, forget_notes, shift_bias
from modeltool.quantization.qdq.drift import bias_shifts, drifting_tensors, measure_drift, sources_of
from modeltool.quantization.qdq.placement import Placement, activations
from modeltool.quantization.qdq.recentre import recentre
from modeltool.quantization.samples import finite_inputs

_SAMPLES = 32
_ROUNDS = 3  # the shifts that are still in the model change what is measured behind them


def remove_unnoted(floats: OnnxModel, quantized: OnnxModel, data: Data | None) -> None:
    """Change the biases of `floats` in place. Without data, nothing tells how large the corrections are."""
    steps, target = [step for step in quantized.manifest.steps if step.name == "quantize"], quantized.target
    if are_all_noted(quantized.ir_model) or target is None or steps[-1].settings.get("effort") == "fast":
        return
    IdentityEliminationPass()(floats.ir_model)  # the quantizer's spacers hide the gates
    grids = _grids(quantized.graph) if target.respells else {}
    placement = _on_integers(floats.graph, grids)
    watched = drifting_tensors(placement, target)
    if data is None:
        if watched:
            warn(
                f"The biases of '{quantized.label}' make up for the rounding of its activations, and the earlier "
                "modeltool that wrote it did not note by how much. They stay shifted unless you pass --data."
            )
        return
    data, builder = data.at_most(_SAMPLES).in_batches_of(1), Builder(floats.graph)
    sources = [source.name or "" for value in watched for source in sources_of(value, placement)]
    joined = [value.name or "" for node in placement.integer if is_op(node, "Concat") for value in activations(node)]
    widths = {name: array.shape[1] for name, array in _first_outputs(floats, joined, data).items() if array.ndim > 1}
    undone: dict[ir.Node, np.ndarray] = {}
    for _ in range(_ROUNDS if watched else 0):
        runs = map(OnnxRunner(floats, inner=sources), finite_inputs(data, "Measuring corrections"))
        drift = measure_drift(runs, watched, placement, grids, target.signed)
        for node, shift in bias_shifts(floats.graph, placement, drift, widths).items():
            shift_bias(node, shift - undone.get(node, 0), builder)
            undone[node] = shift
    tidy(floats.ir_model)
    # The quantized model's last layers were given the original's means, so these can be taken from it.
    recentre(floats, quantized, data, target)
    forget_notes(floats.ir_model)


def _grids(graph: ir.Graph) -> dict[str, ActivationGrid]:
    """Of each tensor that is rounded to 8 bits with one constant scale."""
    grids = {}
    for node in (node for node in graph if is_op(node, "QuantizeLinear")):
        source, scale, zero_point = node.inputs[0], constant(node.inputs[1]), constant(operand(node, 2))
        while source and (maker := source.producer()) and is_op(maker, "Identity"):
            source = maker.inputs[0]
        if source and scale is not None and zero_point is not None and zero_point.nbytes == scale.size == 1:
            lowest = np.iinfo(zero_point.dtype).min
            grids[source.name or ""] = ActivationGrid(scale.item(), zero_point.item() - lowest, LEVELS)
    return grids


def _on_integers(graph: ir.Graph, grids: dict[str, ActivationGrid]) -> Placement:
    """The nodes of the float graph that ran on integers: all that they read and give was rounded."""
    nodes = [node for node in graph if key(node) in grids or is_op(node, "Conv")]
    integer = [node for node in nodes if all(value.name in grids for value in activations(node))]
    return Placement([], {node: node.outputs[0] for node in integer}, [], {}, {})


def _first_outputs(model: OnnxModel, names: list[str], data: Data) -> dict[str, np.ndarray]:
    return OnnxRunner(model, inner=names)(data.first(1).inputs) if names else {}
