"""The numerics of calibration, against plain formulas."""

import numpy as np
import onnx_ir as ir
import pytest
import torch

from modeltool.quantization.layers import Layer
from modeltool.quantization.numerics.covariance import Covariance
from modeltool.quantization.numerics.ranges import Histogram
from modeltool.quantization.numerics.rounding import WeightLimits, round_nearest, round_with_feedback, smallest_scale


def correlated(rows, columns):
    return torch.randn(rows, columns) @ (torch.eye(columns) + torch.randn(columns, columns) / 2)


def test_feedback_is_the_textbook_gptq():
    x, weights = correlated(2000, 150).double(), 20 * torch.randn(5, 150).double()
    hessian = x.T @ x
    order = hessian.diagonal().argsort(descending=True)
    inverse, rest = hessian[order][:, order].inverse(), weights[:, order].clone()
    for at in range(150):
        rest -= ((rest[:, at] - rest[:, at].round()) / inverse[at, at])[:, None] * inverse[at]
        inverse = inverse - torch.outer(inverse[:, at], inverse[at]) / inverse[at, at]
    found = round_with_feedback(weights[None], [hessian[None]], WeightLimits(127), 0)[0]
    assert torch.equal(found[:, order], rest.round())


@pytest.mark.parametrize("seed", range(8))
def test_each_step_lowers_the_output_error_within_the_limits(seed):
    torch.manual_seed(seed)
    x, weights = correlated(500, 40), torch.randn(1, 32, 40) + seed % 2
    limits = WeightLimits(127, 128, torch.arange(40) ^ 1)
    weights = weights / smallest_scale(weights, limits)
    found = [
        round_nearest(weights, limits),
        *(round_with_feedback(weights, [(x.T @ x)[None]], limits, n) for n in (0, 2)),
    ]
    errors = [float(((weights - one) @ x.T).norm()) for one in found]
    assert errors[0] > errors[1] >= errors[2]
    assert all(one.abs().max() <= 127 and one.reshape(-1, 2).sum(1).abs().max() <= 128 for one in found)


def test_streamed_covariance_survives_a_large_mean():
    x, covariance = correlated(6000, 400) + 1000, Covariance(400, 400)
    for part in x.split(700):
        covariance.add(part[None].clone())
    found, expected = covariance.damped(centred=True)[0][0], x.double().T.cov(correction=0)
    torch.testing.assert_close(found.tril(-1).double(), expected.tril(-1), atol=0.01, rtol=1e-3)


@pytest.mark.parametrize("draw", ["normal", "laplace", "exponential", "lognormal"])
def test_the_range_is_near_the_best_of_a_direct_search(draw):
    values = getattr(np.random.default_rng(0), draw)(size=200_000).astype(np.float32)
    histogram = Histogram()
    histogram.widen(values.min(), values.max())
    histogram.add(torch.tensor(values), len(values))

    def error(scale, zero_point):
        return (np.abs(((values / scale).round().clip(-zero_point, 255 - zero_point)) * scale - values) ** 2.4).sum()

    grid, low, span = histogram.best_grid(), min(0, values.min()), values.max() - min(0, values.min())
    direct = min(error(share * span / 255, round(-255 * low / span)) for share in np.linspace(0.3, 1, 30))
    assert error(grid.scale, grid.zero_point) <= 1.03 * direct


@pytest.mark.parametrize(("groups", "stride", "dilation", "pad"), [(1, 1, 1, 1), (2, 2, 1, 0), (6, 1, 2, 3)])
def test_patches_are_those_of_unfold(groups, stride, dilation, pad):
    x, weight = torch.randn(2, 6, 7, 9), ir.tensor(np.zeros((6, 6 // groups, 3, 2), np.float32))
    settings = {"group": groups, "strides": [stride] * 2, "dilations": [dilation] * 2, "pads": [pad] * 4}
    layer = Layer(ir.node("Conv", [ir.Value(name="x"), ir.Value(name="w", const_value=weight)], settings))
    expected = torch.nn.functional.unfold(x, (3, 2), dilation, pad, stride).mT.flatten(0, 1)
    found = layer.sample_patches(x, 10**6, np.random.default_rng(0))
    assert torch.equal(found.transpose(0, 1).flatten(1), expected)
