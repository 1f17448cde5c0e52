"""Running an ONNX model in ONNX Runtime."""

import zlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from modeltool.backends.graph_runner import GraphRunner
from modeltool.backends.onnxruntime.session import open_session, precision
from modeltool.backends.repeatable import repeatable
from modeltool.core.cpu import this_cpu
from modeltool.core.examples import Arrays
from modeltool.core.messages import warn
from modeltool.core.targets import Target
from modeltool.load.onnxfile.graph import copy_of, tidy
from modeltool.load.onnxfile.model import OnnxModel


class OnnxRunner(GraphRunner):
    """Runs the model in ONNX Runtime. `inner` names tensors to return in place of the graph's outputs.

    Weights that would saturate this CPU's int8 kernels run on its uint8 ones, which add in 32 bits, and so give the
    outputs of the model's target.
    """

    def __init__(
        self,
        model: OnnxModel,
        device: str = "cpu",
        inner: Iterable[str] | None = None,
        target: Target | None = None,
        **session: Any,
    ):
        super().__init__(model, f"onnxruntime:{device}")
        if would_saturate(target or model.target) and device == "cpu" and session.get("optimise", True):
            session["settings"] = {"session.x64quantprecision": "1"}
            if target is None:  # the caller did not ask for a stand-in
                warn(
                    f"This model is for {model.manifest.target}, and this CPU has no VNNI, so slower kernels stand in "
                    "and give the target's outputs. To deploy on this machine, quantize with --target portable."
                )
        running = repeatable(model if inner is None else exposing(model, inner))
        self._session = open_session(running.path or running.ir_model, model.label, device, **session)
        self._place = (device, session.get("tf32", False))
        self._outputs = [output.name for output in self._session.get_outputs()]

    def _compute(self, feeds: Arrays) -> Arrays:
        with precision(*self._place):
            return as_arrays(zip(self._outputs, self._session.run(None, feeds) if self._outputs else (), strict=True))


def as_arrays(outputs: Iterable[tuple[str, Any]]) -> Arrays:
    """Give every output as numbers: a ZipMap's maps as rows, a sequence as `name.0` and so on, text by its checksum."""
    arrays = {}
    for name, value in outputs:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            arrays[name] = np.array([list(row.values()) for row in value], np.float32)
        elif isinstance(value, list):
            arrays |= as_arrays((f"{name}.{at}", item) for at, item in enumerate(value))
        elif value is not None:
            is_text = value.dtype == object
            arrays[name] = np.vectorize(lambda text: zlib.crc32(text.encode()), [np.int64])(value) if is_text else value
    return arrays


def would_saturate(target: Target | None) -> bool:
    """Whether the target's weights use the full range, which this CPU cannot take."""
    return target is not None and target.has_full_range and this_cpu().may_saturate


def exposing(model: OnnxModel, names: Iterable[str]) -> OnnxModel:
    """A copy whose outputs are the named tensors."""
    ir_model = copy_of(model.ir_model)
    values = ir.convenience.create_value_mapping(ir_model.graph)
    ir_model.graph.outputs.clear()
    ir_model.graph.outputs.extend(values[name] for name in dict.fromkeys(names))
    if ir_model.graph.outputs:  # the runtime loads no graph without nodes
        tidy(ir_model)
    return replace(model, ir_model=ir_model, path=None)
