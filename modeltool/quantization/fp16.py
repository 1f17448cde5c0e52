"""A float16 graph with float32 inputs and outputs. What would overflow stays in float32."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.core.errors import InputError
from modeltool.core.examples import Arrays
from modeltool.load.onnxfile.describe import node_tensors
from modeltool.load.onnxfile.graph import Builder, constant, copy_of, is_op, key, redirect, tidy
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.options.filters import matches
from modeltool.options.groups import Filter
from modeltool.quantization.qdq.statistics import in_small_runs
from modeltool.quantization.simplification.simplify import at_opset

HALF_SCALES_OPSET = 19
RANGE_SAMPLES = 64

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_LARGEST = float(np.finfo(np.float16).max) / 4  # new inputs may go past what calibration saw
_SMALLEST = float(np.finfo(np.float16).smallest_normal)
# The type of their output comes from an attribute, or their result rests on exact positions.
_OWN_TYPE = ("Cast", "CastLike", "ConstantOfShape", "Range", "EyeLike", "RandomNormalLike", "RandomUniformLike",
             "CumSum", "Floor", "Ceil", "Round")  # fmt: skip


def halve(model: OnnxModel, batches: Iterable[Arrays], chosen: Filter) -> tuple[OnnxModel, dict[ir.Node, str]]:
    """The model in float16, and why each node that stays in float32 does."""
    graph = model.graph
    values = (*graph.inputs, *(value for node in graph for value in node.outputs))
    made = [value.name for value in values if value.name and value.dtype in (None, _FLOAT)]
    peaks: dict[str, float] = {}
    for _, arrays in in_small_runs(OnnxRunner(model, inner=made, optimise=not model.is_quantized), batches):
        for name, array in arrays.items():
            if getattr(array, "dtype", None) == np.float32:
                peaks[name] = max(peaks.get(name, 0), _peak(array))
    weights = {name: value for name, value in graph.initializers.items() if value.dtype == _FLOAT}
    peaks |= {name: _peak(np.asarray(constant(value))) for name, value in weights.items()}
    reasons, halved = {}, {}
    for node in graph:
        if (positions := _half_inputs(node, peaks)) is None:
            continue
        touched = (*(node.inputs[at] for at in positions), *node.outputs)
        sizes = [peaks.get(getattr(value, "name", ""), 0) for value in touched]
        if max(sizes) > _LARGEST:
            reasons[node] = f"its values reach {max(sizes):.3g}, too near float16's limit of 65,504"
        elif any(0 < size < _SMALLEST for size in sizes):
            reasons[node] = "its values are too small for float16"
        elif (tensors := node_tensors(node)) and not matches(chosen, tensors[0][0]):
            reasons[node] = "the filters leave it out"
        else:
            halved[key(node)] = positions
    _keep_integer_layers_whole(graph, halved)
    if not halved and not model.is_quantized:
        raise InputError(f"'{model.label}' has no float32 operator that can run in float16.")
    return replace(model, ir_model=_converted(model.ir_model, halved, peaks), path=None), reasons


def halved_around_integers(model: OnnxModel, batches: Iterable[Arrays], chosen: Filter) -> OnnxModel:
    """A Q/DQ model with float16 scales, and with float16 in all that lies between its integer layers."""
    raised = replace(model, ir_model=at_opset(copy_of(model.ir_model), HALF_SCALES_OPSET, model.label), path=None)
    return halve(raised, batches, chosen)[0]


def _keep_integer_layers_whole(graph: ir.Graph, halved: dict[str, list[int]]) -> None:
    """Give each layer one type with its Q/DQ nodes. With a Cast between them, it would leave its integer kernel."""
    pairs = [
        {key(node), key(after)}
        for node in graph
        if is_op(node, "QuantizeLinear", "DequantizeLinear")
        for after in node.successors()
    ]
    while split := [pair for pair in pairs if len(pair & halved.keys()) == 1]:
        for name in set().union(*split):
            halved.pop(name, None)


def _peak(array: np.ndarray) -> float:
    """The largest finite magnitude. Infinity needs no room, since float16 has it too."""
    peak = max(float(array.max(initial=0)), -float(array.min(initial=0)))
    return peak if np.isfinite(peak) else float(np.abs(array[np.isfinite(array)]).max(initial=0))


def _half_inputs(node: ir.Node, floats: dict[str, float]) -> list[int] | None:
    """The positions of the float inputs that change type with the output, if the operator takes float16."""
    has_subgraph = any(attribute.type.name.startswith("GRAPH") for attribute in node.attributes.values())
    if not is_op(node, node.op_type) or is_op(node, *_OWN_TYPE) or has_subgraph or node.graph is None:
        return None
    schema = onnx.defs.get_schema(node.op_type, node.graph.opset_imports[""])
    allowed = {rule.type_param_str for rule in schema.type_constraints if "tensor(float16)" in rule.allowed_type_strs}

    def float_kinds(values: Sequence[ir.Value | None], formals: Any) -> dict[int, str]:
        places = [at for at, value in enumerate(values) if value and value.name in floats]
        return {at: formals[min(at, len(formals) - 1)].type_str for at in places}

    kinds, results = float_kinds(node.inputs, schema.inputs), set(float_kinds(node.outputs, schema.outputs).values())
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
            if any(is_op(node, "DequantizeLinear") for node in value.consumers()):  # a scale must stay above 0
                rounded = np.maximum(rounded, np.finfo(np.float16).smallest_subnormal)
            halves[value] = builder.constant(f"{value.name}.float16", rounded)
        elif value not in halves:
            halves[value] = cast(value, _HALF)
        return halves[value]

    for node in [node for node in ir_model.graph if key(node) in halved]:
        for at in halved[key(node)]:
            node.replace_input_with(at, as_half(node.inputs[at]))  # type: ignore[arg-type]
        for half in [value for value in node.outputs if value.name in floats]:
            # Readers that stay in float32 get a Cast. Where there are none, it is removed.
            restored = cast(half, _FLOAT)
            redirect(half, restored, builder, spare=restored.producer())
            halves[restored], half.type = half, ir.TensorType(_HALF)
    tidy(ir_model)
    return ir_model
