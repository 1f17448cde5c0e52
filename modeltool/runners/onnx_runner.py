"""Running an ONNX model in ONNX Runtime."""

import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from modeltool.core.cpu import this_cpu
from modeltool.core.errors import InputError, brief, some
from modeltool.core.messages import warn
from modeltool.core.spec import FREE, shape_text
from modeltool.onnxfile.graph import copy_of
from modeltool.onnxfile.read import OnnxModel, graph_inputs
from modeltool.runners.ort_session import open_session


class OnnxRunner:
    """`inner` names tensors to return in place of the graph's outputs."""

    def __init__(self, model: OnnxModel, device: str = "cpu", inner: Iterable[str] | None = None, **session: Any):
        source = (model.path or model.proto) if inner is None else _exposing(model.proto, inner)
        self._session = open_session(source, model.label, device, **session)
        self._label, self._specs = model.label, graph_inputs(model.proto)
        self._outputs = [output.name for output in self._session.get_outputs()]
        firsts = {spec.shape[0] for spec in self._specs if spec.shape}
        self.fixed_batch = firsts.pop() if len(firsts) == 1 and FREE not in firsts else None
        self.backend = f"onnxruntime:{device}"
        is_half = any(value.dtype == ir.DataType.FLOAT16 for value in model.proto.graph.initializers.values())
        self.precision = "quantized" if model.is_quantized else "float16" if is_half else "float32"
        if needs_emulation(model) and device == "cpu" and "settings" not in session:
            warn(
                "This model was quantized for x86-vnni, and this CPU shows no VNNI: its integer sums can "
                "saturate and give wrong outputs. Quantize with --target portable for this machine."
            )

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
        return {name: np.concatenate([np.atleast_1d(part[name]) for part in parts]) for name in self._outputs}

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
            results = self._session.run(None, feeds)
        except Exception as error:  # ONNX Runtime's exceptions have no common base
            shapes = ", ".join(shape_text(array.shape) for array in feeds.values())
            raise InputError(
                f"'{self._label}' takes {some(self._specs)} and does not run on {shapes}: {brief(error)}. "
                "Check the data, --resize and --crop."
            ) from error
        return dict(zip(self._outputs, results, strict=True))


def needs_emulation(model: OnnxModel) -> bool:
    """Whether the model counts on VNNI, and this CPU would saturate."""
    targets = [step.settings["target"] for step in model.manifest.steps if "target" in step.settings]
    return targets[-1:] == ["x86-vnni"] and model.is_quantized and this_cpu().may_saturate


def _exposing(proto: ir.Model, names: Iterable[str]) -> ir.Model:
    proto = copy_of(proto)
    values = ir.convenience.create_value_mapping(proto.graph)
    proto.graph.outputs.clear()
    proto.graph.outputs.extend(values[name] for name in dict.fromkeys(names))
    return proto


def kernels(model: OnnxModel) -> dict[str, int]:
    """The operators that ONNX Runtime really runs on this CPU, after its own fusions."""
    with tempfile.TemporaryDirectory(prefix="modeltool-") as scratch:
        optimised = Path(scratch, "optimised.onnx")
        open_session(model.path or model.proto, model.label, save_optimised=optimised)
        nodes = onnx.load(optimised, load_external_data=False).graph.node
    return dict(Counter(node.op_type for node in nodes).most_common())
