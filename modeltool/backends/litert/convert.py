"""From an ONNX graph of opset 13 or later, float or Q/DQ, to a LiteRT model of fixed shapes.

The graph runs once in ONNX Runtime. That gives every tensor's shape, and the value of all that depends only on shapes.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from modeltool.backends.graph_runner import fixed_batch, graph_feeds
from modeltool.backends.litert.flatbuffer import pack
from modeltool.backends.litert.fusion import fuse_biases_and_rectifiers, with_integer_kernels
from modeltool.backends.litert.integers import NoIntegerKernel, only_integers
from modeltool.backends.litert.operators import FLOAT, INT32, Tensor, constant, emit
from modeltool.backends.litert.rules import arithmetic, layers, moves, recurrent, reductions, resize, sampling, windows
from modeltool.backends.litert.rules.call import Call, NoLiteRtForm
from modeltool.backends.litert.views import NHWC, View, constant_view, viewed, working_type
from modeltool.backends.onnxruntime.session import open_session
from modeltool.core.errors import InputError, brief, some
from modeltool.core.examples import Arrays, seeded_inputs
from modeltool.core.spec import FREE, TensorSpec
from modeltool.load.data.settings import is_channels_last
from modeltool.load.onnxfile.graph import attribute, copy_of, is_op, layer_name, normalise
from modeltool.load.onnxfile.graph import constant as initializer
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.onnxfile.units import Units, take_off_units
from modeltool.load.tflite import TO_CHANNELS_FIRST, WRITING_STEP, LiteRtModel

RULES = {
    name: rule
    for part in (arithmetic, layers, moves, recurrent, reductions, resize, sampling, windows)
    for name, rule in part.RULES.items()
}
_READ_ONLY_SHAPES = ("Shape", "Size")


def to_litert(model: OnnxModel, simpler: ir.Model | None = None, feeds: Arrays | None = None) -> LiteRtModel:
    """Convert the model, or a `simpler` graph of it, at the shapes of its input specs or of `feeds`.

    Refuses one with an operator that has no rule.
    """
    feeds = feeds or _example(model)
    ir_model = copy_of(simpler or model.ir_model)
    units = take_off_units(ir_model)
    graph, computed, values = _traced(replace(model, ir_model=ir_model), feeds)
    turned = [str(value.name) for value in graph.inputs if _is_image(value, values[value])]
    inputs, views = {}, {}
    for value in graph.inputs:
        array, order = values[value], NHWC if value.name in turned else range(values[value].ndim)
        inputs[str(value.name)] = tensor = Tensor(array.transpose(order).shape, _outer_type(array))
        views[value] = viewed(tensor, order).cast(working_type(array.dtype))
    for node in (node for node in graph if node.outputs[0] in computed):
        try:
            views |= _converted(node, views, values)
        except NoLiteRtForm as error:
            raise _refusal(model, [node], str(error)) from error
    outputs = {}
    for value in graph.outputs:
        view = views.get(value) or constant_view(values[value])
        is_map = view.rank == 4 and view.dtype == FLOAT and math.prod(view.shape[2:]) > 1 and _is_feature_map(value)
        turned += [str(value.name)] if is_map else []
        outputs[str(value.name)] = view.cast(_outer_type(values[value])).laid(NHWC if is_map else range(view.rank))
    fuse_biases_and_rectifiers(outputs)
    if model.is_quantized and model.target and model.target.has_integer_ends:
        inputs, outputs = _on_integers_alone(model, inputs, outputs)
    else:
        outputs = with_integer_kernels(outputs)
    settings = {"channels_last": turned} | ({"units": _as_stored(units, turned)} if units else {})
    manifest = model.manifest.after(WRITING_STEP, model.origin, **settings)
    result = LiteRtModel(pack(inputs, _distinct(outputs, inputs)), manifest, model.label)
    return replace(result.with_inputs(replace(model.inputs, tensors=result.input_specs)), samples=model.samples)


def _on_integers_alone(
    model: OnnxModel, inputs: dict[str, Tensor], outputs: dict[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    try:
        return only_integers(inputs, outputs)
    except NoIntegerKernel as error:
        raise InputError(
            f"'{model.label}' cannot run on integers alone: '{error.layer}' needs LiteRT's {error.code} in float. "
            "Leave that part out of the model, as with --outputs, or pass --target litert."
        ) from error


def _as_stored(units: dict[str, Units], turned: list[str]) -> dict[str, list[Any]]:
    """The factors and the offsets as nested lists, with their axes in the order of the file's tensors."""
    return {
        name: [(array.transpose(NHWC) if name in turned else array).tolist() for array in arrays]
        for name, arrays in units.items()
    }


