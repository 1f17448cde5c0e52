"""`compare` and the judge beyond their own batches: other batch sizes, streams, random graphs and better models."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from outputs import noise
from support import cli_json

import modeltool
from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.load.onnxfile.read import read_onnx


def graph(text, path="m.onnx", **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in weights.items())
    onnx.save(model, path)


def failures(data, **options):
    """The floors that other.onnx falls through. A loose limit stands in for the tolerance of two float files."""
    report = modeltool.compare(
        "m.onnx", "other.onnx", data=data, backends="onnxruntime:cpu", min_fidelity=-99, **options
    )
    failed = [verdict.name for verdict in report.comparisons[0].verdicts if not verdict.passed]
    assert report.passed == (not failed)
    return failed


ROWS = "(float[N,5] x) => (float[N,5] y)"


@pytest.mark.parametrize(("test", "size"), [("Equal", 1), ("Equal", 2), ("Greater", 32)])
def test_a_file_that_is_wrong_for_another_batch_size(test, size):
    graph(f"{ROWS} {{ y = Identity(x) }}")
    graph(
        f"{ROWS} {{ n = Shape<end=1>(x)  odd = {test}(n, size)  m = Neg(x)  y = Where(odd, m, x) }}",
        "other.onnx",
        size=[size],
    )
    assert failures(noise(64, 5)) == ["batch_size"]


def test_a_file_that_runs_only_at_the_size_that_it_was_traced_with():
    graph(f"{ROWS} {{ y = Identity(x) }}")
    graph(f"{ROWS} {{ y = Reshape(x, shape) }}", "other.onnx", shape=[32, 5])
    assert failures(noise(64, 5)) == ["batch_size"]


def test_ranges_that_follow_the_batch_and_a_reference_that_does_are_no_fault():
    graph(f"{ROWS} {{ y = Identity(x) }}")
    graph(f"{ROWS} {{ q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z) }}", "other.onnx")
    assert not failures(noise(64, 5))
    for path in ("m.onnx", "other.onnx"):
        graph(f"{ROWS} {{ m = ReduceMean<axes=[0]>(x)  y = Sub(x, m) }}", path)
    assert not failures(noise(64, 5))


@pytest.mark.parametrize("names", [("h", "hn"), ("cache_in", "cache_out"), ("b", "z")])
@pytest.mark.parametrize(("keep", "bias", "drifts"), [(0.98, 0.0003, False), (0.98, 0.03, True), (1.01, 0, True)])
def test_a_state_that_drifts_when_it_is_fed_back(names, keep, bias, drifts):
    text = """(float[N,8] x, float[N,8] {0}) => (float[N,8] y, float[N,8] {1}) {{
      k = Mul({0}, keep)  f = Mul(x, gain)  s = Add(k, f)  {1} = Add(s, bias)  y = MatMul({1}, w) }}""".format(*names)
    shared = {"gain": np.float32(0.2), "w": noise(8, 8)}
    graph(text, keep=np.float32(0.98), bias=np.float32(0), **shared)
    graph(text, "other.onnx", keep=np.float32(keep), bias=np.float32(bias), **shared)
    assert failures({"x": noise(256, 8), names[0]: noise(256, 8, seed=1)}) == ["streaming"] * drifts


def test_a_chaotic_reference_is_no_measure_of_a_stream():
    text = """(float[N,8] x, float[N,32] h) => (float[N,32] y, float[N,32] hn) {
      a = MatMul(x, u)  b = MatMul(h, w)  s = Add(a, b)  hn = Tanh(s)  y = Neg(hn) }"""
    graph(text, u=0.01 * noise(8, 32), w=0.7 * noise(32, 32))
    graph(text, "other.onnx", u=0.01 * noise(8, 32), w=0.7 * noise(32, 32) + 0.002 * noise(32, 32, seed=1))
    assert not failures({"x": noise(64, 8), "h": noise(64, 32)})


@pytest.mark.parametrize(
    ("draw", "mean", "spread"),
    [
        ("RandomNormalLike<mean=2.0, scale=3.0>(x)", 2, 3),
        ("RandomUniformLike<low=1.0, high=3.0>(x)", 2, 3**-0.5),
        ("RandomNormal<shape=[400, 5]>()", 0, 1),
        ("Bernoulli(x)", 0.2, 0.4),
    ],
)
def test_random_operators_keep_their_distribution_and_repeat(draw, mean, spread):
    graph(f"{ROWS} {{ y = {draw} }}")
    runner, inputs = OnnxRunner(read_onnx(Path("m.onnx"))), {"x": np.full((400, 5), 0.2, "f")}
    drawn = runner(inputs)["y"]
    assert np.array_equal(drawn, runner(inputs)["y"])
    assert (drawn.mean(), drawn.std()) == pytest.approx((mean, spread), abs=0.08 * spread)


def test_a_graph_that_draws_numbers_is_quantized_and_judged():
    text = "(float[N,32] x) => (float[N,32] y) { r = RandomNormalLike(x)  h = Add(x, r)  y = MatMul(h, w) }"
    graph(text, w=noise(32, 32))
    graph(text, "other.onnx", w=noise(32, 32) * np.float32(np.arange(32) > 8))
    report = modeltool.quantize("m.onnx", noise(128, 32), effort="fast")
    assert report.passed and report.fidelity_db > 30 and failures(noise(64, 32)) == ["min_part_fidelity"]
    assert "RandomNormalLike" in {node.op_type for node in onnx.load(report.output).graph.node}


def test_labels_pass_a_model_that_differs_because_it_is_better():
    text = f"{ROWS} {{ s = Add(x, b)  q = QuantizeLinear(s, step, zero)  y = DequantizeLinear(q, step, zero) }}"
    grid = {"step": np.float32(0.05), "zero": np.int8(0)}
    graph(text, "biased.onnx", b=np.float32([2, 0, 0, 0, 0]), **grid)
    graph(text, "better.onnx", b=np.zeros(5, "f"), **grid)
    np.savez("test.npz", x=noise(200, 5), y=noise(200, 5).argmax(1))
    np.save("bare.npy", noise(200, 5))
    verdicts = cli_json("compare", "biased.onnx", "better.onnx", "--data", "test.npz")["comparisons"][0]["verdicts"]
    assert {one["name"] for one in verdicts} == {"max_drop", "max_metric_loss", "labels"}  # and no floor on agreement
    assert verdicts[0]["value"] < -50
    cli_json("compare", "better.onnx", "biased.onnx", "--data", "test.npz", status=1)
    cli_json("compare", "biased.onnx", "better.onnx", "--data", "bare.npy", status=1)
    cli_json("compare", "biased.onnx", "better.onnx", "--data", "test.npz", "--min-agreement", 90, status=1)
