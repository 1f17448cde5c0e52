"""Code that takes another path past some size is not exported or folded as if it had only one."""

import numpy as np
import onnxruntime
import pytest
import torch
from support import assert_same_outputs, randomised
from torch import nn

import modeltool


class Branching(nn.Module):
    def __init__(self, is_other):
        super().__init__()
        self.conv, self.bn, self.is_other = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), is_other

    def forward(self, x):
        y = self.conv(x)
        return (y if self.is_other(x) else self.bn(y)).mean((2, 3))


BRANCHES = {
    "width": (lambda x: x.shape[-1] > 100, (1, 3, 128, 128)),
    "area": (lambda x: x.size(2) * x.size(3) >= 200 * 200, (1, 3, 256, 256)),
    "small": (lambda x: min(x.shape[2:]) < 8, (1, 3, 5, 5)),
    "batch": (lambda x: x.shape[0] > 8, (16, 3, 16, 16)),
}


@pytest.mark.parametrize(("is_other", "shape"), BRANCHES.values(), ids=BRANCHES)
def test_folding_and_export_are_right_at_the_other_size_or_refuse(is_other, shape, shared_exports):
    model = randomised(Branching(is_other))
    assert_same_outputs(model, modeltool.absorb_bn(model, input_shape="1x3x16x16").model, torch.randn(shape))
    with pytest.raises(modeltool.InputError, match=r"branches on a size \(test_size_branches"):
        modeltool.export(model, output="m.onnx", input_shape="1x3x16x16", dynamic_axis=["2", "3"])


def test_a_branch_on_a_size_that_is_fixed_does_no_harm():
    model, x = randomised(Branching(BRANCHES["width"][0])), torch.randn(20, 3, 16, 16)
    modeltool.export(model, output="m.onnx", input_shape="1x3x16x16")
    (found,) = onnxruntime.InferenceSession("m.onnx").run(None, {"input": x.numpy()})
    np.testing.assert_allclose(found, model(x).detach(), atol=1e-5)