def _example(model: OnnxModel) -> Arrays:
    """One sample, or as many as a fixed batch holds."""
    specs, batch = model.inputs.tensors or model.input_specs, fixed_batch(model.input_specs) or 1
    for spec in (spec for spec in specs if FREE in spec.sample_shape):
        raise InputError(
            f"A LiteRT file has fixed shapes, and '{model.label}' takes {spec}. Choose the sizes with --input-shape, "
            "or for images with --resize."
        )
    return graph_feeds(model.input_specs, seeded_inputs(specs, batch, 0), model.label)


def _outer_type(array: np.ndarray) -> np.dtype:
    return FLOAT if array.dtype.kind == "f" else array.dtype


def _traced(model: OnnxModel, feeds: Arrays) -> tuple[ir.Graph, set[ir.Value], dict[ir.Value, np.ndarray]]:
    """A copy of the graph, the tensors in it that depend on the data, and what all that LiteRT needs came to."""
    ir_model = _prepared(model, feeds)
    graph, outputs = ir_model.graph, list(ir_model.graph.outputs)
    computed, nodes = set(graph.inputs), []
    for node in graph:
        has_branches = any(found.type == ir.AttributeType.GRAPH for found in node.attributes.values())
        reads_data = not computed.isdisjoint(node.inputs[: 1 if is_op(node, "CastLike") else None])
        if has_branches or node.op_type.startswith("Random") or (reads_data and not is_op(node, *_READ_ONLY_SHAPES)):
            computed.update(node.outputs)
            nodes.append(node)
    if unknown := [node for node in nodes if not is_op(node, *RULES) and node.op_type != "Gelu"]:
        raise _refusal(model, unknown)
    needed = dict.fromkeys([*outputs, *(value for node in nodes for value in (*node.inputs, *node.outputs))])
    made = [value for value in needed if value and value.name and value.producer()]
    graph.outputs.clear()
    graph.outputs.extend(made)
    session = open_session(ir_model, model.label, optimise=False, arena=False)
    try:
        arrays = session.run(None, feeds) if made else []
    except Exception as error:  # ONNX Runtime's exceptions have no common base
        raise InputError(
            f"'{model.label}' does not run at these shapes: {brief(error)}. Pass --input-shape."
        ) from error
    graph.outputs.clear()
    graph.outputs.extend(outputs)
    values = {value: np.asarray(initializer(value)) for value in graph.initializers.values()}
    values |= {value: feeds[str(value.name)] for value in graph.inputs}
    return graph, computed, values | dict(zip(made, arrays, strict=True))


def _prepared(model: OnnxModel, feeds: Arrays) -> ir.Model:
    """A copy with fixed shapes, with no branch that these decide, and with each GELU as one node."""
    ir_model = copy_of(model.ir_model)
    normalise(ir_model)
    for value in ir_model.graph.inputs:
        value.shape = ir.Shape(feeds[str(value.name)].shape)
    for value in (value for node in ir_model.graph for value in node.outputs):
        value.shape = None
    if any(is_op(node, "If", "SplitToSequence") for node in ir_model.graph):
        import onnxscript.optimizer

        for _ in range(2):
            ir.passes.common.ShapeInferencePass(check_type=False, strict_mode=False)(ir_model)
            onnxscript.optimizer.fold_constants(ir_model, onnx_shape_inference=True)
        normalise(ir_model)
    if any(is_op(node, "Erf") for node in ir_model.graph):
        _join_gelus(ir_model)
    return ir_model


