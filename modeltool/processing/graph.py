"""Putting the steps into a model's graph, so that it takes a picture and returns the answer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from modeltool.core.manifest import Inner
from modeltool.core.spec import TensorSpec
from modeltool.core.steps import Emit, Step, Values
from modeltool.load.onnxfile.graph import Builder, copy_of, tensor_spec, tidy
from modeltool.load.onnxfile.inner import INNER_PREFIX
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.processing.heads import Head, raw_key
from modeltool.processing.plan import ANSWER_KEYS

OPSET = 18  # the first whose Resize has antialiasing
_TYPICAL = TensorSpec("image", (480, 640, 3), "uint8")  # for timing


def emitter(graph: ir.Graph) -> Emit:
    builder = Builder(graph)

    def op(op_type: str, *inputs: Any, num_outputs: int = 1, **attributes: Any) -> Any:
        node = ir.node(op_type, list(map(operand, inputs)), attributes, num_outputs=num_outputs)
        node.name = builder.name(f"step/{op_type}")
        for made in node.outputs:
            made.name = builder.name(f"step/{op_type}")
        graph.append(node)
        return node.outputs if num_outputs > 1 else node.outputs[0]

    def operand(given: Any) -> ir.Value | None:
        if given is None or isinstance(given, ir.Value):
            return given
        array = np.asarray(given)
        is_plain_float = array.dtype == np.float64 and not isinstance(given, np.ndarray)
        return builder.constant("step/constant", array.astype(np.float32) if is_plain_float else array)

    return op


def with_steps(model: OnnxModel, before: Sequence[Step], heads: Sequence[Head]) -> OnnxModel:
    """The model between its steps. Its own input and outputs keep their names, behind a prefix."""
    graph = (ir_model := copy_of(model.ir_model)).graph
    inner = Inner(model.inputs.tensors, *(tuple(map(tensor_spec, side)) for side in (graph.inputs, graph.outputs)))
    (old,), outputs = graph.inputs, {value.name or "": value for value in graph.outputs}
    own_names = {name: value for node in graph for value in node.outputs if (name := value.name)}
    taken = [own_names.get(name) for name in ("image", *ANSWER_KEYS)]
    for value in dict.fromkeys(filter(None, (old, *outputs.values(), *taken))):
        value.name = f"{INNER_PREFIX}{value.name}"
    op = emitter(graph)
    image = ir.val("image", ir.DataType.UINT8, ["height", "width", 3])
    size = op("Shape", image, end=2)
    values: Values = {"image": op("Unsqueeze", image, [0]), "original": size, "resized": size, "offset": [0, 0]}
    for step in before:
        values |= step.emit(op, values)
    prepared = op("Cast", values.pop("image"), to=int(old.dtype or ir.DataType.FLOAT))
    old.replace_all_uses_with(prepared)
    prepared.name, prepared.type, prepared.shape, graph.inputs[0] = old.name, old.type, old.shape, image
    values["outputs"] = outputs
    graph.outputs.clear()
    for head in heads:
        graph.outputs.extend(_decoded(head, op, values) if head.steps else _passed_on(head, op, outputs))
    tidy(ir_model)
    kept = {value.name for node in graph for value in node.outputs}
    inner = replace(inner, outputs=tuple(spec for spec in inner.outputs if INNER_PREFIX + spec.name in kept))
    manifest = replace(model.manifest, inputs=replace(model.inputs, tensors=(_TYPICAL,)), inner=inner)
    return replace(model, ir_model=ir_model, manifest=manifest.after("end-to-end", model.origin), path=None)


def _decoded(head: Head, op: Emit, values: Values) -> list[ir.Value]:
    for step in head.steps:
        values = values | step.emit(op, values)
    parts: dict[str, tuple[ir.DataType, list[Any]]]
    if "mask" in values:
        parts = {"mask": (ir.DataType.INT32, ["height", "width"])}
    elif "boxes" in values:
        count = head.key("boxes_found")
        parts = {
            "boxes": (ir.DataType.FLOAT, [count, 4]),
            "scores": (ir.DataType.FLOAT, [count]),
            "labels": (ir.DataType.INT64, [count]),
        }
    else:
        best = [getattr(head.steps[-1], "count", None)]
        parts = {"labels": (ir.DataType.INT64, best), "scores": (ir.DataType.FLOAT, best)}
    for part, (dtype, shape) in parts.items():
        values[part].name, values[part].dtype, values[part].shape = head.key(part), dtype, ir.Shape(shape)
    return [values[part] for part in parts]


def _passed_on(head: Head, op: Emit, outputs: dict[str, ir.Value]) -> list[ir.Value]:
    copies = []
    for name in head.spec.outputs:
        copy, own = op("Identity", outputs[name]), outputs[name]
        copy.name, copy.type, copy.shape = raw_key(name), own.type, own.shape
        copies.append(copy)
    return copies
