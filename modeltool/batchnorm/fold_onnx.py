"""Folding the BatchNormalization nodes of an ONNX model."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
import torch

from modeltool.backends.graph_runner import graph_feeds
from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.batchnorm.algebra import Folded
from modeltool.batchnorm.onnx_biases import gather_biases
from modeltool.batchnorm.onnx_flow import build_flow, norm_names
from modeltool.batchnorm.plan import FoldPlan, Rules
from modeltool.batchnorm.search import TOLERANCE, FoldCheck, Outcome, Subject, fold_verified
from modeltool.core.errors import InputError
from modeltool.core.examples import check_inputs
from modeltool.load.onnxfile.graph import (
    Builder,
    constant,
    copy_of,
    graph_inputs,
    is_op,
    normalise,
    operand,
    redirect,
    set_operand,
    tidy,
)
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.verify.difference import differences


def _place(nodes: dict[str | None, ir.Node], slot: str) -> tuple[ir.Node, int]:
    name, _, position = slot.rpartition(":")
    return nodes[name], int(position)


def _by_output(graph: ir.Graph) -> dict[str | None, ir.Node]:
    return {node.outputs[0].name: node for node in graph}


def fold_graph(original: OnnxModel, rules: Rules) -> Outcome[OnnxModel]:
    ir_model = copy_of(original.ir_model)
    normalise(ir_model)
    if not norm_names(ir_model.graph):
        return Outcome(original, FoldPlan((), {}), 0.0)
    gather_biases(ir_model)
    model, nodes = replace(original, ir_model=ir_model, path=None), _by_output(ir_model.graph)
    # With the runtime's own fusion on, both sides would be folded, and the check could not fail.
    reference = OnnxRunner(original, optimise=False)
    batch = reference.fixed_batch or 2
    inputs = [check_inputs(model.inputs.tensors, model.samples, batch, seed) for seed in range(3)]
    expected = [reference(value) for value in inputs[1:]]
    inner = [value.name for node in ir_model.graph for value in node.outputs if value.name and value.uses()]
    seen = (
        graph_feeds(graph_inputs(ir_model), inputs[0], model.label)
        | reference(inputs[0])
        | OnnxRunner(model, inner=inner or None, optimise=False)(inputs[0])
    )
    shapes: dict[str | None, tuple[int, ...]] = {n: a.shape for n, a in seen.items() if isinstance(a, np.ndarray)}

    def read(slot: str) -> torch.Tensor | None:
        array = constant(operand(*_place(nodes, slot)))
        return None if array is None else torch.tensor(array)

    def dtype_of(slot: str) -> torch.dtype:
        found = read(slot)
        return dtype_of(f"{slot.rpartition(':')[0]}:1") if found is None else found.dtype

    def build(plan: FoldPlan, tensors: Folded) -> OnnxModel:
        results = {slot: value.to(dtype_of(slot)).numpy() for slot, value in tensors.values.items()}
        return replace(model, ir_model=_rewritten(ir_model, plan, results))

    def check(candidate: OnnxModel) -> FoldCheck:
        try:
            runner = OnnxRunner(candidate, optimise=False)
            found = differences((want, runner(batch)) for want, batch in zip(expected, inputs[1:], strict=True))
        except InputError as error:
            return FoldCheck(np.inf, str(error))
        return FoldCheck.of(found, 2e-2 if reference.precision == "float16" else TOLERANCE)

    return fold_verified(Subject([build_flow(ir_model.graph, shapes)], read, dtype_of, build, check), rules)


def _rewritten(source: ir.Model, plan: FoldPlan, results: dict[str, np.ndarray]) -> ir.Model:
    ir_model = copy_of(source)
    builder, nodes = Builder(ir_model.graph), _by_output(ir_model.graph)
    for slot, array in results.items():
        node, position = _place(nodes, slot)
        old = operand(node, position)
        if old is not None and len(old.uses()) == 1 and old.shape == array.shape and not old.is_graph_output():
            old.const_value = ir.tensor(array, name=old.name)
        elif is_op(node, "MatMul") and position == 2:
            name = f"{node.outputs[0].name}_biased"
            total = builder.node("Add", [node.outputs[0], builder.constant(f"{name}.bias", array)], name)
            redirect(node.outputs[0], total, builder, spare=total.producer())
        else:
            set_operand(node, position, builder.constant(f"{node.outputs[0].name}.{position}", array))
    for fold in plan.folds:
        node, _ = _place(nodes, fold.norm.mean)
        assert node.inputs[0] is not None
        redirect(node.outputs[0], node.inputs[0], builder)
    tidy(ir_model)
    return ir_model
