"""What folds, what stays, and that the function never changes."""

import copy
import subprocess
import sys

import pytest
import timm
import torch
from nets import Net
from support import NET, ROOT, Wired, assert_same_outputs, cli_json, randomised, refused
from timm.layers import BatchNormAct2d, StdConv2d
from torch import nn
from torch.nn import BatchNorm1d, BatchNorm2d, Conv2d, Linear, Sequential, functional
from torchvision.ops import FrozenBatchNorm2d

import modeltool

IMAGE = (2, 4, 6, 6)


class PadsItself(Conv2d):
    def forward(self, x):
        return functional.conv2d(functional.pad(x, (0, 1, 0, 1)), self.weight, self.bias)


class IgnoresBias(Conv2d):
    def forward(self, x):
        return functional.conv2d(x, self.weight)


class NormThenMore(BatchNorm2d):
    def forward(self, x):
        return super().forward(x).tanh() * 2


class MoreThenNorm(BatchNorm2d):
    def forward(self, x):
        return super().forward(x.relu())


def conv(**options):
    return Conv2d(4, 4, 3, **{"padding": 1} | options)


def pair(wiring, **more):
    return Wired(wiring, conv=conv(), bn=BatchNorm2d(4), **more)


def tied():
    model = pair(lambda m, x: m.bn(m.conv(x)).relu() + m.twin(x), twin=conv())
    model.twin.weight = model.conv.weight
    return model


def keeps_a_view(m, x):
    y = m.conv(x)
    view = y[:, :2]
    return m.bn(y).relu(), view


def adds_in_place(m, x):
    y = m.conv(x)
    y += x
    return m.bn(y).relu()


def overwrites_the_input(m, x):
    y = x.relu()
    normal = m.bn(y)
    y.mul_(2)
    return m.after(normal) + y


