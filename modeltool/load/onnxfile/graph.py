"""Helpers that query and edit an ONNX graph."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from modeltool.core.errors import InputError
from modeltool.core.spec import FREE, TensorSpec

LAYER_KEY = "modeltool.layer"
LAYER_TYPES = ("Conv", "ConvTranspose", "Gemm", "MatMul")
RECURRENT_TYPES = ("LSTM", "GRU", "RNN")


def constant(value: ir.Value | None) -> np.ndarray | None:
    """The value's array, if it is an initializer that a caller cannot override."""
    return value.const_value.numpy() if is_constant(value) else None  # type: ignore[union-attr]


def is_constant(value: ir.Value | None) -> bool:
    return value is not None and value.const_value is not None and not value.is_graph_input()


def operand(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def is_op(node: ir.Node | None, *types: str) -> bool:
    return node is not None and node.domain in ("", "ai.onnx") and node.op_type in types


def sole_consumer(value: ir.Value) -> ir.Node | None:
    uses = list(value.uses())
    return uses[0].node if len(uses) == 1 and not value.is_graph_output() else None


def bias_add(node: ir.Node) -> tuple[ir.Node, int] | None:
    """The Add that holds a MatMul's bias, and the bias's position in it."""
    after = sole_consumer(node.outputs[0])
    if is_op(node, "MatMul") and after is not None and is_op(after, "Add"):
        weight = constant(node.inputs[1])
        for position, value in enumerate(after.inputs):
            bias = constant(value)
            if weight is not None and bias is not None and bias.shape == weight.shape[1:]:
                return after, position
    return None


class Builder:
    """Adds initializers and nodes under names that the graph does not use yet."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        values = [*graph.inputs, *(value for node in graph.all_nodes() for value in node.outputs)]
        self._taken = {*graph.initializers, *(value.name for value in values)}
        self._taken |= {node.name for node in graph.all_nodes()}

    def name(self, wish: str) -> str:
        name, number = wish, 1
        while name in self._taken:
            name, number = f"{wish}_{number}", number + 1
        self._taken.add(name)
        return name

    def constant(self, wish: str, array: Any) -> ir.Value:
        tensor = ir.tensor(np.asarray(array), name=self.name(wish))
        value = ir.Value(
            name=tensor.name, const_value=tensor, shape=ir.Shape(np.shape(array)), type=ir.TensorType(tensor.dtype)
        )
        self.graph.register_initializer(value)
        return value

    def node(
        self, op_type: str, inputs: Sequence[ir.Value | None], wish: str, like: ir.Node | None = None, **attributes: Any
    ) -> ir.Value:
        """Appends a node of the layer `like`, and returns its output. `tidy` puts the nodes in order."""
        node = ir.node(op_type, inputs, attributes, name=self.name(f"{wish}/{op_type}"))
        node.outputs[0].name = self.name(wish)
        node.metadata_props.update(like.metadata_props if like else {})
        self.graph.append(node)
        return node.outputs[0]


def set_operand(node: ir.Node, position: int, value: ir.Value) -> None:
    if position >= len(node.inputs):
        node.resize_inputs(position + 1)
    node.replace_input_with(position, value)


def redirect(old: ir.Value, new: ir.Value, builder: Builder, spare: ir.Node | None = None) -> None:
    """Make everything that reads `old`, except `spare`, read `new`. A graph output keeps its name."""
    for use in list(old.uses()):
        if use.node is not spare:
            use.node.replace_input_with(use.idx, new)
    graph = builder.graph
    if old.is_graph_output():
        name = old.name or ""
        if new.is_graph_input() or new.is_graph_output() or new.is_initializer():
            new = builder.node("Identity", [new], name)
        old.name = builder.name(name)
        new.name, new.type, new.shape = name, old.type, old.shape
        for position, output in enumerate(graph.outputs):
            if output is old:
                graph.outputs[position] = new


def tidy(ir_model: ir.Model) -> None:
    ir_model.graph.sort()
    passes.RemoveUnusedNodesPass()(ir_model)


def restore_lost_constants(ir_model: ir.Model) -> None:
    """Register the constants that nodes read and no graph holds.

    onnxscript's optimizer, which torch's exporter runs too, names the bounds of a Clip after its input. So the Clips of
    one tensor displace each other's.
    """
    for graph in ir_model.graphs():
        for value in (value for node in graph for value in node.inputs if value is not None):
            if is_constant(value) and value.producer() is None and not value.is_initializer():
                graph.register_initializer(value)


def normalise(ir_model: ir.Model) -> None:
    """Make every weight a plain initializer, however the exporter wrote it."""
    passes.RemoveInitializersFromInputsPass()(ir_model)
    ir_model.ir_version = max(ir_model.ir_version, 4)  # before 4, initializers had to be inputs too
    if ir_model.functions:
        passes.InlinePass()(ir_model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(ir_model)
    builder = Builder(ir_model.graph)
    for node in list(ir_model.graph):  # TorchScript shares weights through Identity, and turns them with Transpose
        if is_op(node, "Identity") and is_constant(node.inputs[0]) and not node.outputs[0].is_graph_output():
            node.outputs[0].replace_all_uses_with(node.inputs[0])  # type: ignore[arg-type]
        elif is_op(node, "Transpose") and (array := constant(node.inputs[0])) is not None:
            turned = np.ascontiguousarray(array.transpose(attribute(node, "perm")))
            redirect(node.outputs[0], builder.constant(f"{node.outputs[0].name}_turned", turned), builder)
    tidy(ir_model)


def copy_of(ir_model: ir.Model) -> ir.Model:
    """Copy a graph for editing. The copy shares the weights' memory, so replace them and never write to them."""
    return ir_model.clone()


def stored_tensors(ir_model: ir.Model) -> dict[ir.Value, ir.TensorProtocol]:
    """List every tensor that the file holds, as an initializer or in a node such as Constant, in subgraphs too."""
    values = [value for graph in ir_model.graphs() for value in graph.initializers.values()]
    found = {value: value.const_value for value in values if value.const_value is not None}
    for node in (
        *ir_model.graph.all_nodes(),
        *(n for function in ir_model.functions.values() for n in function.all_nodes()),
    ):
        for held in (
            attribute.value for attribute in node.attributes.values() if attribute.type == ir.AttributeType.TENSOR
        ):
            found |= {} if held is None else {node.outputs[0]: held}  # None: a function's parameter
    return found


def has_integer_weight(node: ir.Node) -> bool:
    value = node.inputs[1]
    while value is not None and is_op(producer := value.producer(), "DequantizeLinear", "Cast", "Mul"):
        assert producer is not None
        if producer.op_type == "DequantizeLinear":
            return True
        value = producer.inputs[0]
    return value is not None and is_constant(value) and value.dtype is not None and value.dtype.is_integer()


def key(node: ir.Node) -> str:
    """A node id that survives cloning: its first output's name. A layer's name may stand for several nodes."""
    return node.outputs[0].name or ""


def graph_inputs(ir_model: ir.Model) -> tuple[TensorSpec, ...]:
    values = []
    for value in ir_model.graph.inputs:
        if value.is_initializer():
            continue
        if not isinstance(value.type, ir.TensorType):
            raise InputError(f"The input '{value.name}' is not a tensor. Export the model with tensor inputs.")
        values.append(value)
    return tuple(replace(tensor_spec(value), batch_axis=_batch_axis(value, values[0])) for value in values)


def _batch_axis(value: ir.Value, first: ir.Value) -> int | None:
    """Find the axis that has the size of the first input's batch. A recurrent state has it second, a scalar none."""
    if value.shape is not None and not len(value.shape):
        return None
    if value is first or value.shape is None or not first.shape:
        return 0
    sizes, batch = tensor_spec(value).shape, tensor_spec(first).shape[0]
    is_named = batch == FREE and getattr(first.shape[0], "value", None) is not None
    alike = [axis for axis, size in enumerate(sizes) if size == batch]
    named = [axis for axis in alike if is_named and value.shape[axis] == first.shape[0]]
    if sizes[0] == FREE and not named:
        return 0
    if alike:
        return (named or alike)[0]
    return 0 if sizes[0] == 1 and len(sizes) > 1 else None


def tensor_spec(value: ir.Value) -> TensorSpec:
    shape = tuple(size if isinstance(size, int) and size > 0 else FREE for size in value.shape or ())
    return TensorSpec(value.name or "", shape, np.dtype(value.dtype.numpy()).name if value.dtype else "float32")


def layer_name(node: ir.Node) -> str:
    """The module that the node came from, or in a foreign file the node's own name."""
    return node.metadata_props.get(LAYER_KEY) or node.name or node.outputs[0].name or node.op_type
