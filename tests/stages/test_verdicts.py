"""Whole commands on models that a figure for the whole output would misjudge."""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from outputs import noise
from support import cli, cli_json, decibels, run_onnx

import modeltool
from modeltool.load.onnxfile.read import read_onnx

EYE = np.eye(4, dtype="f")
THROUGH = {"a": np.c_[EYE, -EYE], "b": np.r_[EYE, -EYE]}  # relu(x) − relu(−x) = x
LAYERS = "h = MatMul(x, a)  r = Relu(h)  z = MatMul(r, b)"


def graph(signature, body, path="m.onnx", opset=17, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> g {signature} {{ {body} }}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in weights.items())
    for node in model.graph.node:
        node.name = f"makes_{node.output[0]}"
    onnx.save(model, path)


def classifier(last="Softmax"):
    graph("(float[N,4] x) => (float[N,4] y)", f"{LAYERS}  y = {last}(z)", **THROUGH)
    np.savez("test.npz", x=noise(200, 4), y=noise(200, 4).argmax(1))
    np.save("calib.npy", noise(100, 4))
    np.save("shifted.npy", noise(100, 4) * np.float32(0.05) - 1)


def config(text, calib="calib.npy"):
    Path("modeltool.toml").write_text(f'[model]\npath = "m.onnx"\n[data]\ncalib = "{calib}"\ndata = "test.npz"\n{text}')


def failed(report):
    return {gate["name"] for gate in report["gates"] if not gate["passed"]}


def test_every_report_has_the_figures_and_the_file_records_what_its_outputs_mean():
    classifier()
    config("")
    reports = [cli_json("quantize", "m.onnx"), cli_json("compare", "m.onnx", "m.int8.onnx"), cli_json("run")]
    for report in (*reports, cli_json("analyze", "m.onnx")):
        assert report["agreement"] > 90 and report["part_fidelity_db"] > 25
        assert report["output_spec"][0]["kind"] == "class scores"
    assert read_onnx(Path("m.int8.onnx")).manifest.outputs[0].decoder == "classes"


def test_a_stated_task_travels_with_the_file():
    classifier("Identity")
    modeltool.quantize("m.onnx", "calib.npy", task="multilabel")
    assert modeltool.compare("m.onnx", "m.int8.onnx", data="calib.npy").output_spec[0].decoder == "multilabel"
    assert modeltool.compare("m.onnx", "m.int8.onnx", data="calib.npy", task="regression").agreement is None


def test_a_wreck_fails_a_run_whatever_other_gates_are_set():
    classifier()
    config("[gates]\nmax_drop = 100\nmin_fidelity = -50\n", "shifted.npy")
    report = cli_json("run", status=1)
    assert failed(report) == {"min_agreement", "min_part_fidelity", "max_metric_loss"}
    assert not Path("modeltool-out/m.int8.onnx").exists()
    assert report["quantize"]["clipped"][0]["layer"] == "x" and any(
        "beyond the calibrated" in one for one in report["warnings"]
    )
    config("[gates]\nmin_agreement = 0\nmin_part_fidelity = 0\n", "shifted.npy")
    assert failed(cli_json("run", status=1)) == {"max_metric_loss"}
    config("[gates]\nmin_agreement = 0\nmin_part_fidelity = 0\nmax_metric_loss = 100\n", "shifted.npy")
    cli("run")


def test_quantize_rejects_a_wreck():
    classifier()
    report = modeltool.quantize("m.onnx", "shifted.npy", data="test.npz")
    assert not report.passed and report.output.name == "m.int8.rejected.onnx" and not Path("m.int8.onnx").exists()


def test_a_collapse_of_the_users_own_metric_fails_in_the_direction_that_its_name_gives():
    classifier()
    Path("metric.py").write_text("def error(y, truth): return (y.argmax(1) != truth).mean() + 0.02\n")
    for calib, status in (("calib.npy", 0), ("shifted.npy", 1)):
        config('[eval]\nmetric = "metric.py:error"\n[gates]\nmin_agreement = 0\nmin_part_fidelity = 0\n', calib)
        cli("run", status=status)


