"""ONNX files as other tools write them."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnx_ir
import onnxruntime
import pytest
import torch
from support import cli_json, decibels, plain_export, refused, run_onnx
from torch import nn

import modeltool
from modeltool.load.onnxfile.read import read_onnx
from modeltool.quantization.simplification.simplify import simplified

DOMAINS = ', "com.microsoft": 1, "ai.onnx.ml": 2'


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def write(text, opset=17, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}{DOMAINS}]> main {text}')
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


IMAGE, TOKENS, MASK = noise(2, 4, 5, 5), noise(2, 6, 8), np.int32([[1] * 6, [1] * 4 + [0] * 2])
PLANE, DENSE, QKV = {"w": noise(4, 4, 1, 1), "b": noise(4)}, {"w": noise(8, 8)}, {"w": noise(8, 24), "b": noise(24)}
GAINS = {"g": noise(8), "h": noise(1, 8)[0], "b": noise(2, 8)[1]}
TABLES = {"words": noise(9, 8), "places": noise(7, 8), "kinds": noise(2, 8)} | GAINS
FUSED = [
    ('FusedConv<activation="Clip", activation_params=[-1.0, 2.0]>(x, w, b)', {"x": IMAGE}, PLANE),
    ('FusedConv<activation="HardSigmoid", activation_params=[0.3, 0.4]>(x, w, b, x)', {"x": IMAGE}, PLANE),
    ('FusedGemm<activation="LeakyRelu", activation_alpha=0.3, transB=1>(x, w, b)', {"x": TOKENS[0]}, DENSE | GAINS),
    ("FusedMatMul<alpha=0.5, transB=1>(x, w)", {"x": TOKENS}, DENSE),
    ("FusedMatMul<transA=1, transBatchA=1, transBatchB=1>(x, x)", {"x": IMAGE}, {}),
    ("BiasGelu(x, b)", {"x": TOKENS}, GAINS),
    ("FastGelu(x, b)", {"x": TOKENS}, GAINS),
    ("QuickGelu<alpha=1.0>(x)", {"x": TOKENS}, {}),
    ("SkipLayerNormalization<epsilon=0.1>(x, x, g, h, b)", {"x": TOKENS}, GAINS),
    ("SkipSimplifiedLayerNormalization<epsilon=0.1>(x, x, g, b)", {"x": TOKENS}, GAINS),
    ("Attention<num_heads=2>(x, w, b, m)", {"x": TOKENS, "m": MASK}, QKV),
    ("Attention<num_heads=4, unidirectional=1, scale=0.2>(x, w, b, m)", {"x": TOKENS, "m": np.int32([6, 3])}, QKV),
    ("Attention<num_heads=2, qkv_hidden_sizes=[4, 4, 16]>(x, w, b)", {"x": TOKENS}, QKV),
    ("EmbedLayerNormalization(x, m, words, places, kinds, g, h, m)", {"x": 5 * MASK, "m": MASK}, TABLES),
]


@pytest.mark.parametrize("opset", [12, 18])
@pytest.mark.parametrize(("call", "inputs", "weights"), FUSED, ids=[call for call, *_ in FUSED])
def test_a_fused_operator_becomes_standard_ones(call, inputs, weights, opset):
    kinds = {"float32": "float", "int32": "int32"}
    declared = ", ".join(f"{kinds[array.dtype.name]}{list(array.shape)} {name}" for name, array in inputs.items())
    write(f"({declared}) => (y) {{ y{', n' * ('Embed' in call)} = com.microsoft.{call} }}", opset, **weights)
    onnx_ir.save(plain := simplified(read_onnx(Path("m.onnx"))), "plain.onnx")
    assert {node.domain for node in plain.graph} == {""}
    wanted, found = (run_onnx(path, *inputs.values(), optimise=False)[0] for path in ("m.onnx", "plain.onnx"))
    np.testing.assert_allclose(found, wanted, atol=1e-4)


def saved_by_the_runtime(path, level):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_ENABLE_{level}")
    options.optimized_model_filepath = "m.onnx"
    onnxruntime.InferenceSession(path, options)
    return {node.domain for node in onnx.load("m.onnx").graph.node}


def test_a_file_that_the_runtime_optimized_is_quantized():
    convolutions = [nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.SiLU(), nn.Flatten(2)]
    model = nn.Sequential(*convolutions, nn.Linear(16, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 8))
    x = noise(40, 16, 8, 8)
    plain = plain_export(model, torch.tensor(x[:2]), opset_version=13, do_constant_folding=True)
    assert "com.microsoft" in saved_by_the_runtime(plain, "EXTENDED")
    report = modeltool.quantize("m.onnx", x[8:], effort="fast")
    assert len(report.integer_layers) == 4 and {node.domain for node in onnx.load(report.output).graph.node} == {""}
    assert decibels(run_onnx(plain, x[:8])[0], run_onnx(report.output, x[:8])[0]) > 25
    if "com.microsoft.nchwc" in saved_by_the_runtime(plain, "ALL"):
        assert "ORT_ENABLE_EXTENDED" in refused("quantize", "m.onnx", "--weights-only", "-o", "q.onnx")


@pytest.mark.parametrize(("kind", "labels"), [("int64", "[7, 3, 5]"), ("string", '["né", "b", "a"]')])
def test_maps_sequences_and_text_stay_outputs(kind, labels):
    write(
        f"""(float[N,64] x) => ({kind}[N] label, seq(map({kind}, float)) chances, seq(float[N,?]) both) {{
        a = MatMul(x, w)  r = Relu(a)  c = MatMul(r, v)  p = Softmax(c)  best = ArgMax<axis=1, keepdims=0>(p)
        label = ai.onnx.ml.LabelEncoder<keys_int64s=[0, 1, 2], values_{kind}s={labels}>(best)
        chances = ai.onnx.ml.ZipMap<classlabels_{kind}s={labels}>(p)
        both = SequenceConstruct(r, c) }}""",
        w=0.1 * noise(64, 128),
        v=0.2 * noise(128, 3),
    )
    x = noise(72, 64)
    report = modeltool.quantize("m.onnx", x[8:], min_fidelity=20)
    for path in (report.output, modeltool.dequantize(report.output).output):
        wanted, found = (run_onnx(path, x[:8]) for path in ("m.onnx", path))
        assert wanted[0].tolist() == found[0].tolist() and decibels(wanted[2][1], found[2][1]) > 20
        assert found[1] == [pytest.approx(row, abs=0.05) for row in wanted[1]]
    assert modeltool.compare("m.onnx", report.output, data=x[:64] + 0.1).passed
    labels = np.array([np.argmax(list(row.values())) for row in run_onnx("m.onnx", x)[1]])
    labels[:18] = (labels[:18] + 1) % 3
    assert modeltool.evaluate("m.onnx", (x, labels)).metrics["top1"] == 75


@pytest.mark.parametrize("wrap", [lambda clips: clips, torch.utils.data.DataLoader], ids=["Dataset", "DataLoader"])
def test_samples_may_differ_in_length(wrap):
    body = "a = MatMul(x, w)  r = Relu(a)  y = MatMul(r, v)"
    write(f"(float[N,T,32] x) => (float[N,T,8] y) {{ {body} }}", w=noise(32, 64), v=noise(64, 8))
    clips = torch.utils.data.Subset([noise(10 + at // 2, 32 + at)[:, :32] for at in range(48)], range(48))
    report, x = modeltool.quantize("m.onnx", wrap(clips)), noise(2, 50, 32)
    assert len(report.integer_layers) == 2 and decibels(run_onnx("m.onnx", x)[0], run_onnx(report.output, x)[0]) > 25


STEP = """q{0} = MatMul(x, wq)  k{0} = MatMul(x, wk)  {1}  t{0} = Transpose<perm=[0,2,1]>(keys{0})
    s{0} = MatMul(q{0}, t{0})  p{0} = Softmax(s{0})  c{0} = MatMul(p{0}, keys{0})  y{0} = MatMul(c{0}, wo)"""
DECODER = {name: 0.05 * noise(3, 128, 128)[at] for at, name in enumerate(("wq", "wk", "wo"))}


@pytest.mark.parametrize("is_merged", [False, True])
def test_a_decoder_calibrated_on_first_steps_runs_later_ones(is_merged):
    inputs, outputs = "float[N,T,128] x, float[N,P,128] past", "(float[N,T,128] y{0}, float[N,S,128] keys{0})"
    body = STEP.format("", "keys = Concat<axis=1>(past, k)")
    if is_merged:
        later = f"g () => {outputs.format(1)} {{ {STEP.format(1, 'keys1 = Concat<axis=1>(past, k1)')} }}"
        first = f"g () => {outputs.format(0)} {{ {STEP.format(0, 'keys0 = Identity(k0)')} }}"
        inputs, body = f"{inputs}, bool[1] cached", f"y, keys = If<then_branch={later}, else_branch={first}>(cached)"
    write(f"({inputs}) => {outputs.format('')} {{ {body} }}", **DECODER)
    np.savez("calib.npz", x=noise(48, 5, 128), past=noise(48, 0, 128), **{"cached": [False]} if is_merged else {})
    report = modeltool.quantize("m.onnx", "calib.npz")
    assert report.integer_layers and Path(report.output).stat().st_size < 0.4 * Path("m.onnx").stat().st_size
    for length in (0, 3):
        feeds = (noise(2, 4, 128), 0.4 * noise(2, length, 128), [length > 0])[: 2 + is_merged]
        for wanted, found in zip(run_onnx("m.onnx", *feeds), run_onnx(report.output, *feeds), strict=True):
            assert decibels(wanted, found) > 22


@pytest.mark.parametrize("reads_past", ["Identity(past)", "MatMul(past, v)"])
def test_an_empty_past_takes_the_range_of_what_joins_it_or_is_refused(reads_past):
    body = f"old = {reads_past}  new = Conv(x, w)  all = Concat<axis=2>(old, new)  h = Conv(all, w)  y = Conv(h, w)"
    weights = {"w": 0.2 * noise(32, 32, 1, 1), "v": noise(32, 32)}
    write(f"(float[N,32,4,32] x, float[N,32,P,32] past) => (float[N,32,S,32] y) {{ {body} }}", **weights)
    np.savez("calib.npz", x=noise(24, 32, 4, 32), past=noise(24, 32, 0, 32))
    if reads_past != "Identity(past)":
        assert "'past' is empty" in refused("quantize", "m.onnx", "--calib", "calib.npz")
        return
    report, feeds = modeltool.quantize("m.onnx", "calib.npz"), (noise(2, 32, 4, 32), noise(2, 32, 9, 32))
    assert decibels(run_onnx("m.onnx", *feeds)[0], run_onnx(report.output, *feeds)[0]) > 25
