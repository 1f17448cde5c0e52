"""Treating the shapes that a graph declares as hints: people free an input's axes, and leave the rest as it was."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.core.errors import InputError
from modeltool.core.examples import Arrays, check_inputs
from modeltool.core.spec import FREE
from modeltool.load.onnxfile.graph import graph_inputs
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.verify.decisions.facts import facts_of
from modeltool.verify.difference import Difference, differences

_SAME_DB = {"float32": 50.0, "float16": 20.0}


@dataclass(frozen=True)
class Probes:
    """What the source really computes: on one sample, and at another size of each free axis that it accepts."""

    model: OnnxModel
    runs: list[tuple[Arrays, Arrays]]
    precision: str

    def mismatch(self, ir_model: ir.Model) -> Difference | None:
        """An output that the other graph computes otherwise, if there is one."""
        if not self.runs:
            return None
        try:
            runner = OnnxRunner(replace(self.model, ir_model=ir_model, path=None), optimise=False)
            pairs = [(outputs, runner(inputs)) for inputs, outputs in self.runs]
        except InputError as error:
            return Difference("", *(np.nan,) * 4, None, fault=str(error), shapes_differ=True)
        unstable = facts_of(self.model).may_vary  # a list of detections can change with the last bit
        found = (difference for difference in differences(pairs, unstable) if difference.name not in unstable)
        least = _SAME_DB[self.precision]
        wrong = (output for output in found if output.shapes_differ or (output.is_float and output.fidelity_db < least))
        return next(wrong, None)


def probe(model: OnnxModel) -> Probes:
    specs, runner = graph_inputs(model.ir_model), OnnxRunner(model, optimise=False)
    first, runs = check_inputs(model.inputs.tensors or specs, model.samples, None, 0), []
    for inputs in (first, *_other_sizes(first, model)):
        try:
            runs.append((inputs, runner(inputs)))
        except InputError:  # a free axis need not take every size
            continue
        if len(runs) == 2:
            break
    return Probes(model, runs, runner.precision)


def _other_sizes(inputs: Arrays, model: OnnxModel) -> Iterator[Arrays]:
    """The inputs at twice, and then at half, the size of each free axis other than the batch."""
    specs = graph_inputs(model.ir_model)
    free = {
        name: [axis for axis, size in enumerate(spec.sample_shape, 1) if size == FREE and any(array.shape[axis:][:1])]
        for spec, (name, array) in zip(specs, inputs.items(), strict=False)
    }
    for factor in (2, 0.5) if any(free.values()) else ():
        resized = dict(inputs)
        for name, axis in ((name, axis) for name, axes in free.items() for axis in axes):
            count = max(1, int(factor * resized[name].shape[axis]))
            resized[name] = resized[name].take(np.arange(count), axis, mode="wrap")
        yield resized


def forget_shapes(graph: ir.Graph) -> None:
    for node in graph:
        for value in node.outputs:
            value.shape = None


def declare_outputs(graph: ir.Graph, probes: Probes) -> None:
    """Give each output what inference left unknown: the source's names for free axes, and sizes that cannot change."""
    source, unstable = probes.model, facts_of(probes.model).may_vary
    is_fixed = not any(FREE in spec.shape for spec in graph_inputs(source.ir_model))
    for value, old in zip(graph.outputs, source.graph.outputs, strict=True):
        if not isinstance(old.type, ir.TensorType | None):
            value.shape = old.shape
            continue
        real = probes.runs[0][1][old.name or ""].shape if probes.runs else None
        if real is not None and is_fixed and old.name not in unstable and value.shape is None:
            value.shape = ir.Shape(real)
            continue
        inferred = list(value.shape) if value.shape is not None else [None] * len(real or old.shape or ())
        declared = list(old.shape) if old.shape is not None and len(old.shape) == len(inferred) else inferred
        pairs = zip(inferred, declared, strict=True)
        value.shape = ir.Shape([new if isinstance(new, int) or isinstance(own, int) else own for new, own in pairs])
