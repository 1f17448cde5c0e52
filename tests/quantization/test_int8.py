"""QDQ models in the real runtime, against the float module."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import timm.layers
import torch
from graphs import SHAPE, between, conv, initializers, kernels, quantized
from nets import Net
from support import NARROW, NET, SAMPLE, Wired, cli, cli_json, decibels, plain_export, randomised, refused, run_onnx
from torch import nn
from torch.nn import Linear, Sequential, functional
from torchvision.models import detection

import modeltool
from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.core.cpu import Cpu
from modeltool.options.settings import Settings
from modeltool.stages.source.opening import open_model


def squeeze_excite(m, x):
    return x * m.up(m.down(x.mean((2, 3), keepdim=True)).relu()).sigmoid()


def u_net(m, x):
    return torch.cat([x, functional.interpolate(m.low(functional.max_pool2d(x, 2)), scale_factor=2)], 1)


COVERED = {
    "add": (lambda: between(lambda m, x: (x + m.b(x.relu())).relu(), b=conv()), "QLinearAdd"),
    "relu6": (lambda: between(lambda m, x: functional.relu6(m.b(x)), b=conv(groups=8)), "QLinearConv"),
    "leaky": (lambda: between(lambda m, x: functional.leaky_relu(x, 0.1)), "QLinearLeakyRelu"),
    "silu": (lambda: between(lambda m, x: functional.silu(x)), "QLinearMul"),
    "hard-swish": (lambda: between(lambda m, x: functional.hardswish(x)), "QLinearMul"),
    "squeeze-excite": (lambda: between(squeeze_excite, down=conv(8, 4, 1), up=conv(4, 8, 1)), "QLinearSigmoid"),
    "u-net": (lambda: between(u_net, 16, low=conv()), "QLinearConcat"),
    "bilinear": (lambda: between(lambda m, x: functional.interpolate(x, scale_factor=2, mode="bilinear")), "Resize"),
    "average": (lambda: between(lambda m, x: functional.avg_pool2d(x, 5, 2, 0, True, False)), "QLinearAveragePool"),
    "pad": (lambda: between(lambda m, x: functional.pad(x + 0, (0, 0, 0, 0, 2, 2)), 12), "Pad"),
    "transposed": (lambda: between(lambda m, x: m.up(x).relu(), up=nn.ConvTranspose2d(8, 8, 2, 2)), "QLinearConv"),
    "transposed overlap": (
        lambda: between(lambda m, x: m.up(x).relu(), up=nn.ConvTranspose2d(8, 8, 4, 2, 1)),
        "QLinearConv",
    ),
    "transposed odd": (
        lambda: between(lambda m, x: m.up(x).relu(), up=nn.ConvTranspose2d(8, 8, 3, 2, 1, output_padding=1)),
        "QLinearConv",
    ),
    "dilated groups": (lambda: between(lambda m, x: m.b(x), b=conv(groups=2, dilation=2, stride=2)), "QLinearConv"),
}


@pytest.mark.parametrize("case", COVERED)
def test_operators_run_on_integer_kernels(case):
    build, kernel = COVERED[case]
    model = build()
    report, fidelity = quantized(model)
    running = kernels(report.output)
    assert fidelity > 30
    assert running["QLinearConv"] == sum(isinstance(part, nn.modules.conv._ConvNd) for part in model.modules())
    assert running[kernel]
    assert running["DequantizeLinear"] == 1


@pytest.mark.parametrize(("window", "counts_padding"), [((2, 2, 0), True), ((3, 2, 1), True), ((3, 2, 1), False)])
def test_a_pool_with_one_divisor_runs_as_a_convolution(window, counts_padding):
    model = between(lambda m, x: functional.avg_pool2d(x + 1, *window, count_include_pad=counts_padding))
    report, fidelity = quantized(model)
    assert fidelity > 30 and report.kernels["QLinearConv"] == 2 + counts_padding


def test_a_pool_whose_last_window_overhangs_divides_as_torch_does():
    assert quantized(between(lambda m, x: functional.avg_pool2d(x + 1, 5, 2, ceil_mode=True)))[1] > 30


def test_a_list_of_boxes_may_be_empty():
    backbone, x = Sequential(conv(3, stride=4), nn.ReLU()), torch.rand(20, 3, 32, 32)
    backbone.out_channels, anchors = 8, detection.anchor_utils.AnchorGenerator(((8,),), ((1.0,),))
    finds_nothing = detection.RetinaNet(backbone, 2, 32, 32, anchor_generator=anchors).eval()
    modeltool.export(finds_nothing, output="m.onnx", data=x, exporter="torchscript", static_batch=1)
    assert run_onnx(modeltool.quantize("m.onnx", x, effort="fast").output, x[:1])[0].shape == (0, 4)


@pytest.mark.parametrize("shape", [(20,), (7, 20)])
def test_gemm_and_matmul(shape):
    report, fidelity = quantized(Sequential(Linear(20, 32), nn.ReLU(), Linear(32, 32), nn.Tanh(), Linear(32, 3)), shape)
    assert fidelity > 30 and len(report.integer_layers) == 3
    assert not {"Gemm", "MatMul", "FusedGemm"} & set(kernels(report.output))


@pytest.mark.parametrize("rank", [1, 3])
def test_other_ranks(rank):
    layer = {1: nn.Conv1d, 3: nn.Conv3d}[rank]
    report, fidelity = quantized(Sequential(layer(4, 8, 3), nn.ReLU(), layer(8, 4, 1)), (4, *[6] * rank))
    assert fidelity > 30 and kernels(report.output)["QLinearConv"] == 1


def test_the_report_is_honest():
    calib, x = (np.load(SAMPLE / f"{name}.npz")["x"] for name in ("calib", "test"))
    source = modeltool.export(NARROW, output="float.onnx").output
    found = []
    for effort in ("fast", "default"):
        report = modeltool.quantize(source, calib, effort=effort)
        found.append(modeltool.compare(source, report.output, data=x).comparisons[0].outputs[0].fidelity_db)
        assert report.fidelity_db == pytest.approx(found[-1], abs=2.5)
        assert report.size_bytes == report.output.stat().st_size
    assert 16 <= len(calib) - report.calibration_samples - report.held_back_samples <= 32, "the rest choose"
    assert min(found) > 33


def pair_sums(path):
    """The sums that x86's kernel forms in 16 bits: neighbours, with the channel as the fastest axis."""
    for name, weight in initializers(path).items():
        if name.endswith("integers") and weight.ndim == 4 and weight.shape[1] > 1:
            rows = np.moveaxis(weight, 1, -1).reshape(len(weight), -1).astype(int)
            yield np.pad(rows, ((0, 0), (0, rows.shape[1] % 2))).reshape(-1, 2).sum(1)


