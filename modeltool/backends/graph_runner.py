"""What the runtimes of graphs share: matching inputs to the graph's, and living with a fixed batch size."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod

import numpy as np

from modeltool.core.errors import InputError, brief, some
from modeltool.core.examples import Arrays
from modeltool.core.spec import FREE, TensorSpec, shape_text
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.tflite import LiteRtModel


class GraphRunner:
    def __init__(self, model: OnnxModel | LiteRtModel, backend: str) -> None:
        self._label, self._specs, self._own_outputs = model.label, model.input_specs, set(model.output_names)
        self.backend, self.fixed_batch, self.precision = backend, fixed_batch(self._specs), model.precision

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        inputs = _by_name(self._specs, inputs, self._label)
        batched = [spec.name for spec in self._specs if spec.batch_axis is not None and inputs[spec.name].ndim]
        count, size = len(inputs[batched[0]]) if batched else 0, self.fixed_batch
        if size is None or count == size:
            return self._run(inputs)
        parts = []
        for start in range(0, count, size):  # the last part is filled with repeats, which are cut off again
            rows = np.arange(start, start + size).clip(max=count - 1)
            outputs = self._run({name: array[rows] if name in batched else array for name, array in inputs.items()})
            keep = count - start
            parts.append({n: out[:keep] if out.shape[:1] == (size,) else out for n, out in outputs.items()})
        return {name: np.concatenate([np.atleast_1d(part[name]) for part in parts]) for name in parts[0]}

    def _run(self, inputs: Arrays) -> Arrays:
        feeds = graph_feeds(self._specs, inputs, self._label)
        try:
            outputs = self._compute(feeds)
        except Exception as error:  # the runtimes' exceptions have no common base
            shapes = ", ".join(shape_text(array.shape) for array in feeds.values())
            raise InputError(
                f"'{self._label}' takes {some(self._specs)} and does not run on {shapes}: {brief(error)}. "
                "Check the data, --resize and --crop."
            ) from error
        # An output of the graph that is shaped like a state is the next state, and gets its samples first again.
        states = {feeds[spec.name].shape: spec.batch_axis for spec in self._specs if spec.batch_axis}
        for name in self._own_outputs & outputs.keys() if states else ():
            outputs[name] = np.moveaxis(outputs[name], states.get(outputs[name].shape, 0), 0)
        return outputs

    def _compute(self, feeds: Arrays) -> Arrays:
        raise NotImplementedError


def _by_name(specs: Sequence[TensorSpec], inputs: Mapping[str, np.ndarray], label: str) -> Arrays:
    names = [spec.name for spec in specs]
    if all(name in inputs for name in names):
        return {name: inputs[name] for name in names}
    if len(inputs) != len(names):
        raise InputError(f"'{label}' takes {some(specs)}, and got {some(inputs)}.")
    return dict(zip(names, inputs.values(), strict=True))


def graph_feeds(specs: Sequence[TensorSpec], inputs: Mapping[str, np.ndarray], label: str) -> Arrays:
    """Give a batch, whose arrays have their samples first, the graph's own names, types and layout."""
    feeds = _by_name(specs, inputs, label)
    for spec in specs:
        array = feeds[spec.name]
        if array.dtype.kind == "f" and np.dtype(spec.dtype).kind != "f":
            raise InputError(f"'{label}' takes {spec}, and got floats. Give it raw integer data.")
        if spec.batch_axis is None and array.ndim > len(spec.shape):
            if (array != array[0]).any():
                raise InputError(f"'{label}' takes one {spec} a batch, and the samples differ. Pass --batch-size 1.")
            array = array[0].reshape(spec.shape) if array[0].size == prod(spec.shape) else array[0]
        elif spec.batch_axis and array.ndim > spec.batch_axis:
            array = np.moveaxis(array, 0, spec.batch_axis)
        feeds[spec.name] = np.asarray(array, spec.dtype, order="C")
    return feeds


def fixed_batch(specs: Iterable[TensorSpec]) -> int | None:
    firsts = {spec.shape[spec.batch_axis] for spec in specs if spec.shape and spec.batch_axis is not None}
    return firsts.pop() if len(firsts) == 1 and FREE not in firsts else None
