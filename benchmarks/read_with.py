"""Run one file in one reader, with nothing of modeltool's, and save its first output.

python benchmarks/read_with.py READER FILE INPUTS.npy OUTPUT.npy
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

Call = Callable[[np.ndarray], np.ndarray]

_WEB = """
const ort = require("onnxruntime-web"), fs = require("fs"), [file, shape] = process.argv.slice(1);
ort.env.wasm.numThreads = 1;
ort.InferenceSession.create(fs.readFileSync(file)).then(async session => {
  const sizes = JSON.parse(shape), count = sizes.reduce((a, b) => a * b), bytes = fs.readFileSync("inputs.bin");
  const all = new Float32Array(bytes.buffer, bytes.byteOffset, bytes.length / 4);
  for (let at = 0; at < all.length; at += count) {
    const outputs = await session.run({[session.inputNames[0]]: new ort.Tensor(all.slice(at, at + count), sizes)});
    fs.appendFileSync("outputs.bin", outputs[session.outputNames[0]].data);
  }
});
"""


def onnxruntime(file: str) -> Call:
    import onnxruntime

    session = onnxruntime.InferenceSession(file)
    return lambda x: session.run(None, {session.get_inputs()[0].name: x})[0]


def openvino(file: str) -> Call:
    os.environ["CI"] = "true"  # or else importing it sends usage data
    import openvino

    compiled = openvino.compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda x: compiled(x)[0]


def opencv(file: str) -> Call:
    import cv2

    net = cv2.dnn.readNet(file)
    return lambda x: net.setInput(x) or net.forward().copy()


def litert(file: str) -> Call:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(file)
    interpreter.allocate_tensors()

    def call(x: np.ndarray) -> np.ndarray:
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], np.moveaxis(x, 1, -1))
        interpreter.invoke()
        return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])

    return call


def onnx2tf(file: str) -> Call:
    import onnx2tf

    # It would download pictures of this name, to test its own layouts on.
    np.save(
        "calibration_image_sample_data_20x128x128x3_float32.npy",
        np.random.default_rng(0).random((20, 128, 128, 3), "f"),
    )
    copy = shutil.copy(file, "model.onnx")  # it simplifies its input in place
    onnx2tf.convert(copy, output_folder_path="converted", batch_size=1, non_verbose=True)
    return litert(str(next(Path("converted").glob("*_float32.tflite"))))


def outputs(reader: str, file: str, inputs: np.ndarray) -> np.ndarray:
    if reader == "web":
        inputs.tofile("inputs.bin")
        subprocess.run(["node", "-e", _WEB, file, str([1, *inputs.shape[1:]])], check=True)
        return np.fromfile("outputs.bin", np.float32)
    call = {"onnxruntime": onnxruntime, "openvino": openvino, "opencv": opencv, "litert": litert, "onnx2tf": onnx2tf}[
        reader
    ](file)
    return np.concatenate([call(x[None]) for x in inputs])


if __name__ == "__main__":
    np.save(sys.argv[4], outputs(sys.argv[1], sys.argv[2], np.load(sys.argv[3])))