FOLDED = {
    "conv1d": (lambda: Sequential(nn.Conv1d(4, 6, 3), BatchNorm1d(6)), (2, 4, 9), 1),
    "conv3d": (lambda: Sequential(nn.Conv3d(2, 4, 3, bias=False), nn.BatchNorm3d(4)), (2, 2, 4, 4, 4), 1),
    "grouped": (lambda: Sequential(conv(groups=2, bias=False), BatchNorm2d(4)), IMAGE, 1),
    "depthwise": (lambda: Sequential(conv(groups=4), BatchNorm2d(4, eps=0.3)), IMAGE, 1),
    "no affine": (lambda: Sequential(conv(bias=False), BatchNorm2d(4, affine=False)), IMAGE, 1),
    "sync": (lambda: Sequential(conv(), nn.SyncBatchNorm(4)), IMAGE, 1),
    "frozen": (lambda: Sequential(conv(bias=False), FrozenBatchNorm2d(4), nn.ReLU()), IMAGE, 1),
    "transposed": (lambda: Sequential(nn.ConvTranspose2d(4, 4, 3, 2), BatchNorm2d(4)), IMAGE, 1),
    "transposed groups": (
        lambda: Sequential(nn.ConvTranspose2d(4, 6, 2, groups=2, bias=False), BatchNorm2d(6)),
        IMAGE,
        1,
    ),
    "linear": (lambda: Sequential(Linear(5, 5), BatchNorm1d(5)), (3, 5), 1),
    "tokens flattened": (lambda: Sequential(Linear(5, 6), nn.Flatten(0, 1), BatchNorm1d(6)), (2, 3, 5), 1),
    "tokens transposed": (
        lambda: Wired(lambda m, x: m.bn(m.fc(x).transpose(1, 2)), fc=Linear(5, 5), bn=BatchNorm1d(5)),
        (2, 5, 5),
        1,
    ),
    "pooled": (lambda: Sequential(conv(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), BatchNorm1d(4)), IMAGE, 1),
    "timm activation": (lambda: Sequential(conv(), BatchNormAct2d(4, act_layer=nn.SiLU)), IMAGE, 1),
    "own subclass": (lambda: Sequential(conv(), NormThenMore(4)), IMAGE, 1),
    "pads itself": (lambda: Sequential(PadsItself(4, 4, 2, bias=False), BatchNorm2d(4)), IMAGE, 1),
    "weight_norm": (lambda: Sequential(nn.utils.parametrizations.weight_norm(conv()), BatchNorm2d(4)), IMAGE, 1),
    "old weight_norm": (lambda: Sequential(nn.utils.weight_norm(conv(bias=False)), BatchNorm2d(4)), IMAGE, 1),
    "spectral_norm": (lambda: Sequential(nn.utils.parametrizations.spectral_norm(conv()), BatchNorm2d(4)), IMAGE, 1),
    "old spectral_norm": (lambda: Sequential(nn.utils.spectral_norm(conv()), BatchNorm2d(4)), IMAGE, 1),
    "declared out of order": (
        lambda: Wired(lambda m, x: m.bn(m.b(m.a(x).relu())), b=conv(), a=conv(), bn=BatchNorm2d(4)),
        IMAGE,
        1,
    ),
    "split parents": (lambda: Sequential(Sequential(nn.ReLU(), conv()), Sequential(BatchNorm2d(4))), IMAGE, 1),
    "forward conv": (lambda: Sequential(nn.ReLU(), BatchNorm2d(4), conv(padding=0, groups=2, bias=False)), IMAGE, 1),
    "forward reflect": (lambda: Sequential(BatchNorm2d(4), conv(padding_mode="reflect")), IMAGE, 1),
    "forward linear": (lambda: Sequential(BatchNorm2d(4), nn.Flatten(), nn.Dropout(), Linear(144, 3)), IMAGE, 1),
    "concat": (
        lambda: Wired(
            lambda m, x: m.bn(torch.cat([m.a(x), m.b(x)], 1)), a=conv(), b=Conv2d(4, 2, 1), bn=BatchNorm2d(6)
        ),
        IMAGE,
        1,
    ),
    "sum": (lambda: pair(lambda m, x: m.bn(m.conv(x) + m.other(x)), other=conv(bias=False)), IMAGE, 1),
    "two in a row": (lambda: Sequential(conv(), BatchNorm2d(4), BatchNorm2d(4)), IMAGE, 2),
    "into another BN": (lambda: Sequential(BatchNorm2d(4, affine=False), BatchNorm2d(4)), IMAGE, 1),
}
KEPT = {
    "tokens": (lambda: Sequential(Linear(5, 5), BatchNorm1d(5)), (2, 5, 5), "another axis"),
    "standardised": (lambda: Sequential(StdConv2d(4, 4, 3), BatchNorm2d(4)), IMAGE, "computed"),
    "ignores bias": (lambda: Sequential(IgnoresBias(4, 4, 3), BatchNorm2d(4)), IMAGE, "ignores its bias"),
    "activation inside": (lambda: Sequential(conv(), MoreThenNorm(4)), IMAGE, "relu"),
    "branch": (lambda: pair(lambda m, x: m.bn(y := m.conv(x)).relu() + y), IMAGE, "also feeds"),
    "view": (lambda: pair(keeps_a_view), IMAGE, "also feeds"),
    "in place": (lambda: pair(adds_in_place), IMAGE, "also feeds"),
    "conv twice": (lambda: pair(lambda m, x: m.bn(m.conv(m.conv(x)))), IMAGE, "runs 2 times"),
    "one BN after two": (lambda: pair(lambda m, x: m.bn(m.conv(x)) * m.bn(m.b(x)), b=conv()), IMAGE, "runs 2 times"),
    "shared weights": (tied, IMAGE, "shared with"),
    "weight read": (lambda: pair(lambda m, x: m.bn(m.conv(x)) + m.conv.weight.data.mean()), IMAGE, "is read by"),
    "statistics read": (lambda: pair(lambda m, x: m.bn(m.conv(x)) * m.bn.running_var[0].item()), IMAGE, "is read by"),
    "zero padding": (lambda: Sequential(BatchNorm2d(4), conv()), IMAGE, "pads with zeros"),
    "input overwritten": (
        lambda: Wired(overwrites_the_input, bn=BatchNorm2d(4), after=Conv2d(4, 4, 1)),
        IMAGE,
        "changed in place",
    ),
    "no statistics": (lambda: Sequential(conv(), BatchNorm2d(4, track_running_stats=False)), IMAGE, "each batch"),
    "idle": (lambda: pair(lambda m, x: m.conv(x)), IMAGE, "did not run"),
    "dropped": (lambda: pair(lambda m, x: (m.bn(m.conv(x)), x)[1] * 2), IMAGE, "dropped"),
    "depends on the batch": (
        lambda: pair(lambda m, x: m.bn(m.conv(x)) if len(x) > 1 else m.conv(x)),
        IMAGE,
        "depends on the input",
    ),
}


@pytest.mark.parametrize("case", FOLDED)
def test_folded(case):
    build, shape, count = FOLDED[case]
    model = randomised(build())
    torch.save(model.state_dict(), "model.pth")
    report = modeltool.absorb_bn("model.pth", arch=build, input_shape=shape)
    assert len(report.folded) == count, report.kept
    reloaded = modeltool.load(report.output, build)
    assert sum("running_var" in name for name in reloaded.state_dict()) == len(report.kept)
    assert_same_outputs(model, reloaded, 3 * torch.randn(shape))


@pytest.mark.parametrize("mode", ["keep_bn", "keep_affine"])
@pytest.mark.parametrize("case", FOLDED)
def test_kept_layers_load_into_the_unmodified_class(case, mode):
    build, shape, _ = FOLDED[case]
    model, fresh = randomised(build()), build().eval()
    modeltool.absorb_bn(model, example_inputs=torch.randn(shape), output="out.pth", **{mode: True})
    fresh.load_state_dict(torch.load("out.pth", weights_only=True))
    assert_same_outputs(model, fresh, torch.randn(shape))


@pytest.mark.parametrize("case", KEPT)
def test_kept_with_the_reason(case):
    build, shape, reason = KEPT[case]
    model = randomised(build())
    report = modeltool.absorb_bn(model, input_shape=shape)
    assert not report.folded
    assert reason in report.kept[0].reason
    assert_same_outputs(model, report.model, torch.randn(shape), tolerance=0)