@pytest.mark.parametrize("effort", ["fast", "default", "best"])
def test_portable_weights_cannot_saturate(effort):
    model = between(lambda m, x: m.b(m.a(x).relu()).relu(), a=conv(8, 5), b=conv(5, 8))
    for layer in (model.a, model.b):
        layer.weight.data.abs_()
    report, _ = quantized(model, effort=effort)
    sums = np.concatenate(list(pair_sums(report.output)))
    assert len(sums) > 900 and 255 * np.abs(sums).max() < 2**15
    x = 50 * torch.randn(4, *SHAPE)  # drives activations to 255
    assert decibels(run_onnx(report.output, x, optimise=False)[0], run_onnx(report.output, x)[0]) > 45


def test_vnni_uses_the_full_range_and_gives_its_outputs_elsewhere(monkeypatch):
    report, _ = quantized(between(lambda m, x: x), target="x86-vnni")
    assert np.abs(np.concatenate(list(pair_sums(report.output)))).max() > 200
    x = 50 * torch.randn(4, *SHAPE)  # drives activations to 255
    (found,) = OnnxRunner(open_model(report.output, Settings()))({"x": x.numpy()}).values()
    assert decibels(run_onnx(report.output, x, optimise=False)[0], found) > 45
    for features, warned in ((("avx2",), True), (("avx2", "avx_vnni"), False)):
        monkeypatch.setattr("modeltool.backends.onnxruntime.runner.this_cpu", lambda f=features: Cpu("any", 1, f, True))
        warnings = modeltool.compare("plain.onnx", report.output).warnings
        assert any("VNNI" in warning for warning in warnings) == warned


def test_the_same_inputs_give_the_same_bytes(arrays):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        cli("quantize", "net.pth", "--arch", NET, "--calib", "calib.npy", "--seed", seed, "-o", f"{name}.onnx")
    assert Path("a.onnx").read_bytes() == Path("b.onnx").read_bytes() != Path("c.onnx").read_bytes()


def test_degenerate_channels_and_a_large_bias():
    model = between(lambda m, x: m.b(x), b=conv())
    model.b.weight.data[0], model.b.weight.data[1] = 0, 0.1
    model.b.weight.data[2] *= 1e-9
    model.b.bias.data[2] = 3
    report, fidelity = quantized(model)
    assert fidelity > 30
    assert (
        max(np.abs(one).max() for one in initializers(report.output).values() if one.dtype == np.int32) <= 2**30 + 999
    )


