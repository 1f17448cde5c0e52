"""Running an ONNX model in OpenCV's dnn module, on the CPU."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from modeltool.backends.base import Runtime
from modeltool.backends.graph_runner import GraphRunner
from modeltool.core.cpu import this_cpu
from modeltool.core.errors import InputError, missing_extra
from modeltool.core.examples import Arrays
from modeltool.core.messages import stderr_into
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.onnxfile.write import write_ir


def _library() -> Any:
    try:
        import cv2
    except ImportError as error:
        raise missing_extra("OpenCV", "opencv") from error
    return cv2


class OpenCvRunner(GraphRunner):
    def __init__(self, model: OnnxModel, threads: int | None = None) -> None:
        super().__init__(model, "opencv:cpu")
        self._cv2, self._threads, self._outputs = _library(), threads or this_cpu().cores, model.output_names
        with tempfile.TemporaryDirectory(prefix="modeltool-") as scratch, tempfile.TemporaryFile() as log:
            if model.path is None:
                write_ir(model.ir_model, Path(scratch, "model.onnx"))
            try:
                with stderr_into(log):
                    self._net = self._cv2.dnn.readNetFromONNX(str(model.path or Path(scratch, "model.onnx")))
                    if self._net.empty():  # OpenCV 5 says why only once it is given an input
                        self._net.setInput(np.zeros(1, np.float32))
            except self._cv2.error as error:
                cause = " ".join(error.err.replace(">", " ").split())[:300]
                remedy = " Quantize the float model with --target generic." * model.is_quantized
                message = f"OpenCV {self._cv2.__version__} cannot load '{model.label}': {cause}.{remedy}"
                raise InputError(message) from error

    def _compute(self, feeds: Arrays) -> Arrays:
        self._cv2.setNumThreads(self._threads)  # it has one pool for the whole process
        for name, array in feeds.items():
            self._net.setInput(array, name)
        return dict(zip(self._outputs, self._net.forward(list(self._outputs)), strict=True))


OPENCV = Runtime(
    devices=("cpu",),
    formats=("onnx",),
    start=lambda device: _library(),
    open=lambda model, device, tf32=False, threads=None: OpenCvRunner(model, threads),
)
