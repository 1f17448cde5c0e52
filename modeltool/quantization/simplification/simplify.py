"""Bringing a float graph into the few forms that have integer kernels. The function stays the same."""

import logging

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from modeltool.core.errors import InputError, VerificationError, brief
from modeltool.core.messages import warn
from modeltool.load.onnxfile.epsilons import keeping_epsilons
from modeltool.load.onnxfile.graph import (
    Builder,
    attribute,
    constant,
    copy_of,
    is_op,
    normalise,
    operand,
    redirect,
    restore_lost_constants,
    set_operand,
    tidy,
)
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.onnxfile.widen import widen
from modeltool.quantization.efforts import PER_CHANNEL_OPSET
from modeltool.quantization.simplification.declared_shapes import declare_outputs, forget_shapes, probe
from modeltool.quantization.simplification.unfuse import fused_nodes, least_opset, unfuse
from modeltool.verify.difference import describe_worst

_HAS_ALLOWZERO = 14
_MAKE_LISTS = ("NonZero", "NonMaxSuppression", "Compress")
_CONVERTS_IN_PLACE = 18  # from this opset on, without the 2 GB limit of protobuf


def simplified(model: OnnxModel) -> ir.Model:
    """Simplify a copy of the graph, and check it against the source.

    Only shapes that our own exporter wrote are trusted, and only while the check bears them out.
    """
    probes, is_ours = probe(model), any(step.name == "export" for step in model.manifest.steps)
    for trusts_shapes in (True, False) if is_ours else (False,):
        ir_model = _simplified(model, trusts_shapes, optimises=True)
        if (found := probes.mismatch(ir_model)) is None:
            break
    if found is not None:
        ir_model = _simplified(model, trusts_shapes=False, optimises=False)
        if (still := probes.mismatch(ir_model)) is not None and still.shapes_differ:
            raise VerificationError(f"'{model.label}' cannot be prepared for quantizing: {describe_worst([still])}.")
        warn(f"The graph is quantized without simplifying it, since that changed it: {describe_worst([found])}.")
    if not trusts_shapes:
        declare_outputs(ir_model.graph, probes)
    return ir_model


def _simplified(model: OnnxModel, trusts_shapes: bool, optimises: bool) -> ir.Model:
    import onnxscript.optimizer

    ir_model = copy_of(model.ir_model)
    normalise(ir_model)
    if not trusts_shapes:
        forget_shapes(ir_model.graph)
    widen(ir_model)
    ir_model = at_opset(ir_model, max(PER_CHANNEL_OPSET, least_opset(fused_nodes(ir_model))), model.label)
    unfuse(ir_model, model)
    labels = {node.outputs[0].name: dict(node.metadata_props) for node in ir_model.graph}
    logging.getLogger("onnxscript").setLevel(logging.ERROR)
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(ir_model)
    if optimises:  # folds constants, BN and Pad into Conv, and MatMul with its Add into Gemm
        with keeping_epsilons(ir_model.graph):
            onnxscript.optimizer.optimize(ir_model, input_size_limit=2**28, output_size_limit=2**24)
        restore_lost_constants(ir_model)
    for node in ir_model.graph.all_nodes() if ir_model.opset_imports.get("", 0) < _HAS_ALLOWZERO else ():
        node.attributes.pop("allowzero", None)  # the optimizer writes it for any opset
    for node in ir_model.graph:  # a fused node must not lose the layer's name, nor gain the rewriter's notes
        kept = labels.get(node.outputs[0].name, {}) | {k: v for k, v in node.metadata_props.items() if "modeltool" in k}
        node.metadata_props.clear()
        node.metadata_props.update(kept)
    normalise(ir_model)
    builder = Builder(ir_model.graph)
    for node in list(ir_model.graph):
        if is_op(node, "ReduceMean"):
            _as_global_pool(node, builder)
    tidy(ir_model)
    for value in ir_model.graph.initializers.values():  # a tensor that is still in its protobuf is copied at each look
        if isinstance(value.const_value, ir.serde.TensorProtoTensor):
            value.const_value = ir.Tensor(value.const_value.numpy(), value.const_value.dtype, name=value.name)
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(ir_model)
    if any(is_op(node, *_MAKE_LISTS) for node in ir_model.graph):
        for node in [node for node in ir_model.graph if is_op(node, "Reshape")]:
            _name_known_sizes(node, builder)
        tidy(ir_model)
    return ir_model


def at_opset(ir_model: ir.Model, least: int, label: str) -> ir.Model:
    import onnxscript.version_converter

    own = ir_model.opset_imports.get("", least)
    if own >= least:
        return ir_model
    labels = {node.outputs[0].name: dict(node.metadata_props) for node in ir_model.graph}
    try:
        if own >= _CONVERTS_IN_PLACE:
            onnxscript.version_converter.convert_version(ir_model, least)
        else:
            ir_model = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(ir_model), least))
    except Exception as error:  # the converters have no common base for a missing adapter
        raise InputError(
            f"'{label}' has opset {own} and cannot be raised to {least} ({brief(error, 160)}). "
            f"Export it again with opset {least}."
        ) from error
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", least)])
    ir_model.ir_version = max(ir_model.ir_version, needed)
    normalise(ir_model)
    for node in ir_model.graph:
        node.metadata_props.update(labels.get(node.outputs[0].name, {}))
    return ir_model


def _as_global_pool(node: ir.Node, builder: Builder) -> None:
    """Turn a mean over height and width, as torch exports pooling, into the operator that has an integer kernel."""
    source, name = node.inputs[0], node.outputs[0].name or "pool"
    axes = attribute(node, "axes", constant(operand(node, 1)))
    if source is None or source.shape is None or axes is None or len(source.shape) != 4:
        return
    if sorted(np.asarray(axes) % 4) == [2, 3] and source.dtype == ir.DataType.FLOAT:
        pooled = builder.node("GlobalAveragePool", [source], f"{name}_pooled", like=node)
        if not attribute(node, "keepdims", 1):
            pooled = builder.node("Flatten", [pooled], f"{name}_flat", like=node)
        redirect(node.outputs[0], pooled, builder)


def _name_known_sizes(node: ir.Node, builder: Builder) -> None:
    """Reshape to (−1, 4) in place of (n, k). The runtime makes (0, −1) of that, and then fails on an empty list."""
    target, shape = node.inputs[1], node.outputs[0].shape
    if target is None or shape is None or not is_op(target.producer(), "Concat"):
        return
    sizes = [size if isinstance(size, int) else -1 for size in shape]
    if sizes.count(-1) == 1 and 0 not in sizes:
        set_operand(node, 1, builder.constant(f"{target.name}.sizes", np.array(sizes, np.int64)))