def test_a_head_that_joins_boxes_and_scores_stays_float():
    def wiring(m, x):
        x = m.body(x).relu()
        return torch.cat([m.boxes(x).sigmoid() * 640, m.scores(x).sigmoid()], 1).flatten(2)

    model, x = Wired(wiring, body=conv(), boxes=conv(8, 4), scores=conv(8, 2)), torch.randn(4, *SHAPE)
    report, _ = quantized(model)
    assert decibels(model(x)[:, 4:].detach(), run_onnx(report.output, x)[0][:, 4:]) > 45
    assert len(report.float_layers) == 2


def test_several_inputs_and_outputs_with_integers_and_shared_weights():
    def wiring(m, x, ids):
        hidden = m.fc(m.fc(x + m.table(ids).mean(1)).relu())
        return hidden, hidden.argmax(1), m.other(hidden)

    model = Wired(wiring, fc=Linear(16, 16), table=nn.Embedding(50, 16), other=Linear(16, 2))
    x, ids = torch.randn(120, 16), torch.randint(50, (120, 3))
    source = plain_export(model, (x[:2], ids[:2]))
    report = modeltool.quantize(source, {"in0": x[:100], "in1": ids[:100]})
    found = run_onnx(report.output, x[100:], ids[100:])
    assert all(decibels(model(x[100:], ids[100:])[at].detach(), found[at]) > 30 for at in (0, 2))


@pytest.mark.parametrize("export", [{"opset_version": 9, "keep_initializers_as_inputs": True}, {"opset_version": 11}])
def test_old_opsets(export):
    report, fidelity = quantized(randomised(Net()), (3, 8, 8), export)
    assert fidelity > 30 and kernels(report.output)["QLinearConv"] == 2


def test_a_fixed_batch_size():
    model, x = randomised(Net()), torch.randn(4, 3, 8, 8)
    report = modeltool.quantize(plain_export(model, x, free_batch=False), torch.randn(51, 3, 8, 8))
    assert decibels(model(x).detach(), run_onnx(report.output, x)[0]) > 30


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.inside = conv(), conv()

    def forward(self, x):
        x = self.first(x).relu()
        return self.inside(x) if bool(x.sum() > 0) else x


def test_a_subgraph_is_named_and_left_in_float():
    report, fidelity = quantized(torch.jit.script(Branching()))
    assert fidelity > 30
    assert any("subgraph" in one.reason for one in report.float_layers)


def test_filters_use_the_names_of_the_checkpoint(arrays):
    report = cli_json("quantize", "net.pth", "--arch", NET, "--calib", "calib.npy", "--exclude", "attn_module")
    assert "stem.0" in report["integer_layers"]
    assert {"name": "attn_module.0", "reason": "the filters leave it out"} in report["float_layers"]
    assert kernels(report["output"])["QLinearConv"] == 1


@pytest.mark.parametrize("bits", [4, 8])
def test_an_integer_checkpoint_keeps_its_grid(arrays, bits):
    cli("quantize", "net.pth", "--bits", bits, "-o", "q.pth")
    report = cli_json("quantize", "q.pth", "--arch", NET, "--calib", "calib.npy", "--bits", 8)
    weight = modeltool.load("q.pth", Net).attn_module[0].weight.detach().numpy()
    expected = (weight / np.abs(weight).max((1, 2, 3), keepdims=True) * (2 ** (bits - 1) - 1)).round()
    found = initializers(report["output"])["attn_module.0.weight.integers"]
    np.testing.assert_array_equal(found.astype(int) - 128 * (found.dtype == np.uint8), expected)
    assert kernels(report["output"])["QLinearConv"] == 2


def test_uint8_input_takes_images_as_they_are_decoded(net):
    images = np.random.default_rng(0).integers(0, 256, (72, 8, 8, 3), np.uint8)
    mean, std = np.array([0.4, 0.5, 0.6]), np.array([0.2, 0.3, 0.25])
    report = modeltool.quantize(net, images[:64], output="q.onnx", uint8_input=True, mean=mean, std=std)
    expected = net(torch.tensor((images[64:] / 255 - mean) / std).float().permute(0, 3, 1, 2)).detach()
    assert decibels(expected, run_onnx("q.onnx", images[64:])[0]) > 35
    assert modeltool.evaluate(report.output, (images[64:], expected.argmax(1))).top1 == 100


def test_dequantize_gives_a_float_model(arrays):
    cli("quantize", "net.pth", "--arch", NET, "--calib", "calib.npy")
    cli("dequantize", "net.int8.onnx")
    summaries = [modeltool.inspect(name).onnx for name in ("net.int8.onnx", "net.int8.dequantized.onnx")]
    assert [one.quantized_layers for one in summaries] == [3, 0]
    x = arrays[0]
    assert (
        decibels(modeltool.load("net.pth", Net)(torch.tensor(x)).detach(), run_onnx("net.int8.dequantized.onnx", x)[0])
        > 35
    )


