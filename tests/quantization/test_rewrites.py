"""Every rewrite keeps the function of the float model."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from graphs import SHAPE, between, conv
from support import Wired, decibels, plain_export
from torch import nn

from modeltool.core.options import Filter, QuantizeOptions
from modeltool.core.settings import parse_settings
from modeltool.models.job import open_job
from modeltool.onnxfile.graph import Builder
from modeltool.quantization.policy import first_plan
from modeltool.quantization.rewrites.prepare import REWRITES, run_rewrite
from modeltool.quantization.rewrites.rewrite import Draft
from modeltool.quantization.rewrites.simplify import simplified
from modeltool.runners.onnx_runner import OnnxRunner


def noise(*shape):
    return torch.randn(40, *shape or SHAPE)


def pixels():
    mean, std = torch.tensor([[0.4, 0.5, 0.6], [0.2, 0.3, 0.25]])[:, :, None, None]
    images = (torch.randint(256, (40, 3, 13, 12)) / 255 - mean) / std
    return nn.Sequential(conv(3, stride=2), nn.ReLU(), conv()), images


def uneven():
    model = between(lambda m, x: m.b(m.a(x).relu()), a=conv(), b=conv())
    model.a.weight.data[2:] *= 0.03
    model.a.bias.data[2:] *= 0.03
    model.b.weight.data[:, 2:] /= 0.03
    return model, noise()


def outliers():
    linears = {name: nn.Linear(32, 32) for name in "ab"}
    model = Wired(lambda m, x: m.b(m.a(m.norm(x)).exp()), norm=nn.LayerNorm(32), **linears)
    model.norm.weight.data[:2], model.norm.bias.data[2], model.a.bias.data[0] = 60, 200, 5
    model.a.weight.data[:, :3] /= 60
    return model, noise(10, 32)


def upsampling(*arguments, **options):
    return between(lambda m, x: m.up(x).relu(), up=nn.ConvTranspose2d(8, 8, *arguments, **options)), noise()


CASES = {
    "exact pixels": [pixels],
    "transposed convolution": [lambda: upsampling(4, 2, 1), lambda: upsampling(3, 2, 1, output_padding=1)],
    "even channels": [uneven],
    "smoothing and scaling": [outliers],
}


def rewritten(model, x, last):
    """The record of the rewrite `last`, after those before it, and the outputs of the graph."""
    job, options = open_job(plain_export(model, x[:2]), parse_settings({}), None, x[:32]), QuantizeOptions()
    simple = replace(job.model, ir_model=simplified(job.model), path=None)
    choices = first_plan(simple.graph, options, Filter(), {}, True)
    draft = Draft(simple, Builder(simple.graph), choices.plan, choices.open_modes, (), job.calib, options)
    *_, record = (run_rewrite(one, draft) for one in REWRITES[: REWRITES.index(last) + 1])
    return record, next(iter(OnnxRunner(simple, optimise=False)({"in0": x[32:].numpy()}).values()))


@pytest.mark.parametrize("rewrite", REWRITES, ids=lambda rewrite: rewrite.name)
def test_every_rewrite_fires_and_keeps_the_float_function(rewrite):
    assert CASES[rewrite.name]
    for seed, case in enumerate(CASES[rewrite.name]):
        torch.manual_seed(seed)
        model, x = case()
        record, found = rewritten(model, x, rewrite)
        assert record.applied, (seed, record)
        with np.errstate(divide="ignore"):
            assert decibels(model(x[32:]).detach(), found) > 90, seed


def test_a_rewrite_says_why_it_skips():
    rewrite = next(one for one in REWRITES if one.name == "transposed convolution")
    record, _ = rewritten(*upsampling(2, 2, groups=2), rewrite)
    (skipped,) = record.skipped
    assert not record.applied and "up" in skipped.layer and "one group" in skipped.reason
