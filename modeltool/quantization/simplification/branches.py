"""Taking a network out of an If that a setting decides, as the sample rate does in Silero VAD.

Layers inside a subgraph cannot be calibrated. The branch that the calibration data takes becomes the graph, and a
guard makes the file fail at any setting that would take the other.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from modeltool.backends.graph_runner import graph_feeds
from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.core.examples import Arrays
from modeltool.core.messages import warn
from modeltool.load.onnxfile.graph import (
    LAYER_TYPES,
    RECURRENT_TYPES,
    Builder,
    copy_of,
    graph_inputs,
    is_constant,
    is_op,
    normalise,
    redirect,
    tidy,
)
from modeltool.load.onnxfile.model import OnnxModel


def with_taken_branches(model: OnnxModel, inputs: Arrays) -> OnnxModel:
    """Replace each switch by the branch that the inputs take. A merged model stays as it is."""
    while (switch := find_switch(model.ir_model)) is not None and not _is_merged(switch):
        condition = switch.inputs[0]
        assert condition is not None
        (taken,) = OnnxRunner(model, inner=[condition.name or ""])(inputs).values()
        feeds = graph_feeds(graph_inputs(model.ir_model), inputs, model.label)
        values = " and ".join(f"{name}={feeds[name].tolist()}" for name in sorted(_inputs_behind(condition)))
        model = with_branch(model, bool(taken.flat[0]), f"this file is only for {values}")
        warn(f"The model has a branch for {values}, as in the calibration data. The result fails on other values.")
    return model


def with_branch(model: OnnxModel, taken: bool, refusal: str | None = None) -> OnnxModel:
    """Replace the first switch by one of its branches. With a `refusal`, inputs that need the other fail."""
    import onnxscript.optimizer

    ir_model = copy_of(model.ir_model)
    switch, builder = find_switch(ir_model), Builder(ir_model.graph)
    assert switch is not None and switch.inputs[0] is not None
    if refusal:
        _guard(switch.inputs[0], taken, refusal, builder)
    switch.replace_input_with(0, builder.constant("taken", np.bool_(taken)))
    tidy(ir_model)
    onnxscript.optimizer.fold_constants(ir_model)
    normalise(ir_model)
    return replace(model, ir_model=ir_model, path=None)


def find_switch(ir_model: ir.Model) -> ir.Node | None:
    """The first If that holds layers, and depends only on inputs that a whole batch shares."""
    graph = ir_model.graph
    for node in (node for node in graph if is_op(node, "If")):
        deciding = _inputs_behind(node.inputs[0])
        settings = {spec.name for spec in graph_inputs(ir_model) if spec.batch_axis is None}
        if deciding and deciding <= settings and any(_layers(node)):
            return node if any(output.dtype and output.dtype.is_floating_point() for output in graph.outputs) else None
    return None


def _layers(switch: ir.Node) -> list[list[ir.Node]]:
    branches = (branch.value.all_nodes() for branch in switch.attributes.values())
    return [[node for node in nodes if is_op(node, *LAYER_TYPES, *RECURRENT_TYPES)] for nodes in branches]


def _is_merged(switch: ir.Node) -> bool:
    """Whether callers go back and forth between the branches: these share weights, or a flag chooses them."""
    first, second = ({node.inputs[1] for node in layers} for layers in _layers(switch))
    return any(map(is_constant, first & second)) or any(value and value.is_graph_input() for value in switch.inputs)


def _inputs_behind(value: ir.Value | None) -> set[str]:
    """The graph's inputs on which a value depends. A subgraph on the way may read any, and counts as ''."""
    found, seen, waiting = set(), set(), [value]
    while waiting:
        if (value := waiting.pop()) is not None and value not in seen:
            seen.add(value)
            if (node := value.producer()) is not None:
                waiting += node.inputs
                found |= {""} if is_op(node, "If", "Loop", "Scan") else set()
            elif not value.is_initializer():
                found.add(value.name or "")
    return found


def _guard(condition: ir.Value, taken: bool, message: str, builder: Builder) -> None:
    """Divide an output by a 1 whose index is out of range unless the condition is as taken.

    ONNX Runtime then fails, and quotes the node's name. A runtime that gathers 0 there gives infinities.
    """
    output = [value for value in builder.graph.outputs if value.dtype and value.dtype.is_floating_point()][-1]
    assert output.dtype is not None
    indices = [builder.constant("guard_index", np.int64(index)) for index in (not taken, taken)]
    index = builder.node("ReduceMax", [builder.node("Where", [condition, *indices], "guard")], "guard", keepdims=0)
    unit = builder.node("Gather", [builder.constant("guard_one", np.ones(1, output.dtype.numpy())), index], message)
    guarded = builder.node("Div", [output, unit], "guarded")
    redirect(output, guarded, builder, spare=guarded.producer())
