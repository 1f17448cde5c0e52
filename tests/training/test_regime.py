"""Schedules, regularizers, pruning, augmentation and losses, each against its closed form."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional

from modeltool.core.errors import InputError
from modeltool.load.checkpoint.student import Student, Trained
from modeltool.options.declare import pick
from modeltool.options.filters import TensorInfo
from modeltool.options.groups import ScoreOptions
from modeltool.options.regime import FinetuneOptions, Group, Phase, Regularizer
from modeltool.training.augmenting import augmented
from modeltool.training.losses import binary_cross_entropy, cross_entropy, squared_error
from modeltool.training.phases import Stepper
from modeltool.training.pruning import masks_for
from modeltool.training.regularizers import Regularizers
from modeltool.training.targets import Labels
from modeltool.verify.tasks.base import Context


def tensor(name="a.weight", shape=(4, 8), unit=1.0):
    return Trained(TensorInfo(name, shape, "float32"), torch.nn.Parameter(torch.randn(shape)), unit, is_prunable=True)


def stepper(tensors=None, **phase):
    return Stepper(Phase(**{"steps": 100, "lr": 2.0} | phase), Student(None, tensors or [tensor()], 1))


@pytest.mark.parametrize(
    ("settings", "form"),
    [
        ({"schedule": "cosine"}, lambda share: (1 + math.cos(math.pi * share)) / 2),
        ({"schedule": "linear"}, lambda share: 1 - share),
        ({"schedule": "polynomial", "power": 3}, lambda share: (1 - share) ** 3),
        ({"schedule": "step", "decay": 0.5, "decays": 3}, lambda share: 0.5 ** int(4 * share)),
        ({"schedule": "constant"}, lambda share: 1),
    ],
)
def test_schedules(settings, form):
    made = stepper(warmup=0.2, **settings)
    expected = [2 * step / 20 if step < 20 else 2 * form((step - 20) / 80) for step in range(100)]
    assert [made.go_to(step) for step in range(100)] == pytest.approx(expected)


def test_a_plateau_lowers_the_rate_after_its_patience():
    made, rates = stepper(schedule="plateau", warmup=0, patience=1, decay=0.5), []
    for step, loss in enumerate([5, 4, 4, 4, 3, 3, 3, 3]):
        rates.append(made.go_to(step))
        made.hear(loss)
    assert rates == [2, 2, 2, 2, 1, 1, 1, 0.5]


@pytest.mark.parametrize(
    ("optimizer", "move"),
    [
        ("sgd", lambda w, g: 0.1 * (g + 0.5 * w)),
        ("adam", lambda w, g: 0.1 * (g + 0.5 * w).sign()),
        ("adamw", lambda w, g: 0.1 * (g.sign() + 0.5 * w)),
        ("rmsprop", lambda w, g: (g + 0.5 * w).sign()),
        ("lars", lambda w, g: 0.1 * 1e-3 * w.norm() / (g.norm() + 0.5 * w.norm()) * (g + 0.5 * w)),
    ],
)
def test_the_first_step_of_each_optimizer(optimizer, move):
    one = tensor()
    start, one.parameter.grad = one.parameter.detach().clone(), (gradient := torch.randn(4, 8)).clone()
    stepper([one], optimizer=optimizer, lr=0.1, weight_decay=0.5, warmup=0).optimizer.step()
    torch.testing.assert_close(one.parameter.detach(), start - move(start, gradient), atol=1e-4, rtol=0)


def test_groups_set_rates_freeze_and_spare_biases_from_decay():
    tensors = [tensor("a.weight"), tensor("a.bias", (4,)), tensor("b.weight"), tensor("c.weight")]
    groups = (Group(name=("b",), lr=0.5, weight_decay=0.3), Group(name=("c",), lr=0))
    made = stepper(tensors, weight_decay=0.1, warmup=0, groups=groups).optimizer.param_groups
    assert [(one["lr"], one["weight_decay"], len(one["params"])) for one in made] == [
        (2, 0.1, 1),
        (2, 0, 1),
        (0.5, 0.3, 1),
    ]
    with pytest.raises(InputError, match="Group 1"):
        stepper(groups=(Group(name=("nothing",)),))


@pytest.mark.parametrize(
    ("kind", "penalty"),
    [
        ("l1", lambda w, start: w.abs().sum()),
        ("l2", lambda w, start: w.square().sum() / 2),
        ("pull", lambda w, start: (w - start).square().sum() / 2),
    ],
)
def test_penalties_add_their_gradient_on_the_real_weights(kind, penalty):
    one, bias = tensor(unit=torch.rand(4, 1)), tensor("a.bias", (4,))
    rules, start = Regularizers([Regularizer(kind=kind, strength=0.3)], [one, bias]), one.parameter.detach() * one.unit
    one.parameter.data += torch.randn(4, 8)
    (expected,) = torch.autograd.grad(0.3 * penalty(one.parameter * one.unit, start), one.parameter)
    one.parameter.grad, bias.parameter.grad = torch.ones(4, 8), torch.zeros(4)
    rules.before_step()
    torch.testing.assert_close(one.parameter.grad, 1 + expected)
    assert not bias.parameter.grad.any()


@pytest.mark.parametrize(("kind", "expected"), [("clip", [0.5, 0.5, 0.25]), ("smooth", [2, 6, 0.25])])
def test_clipping_and_smoothing_bound_the_gradient(kind, expected):
    one, found = tensor(), []
    rules = Regularizers([Regularizer(kind=kind, strength=0.5)], [one])
    for norm in (2, 10, 0.25):
        one.parameter.grad = norm * functional.normalize(torch.randn(32), dim=0).view(4, 8)
        rules.before_step()
        found.append(float(one.parameter.grad.norm()))
    assert found == pytest.approx(expected, rel=1e-4)


def test_max_norm_bounds_each_output():
    one = tensor(unit=torch.tensor([[0.01], [1], [2], [3]]))
    before = (one.parameter * one.unit).detach().norm(dim=1)
    Regularizers([Regularizer(kind="max-norm", strength=1)], [one]).after_step()
    torch.testing.assert_close((one.parameter * one.unit).detach().norm(dim=1), before.clamp(max=1))


def test_dropconnect_keeps_the_mean_and_restores_the_weights():
    one = tensor(shape=(100, 100))
    start = one.parameter.detach().clone()
    with Regularizers([Regularizer(kind="dropconnect", strength=0.2)], [one]).dropping([0, 1]):
        factors = one.parameter.detach() / start
        one.parameter.sum().backward()
    assert set(factors.round(decimals=4).unique().tolist()) == {0, 1.25} and abs(factors.mean() - 1) < 0.02
    assert torch.equal(one.parameter, start) and torch.allclose(one.parameter.grad, factors)


def test_pruning_keeps_the_largest_real_weights():
    one = tensor(shape=(6, 8, 3), unit=torch.rand(6, 1, 1))
    sizes = (one.parameter * one.unit).detach().abs()
    mask = masks_for([one], FinetuneOptions(sparsity=0.75))[one]
    assert mask.sum() == 36 and sizes[mask].min() > sizes[~mask].max()
    fours = masks_for([one], FinetuneOptions(sparsity_pattern="2:4"))[one].view(6, 2, 4, 3)
    assert torch.equal(fours, sizes.view(6, 2, 4, 3) > sizes.view(6, 2, 4, 3).median(2, keepdim=True).values)


@pytest.mark.parametrize("name", ["crop", "flip", "mixup", "cutmix"])
def test_targets_change_with_their_pictures_and_each_epoch_differs(name):
    images = np.random.default_rng(0).random((12, 2, 16, 16), np.float32)
    first, masks = augmented(images, images, [name], [0, 1])
    assert np.array_equal(first, masks) and np.array_equal(first, augmented(images, None, [name], [0, 1])[0])
    assert not np.array_equal(first, images) and not np.array_equal(first, augmented(images, None, [name], [0, 2])[0])
    labels = np.eye(12, dtype=np.float32)
    planes, soft = augmented(labels[:, :, None, None].repeat(16, 2).repeat(16, 3), labels, [name], [0, 1])
    np.testing.assert_allclose(planes.mean((2, 3)), soft, atol=1e-6)


def test_a_rotation_keeps_a_disc_round_on_a_picture_that_is_not_square():
    rows, columns = np.meshgrid(np.arange(32) - 15.5, np.arange(48) - 23.5, indexing="ij")
    disc = np.exp(-(rows**2 + columns**2) / 50)
    images = np.tile(np.stack([disc, disc * columns]), (12, 1, 1, 1)).astype(np.float32)
    turned = augmented(images, None, ["rotate"], [0])[0]
    np.testing.assert_allclose(turned[:, 0, 4:28, 12:36], images[:, 0, 4:28, 12:36], atol=0.02)
    assert 3 <= np.count_nonzero(np.abs(turned - images).max((1, 2, 3)) > 0.2) <= 9


def test_jitter_is_the_same_in_any_units():
    images = np.random.default_rng(0).random((12, 3, 8, 8), np.float32)
    scale, shift = (np.array(numbers, np.float32)[:, None, None] for numbers in ([255, 4, 1], [0, -2, 7]))
    plain, other = (augmented(one, None, ["jitter"], [0])[0] for one in (images, images * scale + shift))
    np.testing.assert_allclose((other - shift) / scale, plain, atol=1e-4)
    assert 0.03 < (plain - images).std() < 0.2


def labelled(are_probabilities=False, **options):
    return Labels(Context(None, ScoreOptions(**options)), "y", (5,), 1, are_probabilities, "cross_entropy")


def test_label_losses_are_those_of_torch():
    logits, labels, weights = torch.randn(9, 5), torch.randint(5, (9,)), (1, 2, 0.5, 3, 1)
    hot, options = functional.one_hot(labels, 5).float(), {"label_smoothing": 0.1, "class_weights": weights}
    hot[0], labels[0] = torch.nan, -100
    expected = functional.cross_entropy(logits, labels, torch.tensor(weights), label_smoothing=0.1)
    torch.testing.assert_close(cross_entropy(logits, hot, labelled(**options)), expected)
    torch.testing.assert_close(cross_entropy(logits.softmax(1), hot, labelled(True, **options)), expected)
    expected = functional.binary_cross_entropy(logits[1:].sigmoid(), 0.05 + 0.9 * hot[1:])
    torch.testing.assert_close(binary_cross_entropy(logits, hot, labelled(label_smoothing=0.1)), expected)
    torch.testing.assert_close(squared_error(logits, hot, labelled()), functional.mse_loss(logits[1:], hot[1:]))


def test_lars_moves_a_weight_by_a_share_of_its_norm_without_any_decay():
    for size in (1e-3, 1e3):
        weight = tensor()
        start, weight.parameter.grad = weight.parameter.detach().clone(), size * torch.randn(4, 8)
        stepper([weight], optimizer="lars", lr=20, warmup=0).optimizer.step()
        assert float((weight.parameter.detach() - start).norm() / start.norm()) == pytest.approx(0.02, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"phases": [{"steps": 1}, {"optimiser": "sgd"}]}, "'optimiser' of number 2"),
        ({"phases": [{"schedule": "lambda t: 1"}]}, "'schedule' of number 1"),
        ({"regularizers": [{"kind": "dropconnect", "strength": 1}]}, "below 1"),
        ({"losses": "hinge"}, "losses"),
    ],
)
def test_a_bad_regime_is_named(options, cause):
    with pytest.raises(InputError, match=cause):
        pick(FinetuneOptions, options)


def test_soap_solves_a_badly_conditioned_layer_where_adam_crawls():
    torch.manual_seed(0)
    x = torch.randn(512, 24) * torch.logspace(0, -2, 24) @ torch.linalg.qr(torch.randn(24, 24)).Q
    wanted, errors = torch.randn(6, 24), {}
    for optimizer in ("adam", "soap"):
        one = tensor(shape=(6, 24))
        made = stepper([one], optimizer=optimizer, lr=0.1, steps=200)
        for step in range(200):
            made.go_to(step)
            made.optimizer.zero_grad()
            (x @ (one.parameter - wanted).T).square().mean().backward()
            made.optimizer.step()
        errors[optimizer] = float((one.parameter.detach() - wanted).norm() / wanted.norm())
    assert errors["soap"] < 0.05 and errors["adam"] > 0.3


def test_zoom_scales_a_ramp_about_its_middle():
    ramp = np.broadcast_to(np.linspace(-1, 1, 33, dtype=np.float32), (40, 1, 33, 33))
    zoomed = augmented(ramp, None, ["zoom"], [0])[0][:, 0, 16]
    slopes = 16 * np.diff(zoomed[:, 12:21], axis=1)
    assert np.allclose(zoomed[:, 16], 0, atol=1e-5) and np.allclose(slopes, slopes[:, :1], atol=1e-3)
    assert 0.5 < slopes.min() < 0.8 and 1 < slopes.max() < 1.3 and 10 < np.isclose(slopes[:, 0], 1).sum() < 30


@pytest.mark.parametrize("name", ["mixup", "cutmix"])
def test_texts_swap_words_and_keep_their_markers_and_padding(name):
    tokens = np.random.default_rng(0).integers(10, 1000, (32, 12))
    tokens[:, 0], tokens[:, -1], tokens[::2, 7], tokens[::2, 8:] = 1, 2, 2, 0
    changed = augmented(tokens, None, [name], [0])[0]
    is_swapped = changed != tokens
    assert is_swapped.any() and np.array_equal(changed[is_swapped], np.roll(tokens, 1, 0)[is_swapped])
    assert not is_swapped[tokens < 10].any() and changed[is_swapped].min() >= 10
