"""Recalibrated statistics, against closed forms and torch's own update."""

import copy

import numpy as np
import pytest
import torch
from nets import Net
from support import NET, Wired, cli, cli_json, randomised, refused
from timm.layers import BatchNormAct2d
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.ops import FrozenBatchNorm2d, StochasticDepth

import modeltool


def assert_statistics(layer, values, tolerance=1e-4):
    variance, mean = torch.var_mean(values.double(), [0, *range(2, values.ndim)])
    torch.testing.assert_close(layer.running_mean.double(), mean, rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(layer.running_var.double(), variance, rtol=tolerance, atol=tolerance)


def drifting(count, *shape):
    return torch.randn(count, *shape) + torch.linspace(-4, 4, count).view(-1, *[1] * len(shape))


@pytest.mark.parametrize("batch_size", [1, 4, 7, 64])
def test_the_variance_is_that_of_the_whole_set(batch_size):
    x = drifting(29, 3) + 1000
    assert_statistics(modeltool.recalibrate_bn(nn.BatchNorm1d(3), x, batch_size=batch_size).model, x)


def test_one_batch_matches_torch(net):
    x, reference = drifting(20, 3, 8, 8), copy.deepcopy(net)
    torch.optim.swa_utils.update_bn([x], reference)
    result = modeltool.recalibrate_bn(net, x).model
    torch.testing.assert_close(result.attn_module[1].running_var, reference.attn_module[1].running_var)


def test_momentum_matches_training(net):
    batches, reference = list(drifting(24, 3, 8, 8).split(8)), copy.deepcopy(net).train()
    for batch in batches:
        reference(batch)
    result = modeltool.recalibrate_bn(net, batches, momentum=0.1).model
    torch.testing.assert_close(result.attn_module[1].running_var, reference.attn_module[1].running_var)


@pytest.mark.parametrize("batch_size", [1, 5])
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, FrozenBatchNorm2d, BatchNormAct2d])
def test_exact_gives_each_layer_the_statistics_of_its_input_in_eval_mode(batch_size, norm):
    model = randomised(nn.Sequential(*(part for _ in range(3) for part in (nn.Conv2d(3, 3, 1), norm(3), nn.Tanh()))))
    x = drifting(13, 3, 4, 4)
    result = modeltool.recalibrate_bn(model, x, exact=True, batch_size=batch_size).model
    for at in (1, 4, 7):
        assert_statistics(result[at], result[:at](x))


def test_exact_settles_for_a_layer_that_runs_twice():
    model = Wired(lambda m, x: m.bn(m.bn(x).tanh()), bn=nn.BatchNorm1d(3))
    x = drifting(40, 3)
    result = modeltool.recalibrate_bn(model, x, exact=True).model
    assert_statistics(result.bn, torch.cat([x, result.bn(x).tanh()]))


def test_dropout_and_stochastic_depth_stay_off():
    inner = BatchNormAct2d(3, apply_act=False, drop_layer=lambda: nn.Dropout(0.9))
    model = nn.Sequential(nn.Dropout(0.9), StochasticDepth(0.9, "row"), inner, nn.BatchNorm2d(3)).train()
    x = drifting(16, 3, 4, 4)
    result = modeltool.recalibrate_bn(model, x).model
    assert_statistics(result[2], x)
    torch.testing.assert_close(result[3].running_var, torch.ones(3), atol=0.01, rtol=0)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: DataLoader(TensorDataset(x), 64)])
def test_sorted_data_is_shuffled_with_the_seed(wrap):
    model, x = nn.Sequential(nn.BatchNorm1d(1), nn.ReLU(), nn.BatchNorm1d(1)), torch.randn(512, 1) / 10
    x[:64] += 10  # batches of one class each would normalise to a bell curve, whose ReLU has the mean 0.40
    means = [float(modeltool.recalibrate_bn(model, wrap(x), seed=seed).model[2].running_mean) for seed in (0, 0, 1)]
    assert means[0] == means[1] != means[2]
    assert means[0] == pytest.approx(float(((x - x.mean()) / x.std()).relu().mean()), abs=0.03)


def test_blend_batches_augment_and_filters(net):
    x = drifting(40, 3, 8, 8)
    full, half = (modeltool.recalibrate_bn(net, x, blend=blend).model.stem[1].running_var for blend in (0, 0.5))
    torch.testing.assert_close(half, (full + net.stem[1].running_var) / 2)
    assert modeltool.recalibrate_bn(net, x, batches=2, batch_size=8).samples == 16
    assert not torch.equal(modeltool.recalibrate_bn(net, x, augment=True).model.stem[1].running_var, full)
    chosen = modeltool.recalibrate_bn(net, x, name="attn_module").model
    assert torch.equal(chosen.stem[1].running_var, net.stem[1].running_var)


def test_the_report_has_drift_and_fails_when_accuracy_falls(arrays):
    np.save("shifted.npy", np.load("calib.npy") * 5 + 9)
    report = cli_json(
        "recalibrate-bn", "net.pth", "--arch", NET, "--calib", "shifted.npy", "--data", "data.npz", status=1
    )
    assert report["before"]["top1"] == 100 > report["after"]["top1"]
    assert any("rejected" in warning for warning in report["warnings"])
    assert report["layers"][0]["std_ratio"] > 2
    Net().load_state_dict(torch.load("net.recalibrated.rejected.pth"))


def test_refusals(arrays):
    model = ("--arch", NET, "--calib", "calib.npy")
    assert "no data" in refused("recalibrate-bn", "net.pth", "--arch", NET)
    for flags in ((), ("--keep-bn",)):
        cli("absorb-bn", "net.pth", "--arch", NET, *flags)
        assert "is folded" in refused("recalibrate-bn", "net.absorbed.pth", *model)
    with pytest.raises(modeltool.InputError, match="no BN"):
        modeltool.recalibrate_bn(nn.Linear(3, 3), torch.randn(8, 3))


def test_context_managers_restore_modes_and_survive_exceptions(net):
    net.train().stem.eval()
    modes, before, x = [part.training for part in net.modules()], copy.deepcopy(net), drifting(8, 3, 8, 8)
    for manager in (modeltool.recalibrating_bn, modeltool.frozen_bn):
        with pytest.raises(KeyError), manager(net):
            net(x)
            raise KeyError
        assert [part.training for part in net.modules()] == modes
    with modeltool.frozen_bn(net):
        net.train()(x).sum().backward()
    assert net.stem[1].weight.grad is not None
    torch.testing.assert_close(net.state_dict(), before.state_dict(), rtol=0, atol=0)
    with modeltool.recalibrating_bn(net):
        net(x[:5]), net(x[5:])
    assert_statistics(net.stem[1], net.stem[0](x))
