"""A merged model: two networks behind an If, as a decoder has for its first step and for those with a cache.

Its users need both, in the room of one. Calibration would round their shared weights differently in each, so both are
quantized without it, and the equal integers are stored once.
"""

from dataclasses import replace

import onnx_ir as ir
from onnx_ir.passes import common as passes

from modeltool.backends.onnxruntime.runner import exposing
from modeltool.core.errors import InputError
from modeltool.core.messages import warn
from modeltool.load.onnxfile.graph import Builder, copy_of, tidy
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.quantization.engine import Quantized, QuantizeRequest, quantize_graph
from modeltool.quantization.simplification.branches import find_switch, with_branch
from modeltool.quantization.simplification.simplify import at_opset


def quantize_merged(model: OnnxModel, request: QuantizeRequest) -> Quantized:
    if (switch := find_switch(model.ir_model)) is None:
        return quantize_graph(model, None, request)
    options, condition = request.options, switch.inputs[0]
    assert condition is not None
    if options.plan or options.save_plan or options.tune:
        raise InputError(f"'{model.label}' has its layers in both branches of an If, so it has no plan to use or tune.")
    if options.dynamic is None and not options.weights_only and options.deployment.is_onnxruntime:
        request = replace(request, options=replace(options, dynamic=options.activation_bits == 8))
    warn(
        f"The model has two branches, chosen by '{condition.name}'. Both are kept, and quantized without calibration. "
        "Only a branch that the samples take is checked."
    )
    parts = {side: quantize_merged(with_branch(model, side == "then"), request) for side in ("then", "else")}
    tidy(ir_model := exposing(model, [condition.name or ""]).ir_model)
    tidy(ir_model := copy_of(ir_model))  # in the first copy, the nodes of the removed branches still hold the weights
    opset = max(part.model.ir_model.opset_imports[""] for part in parts.values())
    ir_model = at_opset(ir_model, opset, model.label)
    branches = {
        f"{side}_branch": _as_branch(at_opset(copy_of(part.model.ir_model), opset, model.label), side, ir_model)
        for side, part in parts.items()
    }
    outputs = [ir.Value(name=value.name, type=value.type, shape=value.shape) for value in model.graph.outputs]
    ir_model.graph.append(ir.node("If", [ir_model.graph.outputs.pop()], branches, outputs=outputs, name=switch.name))
    ir_model.graph.outputs.extend(outputs)
    passes.DeduplicateHashedInitializersPass()(ir_model)
    return Quantized(
        replace(model, ir_model=ir_model, path=None),
        tuple(dict.fromkeys(layer for part in parts.values() for layer in part.float_layers)),
        tuple(dict.fromkeys(name for part in parts.values() for name in part.integer_layers)),
    )


def _as_branch(part: ir.Model, side: str, whole: ir.Model) -> ir.Graph:
    """Make a model's graph a subgraph, which reads the inputs of the `whole` and keeps its weights there."""
    graph, inputs, builder = part.graph, {value.name: value for value in whole.graph.inputs}, Builder(part.graph)
    graph.outputs[:] = [builder.node("Identity", [value], "output") for value in graph.outputs]
    for value in graph.inputs:
        value.replace_all_uses_with(inputs[value.name])
    graph.inputs.clear()
    weights = [graph.initializers.pop(name) for name in list(graph.initializers)]
    for value in (*weights, *(value for node in graph.all_nodes() for value in node.outputs if value.name)):
        value.name = f"{side}/{value.name}"
    for value in weights:
        whole.graph.register_initializer(value)
    whole.opset_imports.update(part.opset_imports)
    whole.ir_version = max(whole.ir_version, part.ir_version)
    return graph
