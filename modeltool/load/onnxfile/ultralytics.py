"""The metadata by which Ultralytics knows an ONNX file: its task, class names and image size."""

import ast
import math
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from modeltool.core.errors import InputError, brief
from modeltool.core.manifest import Architecture, Manifest
from modeltool.core.spec import FREE, InputSpec
from modeltool.core.yolo import TASKS, yolo_preprocess, yolo_task
from modeltool.load.onnxfile.graph import copy_of, graph_inputs, is_op

_LITERALS = ("names", "imgsz", "kpt_shape")


def read_metadata(metadata: Mapping[str, str], label: str) -> Manifest:
    """What a file that Ultralytics exported says of itself. For any other file the manifest is empty."""
    if metadata.get("task") not in TASKS or not {"names", "imgsz"} <= metadata.keys():
        return Manifest()
    try:
        stated = {key: ast.literal_eval(metadata[key]) for key in _LITERALS if key in metadata}
        names = [str(stated["names"][index]) for index in range(len(stated["names"]))]
        height, width = (int(side) for side in stated["imgsz"])
        args: dict[str, object] = {"kpt_shape": list(map(int, stated["kpt_shape"]))} if "kpt_shape" in stated else {}
    except (ValueError, TypeError, SyntaxError, LookupError, RecursionError, MemoryError) as error:
        raise InputError(
            f"Ultralytics' metadata in '{label}' is damaged ({brief(error, 80)}). Export again."
        ) from error
    if names == ["item"]:  # the name that training with single_cls gives
        args["single_cls"] = True
    is_rtdetr = "rtdetr" in metadata.get("head", metadata.get("description", "").partition(" model")[0]).lower()
    task = "rtdetr" if is_rtdetr else metadata["task"]
    preprocess = yolo_preprocess(task, (height, width), "Ultralytics' metadata in the file")
    return Manifest((Architecture(f"yolo:{task}", args),), InputSpec((), preprocess, tuple(names)))


def metadata_for(manifest: Manifest, shape: tuple[int, ...], has_top_k: bool = False) -> dict[str, Any] | None:
    """What `ultralytics.YOLO` must know of a file whose input has this NCHW shape. None for another library's model."""
    architecture = next(iter(manifest.architectures), Architecture(""))
    if (task := yolo_task(architecture.name)) is None or not manifest.inputs.classes:
        return None
    _, channels, *size = manifest.inputs.tensors[0].shape
    metadata = {
        "task": "detect" if task == "rtdetr" else task,
        "head": "RTDETRDecoder" if task == "rtdetr" else None,
        "names": dict(enumerate(manifest.inputs.classes)),
        "imgsz": size,
        "channels": channels,
        "stride": math.gcd(32, *size),
        "batch": max(shape[0], 1),
        "args": {"dynamic": FREE in shape[1:]},
        "end2end": task != "rtdetr" and has_top_k,
        "kpt_shape": architecture.args.get("kpt_shape") if task == "pose" else None,
    }
    return {key: stated for key, stated in metadata.items() if stated is not None}


def for_ultralytics(ir_model: ir.Model, manifest: Manifest) -> ir.Model:
    """A copy that `ultralytics.YOLO` can run. The model of another library comes back as it is."""
    shape = next((spec.shape for spec in graph_inputs(ir_model)), ())
    metadata = metadata_for(manifest, shape, any(is_op(node, "TopK") for node in ir_model.graph))
    if metadata is None:
        return ir_model
    ir_model = copy_of(ir_model)
    # Where an output's batch has a name, Ultralytics takes the image size for free too. A nameless one is as free.
    for value in (*ir_model.graph.inputs, *(value for node in ir_model.graph for value in node.outputs)):
        if value.shape is not None and FREE not in shape[1:]:
            value.shape = ir.Shape([size if isinstance(size, int) else None for size in value.shape])
    for key, stated in metadata.items():
        ir_model.metadata_props.setdefault(key, str(stated))
    return ir_model
