"""Running an ONNX model in OpenVINO, on the CPU."""

import importlib.util
import os
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

from modeltool.backends.base import Runtime
from modeltool.backends.costs import UP_TO_FLOAT, Costs
from modeltool.backends.graph_runner import GraphRunner
from modeltool.backends.repeatable import repeatable
from modeltool.core.errors import InputError, brief, missing_extra
from modeltool.core.examples import Arrays
from modeltool.core.files import is_scratch
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.onnxfile.write import write_ir


def is_installed() -> bool:
    return importlib.util.find_spec("openvino") is not None


def _library() -> Any:
    if not is_installed():
        raise missing_extra("OpenVINO", "openvino")
    with mock.patch.dict(os.environ, CI="true"):  # or else importing it sends usage data
        import openvino
    return openvino


class OpenVinoRunner(GraphRunner):
    def __init__(self, model: OnnxModel, threads: int | None = None) -> None:
        model = repeatable(model)
        super().__init__(model, "openvino:cpu")
        core = _library().Core()
        # Some CPUs would otherwise compute float layers in bfloat16, or quantize their activations at run time.
        settings = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
        settings |= {"INFERENCE_NUM_THREADS": threads} if threads else {}
        if model.path is None or is_scratch(model.path):  # the file goes first, and Windows removes no mapped file
            core.set_property({"ENABLE_MMAP": False})
        with tempfile.TemporaryDirectory(prefix="modeltool-") as scratch:
            if model.path is None:
                write_ir(model.ir_model, Path(scratch, "model.onnx"))
            try:
                self._compiled = core.compile_model(str(model.path or Path(scratch, "model.onnx")), "CPU", settings)
            except RuntimeError as error:
                raise InputError(f"OpenVINO cannot load '{model.label}': {brief(error)}") from error
        self._outputs = [value.name or "" for value in model.graph.outputs]

    def _compute(self, feeds: Arrays) -> Arrays:
        used = {name for port in self._compiled.inputs for name in port.get_names()}
        results = self._compiled({name: array for name, array in feeds.items() if name in used})
        return dict(zip(self._outputs, results.to_tuple(), strict=True))

    def kernels(self) -> dict[str, int]:
        """The layers that OpenVINO really runs, each with its type, as in 'Convolution u8'."""
        facts = (node.get_rt_info() for node in self._compiled.get_runtime_model().get_ordered_ops())
        names = (f"{fact['layerType'].astype(str)} {fact['runtimePrecision'].astype(str)}" for fact in facts)
        return dict(Counter(name for name in names if not name.startswith("Const")).most_common())


# Fitted to 9 networks on x86 with VNNI.
_COSTS = Costs(upgrades=UP_TO_FLOAT, float_mac=3.0, conversion=50, operator=46, least_speed_up=1.1)

OPENVINO = Runtime(
    devices=("cpu",),
    formats=("onnx",),
    start=lambda device: _library(),
    open=lambda model, device, tf32=False, threads=None: OpenVinoRunner(model, threads),
    costs=lambda target: _COSTS,
)
