"""ONNX files as other tools write them."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from support import cli_json, decibels, refused, run_onnx

import modeltool


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def write(text, opset=17, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> main {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(one), name) for name, one in weights.items())
    onnx.save(model, "m.onnx")
    return model


NORM = {"scale": 1 + 0.2 * noise(4), "shift": noise(4)[::-1], "mean": 0.5 * noise(4), "var": 1 + noise(4) ** 2}
BEFORE_A_NORM = {
    "bias first": ("[N,4,5,5]", "c = Conv(x, w)  h = Add(b, c)", {"w": noise(4, 4, 1, 1), "b": noise(4, 1, 1)}),
    "two biases": (
        "[N,4,5,5]",
        "c = ConvTranspose<group=2>(x, w, mean)  h = Add(c, b)",
        {"w": noise(4, 2, 1, 1), "b": noise(1, 4, 1, 1)},
    ),
    "reshaped bias": (
        "[N,4,5,5]",
        "c = Conv(x, w)  b = Reshape(shift, s)  h = Add(c, b)",
        {"w": noise(4, 4, 1, 1), "s": [1, -1, 1, 1]},
    ),
    "scaled Gemm": ("[N,4]", "h = Gemm<alpha=0.5, beta=3.0>(x, w, b)", {"w": noise(4, 4), "b": noise(1, 4)}),
    "by column": ("[N,4,4,4]", "c = Conv(x, w)  h = Add(c, shift)", {"w": noise(4, 4, 1, 1)}),
}


@pytest.mark.parametrize("case", BEFORE_A_NORM)
def test_a_norm_folds_through_a_separate_bias(case):
    shape, nodes, weights = BEFORE_A_NORM[case]
    body = f"{nodes}  n = BatchNormalization(h, scale, shift, mean, var)  y = Relu(n)"
    write(f"(float{shape} x) => (float{shape} y) {{ {body} }}", **NORM, **weights)
    report, x = modeltool.absorb_bn("m.onnx"), noise(3, *map(int, shape[3:-1].split(",")))
    assert len(report.folded) == (case != "by column")
    np.testing.assert_allclose(run_onnx(report.output, x)[0], run_onnx("m.onnx", x)[0], atol=1e-4)


def test_a_float16_graph_keeps_its_types():
    weights = {"w": noise(16, 3, 3, 3).astype(np.float16), "v": noise(4, 16, 1, 1).astype(np.float16)}
    body = "a = Conv(x, w)  r = Relu(a)  h = Conv(r, v)  f = Cast<to=1>(h)  n = Neg(f)  y = Cast<to=10>(n)"
    write(f"(float16[N,3,8,8] x) => (float16[N,4,6,6] y, float16[N,4,6,6] h) {{ {body} }}", **weights)
    x = noise(40, 3, 8, 8).astype(np.float16)
    report = modeltool.quantize("m.onnx", x[8:], effort="fast")
    assert len(report.integer_layers) == 2
    for want, have in zip(run_onnx("m.onnx", x[:8]), run_onnx(report.output, x[:8]), strict=True):
        assert have.dtype == np.float16 and decibels(want, have) > 25


def test_weights_in_constant_nodes_and_subgraphs_count():
    branch = "g () => (float[2] r) { r = Constant<value=float[2]{1, 2}>() }"
    write(f"""(bool c) => (float[2] y) {{ w = Constant<value=float[2]{{3, 4}}>()
        b = If<then_branch={branch}, else_branch={branch}>(c)  y = Add(b, w) }}""")
    assert cli_json("inspect", "m.onnx")["parameters"] == 6


RECURRENT = """(float[{0},32] x, float[2,{0},32] state, int64 rate) => (float[{0},32] y, float[2,{0},32] next) {{
    h = Gather(state, one)  a = Add(x, h)  b = MatMul(a, w)  r = Cast<to=1>(rate)  y = Div(b, r)
    next = Add(state, y) }}"""


@pytest.mark.parametrize("batch", ["N", 1])
def test_a_state_that_is_not_batch_first_and_a_scalar(batch):
    write(RECURRENT.format(batch), w=noise(32, 32), one=np.int64(1))
    x, state, rate = noise(41, 32), noise(2, 41, 32), np.array(4)
    np.savez("calib.npz", x=x[1:], state=state[:, 1:], rate=rate)
    report = modeltool.quantize("m.onnx", "calib.npz", min_fidelity=20)
    for want, have in zip(
        *(run_onnx(one, x[:1], state[:, :1], rate) for one in ("m.onnx", report.output)), strict=True
    ):
        assert 25 < decibels(want, have) < 80
    assert modeltool.compare("m.onnx").passed


@pytest.mark.parametrize("rate", [8, 16])
def test_a_network_inside_an_if_keeps_the_branch_that_its_data_takes(rate):
    branches = [
        f"{side}_branch = g () => (float[N,32] r) {{ r = MatMul(x, {w}) }}"
        for side, w in (("then", "w"), ("else", "v"))
    ]
    body = f"wide = Equal(rate, sixteen)  y = If<{', '.join(branches)}>(wide)"
    weights = {"w": noise(32, 32), "v": -noise(32, 32), "sixteen": np.int64(16)}
    write(f"(float[N,32] x, int64 rate) => (float[N,32] y) {{ {body} }}", **weights)
    report, x = modeltool.quantize("m.onnx", {"x": noise(40, 32), "rate": np.array(rate)}, effort="fast"), noise(2, 32)
    assert len(report.integer_layers) == 1 and f"rate={rate}" in report.warnings[0]
    assert decibels(run_onnx("m.onnx", x, rate)[0], run_onnx(report.output, x, rate)[0]) > 25
    with pytest.raises(Exception, match=f"only for rate={rate}"):
        run_onnx(report.output, x, 24 - rate)


def test_input_shape_sets_free_sizes_only():
    body = "a = Conv(x, w)  n = BatchNormalization(a, scale, shift, mean, var)  s = Squeeze(n, two)  y = Mul(s, gain)"
    write(f"(float[N,3,H,W] x, float gain) => (float[N,4,T] y) {{ {body} }}", w=noise(4, 3, 8, 1), two=[2], **NORM)
    assert "does not run" in refused("absorb-bn", "m.onnx")
    assert "does not fit" in refused("absorb-bn", "m.onnx", "--input-shape", "1x4x8x20")
    assert len(cli_json("absorb-bn", "m.onnx", "--input-shape", "x=1x3x8x20")["folded"]) == 1


def test_outputs_cuts_a_graph():
    write(
        "(float[N,32] x) => (float[N,32] a, float[N,32] b) { a = MatMul(x, w)  b = MatMul(x, v) }",
        w=noise(32, 32),
        v=-noise(32, 32),
    )
    report, x = modeltool.quantize("m.onnx", noise(40, 32), outputs="b", effort="fast"), noise(2, 32)
    (found,) = run_onnx(report.output, x)
    assert decibels(x @ -noise(32, 32), found) > 25


def with_data_file(location):
    model = write("(float[N,32] x) => (float[N,32] y) { y = MatMul(x, w) }", w=noise(32, 32))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    model.graph.initializer[0].external_data[0].value = location
    Path("inner").mkdir()
    Path("inner/m.onnx").write_bytes(model.SerializeToString())


@pytest.mark.parametrize("location", ["../m.data", "{}/m.data", "link"])
def test_a_data_file_must_be_inside_the_models_folder(location):
    with_data_file(location.format(Path.cwd()))
    Path("inner/link").symlink_to("../m.data")
    assert "outside its own folder" in refused("inspect", "inner/m.onnx")


def test_a_cut_off_data_file_is_named():
    with_data_file("m.data")
    Path("inner/m.data").write_bytes(Path("m.data").read_bytes()[:-1])
    assert "m.data' is cut off" in refused("quantize", "inner/m.onnx", "--weights-only")