def test_refusals(arrays):
    cli("quantize", "net.pth", "--arch", NET, "--calib", "calib.npy")
    assert "quantized already" in refused("quantize", "net.int8.onnx", "--calib", "calib.npy")
    assert "--calib" in refused("quantize", "net.pth", "--arch", NET, "--format", "onnx")
    for row in (0, 1, 63):
        broken = np.load("calib.npy")
        broken[row, 0, 0, 0] = np.nan
        np.save("nan.npy", broken)
        assert "NaN" in refused("quantize", "net.pth", "--arch", NET, "--calib", "nan.npy")


def test_uneven_channels_are_equalized_for_free():
    model = between(lambda m, x: m.b(functional.max_pool2d(m.a(x).relu(), 2)), a=conv(), b=conv())
    gains = torch.tensor([1, 1, 0.03, 0.03, 0.03, 0.03, 0.03, 0.03])
    model.a.weight.data *= gains[:, None, None, None]
    model.a.bias.data *= gains
    model.b.weight.data /= gains[:, None, None]
    report, fidelity = quantized(model)
    plain, before = quantized(model, effort="fast", output="fast.onnx", floors=False)
    assert report.smoothed_tensors >= 1 and fidelity > before + 1
    assert kernels(report.output) == kernels(plain.output)


@pytest.mark.parametrize(("peak", "is_evened"), [(3, True), (30, False)])
def test_relu6_is_crossed_only_below_its_bound(peak, is_evened):
    model = between(lambda m, x: m.b(functional.relu6(m.a(x))), a=conv(), b=conv())
    seen = []
    hook = model.a.register_forward_hook(lambda _layer, _x, y: seen.append(y.max().item()))
    model(torch.randn(64, *SHAPE))
    hook.remove()
    gains = torch.tensor([1, 1, 0.03, 0.03, 0.03, 0.03, 0.03, 0.03]) * peak / seen[0]
    model.a.weight.data *= gains[:, None, None, None]
    model.a.bias.data *= gains
    model.b.weight.data /= gains[:, None, None]
    report, fidelity = quantized(model, floors=False)  # or else these very layers would be upgraded to float
    _, before = quantized(model, effort="fast", output="fast.onnx", floors=False)
    convs = [node for node in onnx.load(report.output).graph.node if node.op_type == "Conv"]
    assert any(one.key == "modeltool.gains" for one in convs[1].metadata_props) == is_evened
    assert fidelity > before + (1 if is_evened else -1)


def test_best_spends_spare_time_and_its_plan_replays():
    calib = np.load(SAMPLE / "calib.npz")["x"][:60]
    source = modeltool.export(NARROW, output="float.onnx").output
    usual = modeltool.quantize(source, calib)
    best = modeltool.quantize(source, calib, effort="best", save_plan="plan.json", output="best.onnx")
    assert best.calibration_samples == usual.calibration_samples
    assert 0 < len(best.integer_layers) < len(usual.integer_layers)
    again = modeltool.quantize(source, calib, plan="plan.json", output="again.onnx")
    x = torch.randn(4, 3, 28, 28)
    assert np.array_equal(run_onnx(best.output, x)[0], run_onnx(again.output, x)[0])


def test_evened_out_layers_can_still_be_compared():
    model = between(lambda m, x: m.b(m.a(x).relu()), a=conv(), b=conv())
    model.a.weight.data[2:] *= 0.05
    model.a.bias.data[2:] *= 0.05
    model.b.weight.data[:, 2:] /= 0.05
    report, _ = quantized(model)
    (found,) = modeltool.compare("plain.onnx", report.output, layers=True, device="cpu").comparisons
    assert report.smoothed_tensors and len(found.layers) == 5 and min(one.fidelity_db for one in found.layers) > 25


@pytest.mark.parametrize("standardised", [timm.layers.StdConv2d, timm.layers.ScaledStdConv2d])
def test_weights_that_the_graph_computes_are_quantized_and_older_plans_leave_them(standardised):
    model, x = between(lambda m, x: m.b(x.relu()).relu(), b=standardised(8, 8, 3)), torch.randn(64, *SHAPE)
    report, fidelity = quantized(model, save_plan="plan.json")
    assert "BatchNormalization" in {node.op_type for node in onnx.load("plain.onnx").graph.node}
    assert kernels(report.output)["QLinearConv"] == 3 and fidelity > 30

    older = json.loads(Path("plan.json").read_text())
    del older["layers"]["/b/Conv"]
    Path("plan.json").write_text(json.dumps(older))
    again = modeltool.quantize("plain.onnx", x, plan="plan.json", output="again.onnx")
    assert "/b/Conv" in {*report.integer_layers} - {*again.integer_layers}
