"""Integer checkpoints: packed, bounded in error, and reversible."""

import numpy as np
import pytest
import torch
from nets import Net
from support import NET, assert_same_outputs, cli, cli_json, refused
from torch import nn

import modeltool
from modeltool.load.checkpoint.packed import pack, unpack


def round_trip(state, **options):
    torch.save(state, "source.pth")
    report = modeltool.quantize("source.pth", **options)
    return report, torch.load(modeltool.dequantize(report.output).output, weights_only=True)


@pytest.mark.parametrize("bits", range(2, 9))
def test_packing_is_a_little_endian_bit_stream(bits):
    random = np.random.default_rng(bits)
    for columns in random.integers(1, 40, 10):
        codes = torch.tensor(random.integers(0, 2**bits, (3, columns), np.uint8))
        stream = pack(codes, bits)
        expected = sum(code << bits * at for at, code in enumerate(codes[0].tolist()))
        assert int.from_bytes(stream[0].numpy().tobytes(), "little") == expected
        assert torch.equal(unpack(stream, bits, columns), codes)


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("grid", [{}, {"granularity": "tensor"}, {"group_size": 48, "asymmetric": True}])
def test_really_packed_and_no_worse_than_min_max(bits, grid):
    weight = torch.randn(64, 1000)
    report, back = round_trip({"weight": weight}, bits=bits, **grid)
    assert report.size_bytes < weight.numel() * bits / 8 + 10_000
    step = weight.abs().amax((0, 1) if "granularity" in grid else 1, keepdim=True) / (2 ** (bits - 1) - 1)
    error = (back["weight"] - weight).norm()
    assert error <= 1.001 * ((weight / step).round() * step - weight).norm()
    assert report.tensors[0].relative_error == pytest.approx(float(error / weight.norm()), rel=1e-4)


@pytest.mark.parametrize("asymmetric", [False, True])
@pytest.mark.parametrize(
    "weight",
    [torch.zeros(2, 3), torch.full((2, 3), -7.0), torch.rand(4, 9) + 5, torch.tensor([[3.0]]), torch.eye(3) * 3e38],
)
def test_degenerate_tensors_are_within_half_a_step(weight, asymmetric):
    _, back = round_trip({"weight": weight}, asymmetric=asymmetric)
    assert ((back["weight"] - weight).abs() <= weight.abs().amax(1, keepdim=True) / 127 / 2 * 1.001).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_the_round_trip_keeps_keys_shapes_and_dtypes(net, dtype):
    state = net.to(dtype).state_dict()
    _, back = round_trip(state)
    assert [(n, t.shape, t.dtype) for n, t in back.items()] == [(n, t.shape, t.dtype) for n, t in state.items()]
    assert all(torch.equal(back[name], tensor) for name, tensor in state.items() if tensor.ndim < 2)
    Net().load_state_dict(back)


def test_codes_never_load_as_weights(net):
    state = torch.load(modeltool.quantize("net.pth").output, weights_only=True)
    with pytest.raises(RuntimeError, match="Missing key"):
        Net().load_state_dict(state)


def test_tied_weights_count_once_and_stay_tied():
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50, bias=False))
    model[1].weight = model[0].weight
    report, back = round_trip(model.state_dict())
    assert modeltool.params("source.pth").parameters == modeltool.params(report.output).parameters == 400
    assert back["0.weight"].data_ptr() == back["1.weight"].data_ptr()


def test_filters_choose_the_layers(net):
    report = cli_json("quantize", "net.pth", "--bits", "4", "--exclude", "head")
    assert [one["name"] for one in report["tensors"]] == ["stem.0.weight", "attn_module.0.weight"]
    assert torch.equal(torch.load("net.int4.pth")["head.weight"], net.head.weight)


def test_every_command_takes_an_integer_checkpoint(arrays):
    cli("quantize", "net.pth", "--bits", "5", "-o", "q.safetensors")
    model = ("q.safetensors", "--arch", NET, "--input-shape", "1x3x8x8")
    assert cli_json("inspect", *model)["dtypes"]["int5 (packed)"] == 3
    assert cli_json("eval", *model, "--data", "data.npz")["top1"] > 80
    assert cli_json("compare", *model)["passed"]
    cli("absorb-bn", *model)
    cli("recalibrate-bn", *model, "--calib", "calib.npy")
    for made in ("q.absorbed.pth", "q.recalibrated.pth"):
        assert cli_json("inspect", made)["dtypes"]["int5 (packed)"] == 3
    models = (modeltool.load(path, Net) for path in ("q.safetensors", "q.absorbed.pth"))
    assert_same_outputs(*models, torch.randn(2, 3, 8, 8))


def test_refusals(net):
    cli("quantize", "net.pth")
    assert "quantized already" in refused("quantize", "net.int8.pth")
    assert "not quantized" in refused("dequantize", "net.pth")
    assert "bits" in refused("quantize", "net.pth", "--bits", "9")
    assert "also an input" in refused("quantize", "net.pth", "-o", "net.pth")
    torch.save(dict(torch.load("net.int8.pth")), "stripped.pth")
    assert "lost its manifest" in refused("dequantize", "stripped.pth")
