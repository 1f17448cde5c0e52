"""Exports are traced and checked on the user's own samples, and programs become ONNX."""

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from support import Wired, cli_json, decibels, randomised, refused, run_onnx
from torch import nn

import modeltool
from modeltool.exporter import export as exporting


@pytest.fixture
def traced(monkeypatch):
    """Leaves only the quicker exporter."""
    monkeypatch.delitem(exporting._EXPORTERS, "torch.export")


def test_the_exporter_to_try_first(net):
    assert (
        modeltool.export(net, output="m.onnx", input_shape="1x3x8x8", exporter="torchscript").exporter == "TorchScript"
    )


def test_the_branch_that_real_data_takes_is_exported():
    model = Wired(lambda m, x: m.fc(x / 255 if x.max() > 50 else x), fc=nn.Linear(4, 2))
    x = 100 + 100 * torch.rand(16, 4)
    with pytest.raises(modeltool.InputError, match="--freeze-branches"):
        modeltool.export(model, output="m.onnx", data=x, exporter="torchscript")
    modeltool.export(model, output="m.onnx", data=x, freeze_branches=True)
    np.testing.assert_allclose(run_onnx("m.onnx", x)[0], model(x).detach(), atol=1e-5)


def test_a_fold_is_checked_on_real_samples(traced):
    def wiring(m, x, lengths):
        assert lengths.min() > 1, "no real sequence is this short"
        return m.bn(m.fc(x)) / lengths[:, None]

    model, calib = randomised(Wired(wiring, fc=nn.Linear(32, 32), bn=nn.BatchNorm1d(32))), torch.randn(32, 32)
    lengths = torch.arange(32) + 2
    report = modeltool.quantize(model, {"x": calib, "n": lengths}, input_key=["x", "n"], output="q.onnx", effort="fast")
    assert decibels(model(calib, lengths).detach(), run_onnx(report.output, calib, lengths)[0]) > 25


def test_a_float16_checkpoint_is_exported_from_the_unrounded_fold(net, traced):
    x = torch.randn(4, 3, 8, 8)
    modeltool.export(net.half(), output="m.onnx", input_shape="1x3x8x8")
    assert decibels(net.float()(x).detach(), run_onnx("m.onnx", x)[0]) > 110  # float16 would give about 70


def test_a_free_length_is_free_on_the_output_too():
    model = Wired(lambda m, x: m.gru(x)[0], gru=nn.GRU(2, 3, batch_first=True))
    report = modeltool.export(model, output="m.onnx", input_shape="1x5x2", dynamic_axis="1")
    assert report.outputs[0].shape == (-1, -1, 3)


def test_a_result_for_each_image_fixes_the_batch(traced):
    model = Wired(lambda m, x: [{"boxes": m.fc(one), "count": one.sum()} for one in x], fc=nn.Linear(4, 4))
    report = modeltool.export(model, output="m.onnx", input_shape="1x3x4")
    assert report.inputs[0].shape == (1, 3, 4) and "fixed batch" in report.warnings[0]


def photos(*sizes):
    for number, size in enumerate(sizes):
        Image.effect_noise(size, 50).save(f"{number}.png")


def test_images_are_resized_to_whole_strides_where_the_model_needs_that(traced):
    model = Wired(lambda m, x: x + m.up(m.down(x)), down=nn.Conv2d(1, 2, 8, 8), up=nn.ConvTranspose2d(2, 1, 8, 8))
    photos((70, 37), (61, 30))
    report = modeltool.export(model, output="m.onnx", data=".")
    assert report.inputs[0].shape == (-1, 1, 32, 64) and "resized to 32x64" in " ".join(report.warnings)


def test_sizes_that_vary_in_the_data_stay_free(traced):
    photos((9, 8), (12, 8))
    assert modeltool.export(nn.Conv2d(1, 2, 3), output="m.onnx", data=".").inputs[0].shape == (-1, 1, 8, -1)


PROGRAMS = {
    "scripted": lambda net, x: torch.jit.script(net).save("program"),
    "traced": lambda net, x: torch.jit.trace(net, x).save("program"),
    "pt2": lambda net, x: torch.export.save(torch.export.export(net, (x,)), "program"),
}


@pytest.mark.parametrize("kind", PROGRAMS)
def test_programs_become_onnx_if_trusted(net, arrays, kind):
    x = torch.tensor(arrays[0][:2])
    PROGRAMS[kind](net, x)
    assert "--trust-pickle" in refused("inspect", "program")
    assert "cannot be edited" in refused("recalibrate-bn", "program", "--calib", "calib.npy", "--trust-pickle")
    assert cli_json("params", "program", "--trust-pickle")["parameters"] == sum(p.numel() for p in net.parameters())
    report = modeltool.quantize("program", "calib.npy", trust_pickle=True, effort="fast")
    assert any(node.op_type == "QuantizeLinear" for node in onnx.load(report.output).graph.node)
    assert decibels(net(x).detach(), run_onnx(report.output, x)[0]) > 20
