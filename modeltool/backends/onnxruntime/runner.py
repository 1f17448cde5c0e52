"""Running an ONNX model in ONNX Runtime."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from modeltool.backends.graph_runner import GraphRunner
from modeltool.backends.onnxruntime.session import open_session, precision
from modeltool.core.cpu import this_cpu
from modeltool.core.examples import Arrays
from modeltool.core.messages import warn
from modeltool.core.targets import Target
from modeltool.load.onnxfile.graph import copy_of
from modeltool.load.onnxfile.model import OnnxModel


class OnnxRunner(GraphRunner):
    """Runs the model in ONNX Runtime. `inner` names tensors to return in place of the graph's outputs."""

    def __init__(self, model: OnnxModel, device: str = "cpu", inner: Iterable[str] | None = None, **session: Any):
        super().__init__(model, f"onnxruntime:{device}")
        source = (model.path or model.ir_model) if inner is None else exposing(model, inner).ir_model
        self._session = open_session(source, model.label, device, **session)
        self._place = (device, session.get("tf32", False))
        self._outputs = [output.name for output in self._session.get_outputs()]
        if would_saturate(model.target) and device == "cpu" and not (session.keys() & {"settings", "optimise"}):
            warn(
                f"This model was quantized for {model.manifest.target}, and this CPU shows no VNNI: its integer "
                "sums can saturate and give wrong outputs. Quantize with --target portable for this machine."
            )

    def _compute(self, feeds: Arrays) -> Arrays:
        with precision(*self._place):
            return dict(zip(self._outputs, self._session.run(None, feeds), strict=True))


def would_saturate(target: Target | None) -> bool:
    """Whether the target's weights use the full range, which this CPU cannot take."""
    return target is not None and target.has_full_range and this_cpu().may_saturate


def exposing(model: OnnxModel, names: Iterable[str]) -> OnnxModel:
    """A copy whose outputs are the named tensors."""
    ir_model = copy_of(model.ir_model)
    values = ir.convenience.create_value_mapping(ir_model.graph)
    ir_model.graph.outputs.clear()
    ir_model.graph.outputs.extend(values[name] for name in dict.fromkeys(names))
    return replace(model, ir_model=ir_model, path=None)
