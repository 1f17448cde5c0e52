"""Exported files in the real runtime, against the module."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from support import NARROW, NET, SAMPLE, Wired, cli, cli_json, refused, run_onnx
from torch import nn

import modeltool
from modeltool.exporter import export as exporting
from modeltool.load.onnxfile import write


def assert_matches(path, model, *inputs):
    expected = model(*inputs)
    expected = expected.values() if isinstance(expected, dict) else [expected]
    for want, have in zip(expected, run_onnx(path, *inputs), strict=True):
        np.testing.assert_allclose(have, want.detach(), atol=1e-5)


def test_the_batch_is_free_and_other_axes_on_request(net):
    report = cli_json("export", "net.pth", "--arch", NET, "--input-shape", "1x3x8x8", "--dynamic-axis", 2)
    assert report["exporter"] == "torch.export" and report["inputs"][0]["shape"] == [-1, 3, -1, 8]
    assert_matches("net.onnx", net, torch.randn(5, 3, 21, 8))


def test_the_file_records_preprocessing_and_labels_and_no_local_path():
    cli("export", NARROW, "-o", "f.onnx")
    record = json.loads({one.key: one.value for one in onnx.load("f.onnx").metadata_props}["modeltool"])
    assert record["inputs"]["classes"][1] == "Trouser" and record["inputs"]["preprocess"]["mean"][0] == 0.286
    for text in (SAMPLE, Path.cwd(), "site-packages"):
        assert str(text).encode() not in Path("f.onnx").read_bytes()


def test_several_named_inputs_and_outputs():
    def wiring(m, x, ids):
        return {"scores": m.fc(x), "vectors": m.table(ids)}

    model = Wired(wiring, fc=nn.Linear(4, 2), table=nn.Embedding(9, 3)).eval()
    report = modeltool.export(model, output="m.onnx", input_shape=["x=1x4", "ids=1x6:int64"])
    assert [one.name for one in (*report.inputs, *report.outputs)] == ["x", "ids", "scores", "vectors"]
    assert_matches("m.onnx", model, torch.randn(3, 4), torch.randint(9, (3, 6)))


def test_one_tensor_clamped_to_several_bounds():
    def wiring(m, x):
        shared = m.fc(x)
        return {f"within_{at}": shared.clamp(-bound, bound) for at, bound in enumerate((m.narrow, m.wide))}

    model = Wired(wiring, fc=nn.Linear(4, 8)).eval()
    model.register_buffer("narrow", torch.tensor(0.2))
    model.register_buffer("wide", torch.tensor(0.7))
    assert modeltool.export(model, output="m.onnx", input_shape="1x4").exporter == "torch.export"
    assert_matches("m.onnx", model, 3 * torch.randn(5, 4))


def test_one_tensor_clamped_to_several_bounds_in_a_branch():
    def wiring(m, x):
        def clamped(y):
            shared = 2 * y
            return shared.clamp(-m.narrow, m.narrow) + shared.clamp(-m.wide, m.wide)

        return torch.cond(x.sum() > 0, clamped, torch.neg, (m.fc(x),))

    model = Wired(wiring, fc=nn.Linear(4, 8)).eval()
    model.register_buffer("narrow", torch.tensor(0.2))
    model.register_buffer("wide", torch.tensor(0.7))
    modeltool.export(model, output="m.onnx", input_shape="1x4")
    assert_matches("m.onnx", model, 3 * torch.rand(5, 4))


@pytest.mark.parametrize(
    ("options", "opset", "ir"),
    [({"opset": 20}, 20, 10), ({"min_runtime": "1.12"}, 17, 8), ({"min_runtime": "1.16.3"}, 18, 9)],
)
def test_a_chosen_opset_or_runtime(net, options, opset, ir):
    modeltool.export(net, output="m.onnx", input_shape="1x3x8x8", **options)
    written = onnx.load("m.onnx")
    assert {one.domain: one.version for one in written.opset_import}[""] == opset and written.ir_version <= ir
    assert_matches("m.onnx", net, torch.randn(3, 3, 8, 8))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--opset", 99], "cannot be exported"),
        (["--opset", 21, "--min-runtime", "1.16"], "loads up to 19"),
        (["--min-runtime", "new"], "as 1.16"),
    ],
)
def test_an_opset_out_of_reach_is_an_error(net, flags, message):
    assert message in refused("export", "net.pth", "--arch", NET, "--input-shape", "1x3x8x8", *flags)


@pytest.mark.parametrize(
    ("wiring", "message"),
    [
        (lambda m, x: m.fc(x.view(1, -1)), "baked into a reshape.*--static-batch"),
        (lambda m, x: m.fc(x.reshape(2, -1)[:, :4]), "does not run on inputs of 1x4"),
    ],
)
def test_a_batch_size_baked_into_a_reshape_is_found(wiring, message):
    with pytest.raises(modeltool.InputError, match=message):
        modeltool.export(Wired(wiring, fc=nn.Linear(4, 2)), output="m.onnx", input_shape="1x4")
    assert not Path("m.onnx").exists()


def test_a_static_batch_allows_it():
    model = Wired(lambda m, x: m.fc(x.view(1, -1)), fc=nn.Linear(4, 2))
    modeltool.export(model, output="m.onnx", input_shape="1x4", static_batch=True)
    assert_matches("m.onnx", model, torch.randn(1, 4))


def test_a_branch_on_values_does_not_export_silently():
    model = Wired(lambda m, x: m.fc(x) if float(x.flatten()[0]) > 0.15 else -m.fc(x), fc=nn.Linear(4, 2))
    with pytest.raises(modeltool.InputError, match=r"test_export.py, line \d+.*--freeze-branches"):
        modeltool.export(model, output="m.onnx", input_shape="1x4")
    with pytest.raises(modeltool.VerificationError, match="TorchScript: on new inputs it does not match torch"):
        modeltool.export(model, output="m.onnx", input_shape="1x4", freeze_branches=True)


def test_a_branch_on_sizes_or_weights_is_no_branch_on_values():
    model = Wired(lambda m, x: m.fc(x) if x.shape[1] == 4 and m.fc.bias.abs().sum() > 0 else x, fc=nn.Linear(4, 2))
    assert modeltool.export(model, output="m.onnx", input_shape="1x4", exporter="torchscript").exporter == "TorchScript"


def test_torchscript_is_the_second_choice(net, monkeypatch):
    monkeypatch.setitem(exporting._EXPORTERS, "torch.export", lambda *_: 1 / 0)
    assert modeltool.export(net, output="m.onnx", input_shape="1x3x8x8").exporter == "TorchScript"
    assert_matches("m.onnx", net, torch.randn(3, 3, 8, 8))


def test_an_unsupported_operator_names_its_module():
    odd = Wired(lambda m, x: torch.special.i1e(x))
    with pytest.raises(modeltool.InputError, match=r"i1e comes from the module '1.0' \(Wired\)"):
        modeltool.export(nn.Sequential(nn.Linear(4, 4), nn.Sequential(odd)), output="m.onnx", input_shape="1x4")


def test_a_failed_trace_prints_no_graph(capfd):
    model = Wired(lambda m, x: torch.fft.fft(m.fc(x)).real, fc=nn.Linear(4, 4))
    assert (
        modeltool.export(model, output="m.onnx", input_shape="1x4", exporter="torchscript").exporter == "torch.export"
    )
    assert capfd.readouterr().out == ""


def test_weights_past_the_limit_go_into_a_named_file(monkeypatch):
    monkeypatch.setattr(write, "SINGLE_FILE_BYTES", 1000)
    model = nn.Linear(64, 64)
    report = modeltool.export(model, output="m.onnx", input_shape="1x64")
    assert report.external_data == "m.onnx.data" and report.size_bytes > 64 * 64 * 4 > Path("m.onnx").stat().st_size
    assert_matches("m.onnx", model, torch.randn(2, 64))
