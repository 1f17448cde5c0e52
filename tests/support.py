"""Helpers that the tests share."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from click.testing import CliRunner
from torch import nn

from modeltool.cli.main import main

ROOT = Path(__file__).resolve().parent.parent
SAMPLE = ROOT / "sample_models"
NARROW = ROOT / "tests/trained/narrow.pth"  # a narrower MobileNetV2 on the sample's data, for slow searches
NET = f"{ROOT / 'tests/nets.py'}:Net"


def cli(*arguments, status=0):
    result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.stderr or result.output[-2000:]
    assert "Traceback" not in result.output
    return result


def cli_json(*arguments, status=0):
    return json.loads(cli(*arguments, "--json", status=status).stdout)


def refused(*arguments, status=2):
    """The message of a command that must fail, and leave the current folder as it was."""
    before = sorted(Path().rglob("*"))
    result = cli(*arguments, status=status)
    assert sorted(Path().rglob("*")) == before
    assert result.stdout == ""
    assert sum(line.startswith("Error:") for line in result.stderr.splitlines()) == 1
    return result.stderr


def randomised(model, seed=0):
    """Fresh BN layers are identities, and would hide any wrong fold."""
    generator = torch.Generator().manual_seed(seed)
    for module in model.modules():
        if getattr(module, "running_var", None) is not None:
            module.running_mean.normal_(0, 0.5, generator=generator)
            module.running_var.uniform_(0.3, 2, generator=generator)
            if module.weight is not None:
                module.weight.data.uniform_(0.5, 1.5, generator=generator)
                module.bias.data.normal_(0, 0.5, generator=generator)
    return model.eval()


def assert_same_outputs(first, second, *inputs, tolerance=1e-4):
    with torch.no_grad():
        results = [model(*(one.clone() for one in inputs)) for model in (first, second)]
    expected, found = (result if isinstance(result, tuple) else (result,) for result in results)
    for want, have in zip(expected, found, strict=True):
        torch.testing.assert_close(have, want, rtol=0, atol=tolerance * float(want.abs().max()))


def run_onnx(path, *arrays, optimise=True):
    options = onnxruntime.SessionOptions()
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    names = [one.name for one in session.get_inputs()]
    return session.run(None, dict(zip(names, map(np.asarray, arrays), strict=True)))


def plain_export(model, inputs, path="plain.onnx", free_batch=True, **options):
    """An ONNX file as a user's own script would write it."""
    inputs = inputs if isinstance(inputs, tuple) else (inputs,)
    names = [f"in{at}" for at in range(len(inputs))]
    axes = {name: {0: "batch"} for name in names} if free_batch else None
    options = {"opset_version": 17, "do_constant_folding": False} | options
    torch.onnx.export(model.eval(), inputs, path, dynamo=False, input_names=names, dynamic_axes=axes, **options)
    return path


def decibels(reference, other):
    reference, other = np.asarray(reference, np.float64), np.asarray(other, np.float64)
    return 10 * np.log10(np.square(reference).sum() / np.square(reference - other).sum())


class Wired(nn.Module):
    """Named modules, and a function that says how they connect."""

    def __init__(self, wiring, **modules):
        super().__init__()
        self.wiring = wiring
        for name, module in modules.items():
            setattr(self, name, module)

    def forward(self, *inputs):
        return self.wiring(self, *inputs)
