"""The dataflow of an ONNX graph."""

from collections.abc import Mapping

import onnx_ir as ir

from modeltool.batchnorm.flow import Flow, FlowLayer, Norm, Op, Value, connect
from modeltool.load.onnxfile.graph import attribute, bias_add, constant, is_constant, is_op, layer_name, operand

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
Shapes = Mapping[str | None, tuple[int, ...]]


def slot(node: ir.Node, position: int) -> str:
    """Name a tensor by the node that reads it, so that a fold changes a shared initializer for that node only."""
    return f"{node.outputs[0].name}:{position}"


def norm_names(graph: ir.Graph) -> dict[ir.Node, str]:
    names: dict[ir.Node, str] = {}
    for node in graph.all_nodes():
        if is_op(node, "BatchNormalization"):
            name = layer_name(node)
            names[node] = name if name not in names.values() else f"{name} ({node.outputs[0].name})"
    return names


def build_flow(graph: ir.Graph, shapes: Shapes) -> Flow:
    values: dict[ir.Value, Value] = {}
    names = norm_names(graph)

    def value(of: ir.Value) -> Value:
        return values.setdefault(of, Value(shapes.get(of.name, ())))

    ops, merged = [], set()
    for node in graph:
        if node in merged:
            continue
        op, followed = _classify(node, shapes, names)
        output = node.outputs[0]
        if op.layer and (found := bias_add(node)):
            merged.add(found[0])
            output = found[0].outputs[0]
        ops.append(connect(op, [value(operand) for operand in node.inputs[:followed] if operand], value(output)))
        for other in filter(None, node.inputs[followed:]):
            value(other).uses.append(op)
    for node in graph.all_nodes():
        for used in filter(None, node.inputs if node.graph is not graph else ()):
            value(used).uses.append(Op("other", "a subgraph"))
    for output in graph.outputs:
        value(output).uses.append(Op("other", "the model's output"))
    return Flow(ops, {name: "it is inside a subgraph" for node, name in names.items() if node.graph is not graph})


def _classify(node: ir.Node, shapes: Shapes, norms: dict[ir.Node, str]) -> tuple[Op, int]:
    """Describe a node as an op, with the number of its inputs that a fold may follow."""
    title = f"{node.op_type} '{layer_name(node)}'"
    first, output = operand(node, 0), node.outputs[0]
    if node in norms:
        weight, bias, mean, var = (slot(node, at) for at in range(1, 5))
        norm = Norm(norms[node], mean, var, weight, bias, attribute(node, "epsilon", 1e-5))
        is_training = attribute(node, "training_mode", 0) or any(output.uses() for output in node.outputs[1:])
        is_plain = all(map(is_constant, node.inputs[1:])) and attribute(node, "spatial", 1) and shapes.get(output.name)
        obstacle = "it runs in training mode" if is_training else None if is_plain else "its statistics are computed"
        return Op("norm", f"'{norm.name}'", norm=norm, obstacle=obstacle), 1
    if first is None or first.name not in shapes or output.name not in shapes or len(node.outputs) > 1:
        return Op("other", title), 0
    rank, shape = len(shapes[first.name]), shapes[output.name]
    if is_op(node, "Conv", "ConvTranspose", "Gemm", "MatMul"):
        return _layer_op(node, rank, title), 1
    if is_op(node, *_RESHAPES):
        return Op("move", title, move=lambda labels: labels.reshape(shape)), 1
    if is_op(node, "Transpose"):
        order = list(attribute(node, "perm", range(rank)[::-1]))
        return Op("move", title, move=lambda labels: labels.permute(order)), 1
    inputs_known = all(value is not None and value.name in shapes for value in node.inputs)
    if is_op(node, "Concat") and inputs_known:
        return Op("concat", title, axes=(attribute(node, "axis") % rank,)), len(node.inputs)
    if is_op(node, "Add") and inputs_known and all(value and shapes[value.name] == shape for value in node.inputs):
        return Op("add", title), 2
    counts_padding = attribute(node, "count_include_pad", 0) and _is_padded(node)
    if is_op(node, "MaxPool", "GlobalMaxPool", "AveragePool", "GlobalAveragePool") and not counts_padding:
        return Op("maximum" if "Max" in node.op_type else "average", title, axes=tuple(range(2, rank))), 1
    axes = attribute(node, "axes", constant(operand(node, 1))) if is_op(node, "ReduceMean") else None
    if axes is not None and len(axes):
        return Op("average", title, axes=tuple(sorted(int(axis) % rank for axis in axes))), 1
    return Op("other", title), 0


def _is_padded(node: ir.Node) -> bool:
    return any(attribute(node, "pads", ())) or attribute(node, "auto_pad", "NOTSET").startswith("SAME")


def _layer_op(node: ir.Node, rank: int, title: str) -> Op:
    weight, bias, holder = constant(node.inputs[1]), operand(node, 2), bias_add(node)
    is_matrix = node.op_type in ("Gemm", "MatMul")
    layer = FlowLayer(
        name=layer_name(node),
        weight=slot(node, 1),
        bias=slot(*holder) if holder else slot(node, 2),
        has_bias=bias is not None or holder is not None,
        layout="out_in" if node.op_type == "Conv" or attribute(node, "transB", 0) else "in_out",
        channel_axis=-1 if is_matrix else 1 - rank,
        groups=attribute(node, "group", 1),
        sees_whole_kernel=node.op_type != "ConvTranspose" and not _is_padded(node),
    )
    obstacle = None
    if weight is None or (bias is not None and not is_constant(bias)) or (is_matrix and weight.ndim != 2):
        obstacle = "its weight or bias is computed"
    elif attribute(node, "transA", 0) or attribute(node, "alpha", 1) != 1 or attribute(node, "beta", 1) != 1:
        obstacle = "it scales or transposes its operands"
    elif bias is not None and bias.const_value is not None and len(bias.const_value.shape) != 1:
        obstacle = "its bias is not one value a channel"
    return Op("layer", title, layer=layer, obstacle=obstacle)
