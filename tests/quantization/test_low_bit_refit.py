"""Below 8 bits, layers make up for the rounding of those before them."""

from pathlib import Path

import torch
from support import Wired, decibels, plain_export, run_onnx
from torch import nn

import modeltool
from modeltool.quantization import engine, refit


def residual(activation=torch.relu):
    def wiring(m, x):
        x = m.stem(x)
        for block in m.blocks:
            x = x + block[1](activation(block[0](x)))
        return m.head(x)

    blocks = nn.ModuleList(nn.ModuleList([nn.Linear(16, 64), nn.Linear(64, 16)]) for _ in range(5))
    return Wired(wiring, stem=nn.Linear(16, 16), blocks=blocks, head=nn.Linear(16, 16))


def in_3_bits(source, x, name, **options):
    return modeltool.quantize(source, x, bits=3, floors=False, output=name, **options).output


def not_refitted(source, x, monkeypatch):
    monkeypatch.setattr(engine, "refitted_if_better", lambda calibrated, *_: calibrated)
    return in_3_bits(source, x, "rounded.onnx")


def test_it_gains_on_new_samples_and_a_plan_replays_it(monkeypatch):
    model, x, new = residual(), torch.randn(100, 50, 16), torch.randn(20, 50, 16)
    source = plain_export(model, x[:2])
    first = in_3_bits(source, x, "first.onnx", save_plan="plan.json")
    again = modeltool.quantize(source, x, plan="plan.json", floors=False, output="again.onnx").output
    plain, better, replayed = (run_onnx(path, new)[0] for path in (not_refitted(source, x, monkeypatch), first, again))
    assert decibels(model(new).detach(), better) > decibels(model(new).detach(), plain) + 1
    assert (replayed == better).all()


def test_a_refit_that_measures_worse_is_dropped(monkeypatch):
    x = torch.randn(60, 10, 16)
    source = plain_export(residual(), x[:2])
    monkeypatch.setattr(refit, "fitted", lambda weights, *_: (0.5 * weights, None))
    assert in_3_bits(source, x, "first.onnx").read_bytes() == not_refitted(source, x, monkeypatch).read_bytes()


def test_a_graph_that_torch_cannot_run_is_only_rounded():
    model, x = residual(lambda x: x.cumsum(1).relu()), torch.randn(60, 4, 16)
    output = in_3_bits(plain_export(model, x[:2]), x, Path("q.onnx"))
    assert decibels(model(x).detach(), run_onnx(output, x)[0]) > 10
