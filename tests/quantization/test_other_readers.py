"""The default file in the forms that programs other than ONNX Runtime read right."""

import numpy as np
import onnx
import pytest
import torch
from graphs import initializers
from support import plain_export
from torch import nn

import modeltool

pytestmark = pytest.mark.usefixtures("shared_exports")


def pictures():
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (torch.randint(0, 256, (48, 3, 16, 16)) / 255 - mean) / std


@pytest.fixture
def with_a_wide_stem():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 64, 7, 2, 3), nn.ReLU(), nn.Conv2d(64, 8, 3), nn.AdaptiveAvgPool2d(1))
    model[0].weight.data.abs_()
    report = modeltool.quantize(plain_export(model, pictures()[:1]), pictures(), floors=False)
    assert "exact pixels" in [rewrite.name for rewrite in report.rewrites if rewrite.applied]
    return report.output


def test_no_pair_of_a_three_channel_layer_saturates_in_openvinos_order(with_a_wide_stem):
    (weight,) = [array for array in initializers(with_a_wide_stem).values() if array.shape[1:] == (3, 7, 7)]
    assert 255 * np.abs(weight[:, 0].astype(int) + weight[:, 1]).max() < 2**15


@pytest.mark.parametrize("target", ["portable", "x86-vnni", "arm"])
def test_codes_are_restored_on_the_grid_that_they_were_rounded_to(target):
    """onnx2tf keeps one grid for a tensor. The first hard-swish can hand its slope on, and the second cannot."""
    torch.manual_seed(0)
    body = nn.Conv2d(16, 16, 1), nn.Hardswish(), nn.Sigmoid(), nn.Conv2d(16, 8, 1)
    model, x = nn.Sequential(nn.Conv2d(3, 16, 7, 2, 3), nn.Hardswish(), *body), pictures()
    report = modeltool.quantize(plain_export(model, x[:1]), x, target=target, floors=False, effort="fast")
    nodes = onnx.load(report.output).graph.node
    grids = {node.output[0]: node.input[1:] for node in nodes if node.op_type == "QuantizeLinear"}
    readers = [node for node in nodes if node.op_type == "DequantizeLinear" and node.input[0] in grids]
    assert readers and all(node.input[1:] == grids[node.input[0]] for node in readers)
    assert (report.kernels["QLinearAdd"], report.kernels["QLinearMul"]) == (2, 3) and report.fidelity_db > 30