def _join_gelus(ir_model: ir.Model) -> None:
    """Before opset 20, exporters spell x · (1 + erf(x / √2)) / 2 out, and take the half at any point."""
    from onnxscript.rewriter import pattern

    def gate(op: Any, x: Any) -> Any:
        return op.Erf(pattern.OrValue([x / math.sqrt(2), x * math.sqrt(0.5)])) + 1.0

    spellings = (
        lambda op, x: (x * gate(op, x)) * 0.5,
        lambda op, x: x * (gate(op, x) * 0.5),
        lambda op, x: (x * 0.5) * gate(op, x),
    )
    ir.passes.common.CommonSubexpressionEliminationPass()(ir_model)  # each reader of x has its own DequantizeLinear
    rules = [pattern.RewriteRule(spelled, lambda op, x: op.Gelu(x, _domain="com.microsoft")) for spelled in spellings]
    pattern.RewriteRuleSet(rules, commute=True).apply_to_model(ir_model)


def _converted(node: ir.Node, views: dict[ir.Value, View], values: dict[ir.Value, np.ndarray]) -> dict[ir.Value, View]:
    outputs = [values.get(value, np.empty(0)) for value in node.outputs]
    constants = [None if value is None or value in views else values[value] for value in node.inputs]
    operands = [views.get(value) or constant_view(values[value]) if value else None for value in node.inputs]
    if node.outputs[0].name and not outputs[0].size:
        return {node.outputs[0]: constant_view(outputs[0])}
    result = RULES[node.op_type](Call(node, operands, constants, [array.shape for array in outputs], outputs[0].dtype))
    made = dict(zip(node.outputs, [result] if isinstance(result, View) else result, strict=False))
    if any(value.uses() or value.is_graph_output() for value in node.outputs[len(made) :]):
        raise NoLiteRtForm("more than its first output is used")
    for value, view in ((value, view) for value, view in made.items() if value in values):
        if view.shape != values[value].shape:
            raise NoLiteRtForm(f"LiteRT would give the shape {view.shape}, in place of {values[value].shape}")
        view.tensor.name = view.tensor.name or layer_name(node)
    return made


def _refusal(model: OnnxModel, nodes: list[ir.Node], reason: str = "") -> InputError:
    firsts = {node.op_type: node for node in reversed(nodes)}
    listed = some(f"{op_type} (node '{node.name or layer_name(node)}')" for op_type, node in firsts.items())
    return InputError(
        f"'{model.label}' cannot be written for LiteRT, which has no form of {listed}{reason and f' where {reason}'}. "
        "Leave that part out of the model, as with --outputs, or choose another --target."
    )


def _is_image(value: ir.Value, array: np.ndarray) -> bool:
    """Whether an input is 4-D with its channels first: it has the shape of a picture, or a convolution reads it so."""
    if array.ndim != 4 or array.dtype.kind != "f":
        return False
    reached = dict.fromkeys(value.consumers())
    for node in (pending := list(reached)):
        if not is_op(node, "Transpose", "Reshape", "Conv", "Shape"):
            pending += [after for after in node.successors() if after not in reached]
            reached |= dict.fromkeys(node.successors())
    is_picture = array.shape[1] in (1, 3) and is_channels_last(TensorSpec("", array.transpose(NHWC).shape))
    return is_picture or any(is_op(node, "Conv", "ConvTranspose") for node in reached)


def _is_feature_map(value: ir.Value) -> bool:
    """Whether a 4-D output has the axes of a convolution's, which a rewrite may have spelled as a MatMul."""
    pending = [value.producer()]
    for node in pending:
        if node and not is_op(node, "Transpose", "Reshape", "Unsqueeze", "Shape"):
            pending += [before for before in node.predecessors() if before not in pending]
    turns = [tuple(attribute(node, "perm", ())) for node in pending if node and is_op(node, "Transpose")]
    return TO_CHANNELS_FIRST in turns or any(is_op(node, "Conv", "ConvTranspose", "Resize") for node in pending)


def _distinct(outputs: dict[str, Tensor], inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copy each output that is also an input, a constant or an earlier output."""
    seen, result = set(inputs.values()), {}
    for name, tensor in outputs.items():
        needs_copy = tensor in seen or tensor.data is not None
        result[name] = emit("RESHAPE", [tensor, constant(tensor.shape, INT32)], tensor.shape) if needs_copy else tensor
        seen.add(tensor)
    return result
