"""Running an ONNX model in ONNX Runtime."""

import tempfile
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from modeltool.core.cpu import this_cpu
from modeltool.core.examples import Arrays
from modeltool.core.messages import warn
from modeltool.onnxfile.graph import copy_of
from modeltool.onnxfile.read import OnnxModel
from modeltool.runners.graph_runner import GraphRunner
from modeltool.runners.ort_session import open_session


class OnnxRunner(GraphRunner):
    """`inner` names tensors to return in place of the graph's outputs."""

    def __init__(self, model: OnnxModel, device: str = "cpu", inner: Iterable[str] | None = None, **session: Any):
        super().__init__(model, f"onnxruntime:{device}")
        source = (model.path or model.proto) if inner is None else exposing(model, inner).proto
        self._session = open_session(source, model.label, device, **session)
        self._outputs = [output.name for output in self._session.get_outputs()]
        if would_saturate(target_of(model)) and device == "cpu" and not (session.keys() & {"settings", "optimise"}):
            warn(
                f"This model was quantized for {target_of(model)}, and this CPU shows no VNNI: its integer sums can "
                "saturate and give wrong outputs. Quantize with --target portable for this machine."
            )

    def _compute(self, feeds: Arrays) -> Arrays:
        return dict(zip(self._outputs, self._session.run(None, feeds), strict=True))


def target_of(model: OnnxModel) -> str | None:
    """What modeltool quantized the model for, if it did and that was not undone."""
    steps = [step for step in model.manifest.steps if step.name in ("quantize", "dequantize")]
    return steps[-1].settings.get("target") if steps else None


def would_saturate(target: str | None) -> bool:
    """Whether the target's weights use the full range, which this CPU cannot take."""
    return target in ("x86-vnni", "arm", "tensorrt") and this_cpu().may_saturate


def exposing(model: OnnxModel, names: Iterable[str]) -> OnnxModel:
    """A copy whose outputs are the named tensors."""
    proto = copy_of(model.proto)
    values = ir.convenience.create_value_mapping(proto.graph)
    proto.graph.outputs.clear()
    proto.graph.outputs.extend(values[name] for name in dict.fromkeys(names))
    return replace(model, proto=proto, path=None)


def kernels(model: OnnxModel) -> dict[str, int]:
    """The operators that ONNX Runtime really runs on this CPU, after its own fusions."""
    with tempfile.TemporaryDirectory(prefix="modeltool-") as scratch:
        optimised = Path(scratch, "optimised.onnx")
        open_session(model.path or model.proto, model.label, save_optimised=optimised)
        nodes = onnx.load(optimised, load_external_data=False).graph.node
    return dict(Counter(node.op_type for node in nodes).most_common())
