"""A float16 graph with float32 inputs and outputs. What would overflow stays in float32."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir

from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.core.errors import InputError
from modeltool.core.examples import Arrays
from modeltool.load.onnxfile.describe import node_tensors
from modeltool.load.onnxfile.graph import Builder, constant, copy_of, is_op, key, tidy
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.options.filters import matches
from modeltool.options.groups import Filter
from modeltool.quantization.qdq.statistics import in_small_runs

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_LARGEST = float(np.finfo(np.float16).max) / 4  # new inputs may go past what calibration saw
_SMALLEST = float(np.finfo(np.float16).smallest_normal)
# The type of their output comes from an attribute, or their result rests on exact positions.
_OWN_TYPE = ("Cast", "CastLike", "ConstantOfShape", "Range", "EyeLike", "RandomNormalLike", "RandomUniformLike",
             "CumSum", "Floor", "Ceil", "Round")  # fmt: skip


def halve(model: OnnxModel, batches: Iterable[Arrays], chosen: Filter) -> tuple[OnnxModel, dict[ir.Node, str]]:
    """The model in float16, and why each node that stays in float32 does."""
    graph = model.graph
    made = [
        value.name or ""
        for value in (*graph.inputs, *(v for node in graph for v in node.outputs))
        if value.name and value.dtype in (None, _FLOAT)
    ]
    peaks: dict[str, float] = {}
    for _, arrays in in_small_runs(OnnxRunner(model, inner=made), batches):
        for name, array in arrays.items():
            if getattr(array, "dtype", None) == np.float32:
                peaks[name] = max(peaks.get(name, 0), _peak(array))
    peaks |= {
        name: _peak(np.asarray(constant(value))) for name, value in graph.initializers.items() if value.dtype == _FLOAT
    }
    reasons, halved = {}, {}
    for node in graph:
        if (positions := _half_inputs(node, peaks)) is None:
            continue
        sizes = [
            peaks.get(getattr(value, "name", ""), 0)
            for value in (*(node.inputs[at] for at in positions), *node.outputs)
        ]
        if max(sizes) > _LARGEST:
            reasons[node] = f"its values reach {max(sizes):.3g}, too near float16's limit of 65,504"
        elif any(0 < size < _SMALLEST for size in sizes):
            reasons[node] = "its values are too small for float16"
        elif (tensors := node_tensors(node)) and not matches(chosen, tensors[0][0]):
            reasons[node] = "the filters leave it out"
        else:
            halved[key(node)] = positions
    if not halved:
        raise InputError(f"'{model.label}' has no float32 operator that can run in float16.")
    return replace(model, ir_model=_converted(model.ir_model, halved, peaks), path=None), reasons


def _peak(array: np.ndarray) -> float:
    """The largest finite magnitude. Infinity needs no room, since float16 has it too."""
    peak = max(float(array.max(initial=0)), -float(array.min(initial=0)))
    return peak if np.isfinite(peak) else float(np.abs(array[np.isfinite(array)]).max(initial=0))


def _half_inputs(node: ir.Node, floats: dict[str, float]) -> list[int] | None:
    """The positions of the float inputs that change type with the output, if the operator takes float16."""
    has_subgraph = any(
        attribute.type in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS) for attribute in node.attributes.values()
    )
    if not is_op(node, node.op_type) or is_op(node, *_OWN_TYPE) or has_subgraph or node.graph is None:
        return None
    schema = onnx.defs.get_schema(node.op_type, node.graph.opset_imports[""])
    allowed = {
        constraint.type_param_str
        for constraint in schema.type_constraints
        if "tensor(float16)" in constraint.allowed_type_strs
    }
    kinds = {
        at: schema.inputs[min(at, len(schema.inputs) - 1)].type_str
        for at, value in enumerate(node.inputs)
        if value and value.name in floats
    }
    results = {
        schema.outputs[min(at, len(schema.outputs) - 1)].type_str
        for at, value in enumerate(node.outputs)
        if value.name in floats
    }
    positions = [at for at, kind in kinds.items() if kind in allowed and not (is_op(node, "Resize") and at)]
    return positions if positions and results <= {kinds[at] for at in positions} else None


def _converted(original: ir.Model, halved: dict[str, list[int]], floats: dict[str, float]) -> ir.Model:
    ir_model = copy_of(original)
    builder = Builder(ir_model.graph)
    halves: dict[ir.Value, ir.Value] = {}

    def cast(value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return builder.node("Cast", [value], f"{value.name}_{dtype.name.lower()}", to=int(dtype))

    def as_half(value: ir.Value) -> ir.Value:
        if value not in halves and (array := constant(value)) is not None:
            rounded = array.astype(np.float16)
            halves[value] = builder.constant(f"{value.name}.float16", rounded)
        elif value not in halves:
            halves[value] = cast(value, _HALF)
        return halves[value]

    for node in [node for node in ir_model.graph if key(node) in halved]:
        inputs = [
            as_half(value) if value and at in halved[key(node)] else value for at, value in enumerate(node.inputs)
        ]
        new = ir.Node(
            node.domain,
            node.op_type,
            inputs,
            node.attributes.values(),
            num_outputs=len(node.outputs),
            name=node.name,
            metadata_props=dict(node.metadata_props),
        )
        ir_model.graph.append(new)
        node.name = None
        for old, result in zip(node.outputs, new.outputs, strict=True):
            name, old.name = old.name, builder.name("replaced")
            result.name = builder.name(f"{name}_half") if name else ""
            if name in floats:  # readers that stay in float32 get a Cast; where there are none, it is removed
                half, result = result, cast(result, _FLOAT)
                halves[result] = half
            result.name, result.type, result.shape = name, old.type, old.shape
            old.replace_all_uses_with(result, replace_graph_outputs=True)
    tidy(ir_model)
    return ir_model
