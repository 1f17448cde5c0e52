"""What the default leaves in float, and how it repairs a model that its first plan ruins."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
import torch
from graphs import conv
from support import Wired, cli, cli_json, decibels, plain_export, run_onnx
from torch import nn

import modeltool
from modeltool.quantization.fixed_weights import fixed_layers
from modeltool.quantization.layers import Layer

TIME = np.arange(64)
FOURIER = np.exp(2j * np.pi * np.outer(np.arange(33), TIME) / 64) * np.hamming(64)
MEL = np.maximum(0, 1 - np.abs(np.arange(33) - np.geomspace(2, 28, 8)[:, None]) / np.geomspace(1.5, 6, 8)[:, None])
TENT = np.outer([1, 3, 3, 1], [1, 3, 3, 1]) / 16


def is_fixed(op_type, weight, **attributes):
    def layer(name, op_type, array, attributes):
        constant = ir.Value(name="w", const_value=ir.tensor(np.asarray(array, np.float32)))
        return Layer(ir.node(op_type, [ir.Value(name="x"), constant], attributes, name=name))

    learned = layer("other", "MatMul", np.random.default_rng(0).normal(size=(8, 8)), {})
    return fixed_layers([layer("it", op_type, weight, attributes), learned]) == ["it"]


@pytest.mark.parametrize(
    ("op_type", "weight"),
    [
        ("Conv", np.arange(16).reshape(1, 16, 1, 1)),
        ("MatMul", np.linspace(-1, 1, 64)[:, None]),
        ("Conv", FOURIER.imag[:, None]),
        ("Conv", FOURIER.real[:, None, None]),
        ("ConvTranspose", FOURIER.real[:, None]),
        ("MatMul", FOURIER.real.T),
        ("MatMul", MEL.T),
        ("MatMul", np.cos(np.pi / 40 * np.outer(np.arange(40) + 0.5, np.arange(13)))),
        ("Conv", (np.sinc((TIME - 31.5) / 3) * np.hanning(64))[None, None]),
        ("ConvTranspose", np.eye(3)[:, :, None, None] * TENT),
    ],
)
def test_weights_from_a_formula_are_fixed(op_type, weight):
    assert is_fixed(op_type, weight)


@pytest.mark.parametrize("seed", range(20))
def test_learned_weights_are_not(seed):
    random = np.random.default_rng(seed)
    noise = random.normal(size=(random.integers(1, 20), random.integers(8, 80)))
    pruned, smooth = noise * (random.random(noise.shape) < 0.3), FOURIER.real + 0.03 * random.normal(size=(33, 64))
    assert not any(is_fixed("MatMul", weight.T) for weight in (noise, np.abs(noise), np.sign(noise), pruned, smooth))
    assert not is_fixed("Conv", random.normal(size=(4, 2, 3, 3)))
    assert not is_fixed("Conv", np.tile(TENT, (4, 1, 1, 1)), group=4), "a blur is as safe as a pool"


def quantized(model, x, *flags, y=None):
    """The report, and the fidelity on new inputs of what varies."""
    np.savez("calib.npz", x=x[16:], **({} if y is None else {"y": y[16:]}))
    report = cli_json("quantize", plain_export(model, x[:2]), "--calib", "calib.npz", "-o", "q.onnx", *flags)
    wanted = model(x[:16]).detach().numpy()
    return report, decibels(wanted - wanted.mean(0), run_onnx("q.onnx", x[:16])[0] - wanted.mean(0))


def reasons(report):
    return {layer["name"].split("/")[1]: layer["reason"] for layer in report["float_layers"]}


def with_weight(layer, weight):
    layer.weight.data = torch.tensor(weight).float().view_as(layer.weight)
    return layer


def test_a_spectrogram_stays_float_and_the_network_behind_it_does_not():
    def wiring(m, x):
        real, imaginary = m.stft(x).chunk(2, 1)
        return m.b(m.a((m.mel(real**2 + imaginary**2) + 1e-7).log()).relu())

    stft = with_weight(nn.Conv1d(1, 66, 64, 32, bias=False), np.concatenate([FOURIER.real, FOURIER.imag]))
    layers = {"mel": with_weight(nn.Conv1d(33, 8, 1, bias=False), MEL), "a": nn.Conv1d(8, 256, 5)}
    x = torch.randn(80, 1, 512).cumsum(2).cumsum(2) * torch.logspace(-3, 0, 80)[torch.randperm(80), None, None]
    report, fidelity = quantized(Wired(wiring, stft=stft, b=nn.Conv1d(256, 4, 1), **layers), x / x.abs().max())
    assert fidelity > 25 and "/a/Conv" in report["integer_layers"] and not report["repairs"]
    assert all("formula" in reasons(report)[name] for name in ("stft", "mel"))


@pytest.mark.parametrize(
    ("step", "is_magnified"),
    [
        (lambda x: (x**2 + 1e-8).log(), True),
        (lambda x: (x**2 + 100).log() * 100 - 460, False),
        (lambda x: 1 / (x.abs() + 1e-2), True),
        (lambda x: 1 / (x.abs() + 5), False),
    ],
)
def test_small_values_that_are_magnified_stay_off_the_grid(step, is_magnified):
    model = Wired(lambda m, x: m.c(m.b(step(m.a(x))).relu()), a=conv(), b=conv(), c=conv())
    report, _ = quantized(model, torch.randn(64, 8, 12, 12), "--no-floors")
    assert ("magnifies" in reasons(report).get("a", "")) == is_magnified and "/b/Conv" in report["integer_layers"]


@pytest.mark.parametrize("faintest", [1e-3, 0.7])
def test_faint_channels_before_a_norm_stay_off_the_grid(faintest):
    model = nn.Sequential(conv(), nn.GroupNorm(8, 8), conv(), nn.ReLU(), conv())
    model[0].weight.data[:3] *= faintest
    report, fidelity = quantized(model, 100 * torch.randn(64, 8, 12, 12))
    assert fidelity > 25 and ("0" in reasons(report)) == (faintest < 0.1) and not report["repairs"]


@pytest.mark.parametrize("opset", [17, 20])
def test_no_range_is_spent_on_values_that_a_gelu_shuts_off(opset):
    model, x = nn.Sequential(conv(), nn.GELU(), conv(), nn.ReLU(), conv()), torch.randn(64, 8, 12, 12)
    model[0].bias.data[0] = -500
    report = modeltool.quantize(plain_export(model, x[:2], opset_version=opset), x[8:], floors=False)
    assert len(report.integer_layers) == 2 and decibels(model(x[:8]).detach(), run_onnx(report.output, x[:8])[0]) > 30


def offset(size, outputs=1):
    """One tensor in the middle holds its signal on top of a large number, which the next layer takes off."""
    torch.manual_seed(0)

    def wiring(m, x):
        return m.last(m.d(m.c(m.b(m.a(m.first(x).relu()))).relu()).relu()).flatten(1)[:, :outputs]

    names = ("first", "a", "b", "c", "d", "last")
    model = Wired(wiring, **{name: conv(size=1 if name in "ab" else 3) for name in names})
    for layer in model.children():
        nn.init.kaiming_normal_(layer.weight)
    model.a.bias.data += size
    model.b.bias.data -= size * model.b.weight.data.sum((1, 2, 3))
    return model, torch.randn(160, 8, 6, 6)


def test_a_ruined_model_is_repaired_at_its_cause_and_the_plan_replays():
    model, x = offset(1000)
    first, ruined = quantized(model, x, "--no-floors")
    report, repaired = quantized(model, x)
    assert not first["repairs"] and ruined < 10 and repaired > 20
    assert {"a", "b"} <= reasons(report).keys() and {"/first/Conv", "/d/Conv"} <= {*report["integer_layers"]}
    cli("quantize", "plain.onnx", "--calib", "calib.npz", "--plan", report["plan"], "-o", "again.onnx")
    assert Path("again.onnx").read_bytes() == Path("q.onnx").read_bytes()
    assert modeltool.analyze("plain.onnx", x).layers[0].name in ("/a/Conv", "/b/Conv")


def test_a_repair_is_told_with_its_cost_and_its_plan_replaces_no_file():
    model, x = offset(1000)
    np.save("x.npy", x)
    Path("q.plan.json").write_text("mine")
    lines = cli("quantize", plain_export(model, x[:2]), "--calib", "x.npy", "-o", "q.onnx").stdout.splitlines()
    action, _, cost = next(line for line in lines if line.startswith("repair")).partition("The result:")
    assert "missed" in action and "/a/Conv" in action and "% in time" in cost
    assert Path("q.plan.json").read_text() == "mine" and Path("q.2.plan.json").exists()


def test_a_loss_that_the_floors_let_pass_is_repaired_unless_the_user_allows_it():
    model, x = offset(135, outputs=288)
    (_, first), (report, last) = quantized(model, x, "--no-floors"), quantized(model, x)
    assert 10 < first < 18 and last > 22 and "missed max_drop = 1" in report["repairs"][0]["action"]
    allowed, fidelity = quantized(model, x, "--bits", 8, "--max-drop", 20)
    assert fidelity < 18 and len(allowed["integer_layers"]) > len(report["integer_layers"])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("count", [8, 64])
def test_the_repair_does_not_depend_on_the_luck_of_the_samples(count, seed):
    model, x = offset(200, outputs=288)
    report = modeltool.quantize(plain_export(model, x[:2]), x[:count], seed=seed, effort="fast")
    assert report.passed and decibels(model(x[-32:]).detach(), run_onnx(report.output, x[-32:])[0]) > 20


def test_a_model_that_loses_little_gets_the_plain_plan():
    model, x = offset(0, outputs=288)
    quantized(model, x, "--no-floors")
    plain = Path("q.onnx").read_bytes()
    assert not quantized(model, x)[0]["repairs"] and Path("q.onnx").read_bytes() == plain


def test_a_precision_that_the_user_chose_is_not_repaired():
    model, x = offset(1000)
    np.save("x.npy", x)
    flags = "--calib", "x.npy", "--override", "*=int8", "-o", "q.onnx"
    assert not cli_json("quantize", plain_export(model, x[:2]), *flags, status=1)["repairs"]
    assert not Path("q.onnx").exists()