@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_a_regressor_is_held_to_a_share_of_its_skill_whatever_its_units(unit):
    graph("(float[N,4] x) => (float[N,4] y)", f"{LAYERS}  y = Mul(z, k)", k=np.float32(unit), **THROUGH)
    np.savez("test.npz", x=noise(200, 4), y=unit * (noise(200, 4) + 0.1 * noise(200, 4, seed=1)))
    np.save("calib.npy", noise(300, 4))
    modeltool.init("m.onnx", calib="calib.npy", data="test.npz")
    assert modeltool.run().passed
    np.save("calib.npy", 0.4 * noise(300, 4))
    assert "max_drop" in failed(modeltool.run().to_dict())


def test_the_config_that_init_writes_keeps_the_promise_without_labels():
    classifier()
    modeltool.init("m.onnx", calib="calib.npy")
    report = modeltool.run()
    assert report.passed and "max_drop" in [gate.name for gate in report.gates]
    assert report.doubt.startswith(f"{report.samples} samples are too few")


def two_heads():
    """A large output with a wide layer behind it, and a small one whose layer has outliers that 4 bits cannot hold."""
    body = """h = MatMul(x, a)  r = Relu(h)  p = MatMul(r, b)  q = Relu(p)
        big = MatMul(q, c)  g = MatMul(r, d)  s = Relu(g)"""
    weights = {name: noise(64, 64, seed=at) / 8 for at, name in enumerate("abd")}
    weights["d"][0] *= 12
    weights |= {"c": 500 * noise(64, 2), "e": noise(64, 2, seed=1)}
    graph(
        "(float[N,64] x) => (float[N,4] y)", f"{body}  small = MatMul(s, e)  y = Concat<axis=1>(big, small)", **weights
    )
    return noise(400, 64)


def test_the_search_and_analyze_steer_by_the_worst_part():
    calib, x = two_heads(), noise(500, 64, seed=5)
    assert modeltool.analyze("m.onnx", calib, bits=4).layers[0].name == "makes_g"
    report = modeltool.quantize("m.onnx", calib, min_part_fidelity=24)
    reference, found = run_onnx("m.onnx", x)[0], run_onnx(report.output, x)[0]
    assert (
        report.passed
        and min(decibels(a - a.mean(), b - a.mean()) for a, b in zip(reference.T, found.T, strict=True)) > 24
    )


def test_agreement_is_a_budget():
    weights = {name: noise(64, 64, seed=at) / 8 for at, name in enumerate("abc")} | {"d": noise(64, 8)}
    body = """h = MatMul(x, a)  r = Relu(h)  p = MatMul(r, b)  q = Tanh(p)
        s = MatMul(q, c)  t = Tanh(s)  logits = MatMul(t, d)"""
    graph("(float[N,64] x) => (float[N,8] logits)", body, **weights)
    x, kept = noise(2000, 64, seed=5), {}
    for wanted in (60, 97):
        report = modeltool.quantize("m.onnx", noise(500, 64), min_agreement=wanted)
        kept[wanted] = 100 * (run_onnx("m.onnx", x)[0].argmax(1) == run_onnx(report.output, x)[0].argmax(1)).mean()
        assert report.passed and report.budgets[0].name == "min_agreement"
    assert 60 < kept[60] < 95 < kept[97]


def test_max_drop_follows_the_output_key_and_a_regressors_own_units():
    calib, x = two_heads(), noise(300, 64, seed=5)
    model = onnx.load("m.onnx")
    del model.graph.output[:]
    model.graph.output.extend(onnx.helper.make_tensor_value_info(name, 1, ["N", 2]) for name in ("big", "small"))
    onnx.save(model, "m.onnx")
    truth = run_onnx("m.onnx", x)[1]
    report = modeltool.quantize("m.onnx", calib, data=(x, truth), output_key="small", max_drop=0.3)
    assert report.passed and np.abs(run_onnx(report.output, x)[1] - truth).mean() < 0.3


HEAD = "c = Conv(x, w)  r = Relu(c)  d = Conv(r, v)"
HEAD_WEIGHTS = {"w": noise(8, 3, 1, 1), "v": noise(4, 8, 1, 1)}
FLATTEN = """t = Transpose<perm=[0,2,3,1]>(d)  n = Shape(t)  m = Slice(n, zero, one)
    s = Concat<axis=0>(m, rest)  y = Reshape(t, s)"""


