"""Exporting a module, and proving that the graph computes the same before anyone gets it."""

import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.backends.onnxruntime.session import runtime
from modeltool.backends.torch.runner import TorchRunner
from modeltool.core.errors import InputError, ModeltoolError, VerificationError, brief, some
from modeltool.core.examples import Arrays
from modeltool.core.formats import PROGRAMS
from modeltool.core.messages import logger, warn
from modeltool.core.spec import FREE, TensorSpec, shape_text
from modeltool.exporter.blame import blame
from modeltool.exporter.capture import Axes, root_cause, with_torch_export, with_torchscript
from modeltool.exporter.names import name_layers
from modeltool.exporter.opsets import chosen_opset, fit_to_runtime
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.load.checkpoint.example import (
    example_arrays,
    invented_arrays,
    returns_each_sample_apart,
    runs_on,
    usable_batch,
)
from modeltool.load.checkpoint.size_branches import Branch, other_paths
from modeltool.load.onnxfile.graph import graph_inputs
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.onnxfile.write import write_ir
from modeltool.options.groups import ExportOptions
from modeltool.verify.difference import Difference, describe_worst, differences, worst_error

TOLERANCE = 1e-3
_TOLERANCE_OF_A_PATH = 1e-2  # its inputs may be far larger than any that the model was made for
_ENOUGH_SAMPLES = 4  # with fewer, the checks would repeat the very inputs that were traced
_MORE_SEEDS = range(3, 11)
_EXPORTERS = {"torch.export": with_torch_export, "TorchScript": with_torchscript}


@dataclass(frozen=True)
class Exported:
    model: OnnxModel
    exporter: str
    max_relative_error: float


def export_model(model: TorchModel, options: ExportOptions) -> Exported:
    runtime()
    opset = chosen_opset(options)
    batch = _example_batch(model, options)
    options = replace(options, static_batch=batch is None)
    axes = _free_axes(model.inputs.tensors, options)
    reference, example = TorchRunner(model), example_arrays(model, batch, 0)
    names = _output_names(list(reference(example)), list(example), options)
    checks = _checks(model, reference, axes, batch)
    groups = [
        {name: [axis for axis in free if bool(axis) != is_batch] for name, free in axes.items()}
        for is_batch in (True, False)
    ]
    branches = [] if model.checkpoint.format in PROGRAMS else other_paths(model.module, example, groups)
    manifest = model.manifest.after("export", model.checkpoint.origin, opset=opset)
    failures, wrong = [], None
    for exporter, capture in sorted(_EXPORTERS.items(), key=lambda pair: pair[0].lower() != options.exporter):
        logger.info("Exporting with %s", exporter)
        try:
            ir_model, frozen = capture(model.module, example, names, axes, opset)
        except Exception as error:  # tracing the user's code may raise anything
            failures.append(f"{exporter}: {root_cause(error)}")
            continue
        if frozen and not options.freeze_branches:
            failures.append(
                f"{exporter}: the code reads a tensor's value ({frozen[0]}), and a trace keeps only the path that it "
                "saw. Use torch.where or torch.cond there, or pass --freeze-branches if all inputs take one path."
            )
            continue
        more = (example_arrays(model, batch and 1, seed) for seed in _MORE_SEEDS if frozen)  # may take another path
        checks += [(inputs, reference(inputs)) for inputs in more]
        name_layers(ir_model, {name for name, _ in model.module.named_modules() if name})
        _free_stale_sizes(ir_model, [expected for _, expected in checks])
        candidate = OnnxModel(ir_model, manifest, model.label, samples=model.samples)
        try:
            fit_to_runtime(ir_model, options)  # an exporter may fail to reach a low opset
            worst = _verify(candidate, axes, opset, checks)
            for branch in branches:
                _require_other_path(candidate, branch, reference)
        except ModeltoolError as error:
            failures.append(f"{exporter}: {error}")
            wrong = candidate if isinstance(error, VerificationError) else wrong
            continue
        return Exported(candidate, exporter, worst)
    lines = [f"'{model.label}' cannot be exported.", *(f"  {failure}" for failure in failures)]
    lines += filter(None, [blame(model.module, example, failures)])
    raise VerificationError(*lines, model=wrong) if wrong else InputError(*lines)


def _example_batch(model: TorchModel, options: ExportOptions) -> int | None:
    """Choose 2 where the batch can stay free, since torch.export takes a size of 1 for a constant. None fixes it."""
    if options.static_batch and model.inputs.tensors:
        return None
    if model.checkpoint.format in PROGRAMS and not all(usable_batch(model, size) for size in (2, 3)):
        return None  # there is no code to change
    if usable_batch(model, 2) is None:
        raise InputError(
            f"'{model.label}' runs only at the stated batch size, which is probably baked into a "
            "reshape. Use x.size(0) or -1 there, or pass --static-batch."
        )
    if returns_each_sample_apart(model):
        warn(f"'{model.label}' returns a separate result for each image, so its ONNX file has a fixed batch size.")
        return None
    return 2


def _output_names(own: list[str], inputs: list[str], options: ExportOptions) -> list[str]:
    if not own:
        raise InputError("The model returns no tensors, so there is nothing to export.")
    names = list(options.output_name) or [f"{name}_out" if name in inputs else name for name in own]
    if len(names) != len(own) or len({*names, *inputs}) != len(names) + len(inputs):
        raise InputError(f"The model has the outputs {some(own)}. Give each its own --output-name, or none.")
    return names


