"""Running an ONNX model on Qualcomm's NPU, with no fallback to the CPU. On x86, Qualcomm's emulator stands in."""

import functools
import tempfile
from pathlib import Path
from typing import Any

import onnx_ir as ir

from modeltool.backends.base import Emulator, Footprint, Runtime
from modeltool.backends.costs import NPU_COSTS
from modeltool.backends.graph_runner import GraphRunner
from modeltool.backends.onnxruntime.session import runtime
from modeltool.core.cpu import this_cpu
from modeltool.core.errors import DeviceError, InputError, brief, missing_extra
from modeltool.core.examples import Arrays
from modeltool.core.messages import stderr_into, stdout_into
from modeltool.load.onnxfile.graph import is_op
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.onnxfile.write import write_ir

OPERATORS = (
    *("Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "Sub", "Mul", "Concat", "Relu", "Clip", "LeakyRelu"),
    *("Sigmoid", "Tanh", "Softmax", "MaxPool", "AveragePool", "GlobalAveragePool", "ReduceMean", "Resize", "Pad"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Gather", "Tile", "Expand"),
    *("DepthToSpace", "SpaceToDepth", "Identity", "Elu", "Gelu", "LogSoftmax"),
    *("LayerNormalization", "InstanceNormalization", "LpNormalization"),
)
# The HTP of the Snapdragon 8 Gen 2 and X Elite. The emulator's default rounds a 16-bit layer's offset to about 12 bits.
_EMULATED = "73"


@functools.cache
def _provider() -> tuple[list[Any], dict[str, str]]:
    """The provider's device and its options. A process can register its library only once."""
    try:
        import onnxruntime_qnn
    except ImportError as error:
        raise missing_extra("Qualcomm's runtime", "qnn") from error
    name = onnxruntime_qnn.get_ep_name()
    if all(device.ep_name != name for device in runtime().get_ep_devices()):
        runtime().register_execution_provider_library(name, onnxruntime_qnn.get_library_path())
    devices = [device for device in runtime().get_ep_devices() if device.ep_name == name]
    if not devices:
        raise DeviceError("Qualcomm's runtime finds neither an NPU nor its emulator on this machine.")
    options = {"backend_path": onnxruntime_qnn.get_qnn_htp_path(), "offload_graph_io_quantization": "0"}
    if this_cpu().is_x86:
        options["htp_arch"] = _EMULATED
    return devices[:1], options


class QnnRunner(GraphRunner):
    def __init__(self, model: OnnxModel) -> None:
        super().__init__(model, "qnn:npu")
        options = runtime().SessionOptions()
        options.log_severity_level = 4
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        options.add_provider_for_devices(*_provider())
        with tempfile.TemporaryDirectory(prefix="modeltool-") as scratch, tempfile.TemporaryFile() as log:
            write_ir(model.ir_model, file := Path(scratch, "model.onnx"))
            try:
                with stderr_into(log), stdout_into(log):  # the emulator announces itself on both
                    self._session = runtime().InferenceSession(str(file), options, enable_fallback=False)
            except Exception as error:  # ONNX Runtime's exceptions have no common base
                raise InputError(
                    f"Qualcomm's runtime cannot run all of '{model.label}' on the NPU: {brief(error, 300)}. "
                    "Files of --target qnn are made for it."
                ) from error
        self._outputs = [output.name for output in self._session.get_outputs()]

    def _compute(self, feeds: Arrays) -> Arrays:
        return dict(zip(self._outputs, self._session.run(None, feeds), strict=True))


def _footprint(model: OnnxModel, npu: str) -> Footprint:
    """A model that has opened is whole on the NPU, since the fallback is off."""
    _provider()
    return Footprint(cpu_operators={})


def _activations(model: OnnxModel) -> str:
    zero_points = [node.inputs[2] for node in model.graph if is_op(node, "QuantizeLinear")]
    if wide := sum(value is not None and value.dtype == ir.DataType.UINT16 for value in zero_points):
        return f"16 bits in {wide} of {len(zero_points)} tensors, which Qualcomm's HTP takes and its older DSP does not"
    return "8 bits"


QNN = Runtime(
    devices=("npu",),
    formats=("onnx",),
    start=lambda device: _provider(),
    open=lambda model, device, tf32=False, threads=None: QnnRunner(model),
    costs=lambda target: NPU_COSTS,
    emulator=Emulator(operators=OPERATORS, seconds=90, footprint=_footprint, activations=_activations),
)
