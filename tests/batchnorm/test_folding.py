"""What folds, what stays, and that the function never changes."""

import copy
import subprocess
import sys

import pytest
import timm
import torch
from folding_cases import FOLDED, IMAGE, KEPT, conv, pair
from nets import Net
from support import NET, ROOT, assert_same_outputs, cli_json, randomised, refused
from timm.layers import BatchNormAct2d
from torch.nn import BatchNorm2d, Sequential

import modeltool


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


# These folds must add or bake a tensor, which the unmodified class could not load.
_IN_BOTH = {"weight_norm", "old weight_norm", "spectral_norm", "old spectral_norm", "forward conv", "into another BN"}
NEEDS_AN_EDIT = {"keep_bn": _IN_BOTH, "keep_affine": _IN_BOTH | {"forward reflect", "forward linear"}}


@pytest.mark.parametrize("mode", NEEDS_AN_EDIT)
@pytest.mark.parametrize("case", FOLDED)
def test_kept_layers_load_into_the_unmodified_class(case, mode):
    build, shape, count = FOLDED[case]
    model, fresh = randomised(build()), build().eval()
    report = modeltool.absorb_bn(model, example_inputs=torch.randn(shape), output="out.pth", **{mode: True})
    fresh.load_state_dict(torch.load("out.pth", weights_only=True))
    assert len(report.folded) == (0 if case in NEEDS_AN_EDIT[mode] else count), report.kept
    for layer in (fresh.get_submodule(one.name) for one in report.folded):
        torch.testing.assert_close(layer.running_var + layer.eps, torch.ones_like(layer.running_var))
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