@pytest.mark.parametrize(("declared", "opset"), [("N,64,4", 17), ("1,64,4", 17), ("N,L", 17), ("N,L,4", 11)])
def test_a_declared_shape_is_only_a_hint(declared, opset):
    graph(
        f"(float[N,3,H,W] x) => (float[{declared}] y)",
        f"{HEAD}  {FLATTEN}",
        opset=opset,
        zero=[0],
        one=[1],
        rest=[-1, 4],
        **HEAD_WEIGHTS,
    )
    model = onnx.load("m.onnx")
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("r", 1, ["N", 8, 8, 8]))
    onnx.save(model, "m.onnx")
    output, x = modeltool.quantize("m.onnx", noise(64, 3, 8, 8)).output, noise(2, 3, 12, 16)
    hidden = np.einsum("nchw,oc->nhwo", x, HEAD_WEIGHTS["w"][..., 0, 0]).clip(min=0)
    assert decibels((hidden @ HEAD_WEIGHTS["v"][..., 0, 0].T).reshape(2, -1, 4), run_onnx(output, x)[0]) > 25
    onnx.checker.check_model(output, full_check=True)


def test_a_changed_shape_fails_whatever_the_limits():
    graph("(float[N,4] x) => (float[N,4] y)", "y = Identity(x)")
    graph("(float[N,4] x) => (float[N,8] y)", "y = Concat<axis=1>(x, x)", "other.onnx")
    lowered = {"min_agreement": 0, "min_part_fidelity": 0, "min_fidelity": -400}
    assert not modeltool.compare("m.onnx", "other.onnx", data=noise(20, 4), **lowered).passed


def test_an_output_of_varying_length_is_judged_by_its_entries():
    for path, least in (("m.onnx", 2), ("blind.onnx", 6)):
        body = f"{HEAD}  y = Identity(d)  g = Greater(d, least)  hits = NonZero(g)"
        graph(
            "(float[N,3,8,8] x) => (float[N,4,8,8] y, int64[4,K] hits)",
            body,
            path,
            least=np.float32(least),
            **HEAD_WEIGHTS,
        )
    report = modeltool.quantize("m.onnx", noise(64, 3, 8, 8), min_fidelity=25)
    assert report.passed and report.fidelity_db > 25 and 90 < report.agreement <= 100
    assert not modeltool.compare("m.onnx", "blind.onnx", data=noise(20, 3, 8, 8)).passed
    assert modeltool.compare("m.onnx", data=noise(20, 3, 8, 8), save="recording.npz").passed
    assert modeltool.compare(report.output, against="recording.npz", min_agreement=85).passed


def test_the_integer_share_counts_every_kernel_that_carries_weights():
    body = """t = Transpose<perm=[1,0,2]>(x)  o, h = RNN<hidden_size=32>(t, w, u)  s = Squeeze(h, zero)
        p = MatMul(s, v)  y = Relu(p)"""
    graph(
        "(float[N,9,16] x) => (float[N,8] y)",
        body,
        w=0.2 * noise(1, 32, 16),
        u=0.1 * noise(1, 32, 32),
        v=noise(32, 8),
        zero=[0],
    )
    report = modeltool.quantize("m.onnx", noise(64, 9, 16))
    assert report.integer_share == pytest.approx(100 * 32 * 8 / (9 * 32 * (16 + 32) + 32 * 8))
    assert [one.name for one in report.float_layers] == ["makes_o"]
    assert not any("only smaller" in one for one in report.warnings) or report.size_bytes < report.source_bytes


def test_the_arm_target_is_counted_with_the_kernels_that_arm_has():
    graph(
        "(float[N,3,8,8] x) => (float[N,4,8,8] y)",
        "c = Conv(x, w)  e = Conv(c, u)  f = Add(c, e)  r = Conv(f, u)  y = Conv(r, v)",
        u=noise(8, 8, 1, 1),
        **HEAD_WEIGHTS,
    )
    report = modeltool.quantize("m.onnx", noise(64, 3, 8, 8), target="arm")
    assert report.kernels["QLinearConv"] == 3 and not any("integer kernel" in one for one in report.warnings)


