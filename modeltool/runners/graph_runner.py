"""What the runtimes of ONNX files share: matching inputs to the graph's, and living with a fixed batch size."""

from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from modeltool.core.errors import InputError, brief, some
from modeltool.core.examples import Arrays
from modeltool.core.spec import FREE, TensorSpec, shape_text
from modeltool.onnxfile.graph import graph_inputs
from modeltool.onnxfile.model import OnnxModel


class GraphRunner:
    def __init__(self, model: OnnxModel, backend: str) -> None:
        self._label, self._specs = model.label, graph_inputs(model.ir_model)
        self.backend, self.fixed_batch = backend, fixed_batch(self._specs)
        is_half = any(value.dtype == ir.DataType.FLOAT16 for value in model.graph.initializers.values())
        self.precision = "quantized" if model.is_quantized else "float16" if is_half else "float32"

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        feeds = self._feeds(inputs)
        count = next((len(array) for array in feeds.values() if array.ndim), 0)
        size = self.fixed_batch
        if size is None or count == size:
            return self._run(feeds)
        parts = []
        for start in range(0, count, size):  # the last part is filled with repeats, which are cut off again
            rows = np.arange(start, start + size).clip(max=count - 1)
            outputs = self._run({name: array[rows] if array.ndim else array for name, array in feeds.items()})
            keep = count - start
            parts.append({n: out[:keep] if out.shape[:1] == (size,) else out for n, out in outputs.items()})
        return {name: np.concatenate([np.atleast_1d(part[name]) for part in parts]) for name in parts[0]}

    def _feeds(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        names = [spec.name for spec in self._specs]
        if not all(name in inputs for name in names):
            if len(inputs) != len(names):
                raise InputError(f"'{self._label}' takes {some(self._specs)}, and got {some(inputs)}.")
            inputs = dict(zip(names, inputs.values(), strict=True))
        for spec in self._specs:
            if inputs[spec.name].dtype.kind == "f" and np.dtype(spec.dtype).kind != "f":
                raise InputError(f"'{self._label}' takes {spec}, and got floats. Give it raw integer data.")
        return {spec.name: np.asarray(inputs[spec.name], spec.dtype, order="C") for spec in self._specs}

    def _run(self, feeds: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        try:
            return self._compute(feeds)
        except Exception as error:  # the runtimes' exceptions have no common base
            shapes = ", ".join(shape_text(array.shape) for array in feeds.values())
            raise InputError(
                f"'{self._label}' takes {some(self._specs)} and does not run on {shapes}: {brief(error)}. "
                "Check the data, --resize and --crop."
            ) from error

    def _compute(self, feeds: Arrays) -> Arrays:
        raise NotImplementedError


def fixed_batch(specs: Iterable[TensorSpec]) -> int | None:
    firsts = {spec.shape[0] for spec in specs if spec.shape}
    return firsts.pop() if len(firsts) == 1 and FREE not in firsts else None
