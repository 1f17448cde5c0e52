"""Parameter reports and filters, against torch's own figures."""

import csv
import io

import pytest
import torch
from support import NET, cli, cli_json, refused
from torch import nn

import modeltool
from modeltool.load.checkpoint import packed

WEIGHTS = ["stem.0.weight", "attn_module.0.weight", "head.weight"]


@pytest.mark.parametrize("arch", [(), ("--arch", NET)])
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--name", "head"], ["head.weight", "head.bias"]),
        (["--name", "*.0.*", "--exclude", "stem"], ["attn_module.0.weight", "attn_module.0.bias"]),
        (["--regex", r"^h.*t$"], ["head.weight"]),
        (["--module-type", "Conv2d", "--no-bias"], WEIGHTS[:2]),
        (["--bias", "--no-bn"], ["attn_module.0.bias", "head.bias"]),
        (["--bn", "--preset", "no-decay", "--name", "stem"], ["stem.1.weight", "stem.1.bias"]),
        (["--ndim", "4", "--max-numel", "300"], WEIGHTS[:1]),
        (["--min-numel", "32"], WEIGHTS),
        (["--dtype", "int64", "--name", "stem"], ["stem.1.num_batches_tracked"]),
        (["--preset", "decay"], WEIGHTS),
    ],
)
def test_filters(net, flags, expected, arch):
    assert [row["name"] for row in cli_json("params", "net.pth", *flags, *arch)["tensors"]] == expected


def test_totals_keep_parameters_and_buffers_apart(net):
    report = modeltool.params("net.pth")
    assert report.parameters == sum(tensor.numel() for tensor in net.parameters())
    assert report.buffer_bytes == sum(tensor.nbytes for tensor in net.buffers())


def test_statistics_match_torch_across_chunks(monkeypatch):
    monkeypatch.setattr(packed, "CHUNK_ELEMENTS", 40)
    layer = nn.Conv2d(4, 10, 3, bias=False)
    weight = layer.weight.data
    weight[0], weight[:, 1], weight[2, 2] = 0, 0, 0
    (row,) = modeltool.params(layer, channel_norms=True).tensors
    expected = [weight.min(), weight.max(), weight.mean(), weight.std(), weight.abs().sum(), weight.norm()]
    assert [row.min, row.max, row.mean, row.std, row.l1, row.l2] == pytest.approx(list(map(float, expected)), 1e-5)
    assert (row.sparsity, row.kernel_sparsity, row.filter_sparsity, row.channel_sparsity) == (35, 35, 10, 25)
    assert row.channel_norms == pytest.approx(weight.flatten(1).norm(dim=1).tolist())


def test_macs_and_the_tree(net):
    report = cli_json("params", "net.pth", "--arch", NET, "--input-shape", "1x3x10x10", "--depth", "1")
    macs = {"stem": 100 * 27 * 8, "attn_module": 100 * 72 * 8, "head": 32}
    assert {row["name"]: row["macs"] for row in report["modules"]} == macs
    assert report["macs"] == sum(macs.values())
    assert report["activation_bytes"] == 4 * (5 * 800 + 4)


def test_bn_view_diff_and_sorting(net):
    view = modeltool.params("net.pth", bn_view=True).batch_norms
    assert view[0].variance[2] == pytest.approx(float(net.stem[1].running_var.max()))
    net.head.weight.data *= 1.5
    torch.save(net.state_dict() | {"new": torch.ones(1)}, "later.pth")
    report = modeltool.params("later.pth", diff="net.pth", sort="change")
    assert (report.tensors[0].name, report.tensors[0].change.relative_error) == ("head.weight", pytest.approx(0.5))
    assert report.diff.only_here == ("new",)
    for flags in (["--bn-view"], ["--diff", "net.pth"], ["--depth", "2"], ["--wide", "--channel-norms"]):
        assert "stem.1" in cli("params", "later.pth", *flags).stdout


def test_names_stay_text_in_csv_and_markdown():
    torch.save({"=cmd()|<b>.weight": torch.ones(2, 2)}, "odd.pth")
    (row,) = csv.DictReader(io.StringIO(cli("params", "odd.pth", "--format", "csv").stdout))
    assert (row["name"], row["count"]) == ("'=cmd()|<b>.weight", "4")
    assert r"\|&lt;b&gt;" in cli("params", "odd.pth", "--format", "markdown").stdout


def test_frozen_parameters_and_optimizer_groups(net):
    net.stem.requires_grad_(False)
    assert modeltool.params(net, trainable=False).parameters == 27 * 8 + 16
    decayed, spared = torch.optim.AdamW(modeltool.param_groups(net, weight_decay=0.05)).param_groups
    assert [id(p) for p in decayed["params"]] == [id(net.attn_module[0].weight), id(net.head.weight)]
    assert (len(spared["params"]), spared["weight_decay"]) == (4, 0)
    assert "--arch" in refused("params", "net.pth", "--frozen")


def test_auxiliary_heads_can_be_left_out():
    model = nn.ModuleDict({name: nn.Linear(2, 2) for name in ("fc", "AuxLogits", "aux_classifier", "faux")})
    assert modeltool.params(model, preset="no-aux").parameters == 12
