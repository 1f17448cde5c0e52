"""ai-edge-quantizer's static int8 recipe, with integer inputs and outputs, on a float LiteRT file.

PYTHONPATH=PEER python benchmarks/npu_peer.py FLOAT.tflite CALIB.npy OUTPUT.tflite
"""

import sys

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import Quantizer, recipe

if __name__ == "__main__":
    source, calib, output = sys.argv[1:]
    (name,) = Interpreter(source).get_signature_runner().get_input_details()
    images = np.ascontiguousarray(np.moveaxis(np.load(calib), 1, -1))
    quantizer = Quantizer(source, recipe.static_wi8_ai8())
    ranges = quantizer.calibrate({"serving_default": [{name: image[None]} for image in images]}, num_threads=1)
    quantizer.quantize(ranges).export_model(output, overwrite=True)
