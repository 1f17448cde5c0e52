"""`dequantize` takes out the shifts of biases that made up for the rounding of activations."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

import modeltool

GATED = """<ir_version: 8, opset_import: ["": 17]> g (float[N,3,16,16] x) => (float[N,10] y) {
  a = Conv(x, w)  s = Sigmoid(a)  g = Mul(a, s)  b = Conv(g, v)  t = Sigmoid(b)  h = Mul(b, t)  c = Conv(h, u)
  p = GlobalAveragePool(c)  f = Flatten(p)  y = Gemm(f, head, bias) }"""


@pytest.fixture
def samples():
    """One bright pixel makes the grids so coarse that most activations round the same way."""
    random, model = np.random.default_rng(0), onnx.parser.parse_model(GATED)
    shapes = {"w": (16, 3, 3, 3), "v": (16, 16, 1, 1), "u": (16, 16, 1, 1), "head": (16, 10), "bias": (10,)}
    for name, shape in shapes.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(random.standard_normal(shape, "f"), name))
    onnx.save(model, "m.onnx")
    x = 0.05 * random.standard_normal((300, 3, 16, 16), "f")
    x[:, :, 0, 0] *= 200
    np.save("calib.npy", x[:200])
    modeltool.quantize("m.onnx", calib="calib.npy", floors=False, output="q.onnx")
    return x[200:]


def decibels(path, x):
    wanted, found = (onnxruntime.InferenceSession(file).run(None, {"x": x})[0] for file in ("m.onnx", str(path)))
    return 10 * np.log10(wanted.var(0).mean() / np.square(found - wanted).mean())


def without_notes(keeps_declaration):
    model = onnx.load("q.onnx")
    for holder in (*model.graph.node, *([] if keeps_declaration else [model])):
        for entry in [entry for entry in holder.metadata_props if entry.key.startswith("modeltool.correction")]:
            holder.metadata_props.remove(entry)
    onnx.save(model, "old.onnx")
    return "old.onnx"


def test_the_noted_corrections_go(samples):
    kept = decibels(modeltool.dequantize(without_notes(keeps_declaration=True)).output, samples)
    assert decibels(modeltool.dequantize("q.onnx").output, samples) > max(25, kept + 10)


def test_a_file_without_notes_has_them_measured_on_data(samples):
    kept = decibels(modeltool.dequantize(without_notes(keeps_declaration=True), output="kept.onnx").output, samples)
    old = without_notes(keeps_declaration=False)
    assert "--data" in modeltool.dequantize(old).warnings[0]
    assert decibels(modeltool.dequantize(old, data="calib.npy", floors=False).output, samples) > kept + 10