def _free_axes(tensors: tuple[TensorSpec, ...], options: ExportOptions) -> dict[str, dict[int, str]]:
    axes = {
        spec.name: {
            axis: f"size_{axis}" if axis else "batch"
            for axis, size in enumerate(spec.shape)
            if (size == FREE if axis else not options.static_batch)
        }
        for spec in tensors
    }
    for text in options.dynamic_axis:
        match = re.fullmatch(r"(?:([\w.]+):)?([1-9])", text)
        named = [spec for spec in tensors if match and match[1] in (None, spec.name)]
        chosen = [spec for spec in named if match and int(match[2]) < len(spec.shape)]
        if not match or not chosen:
            raise InputError(f"--dynamic-axis '{text}' is no axis of {some(tensors)}. Write AXIS or NAME:AXIS.")
        for spec in chosen:
            axes[spec.name][int(match[2])] = f"size_{match[2]}"
    return axes


def _checks(model: TorchModel, reference: TorchRunner, axes: Axes, batch: int | None) -> list[tuple[Arrays, Arrays]]:
    """Run the module on what the exporter does not see: other values, and another size along every free axis."""
    inputs = [example_arrays(model, batch and 1, 1)]
    if model.samples:
        inputs += [example_arrays(model, batch and 3, 3)]
        if sum(len(next(iter(sample.values()))) for sample in model.samples) < _ENOUGH_SAMPLES:
            inputs += [arrays for arrays in [invented_arrays(model, batch and 1, 1)] if runs_on(model.module, arrays)]
    other = example_arrays(model, batch and 3, 2)
    grown = _resized(other, axes, lambda size: size + min(size, 32))
    if any(axis for free in axes.values() for axis in free) and not runs_on(model.module, grown):
        shrunk = _resized(other, axes, lambda size: max(1, size // 2))  # as for a text of the greatest length
        grown = shrunk if runs_on(model.module, shrunk) else grown
    return [(arrays, reference(arrays)) for arrays in (*inputs, grown)]


def _resized(arrays: Arrays, axes: Axes, change: Callable[[int], int]) -> Arrays:
    """Repeat or cut the values along each free axis but the batch."""
    result = dict(arrays)
    for name, axis in ((name, axis) for name, free in axes.items() for axis in free if axis):
        result[name] = np.take(result[name], range(change(arrays[name].shape[axis])), axis, mode="wrap")
    return result


def _free_stale_sizes(ir_model: ir.Model, results: list[Arrays]) -> None:
    """Free each declared output size that a real run contradicts. torch declares an RNN's length as fixed."""
    for position, value in enumerate(ir_model.graph.outputs):
        seen = [array.shape for result in results for array in list(result.values())[position : position + 1]]
        if value.shape is not None and all(len(shape) == len(value.shape) for shape in seen):
            sizes = [
                f"{value.name}_size_{axis}" if isinstance(size, int) and any(s[axis] != size for s in seen) else size
                for axis, size in enumerate(value.shape)
            ]
            if sizes != list(value.shape):
                for inner in (output for node in ir_model.graph for output in node.outputs):
                    inner.shape = inner.shape if inner.is_graph_output() else None
                value.shape = ir.Shape(sizes)


def _differences(written: OnnxModel, checks: list[tuple[Arrays, Arrays]]) -> tuple[Difference, ...]:
    """The session ends here, and with it any mapping of the file."""
    runner = OnnxRunner(written)
    return differences((expected, runner(inputs)) for inputs, expected in checks)


def _require_other_path(candidate: OnnxModel, branch: Branch, reference: TorchRunner) -> None:
    """Refuse a graph that silently gives other outputs than the module past a size at which its code branches."""
    try:
        found = _differences(candidate, [(branch.inputs, reference(branch.inputs))])
    except ModeltoolError:  # an application gets this error too, and so no wrong answer
        return
    if worst_error(found) > _TOLERANCE_OF_A_PATH:
        shapes = some(shape_text(array.shape) for array in branch.inputs.values())
        raise InputError(
            f"the code branches on a size ({branch.place}), and the graph is wrong for inputs of {shapes}. Remove "
            "that branch, or fix the size: pass --static-batch, or --input-shape without --dynamic-axis."
        )


def _verify(candidate: OnnxModel, axes: Axes, opset: int, checks: list[tuple[Arrays, Arrays]]) -> float:
    ir_model: ir.Model = candidate.ir_model
    if ir_model.opset_imports.get("") != opset:
        raise InputError(f"it gave opset {ir_model.opset_imports.get('')}, not {opset}. Try another --opset.")
    for spec in graph_inputs(ir_model):
        if fixed := [name for axis, name in axes[spec.name].items() if spec.shape[axis] != FREE]:
            raise InputError(f"the model's code fixes the size '{fixed[0]}'. For the batch, see --static-batch.")
    with tempfile.TemporaryDirectory(prefix="modeltool-") as scratch:
        write_ir(ir_model, path := Path(scratch, "model.onnx"))
        try:
            onnx.checker.check_model(path)
        except onnx.checker.ValidationError as error:
            raise InputError(f"the file is not valid ONNX: {brief(error)}") from error
        found = _differences(replace(candidate, path=path), checks)
    if worst_error(found) > TOLERANCE:
        raise VerificationError(f"on new inputs it does not match torch: {describe_worst(found)}.")
    return worst_error(found)