def test_a_hook_that_keeps_the_input_keeps_the_layer():
    model = randomised(Sequential(conv(), BatchNorm2d(4)))
    model[0].register_forward_hook(lambda module, _, output: setattr(module, "features", output))
    assert "hook" in modeltool.absorb_bn(model, input_shape=IMAGE).kept[0].reason


def test_the_check_finds_a_fold_that_the_trace_could_not_judge():
    def wiring(m, x):
        x = m.first(x).relu()
        return m.last(m.bn(m.conv(x)).relu() * (2 if isinstance(m.bn, BatchNorm2d) else 1))

    model = randomised(pair(wiring, first=Sequential(conv(), BatchNorm2d(4)), last=Sequential(conv(), BatchNorm2d(4))))
    report = modeltool.absorb_bn(model, input_shape=IMAGE)
    assert [one.name for one in report.folded] == ["first.1", "last.1"]
    assert report.kept[0].name == "bn" and "check failed" in report.kept[0].reason
    assert_same_outputs(model, report.model, torch.randn(IMAGE))


def test_a_random_model_cannot_be_checked():
    model = pair(lambda m, x: m.bn(m.conv(x)) + torch.rand_like(x))
    with pytest.raises(modeltool.VerificationError, match="does not repeat"):
        modeltool.absorb_bn(model, input_shape=IMAGE)


@pytest.mark.parametrize(("variance", "gain", "fault"), [(1e-7, 1, None), (6e4, 1, None), (0, 6e4, "overflow")])
def test_half_precision_is_folded_in_float64(variance, gain, fault):
    model = randomised(Sequential(conv(), BatchNorm2d(4)))
    model[1].running_var[0], model[1].weight.data[0] = variance, gain
    report = modeltool.absorb_bn(model.half(), input_shape=IMAGE, output="out.pth")
    stored = torch.load("out.pth")["0.weight"]
    scale = model[1].weight.double() / (model[1].running_var.double() + 1e-5).sqrt()
    assert torch.equal(stored, model[0].weight if fault else (model[0].weight * scale.view(-1, 1, 1, 1)).half())
    assert fault is None or fault in report.kept[0].reason


def test_the_live_module_stays_as_it_was():
    model = randomised(Net()).train()
    before = copy.deepcopy(model.state_dict())
    assert len(modeltool.absorb_bn(model).folded) == 2
    assert model.training and all(torch.equal(before[name], t) for name, t in model.state_dict().items())


@pytest.mark.parametrize("flags", [(), ("--keep-bn",)])
def test_folding_twice_is_nothing_to_do(net, flags):
    cli_json("absorb-bn", "net.pth", "--arch", NET, *flags)
    assert cli_json("absorb-bn", "net.absorbed.pth", "--arch", NET, *flags)["folded"] == []


def test_keep_bn_needs_no_modeltool_and_leaves_identities(net):
    cli_json("absorb-bn", "net.pth", "--arch", NET, "--keep-bn")
    script = (
        f"import sys, torch; sys.modules['modeltool'] = None; sys.path.append({str(ROOT / 'tests')!r}); import nets;"
        "m = nets.Net().eval(); m.load_state_dict(torch.load('net.absorbed.pth')); x = torch.randn(2, 8, 3, 3);"
        "assert torch.allclose(m.attn_module[1](x), x, atol=1e-6);"
        "assert torch.allclose(m.stem[1](x), x + m.stem[1].bias[:, None, None], atol=1e-6)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_keep_affine_leaves_scale_and_shift(net):
    result = modeltool.absorb_bn(net, keep_affine=True).model.attn_module[1]
    assert torch.equal(result.weight, net.attn_module[1].weight) and torch.equal(result.bias, net.attn_module[1].bias)
    assert not result.running_mean.any()


def test_filters_choose_the_layers(net):
    report = cli_json("absorb-bn", "net.pth", "--arch", NET, "--exclude", "stem")
    assert [one["name"] for one in report["folded"]] == ["attn_module.1"]
    assert "No layer passes" in refused("absorb-bn", "net.pth", "--arch", NET, "--name", "nothing")


def test_levit_folds_every_layer_that_runs():
    model = randomised(timm.create_model("levit_128s"))
    report = modeltool.absorb_bn(model, input_shape="1x3x224x224")
    assert (len(report.folded), report.kept) == (52, ())
    assert_same_outputs(model, report.model, torch.randn(1, 3, 224, 224))


@pytest.mark.parametrize("has_activation", [True, False])
def test_of_a_timm_norm_only_its_children_remain(has_activation):
    norm = BatchNormAct2d(4, apply_act=has_activation)
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
    model, x = Sequential(conv(), norm).eval(), torch.randn(IMAGE)
    folded = modeltool.absorb_bn(model, input_shape=IMAGE).model
    assert type(folded[1]) is Sequential and not list(folded[1].buffers())
    torch.testing.assert_close(folded(x), model(x))