@pytest.mark.parametrize(
    ("calib", "cause"),
    [
        (np.zeros((20, 3, 8, 8), "f") - noise(1, 3, 1, 1), "blank samples"),
        (np.repeat(noise(1, 3, 8, 8), 20, 0), "the same sample"),
        (np.abs(60 * noise(20, 3, 8, 8)).clip(max=255), "unscaled pixels"),
        (0.01 * noise(20, 3, 8, 8), "the same class everywhere"),
        (3 * noise(20, 3, 8, 8), None),
    ],
)
def test_degenerate_calibration_data_gets_a_warning(calib, cause):
    body = "c = Conv(x, w)  r = Relu(c)  d = Conv(r, v, b)  y = Softmax<axis=1>(d)"
    graph("(float[N,3,8,8] x) => (float[N,4,8,8] y)", body, b=np.float32([3, 0, 0, 0]), **HEAD_WEIGHTS)
    warnings = [one for one in modeltool.quantize("m.onnx", calib).warnings if one.startswith("The calibration data")]
    assert [cause in one for one in warnings] == [True] * bool(cause)


def test_the_cache_sees_a_file_that_the_users_code_imports_late():
    classifier()
    config('[eval]\nmetric = "metric.py:score"\n[quantize]\nenabled = false\n')
    Path("metric.py").write_text("def score(y, truth):\n    from late_helper import K\n    return K\n")
    Path("late_helper.py").write_text("K = 1")
    assert modeltool.run().accuracy == 1
    del sys.modules["late_helper"]  # as in a new process
    assert modeltool.run().reused == ("export", "score-original", "score-result")
    Path("late_helper.py").write_text("K = 22")
    assert modeltool.run().accuracy == 22
    del sys.modules["late_helper"]


def test_without_labels_the_page_shows_each_flipped_prediction_once():
    body = "f = Flatten(x)  s = MatMul(f, w)  y = Softmax(s)"
    graph(
        "(float[N,3,8,8] x) => (float[N,10] y)", body, w=np.random.default_rng(1).normal(0, 0.2, (192, 10)).astype("f")
    )
    x = noise(40, 3, 8, 8)
    np.save("test.npy", x)
    np.save("calib.npy", noise(64, 3, 8, 8) * 0.9)
    data = '[data]\ndata = "test.npy"\ncalib = "calib.npy"'
    Path("modeltool.toml").write_text(f'[model]\npath = "m.onnx"\n{data}\n[quantize]\nbits = 3\n')
    report = modeltool.run(thumbnails=True, floors=False)
    flipped = np.flatnonzero(run_onnx("m.onnx", x)[0].argmax(1) != run_onnx(report.output, x)[0].argmax(1))
    shown = [int(sample.name) for sample in report.pictures.changed]
    assert set(shown) <= set(flipped) and len(shown) == min(8, len(flipped)) > 0
    assert Path("modeltool-out/report.html").read_text().count("data:image") == len(shown)


def test_the_page_draws_the_samples_that_changed_most():
    body = "c = Conv(x, w)  r = Relu(c)  d = Conv(r, v)  y = Softmax<axis=1>(d)"
    graph("(float[N,3,8,8] x) => (float[N,4,8,8] y)", body, **HEAD_WEIGHTS)
    x = noise(40, 3, 8, 8)
    x[17, 0] *= 30  # far beyond the calibrated range
    np.savez("test.npz", x=x, y=run_onnx("m.onnx", x)[0].argmax(1))
    np.save("calib.npy", noise(64, 3, 8, 8))
    config("")
    assert not modeltool.run().pictures.changed and "data:image" not in Path("modeltool-out/report.html").read_text()
    first = modeltool.run(thumbnails=True).pictures.changed[0]
    assert first.name.endswith("17") and first.before.picture != first.after.picture
    assert "data:image/jpeg" in Path("modeltool-out/report.html").read_text()
    config("[run]\nthumbnails = false\n")
    assert not modeltool.run().pictures.changed
