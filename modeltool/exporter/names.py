"""Recording which module each node came from, and removing the exporter's stack traces and local paths."""

import ast

import onnx_ir as ir

from modeltool.load.onnxfile.graph import LAYER_KEY, is_op

_WRAPPER = "inner."


def name_layers(ir_model: ir.Model, modules: set[str]) -> None:
    for value in list(ir_model.graph.initializers.values()):
        name = (value.name or "").removeprefix(_WRAPPER)
        if name not in ir_model.graph.initializers and all(name != value.name for value in ir_model.graph.inputs):
            value.name = name
    for node in ir_model.graph.all_nodes():
        layer = _by_weight(node, modules) or _by_scope(node, modules)
        _clear_notes(node, *node.outputs)
        if layer:
            node.metadata_props[LAYER_KEY] = layer
    _clear_notes(ir_model, ir_model.graph, *ir_model.graph.inputs, *ir_model.graph.initializers.values())


def _clear_notes(*holders: ir.Model | ir.Graph | ir.Node | ir.Value) -> None:
    for holder in holders:
        holder.metadata_props.clear()
        holder.doc_string = None


def _by_weight(node: ir.Node, modules: set[str]) -> str | None:
    """Find a layer's module from its weight's name. The node's own scope is the BN's, where the two were fused."""
    if is_op(node, "Conv", "ConvTranspose", "Gemm") and (weight := node.inputs[1]) and weight.is_initializer():
        owner = (weight.name or "").rpartition(".")[0]
        return owner if owner in modules else None
    return None


def _by_scope(node: ir.Node, modules: set[str]) -> str | None:
    if recorded := node.metadata_props.get("pkg.torch.onnx.name_scopes"):
        scopes = [scope.removeprefix(_WRAPPER) for scope in ast.literal_eval(recorded)]
        return next((scope for scope in reversed(scopes) if scope in modules), None)
    # TorchScript writes /inner/layer1/layer1.0/conv1/Conv: a numbered child repeats its parent's name.
    path = ""
    for part in (node.name or "").split("/")[2:-1]:
        candidates = f"{path}.{part}".strip("."), f"{path}.{part.rpartition('.')[2]}"
        path = next((name for name in candidates if name in modules), path)
    return path or None
